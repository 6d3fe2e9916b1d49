"""An audit's self-contained HTML page."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from jepa_readability.audit import tables
from jepa_readability.audit.findings import printable
from jepa_readability.report import drawing
from jepa_readability.report.audit import figures
from jepa_readability.runtime.files import local_path, write_text

__all__ = ["write_audit_page"]

_TONES = {"informative": "good", "collapsed": "bad", "unmatched": "bad", "undecided": "note"}


def write_audit_page(
    result: dict[str, Any], path: str | os.PathLike, *, title: str = "embeddings"
) -> Path:
    """Draws an audit as one page, with its figures as PDFs and its tables as LaTeX beside it.

    Args:
        result: what `audit` returned, or its JSON holds.
        path: the page, `NAME.html`. The folder `NAME_files` gets the figures and tables.
        title: what the page calls the embeddings.

    Returns:
        The page's path.
    """
    colours = figures.category_colours(result["scatter_categories"])
    report = drawing.render(
        "audit/page.html",
        figures.plots(result, colours),
        name=printable(title),
        result=result,
        headline=tables.headline(result),
        tone=_TONES[result["verdict"]],
        notes=tables.NOTES,
        tables=[pd.DataFrame(t.rows, columns=list(t.columns)) for t in tables.tables(result)],
        key=[(printable(name), colour) for name, colour in colours.items()],
    )
    file = local_path(path)
    write_text(file, report.page)
    drawing.write_beside(file.with_name(f"{file.stem}_files"), report.files())
    return file
