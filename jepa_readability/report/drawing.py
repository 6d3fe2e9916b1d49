"""What all reports share: panels, colours, and the way of figures and tables into files."""

import base64
import io
import itertools
import os
import re
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, LogFormatter

from jepa_readability.report.files import tabular, write_own
from jepa_readability.report.fonts import legible, set_as_typed
from jepa_readability.runtime.errors import InputError, warn
from jepa_readability.runtime.files import local_path, replacing, write_text

# Okabe and Ito's colours for colour-blind readers, with an indigo for their faint yellow.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#332288")
# No diamond or cross, which mean published and collapsed. The three lengths share no factor.
MARKERS, MARKER_SIGNS = "os^vP<>*", "●■▲▼✚◀▶★"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_REFERENCE_COLOURS = {"untrained": "black", "raw": "dimgrey", "constant": "darkgrey"}
# In inches. Set in a column of 3.25 inches, 10-point type is then 7-point.
PDF_WIDTH = 4.6
_LETTER, _LINE = 0.08, 0.18  # A mean width and a height in inches, at 10 points.
_LONGEST_NAME = 30
_TRUETYPE: Any = {"pdf.fonttype": 42}  # Publishers refuse the default, Type 3.

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("jepa_readability", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
templates.tests["long"] = lambda value: any(len(x) > _LONGEST_NAME for x in str(value).split())
# A cell's text, and the interval of numbers that ends it, if any.
templates.filters["intervals"] = re.compile(r"(?<= )([\[(][-+]?\d[-+\d., to]{,24}[\])])$").split


class Plot(NamedTuple):
    name: str  # Of its files.
    title: str
    caption: str
    figure: Figure


class Rendered(NamedTuple):
    page: str
    figures: dict[str, bytes]  # By file name.
    tables: dict[str, bytes]

    def files(self) -> dict[str, bytes]:
        """The figures and tables, by their paths beside the page."""
        kinds = {"figures": self.figures, "tables": self.tables}
        return {f"{kind}/{name}": data for kind in kinds for name, data in kinds[kind].items()}


class _ShownFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.6, 2.8), **shared: bool
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` axes of this size, in rows of at most `columns`."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = _ShownFigure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)  # type: ignore[call-overload]
    for spare in axes[count:]:
        spare.remove()
    for ax in axes[:count]:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_prop_cycle(color=PALETTE)
        ax.ticklabel_format(useOffset=False)
    return figure, axes[:count]


def legend_below(figure: Figure, ax: Axes) -> None:
    """Grows the figure by a legend of the labels in `ax`, each once."""
    _legend(figure, dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True)))


def _legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    labels = [textwrap.fill(label, int((figure.get_figwidth() - 1) / _LETTER)) for label in handles]
    columns = max(
        int(figure.get_figwidth() / (0.8 + _LETTER * max(map(len, labels), default=0))), 1
    )
    lines = sum(1 + label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.25 * -(-lines // columns))
    figure.legend(
        handles.values(),
        labels,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        handlelength=3,
    )


def colours(settings: Iterable[str]) -> dict[str, object]:
    """One colour per setting, for all the figures of a page."""
    trained = sorted(set(settings) - set(_REFERENCE_COLOURS))
    return {**dict(zip(trained, itertools.cycle(PALETTE))), **_REFERENCE_COLOURS}


def style(colours: Mapping, setting: str, hollow: bool = False) -> dict[str, Any]:
    """A setting's line: its colour, and a marker and dashes that tell it apart without that."""
    place = list(colours).index(setting)
    line = {"marker": MARKERS[place % len(MARKERS)], "ls": _DASHES[place % len(_DASHES)]}
    return line | {"color": colours[setting], "ms": 4.5, "mfc": "white" if hollow else None}


class _PlainLog(LogFormatter):
    """Writes 0.45 where Matplotlib would write 4.5 × 10⁻¹, which is wide, and is maths."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _names_rows(ax: Axes) -> bool:
    return bool(ax.yaxis_inverted()) and ax.get_yscale() == "linear" and not ax.images


def _wrap_name(name: str) -> str:
    """A long name breaks first between a setting and its `+key=value` changes."""
    parts = re.split(r"\n|(?<=\S)(?=\+)", name) if len(name) > _LONGEST_NAME else name.splitlines()
    return "\n".join(textwrap.fill(part, _LONGEST_NAME) for part in parts)


def set_text(figure: Figure) -> None:
    """Wraps long names, and keeps any text from being read as maths."""
    for ax in figure.axes:
        rows, columns = ax.get_gridspec().get_geometry()  # type: ignore[union-attr]
        room = figure.get_figwidth() / columns - (0 if ax.images else 0.5)
        if _names_rows(ax) and (ticks := ax.get_yticklabels()):
            names = [_wrap_name(legible(tick.get_text())) for tick in ticks]
            ax.set_yticks(ax.get_yticks(), names)
            tall = 0.8 + _LINE * len(names) * max(1 + name.count("\n") for name in names)
            figure.set_figheight(max(figure.get_figheight(), rows * tall))
            room -= _LETTER * min(max(map(len, names)), _LONGEST_NAME) / columns - 0.5
        letters = max(int(room / _LETTER), 12)
        ax.title.set(text=textwrap.fill(ax.get_title(), letters), size=10)
        ax.set_xlabel(textwrap.fill(ax.get_xlabel(), letters))
    for text in figure.findobj(Text):
        set_as_typed(text)
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        if axis.get_scale() == "log" and not isinstance(axis.get_major_locator(), FixedLocator):
            axis.set(major_formatter=_PlainLog(), minor_formatter=_PlainLog())


def _fit_column(figure: Figure) -> None:
    """Stacks the panels at `PDF_WIDTH`, since shrinking a wide figure would shrink its type."""
    axes, (width, height) = figure.axes, figure.get_size_inches()
    if any(ax.images for ax in axes):
        figure.set_size_inches(PDF_WIDTH, 0.3 + height * PDF_WIDTH / width)
        return
    named = _names_rows(axes[0])
    columns = 1 if named or len(axes) < 4 else 2
    rows = -(-len(axes) // columns)
    tall = height / axes[0].get_gridspec().nrows if named else 3 if len(axes) == 1 else 2.1  # type: ignore[union-attr]
    grid = figure.add_gridspec(rows, columns)
    for i, ax in enumerate(axes):
        ax.set_subplotspec(grid[i])
        ax.tick_params(labelleft=True, labelbottom=True)
        ax.set_ylabel(textwrap.fill(ax.get_ylabel(), int((tall - 0.4) / _LETTER)))
    figure.set_size_inches(PDF_WIDTH, rows * tall)
    for legend in list(figure.legends):
        legend.remove()
        labels = (text.get_text().replace("\n", " ") for text in legend.get_texts())
        _legend(figure, dict(zip(labels, legend.legend_handles, strict=True)))


def save(figure: Figure, path: Path) -> None:
    """One figure, in the format that the file's name gives."""
    set_text(figure)
    with replacing(path) as file, mpl.rc_context(_TRUETYPE):
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def embed(plot: Plot, files: dict[str, bytes]) -> str:
    """The figure as a data URL. Its PNG, and its PDF for a column, are added to `files`."""
    png, pdf = io.BytesIO(), io.BytesIO()
    set_text(plot.figure)
    plot.figure.savefig(png, format="png", dpi=130)
    _fit_column(plot.figure)
    set_text(plot.figure)
    with mpl.rc_context(_TRUETYPE):
        plot.figure.savefig(pdf, format="pdf", dpi=300, metadata={"CreationDate": None})
    files |= {f"{plot.name}.png": png.getvalue(), f"{plot.name}.pdf": pdf.getvalue()}
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def render(template: str, plots: Iterable[Plot], **values: Any) -> Rendered:
    """A page, which shows the first of `plots` under its finding, and its files for a paper."""
    figures: dict[str, bytes] = {}
    tables: dict[str, bytes] = {}

    def keep_table(frame: pd.DataFrame, name: str) -> str:
        """Called by `parts.table`, so that the LaTeX tables are always the page's."""
        names = itertools.chain([f"{name}.tex"], (f"{name}_{n}.tex" for n in itertools.count(2)))
        if not frame.empty:
            tables[next(n for n in names if n not in tables)] = tabular(frame).encode()
        return ""

    drawn = [(p, int(96 * p.figure.get_figwidth()), embed(p, figures)) for p in plots]
    page = templates.get_template(template).render(
        first_plot=drawn[:1], plots=drawn[1:], keep_table=keep_table, **values
    )
    return Rendered(page, figures, tables)


def write_page(path: str | os.PathLike, report: Rendered) -> Path:
    """Writes `NAME.html`, and its figures and tables into the folder `NAME_files`."""
    file = local_path(path)
    write_text(file, report.page)
    write_beside(file.with_name(f"{file.stem}_files"), report.files())
    return file


def write_beside(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes files that the page can do without, unless someone else's are in their way."""
    try:
        write_own(folder, files, "Nothing there was updated. Move that away, and report again.")
    except InputError as error:
        warn(str(error))
