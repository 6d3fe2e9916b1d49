"""Pictures of what the models see."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from jepa_readability.formats.arrays import read_npz
from jepa_readability.report.drawing import Plot, panels
from jepa_readability.runtime.errors import InputError

_VIEWS = {"first": "view 1", "shared": "view 2,\nshape shared", "redrawn": "view 2,\nshape redrawn"}


def read_examples(path: Path) -> dict[str, np.ndarray]:
    """The arrays that `pictures` draws, or none if they were never saved."""
    if not path.exists():
        return {}
    try:
        return read_npz(path, [], ["pairs"]) or read_npz(
            path, [*_VIEWS, "grainy", "graininess"], ["grid", "context", "targets"]
        )
    except InputError as error:
        raise InputError(
            f"{path.name} is damaged, so the page has no example images. Delete it, and `run` "
            "draws them again."
        ) from error


def show_image(ax: Axes, image: np.ndarray) -> None:
    ax.imshow(image, cmap="magma", vmin=0, vmax=1, interpolation="nearest")
    ax.set(xticks=[], yticks=[])


def _pairs(pairs: np.ndarray) -> Plot:
    """(2 views, examples, height, width, channels), in colour if there are three channels."""
    count, colour = pairs.shape[1], pairs.shape[-1] == 3
    shown = (pairs - pairs.min()) / (np.ptp(pairs) or 1)
    figure, axes = panels(2 * count, count, (1.5, 1.5))
    for i, (ax, image) in enumerate(zip(axes, np.concatenate(shown), strict=True)):
        show_image(ax, image if colour else image[..., 0])
        ax.set_ylabel("" if i % count else f"view {1 + i // count}")
    caption = "Training pairs of the first setting" + (
        "." if colour or pairs.shape[-1] == 1 else ", in their first channel."
    )
    return Plot("views", "How views are built", caption, figure)


def pictures(examples: Mapping[str, np.ndarray]) -> Iterator[Plot]:
    if "pairs" in examples:
        yield _pairs(examples["pairs"])
        return
    layers = examples["first"].shape[-1]
    shown = np.unique(np.linspace(0, layers - 1, 4).round().astype(int))
    figure, axes = panels(len(_VIEWS) * len(shown), len(shown), (1.9, 1.8))
    for row, (key, label) in enumerate(_VIEWS.items()):
        for column, layer in enumerate(shown):
            ax = axes[row * len(shown) + column]
            show_image(ax, examples[key][..., layer])
            ax.set(title="" if row else f"layer {layer + 1}", ylabel="" if column else label)
    caption = (
        "One event, layer by layer. Both views show the same particles with independent spots. "
        "Redrawing the shape moves energy between layers."
    )
    yield Plot("views", "How views are built", caption, figure)

    figure, axes = panels(len(examples["grainy"]), size=(2.4, 2.5))
    for ax, image, spots in zip(axes, examples["grainy"], examples["graininess"], strict=True):
        show_image(ax, image[..., layers // 3])
        ax.set_title(f"{spots:,} spots")
    caption = "One layer of the same event, from few or many spots per particle."
    yield Plot("spots", "Graininess", caption, figure)

    if "context" in examples:
        grid = int(examples["grid"])
        figure, axes = panels(len(examples["context"]), 4, (1.9, 1.9))
        palette = ListedColormap(["#eeeeee", "#3b6fb6", "#f0a030"])
        for ax, context, targets in zip(
            axes, examples["context"], examples["targets"], strict=True
        ):
            role = np.zeros(grid**2)
            role[context], role[targets] = 1, 2
            ax.imshow(role.reshape(grid, grid), cmap=palette, vmin=0, vmax=2)
            ax.set(xticks=[], yticks=[])
        caption = (
            "Masks from one batch. The encoder sees the blue tokens of view 1, and the predictor "
            "is asked for the orange tokens of view 2. Grey tokens are unused."
        )
        yield Plot("masks", "I-JEPA's masks", caption, figure)
