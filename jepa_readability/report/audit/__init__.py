"""An audit's self-contained HTML page."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from jepa_readability.audit import tables
from jepa_readability.audit.evidence import printable
from jepa_readability.report import drawing
from jepa_readability.report.audit import figures
from jepa_readability.runtime.files import local_path, write_text

__all__ = ["write_audit_page"]

_TONES = {"informative": "good", "collapsed": "bad", "unmatched": "bad", "undecided": "note"}


def write_audit_page(
    result: dict[str, Any], path: str | os.PathLike, *, title: str = "embeddings"
) -> Path:
    """Draws what `audit` returned, or its JSON holds, and returns the page's path."""
    colours = figures.category_colours(result["scatter_categories"])
    page = drawing.templates.get_template("audit/page.html").render(
        name=printable(title),
        result=result,
        headline=tables.headline(result),
        tone=_TONES[result["verdict"]],
        notes=tables.NOTES,
        tables=[pd.DataFrame(t.rows, columns=list(t.columns)) for t in tables.tables(result)],
        plots=[(p, drawing.embed(p.figure)) for p in figures.plots(result, colours)],
        key=[(printable(name), colour) for name, colour in colours.items()],
    )
    file = local_path(path)
    write_text(file, page)
    return file
