"""What all figures share: panels, colours, and their way into files and the page."""

import base64
import io
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jepa_readability.runtime.files import write_bytes, write_text

if TYPE_CHECKING:
    from jepa_readability.training.workdir import Workdir

_REFERENCE_COLOURS = {"untrained": "black", "raw": "darkgrey", "constant": "silver"}
_PALETTE = [c for i, c in enumerate(mpl.color_sequences["tab10"]) if i != 7]
_PALETTE += mpl.color_sequences["tab20b"]

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("jepa_readability.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


class Plot(NamedTuple):
    name: str  # Of its files.
    title: str
    caption: str
    figure: Figure


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.6, 2.8), **shared: bool
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` axes of this size, in rows of at most `columns`."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)  # type: ignore[call-overload]
    for spare in axes[count:]:
        spare.remove()
    for ax in axes[:count]:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes[:count]


def legend_below(figure: Figure, ax: Axes) -> None:
    """Grows the figure by a legend of the labels in `ax`, each once."""
    handles = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    columns = max(int(figure.get_figwidth() / (0.8 + 0.075 * max(map(len, handles), default=0))), 1)
    figure.set_figheight(figure.get_figheight() + 0.25 * -(-len(handles) // columns))
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
    )


def colours(settings: Iterable[str]) -> dict[str, object]:
    """One colour per setting, for all the figures of a page."""
    trained = sorted(set(settings) - set(_REFERENCE_COLOURS))
    return {**dict(zip(trained, itertools.cycle(_PALETTE))), **_REFERENCE_COLOURS}


def embed(figure: Figure, path: Path | None = None) -> str:
    """The figure as a data URL. With a `path`, it is also saved there as PNG and PDF."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    if path:
        # In memory first, since Matplotlib's PDF writer hides a failed write behind other errors.
        pdf = io.BytesIO()
        figure.savefig(pdf, format="pdf")
        write_bytes(path.with_name(f"{path.name}.png"), png.getvalue())
        write_bytes(path.with_name(f"{path.name}.pdf"), pdf.getvalue())
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def write_page(folder: "Workdir", template: str, plots: Iterable[Plot], **values: Any) -> Path:
    """Writes a study's `report.html`, and its plots to `figures/`."""
    drawn = [(p, embed(p.figure, folder.path / "figures" / p.name)) for p in plots]
    page = templates.get_template(template).render(
        plots=drawn, versions=folder.versions(), **values
    )
    write_text(folder.path / "report.html", page)
    return folder.path / "report.html"
