"""The one entry point to a study's report, whichever its kind."""

import importlib
import os
from pathlib import Path

from jepa_readability.runtime.files import local_path
from jepa_readability.training.workdir import Workdir


def kind_of(workdir: str | os.PathLike) -> str | None:
    """A copy of `graph.json` counts as a graph study, since it is all that the page needs."""
    path = local_path(workdir)
    copied = (path / "graph.json").exists() and not (path / "format.json").exists()
    return (Workdir(path) if copied else Workdir.open(path)).kind()


def write_report(workdir: str | os.PathLike) -> Path:
    """Rewrites a study's `results.csv`, page, figures and tables from what its folder holds.

    Args:
      workdir: a folder of `run`, `run_graph` or `run_tu`.

    Returns:
      The path of `report.html`.
    """
    package = kind if (kind := kind_of(workdir)) in ("graph", "patches") else "factors"
    return importlib.import_module(f"{__package__}.{package}.page").write(workdir)
