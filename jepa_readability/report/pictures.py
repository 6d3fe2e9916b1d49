"""Figures of images: training views and masks, nearest neighbours, and maps of tokens."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from jepa_readability.report.drawing import Plot, panels


def _grid(rows: Sequence[np.ndarray], names: Sequence[str]) -> Figure:
    """A row of panels for each array (images, height, width, 3)."""
    columns = len(rows[0])
    figure, axes = panels(len(rows) * columns, columns, (1.15, 1.15))
    for i, (ax, image) in enumerate(zip(axes, (x for row in rows for x in row), strict=True)):
        ax.imshow(image, interpolation="nearest")
        ax.set(xticks=[], yticks=[], ylabel="" if i % columns else names[i // columns])
    return figure


def views(pairs: np.ndarray, roles: np.ndarray | None) -> Figure:
    """With `roles` (images, grid, grid), what the encoder doesn't see is dimmed or hatched."""
    if roles is None:
        return _grid(list(pairs), ["view 1", "view 2"])
    figure = _grid([*pairs, pairs[0]], ["view 1", "view 2", "masked"])
    height, width = (-(-side // roles.shape[1]) for side in pairs.shape[2:4])
    for ax, grid in zip(figure.axes[-len(roles) :], roles, strict=True):
        for row, column in np.argwhere(grid != 1):
            corner = (column * width - 0.5, row * height - 0.5)
            hatch = "////" if grid[row, column] else ""
            ax.add_patch(
                Rectangle(
                    corner, width, height, fc="white", ec="grey", alpha=0.8, lw=0, hatch=hatch
                )
            )
    return figure


def inside(arrays: Mapping[str, np.ndarray]) -> Figure:
    """A column for each test image: itself, the map of its tokens, and then its neighbours."""
    query, *near = arrays["neighbours"].swapaxes(0, 1)
    maps = [arrays["components"]] if "components" in arrays else []
    names = [
        "test image",
        *(["tokens' PCA"] if maps else []),
        *(f"neighbour {i + 1}" for i in range(len(near))),
    ]
    return _grid([query, *maps, *near], names)


def clean_and_planted(pair: np.ndarray) -> Plot:
    caption = (
        "A test image, clean and with a large value planted, at the first setting's amplitude."
    )
    return Plot("planted_image", "What is planted", caption, _grid([pair], ["clean, planted"]))


def of_setting(name: str, arrays: Mapping[str, np.ndarray]) -> Iterator[Plot]:
    roles = arrays.get("roles")
    masks = (
        "" if roles is None else " The encoder sees the clear patches, and predicts the hatched."
    )
    yield Plot(
        f"views_{name}",
        f"What {name} trains on",
        f"Real training pairs.{masks}",
        views(arrays["views"], roles),
    )
    caption = (
        "Each column is a test image and its nearest training images, by the cosine of their mean "
        "tokens. Where there is a map, patches that look alike in it have like tokens: it shows "
        "their first three principal components, less each position's mean."
    )
    yield Plot(f"neighbours_{name}", f"What {name} takes to be alike", caption, inside(arrays))
