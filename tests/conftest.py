import os
import sys
import warnings
from pathlib import Path

import jax
import pytest

from jepa_readability.cli import main as cli
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import InputWarning

# Before JAX runs anything. More devices than cores shows that nothing depends on their number.
jax.config.update("jax_num_cpu_devices", 4)
# Tiny programs take longer to optimise than to run. The tests' own processes follow suit.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
devices.set_up()


def pytest_addoption(parser):
    parser.addoption("--runslow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--runslow"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files that are not part of this repository."""
    default = Path(__file__).parents[2] / "shared"
    path = Path(os.environ.get("JEPA_READABILITY_SHARED", default))
    if not path.is_dir():
        pytest.skip(f"{path} is absent; JEPA_READABILITY_SHARED names the reference folder")
    return path


@pytest.fixture
def command(capsys):
    """Runs a command line in this process, and returns what it printed."""

    def run(*words):
        cli.main([str(word) for word in words])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(command):
    """Runs a command line that must fail, and returns its one line."""

    def run(*words):
        with pytest.raises(SystemExit) as stopped:
            command(*words)
        assert stopped.value.code.startswith("error: ") and "\n" not in stopped.value.code
        return stopped.value.code

    return run


@pytest.fixture(autouse=True)
def warned(monkeypatch):
    """The warnings so far. They also go to standard error, as a command's do."""
    messages = []

    def show(message, category, *_):
        if category is InputWarning:
            messages.append(str(message))
            print(f"warning: {message}", file=sys.stderr)

    for module, name in ((warnings, "showwarning"), (cli, "show_warning")):
        monkeypatch.setattr(module, name, show)
    return messages


@pytest.fixture
def optimised():
    """For a test that computes far longer than it compiles."""
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", True)
