"""The order of imports, and the names that have been released."""

import ast
import configparser
import graphlib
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
    *("encoders", "probes", "audit", "report", "monitor", "scoring", "study"),
)
PAPERS = ("simulator", "showers", "graph")
PAGES = (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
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


def test_status_loads_no_jax():
    code = f"""
import sys
from jepa_readability.cli.main import main
main(["status", {str(ROOT / "tests/format1")!r}])
print("jax" in sys.modules)
"""
    shown = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "seed" in shown and shown.endswith("False\n")


def test_every_requirement_is_imported():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = {re.split("[><=]", line)[0] for line in setup["options"]["install_requires"].split()}
    modules = {name.partition(".")[0] for _, name in imports(ROOT / "jepa_readability")}
    homes = importlib.metadata.packages_distributions()
    used = {d.lower().replace("_", "-") for module in modules for d in homes.get(module, ())}
    assert required <= used


def test_the_generated_reference_is_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference"))["pages"]().items():
        assert path.read_text() == text, f"Run scripts/write_reference, for {path.name}."


def test_no_module_imports_itself_through_others():
    graph = {}
    for path, name in imports(ROOT / "jepa_readability"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        is_module = (ROOT / name.replace(".", "/")).with_suffix(".py").exists()
        graph.setdefault(module, set()).add(name if is_module else name.rpartition(".")[0])
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 150


def test_only_the_commands_print_or_name_a_flag():
    for path in ROOT.glob("jepa_readability/**/*.py"):
        for node in () if "cli" in path.parts[-2:] else ast.walk(ast.parse(path.read_text())):
            assert not (isinstance(node, ast.Name) and node.id == "print"), path
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert not re.search(r"--(?!xla)[a-z]", node.value), f"{path}: {node.value}"


@pytest.mark.slow
def test_the_python_guide_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/guides/python.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert "simclr" in set(names["rows"].setting)
    assert "It is better than 4 components" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_the_files_and_experiments_that_pages_name_exist():
    for page in PAGES:
        text = page.read_text()
        named = re.findall(r"(?<![\w/])(?:examples|experiments|scripts|colabs)/[\w./]*\w", text)
        named += [
            f"{x.replace('.', '/')}.py" for x in re.findall(r"-m (experiments(?:\.\w+)+)", text)
        ]
        assert all((ROOT / name).exists() for name in named), f"{page}: {named}"


def test_links_outside_the_manual_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("experiments/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, f"{page}: {file}#{anchor}"
