"""The notebooks' install cell, on machines that are only described."""

import importlib.metadata
import importlib.util
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
COLAB = {"jax": "0.11.1", "jax-cuda13-plugin": "0.11.1"}
COLAB |= {"nvidia-cudnn-cu12": "9", "nvidia-cudnn-cu13": "9"}


def install_cell(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    return "".join(next(cell for cell in cells if cell["cell_type"] == "code")["source"])


def test_every_notebook_installs_alike():
    assert len({install_cell(path) for path in ROOT.glob("colabs/*.ipynb")}) == 1


@pytest.mark.parametrize(
    ("packages", "device", "added"),
    [
        (COLAB, "nvidia0", []),
        (COLAB, None, []),
        ({"jax": "0.11.1", "libtpu": "1"}, "accel0", []),
        ({"jax": "0.7.2", "jax-cuda12-plugin": "0.7.2"}, "nvidia0", ["jax[cuda12]==0.11.1"]),
        ({"nvidia-cudnn-cu13": "9"}, "nvidia0", ["jax[cuda13]==0.11.1"]),
        ({}, "nvidia0", ["jax[cuda12]==0.11.1"]),
        ({}, "accel0", ["jax[tpu]==0.11.1"]),
        ({}, None, []),
    ],
)
def test_a_plugin_is_installed_only_where_none_works(packages, device, added, monkeypatch):
    packages, commands, glob = dict(packages), [], Path.glob

    def pip(command, **_):
        commands.append(command[4:])
        packages["jax"] = "0.11.1"
        return SimpleNamespace(returncode=0)

    def distributions(name):
        return [SimpleNamespace(version=packages[name])] if name in packages else []

    def devices(path, pattern):
        if path != Path("/dev"):
            return glob(path, pattern)
        return [device] if device and Path(device).match(pattern) else []

    # The rest of the cell compares the versions of modules that are already imported.
    code = install_cell(ROOT / "colabs/audit.ipynb").partition("\nfor name in")[0]
    monkeypatch.chdir(ROOT)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(importlib.metadata, "distributions", distributions)
        patch.setattr(subprocess, "run", pip)
        patch.setattr(Path, "glob", devices)
        exec(code, {})
    wanted = [f"jepa_readability @ {ROOT.as_uri()}", *added]
    assert commands == [["install", requirement] for requirement in wanted]
