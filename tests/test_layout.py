"""The order of imports, and the names that have been released."""

import ast
import configparser
import importlib
import importlib.metadata
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = (
    *("runtime", "formats", "simulator", "data", "models", "objectives", "training"),
    *("encoders", "audit", "probes", "graph", "report", "study", "cli"),
)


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
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, f"{page}: {file}#{anchor}"
