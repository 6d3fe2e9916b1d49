"""The kinds of study. Each one's code is loaded only when a command or a folder asks for it."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jepa_readability.report import compare
from jepa_readability.report.page import Report
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import option
from jepa_readability.training.workdir import Workdir


class Kind(NamedTuple):
    title: str
    setting: str  # Its subclass of `Setting`, as `MODULE:Class`.
    report: str  # Its subclass of `Report`.


KINDS = {
    "images": Kind(
        "a study of your own images", "study.images:ImageSetting", "report.page:FactorReport"
    ),
    "showers": Kind(
        "a study of showers", "showers.setting:ShowerSetting", "showers.report:ShowerReport"
    ),
    "graph": Kind(
        "a graph study", "graph.papers.study:PaperSetting", "graph.papers.report:PaperReport"
    ),
    "patches": Kind(
        "a graph classification study",
        "graph.patches.study:PatchSetting",
        "graph.patches.report:PatchReport",
    ),
}


def setting_class(kind: str) -> Any:
    return pkgutil.resolve_name(f"jepa_readability.{KINDS[kind].setting}")


def is_world(thing: object) -> bool:
    """Nothing can be a `World` until its package has been imported."""
    simulator = sys.modules.get("jepa_readability.simulator")
    return simulator is not None and isinstance(thing, simulator.World)


def showers() -> Any:
    """The module that offers showers to `probe` and `evaluate`."""
    return importlib.import_module("jepa_readability.showers.probing")


def require_kind(folder: Workdir, kind: str) -> None:
    held = folder.kind() or kind
    require(
        held == kind, f"{folder.path} holds {KINDS[held].title}. Use a new {option('workdir')}."
    )


def open_report(workdir: str | os.PathLike) -> Report:
    """A copy of `graph.json` counts as a graph study, since it is all that the page needs."""
    path = local_path(workdir)
    copied = (path / "graph.json").exists() and not (path / "format.json").exists()
    folder = Workdir(path) if copied else Workdir.open(path)
    kind = KINDS[folder.kind() or "images"]
    return pkgutil.resolve_name(f"jepa_readability.{kind.report}")(folder)


def write_report(workdir: str | os.PathLike) -> Path:
    """Rewrites a study's `results.csv`, page, figures and tables from what its folder holds.

    Args:
      workdir: a folder of `run`, `run_graph` or `run_tu`.

    Returns:
      The path of `report.html`.

    Examples:
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> data = jr.Dataset(images, {"brightness": images.mean((1, 2))})
      >>> _ = jr.run("study", data=data, settings=["raw"], stages=["measure"])
      >>> print(jr.write_report("study"))
      study/report.html
    """
    return open_report(workdir).write()


def compare_studies(
    workdirs: Iterable[str | os.PathLike], out: str | os.PathLike
) -> compare.Comparison:
    is_list = isinstance(workdirs, Iterable) and not isinstance(workdirs, str)
    require(is_list, "Give a list of the folders to compare.")
    folders = [Workdir.open(workdir) for workdir in workdirs]
    require(
        len(folders) > 1, f"A comparison needs two folders or more. One needs no {option('out')}."
    )
    for folder in folders:
        require(folder.kind(), f"{folder.path} holds no study yet. Run it, or leave it out.")
        first, other = (KINDS[str(x.kind())].title for x in (folders[0], folder))
        require(
            first == other,
            f"{folders[0].path} holds {first} and {folder.path} {other}, whose scores aren't "
            "comparable. Compare folders of one kind.",
        )
    implied = setting_class(str(folders[0].kind())).implied()
    return compare.write([open_report(x.path) for x in folders], local_path(out), implied)


def write_comparison(workdirs: Iterable[str | os.PathLike], out: str | os.PathLike) -> Path:
    """Compares studies on one page, which says where their configs differ.

    A setting with the same config in several folders pools its distinct seeds. Scores from other
    data or another probe config are shown apart, with a warning.

    Args:
      workdirs: two or more studies' folders, of one kind. Nothing is written to them.
      out: the folder for `report.html`, `results.csv`, `figures/` and `tables/`. An earlier
        comparison there is replaced, and no other file is.

    Returns:
      The page's path.

    Examples:
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> data = jr.Dataset(images, {"brightness": images.mean((1, 2))})
      >>> for name in ("raw", "untrained"):
      ...     _ = jr.run(name, data=data, settings=[name], seeds=[1], stages=["measure"])
      >>> print(jr.write_comparison(["raw", "untrained"], "both"))
      both/report.html
    """
    return compare_studies(workdirs, out).page
