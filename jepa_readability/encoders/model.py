"""A frozen encoder from any framework, and every layer of it from one forward pass."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.arrays import FIRST, LAST, shown_channel_axis
from jepa_readability.encoders.layers import Layer, Output, Pooled, check_prefix, gather
from jepa_readability.encoders.tokens import as_float32
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option

CHUNK = 100

Layers = Sequence[int] | str | None  # Numbers from 1, or `all`, or None for the last.


@dataclasses.dataclass(frozen=True)
class Model:
    """A frozen encoder. It keeps its latest results, which several probes may ask for.

    Attributes:
      outputs: from `batch` images at most to the outputs of its layers, in order.
      unpooled: gives a reference's features from the images, in place of pooling its tokens.
    """

    outputs: Callable[[np.ndarray], list[Output]]
    batch: int = CHUNK
    unpooled: Callable[[np.ndarray], np.ndarray] | None = None
    known: dict[str | None, tuple[object, Pooled]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, function: Callable, prefix: int = 0, listed: bool = False) -> Self:
        """If `listed`, a list or a tuple from `function` has one entry for each layer."""

        def outputs(images: np.ndarray) -> list[Output]:
            result = function(images)
            several = listed and isinstance(result, list | tuple)
            square = np.ndim(images) == 4 and images.shape[1] == images.shape[2]
            layers = [as_map(x, square) for x in (result if several else states(result))]
            check_prefix(prefix, layers)
            return [Output(x, prefix if np.ndim(x) == 3 else 0) for x in layers]

        return cls(outputs)

    def after(self, prepare: Callable[[np.ndarray], np.ndarray]) -> Self:
        return dataclasses.replace(self, outputs=lambda images: self.outputs(prepare(images)))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The last layer's tokens, of any shape."""
        return np.concatenate([self.outputs(x)[-1].tokens() for x in self.batches(images)])

    def batches(self, images: Any) -> Iterator[np.ndarray]:
        starts = tqdm(range(0, len(images), self.batch), "encoding", leave=False, delay=2)
        return (images[start : start + self.batch] for start in starts)

    def tokens(self, images: Any) -> np.ndarray:
        """(images, tokens, width) on a square row-major grid. Large ones are mapped from disk."""
        return self.features(images, None)

    def features(self, images: Any, pooling: str | None = "mean") -> np.ndarray:
        """One vector for each image."""
        return next(iter(self.pooled(images, pooling).values()))

    def pooled(self, images: Any, pooling: str | None) -> Pooled:
        """The last layer under each pooling that `pooling` stands for, or with None its tokens."""
        if pooling not in self.known or self.known[pooling][0] is not images:
            (last,) = self.layers(images, None, pooling)
            self.known[pooling] = images, last.features
        return self.known[pooling][1]

    def layers(self, images: Any, chosen: Layers, pooling: str | None) -> list[Layer]:
        """The features of the chosen layers, from one pass over the images."""
        if pooling and self.unpooled:
            return Model.of(self.unpooled).layers(images, None, "mean")
        return gather(self.chosen(images, chosen), len(images), pooling)

    def chosen(self, images: Any, layers: Layers) -> Iterator[dict[int, Output]]:
        """Batch by batch, the outputs of these layers, by their numbers."""
        for index, batch in enumerate(self.batches(images)):
            yield _chosen(self.outputs(batch), layers, len(batch), index * self.batch)


def constant_model() -> Model:
    """The reference that keeps nothing."""
    return Model(
        lambda x: [Output(np.ones((len(x), 1, 1)))], unpooled=lambda x: np.ones((len(x), 1))
    )


def states(result: Any) -> list:
    """The layers in what a model returns. Of `hidden_states`, the first is no layer's output."""
    fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    if "last_hidden_state" in fields:
        return [*(fields.get("hidden_states") or ())[1:-1], fields["last_hidden_state"]]
    require(
        not isinstance(result, Mapping),
        f"The encoder returns a dict of {', '.join(map(str, fields))}. Return one of them.",
    )
    return [result]


def as_map(x: Any, square: bool) -> Any:
    """A feature map with its channels last. Anything else is left as it is."""
    if getattr(x, "ndim", 0) != 4:
        return x
    is_tensor = hasattr(x, "permute")
    # Only a square image's map shows its channels. Otherwise PyTorch's come first.
    shown = shown_channel_axis(tuple(x.shape)) if square else None
    axis = shown or (FIRST if is_tensor else LAST)
    if axis == LAST:
        return x
    return x.permute(0, 2, 3, 1) if is_tensor else x.transpose(0, 2, 3, 1)


def _chosen(outputs: list[Output], selection: Layers, rows: int, start: int) -> dict[int, Output]:
    depth = len(outputs)
    numbers: Any = range(1, depth + 1) if selection == "all" else selection or [depth]
    has = f"the layers 1 to {depth}" if depth > 1 else "one layer, its output"
    require(depth and max(numbers) <= depth, f"This encoder has {has}. Change {option('layers')}.")
    chosen = {n: outputs[n - 1]._replace(values=as_float32(outputs[n - 1].values)) for n in numbers}
    for n, (values, *_) in chosen.items():
        require(
            2 <= values.ndim <= 4 and len(values) == rows and values.size,
            f"Layer {n} gives {values.shape} for {rows} images. It must give a vector, tokens or a "
            "map for each image.",
        )
        finite = np.isfinite(values).reshape(rows, -1).all(1)
        require(
            finite.all(),
            f"Layer {n} gives NaN or infinity for image {start + finite.argmin()}. Check the "
            "encoder, and that it didn't overflow float16.",
        )
    return chosen
