"""The order of imports, and the names that have been released."""

import ast
import configparser
import importlib
import importlib.metadata
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.study.stored import images_command

ROOT = Path(__file__).parents[1]
CORE = (
    *("runtime", "formats", "data", "models", "objectives", "training"),
    *("encoders", "audit", "probes", "report", "study"),
)
PAPERS = ("simulator", "showers", "graph")
ORDER = (*CORE, *PAPERS, "cli")


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_package_has_a_place():
    packages = {path.parent.name for path in ROOT.glob("jepa_readability/*/__init__.py")}
    assert packages == set(ORDER)


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_up(package):
    allowed = ORDER[: ORDER.index(package) + 1]
    for path, name in imports(ROOT / "jepa_readability" / package):
        top, _, rest = name.partition(".")
        assert top != "jepa_readability" or rest.partition(".")[0] in allowed, f"{path}: {name}"


def test_a_user_s_own_data_loads_neither_paper(tmp_path):
    run = [*images_command(tmp_path), f"--workdir={tmp_path}/study", "--settings=raw"]
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((240, 4)))
    probe = ["probe", f"--embeddings={tmp_path}/x.npy", f"--factors={tmp_path}/bars.npz:kind"]
    code = f"""
import sys
from jepa_readability.cli.main import main
main({run}), main({probe})
print(*{{name.split(".")[1] for name in sys.modules if name.startswith("jepa_readability.")}})
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]
    assert "study" in loaded.split() and not set(loaded.split()) & set(PAPERS)


def test_every_requirement_is_imported():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = {re.split("[><=]", line)[0] for line in setup["options"]["install_requires"].split()}
    modules = {name.partition(".")[0] for _, name in imports(ROOT / "jepa_readability")}
    homes = importlib.metadata.packages_distributions()
    used = {d.lower().replace("_", "-") for module in modules for d in homes.get(module, ())}
    assert required <= used


def test_the_reference_of_flags_and_keys_is_current(capsys):
    runpy.run_path(str(ROOT / "scripts/write_reference"))
    assert capsys.readouterr().out == (ROOT / "docs/reference.md").read_text()


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, f"{page}: {file}#{anchor}"
