"""Compares studies' folders. Only `study` knows the config keys that an older folder lacks."""

import os
from collections.abc import Iterable
from pathlib import Path

from jepa_readability.report.compare import page
from jepa_readability.runtime.errors import require
from jepa_readability.study import defaults, paper_presets


def compare(workdirs: Iterable[str | os.PathLike], out: str | os.PathLike) -> page.Comparison:
    require(not isinstance(workdirs, str | os.PathLike), "Give a list of the folders to compare.")
    implied = dict.fromkeys(("showers", "images"), defaults.implied())
    return page.write(list(workdirs), out, implied | {"graph": paper_presets.IMPLIED})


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
    """
    return compare(workdirs, out).page
