"""A user's simulator as a source."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.factors import FactorChoice, is_class, names_column
from jepa_readability.data.pixels import Scale, image_shape
from jepa_readability.data.source import BatchFunction, ImageSource, ProbeSet, Views, evaluation_key
from jepa_readability.data.splits import NONE
from jepa_readability.data.statistics import Splits
from jepa_readability.runtime.devices import WHOLE, Share
from jepa_readability.runtime.errors import blaming, require, require_range, warn
from jepa_readability.runtime.plan import Plan

_CHUNK = 128
_PILOT = 2048
_BEHAVIOUR_EXAMPLES = 64
_PILOT_VALUES = 2**25
_MOST_VALUES = 2**32


class Simulator(Protocol):
    """Two pure functions on one example, which draw only from their `jax.random` key."""

    def sample(self, key: jax.Array) -> dict[str, jax.Array]:
        """Named factors."""

    def render(self, key: jax.Array, factors: dict[str, jax.Array]) -> jax.Array:
        """An image (height, width) or (height, width, channels)."""


def is_simulator(thing: object) -> bool:
    return all(callable(getattr(thing, method, None)) for method in ("sample", "render"))


class CheckedSimulator:
    """A simulator that has been seen to work, on batches, with what a pilot sample shows of it."""

    def __init__(self, simulator: Simulator, name: str, choice: FactorChoice) -> None:
        require(
            is_simulator(simulator),
            f"{name} needs the methods sample(key) and render(key, factors).",
        )
        self.simulator, self.name, self.choice = simulator, name, choice
        self._check_tracing()
        pilot = jax.device_get(jax.jit(self.sample)(example_keys(0, np.arange(_PILOT))))
        # A simulator gives every value, and the pilot's types hold for samples of any size.
        choice = dataclasses.replace(choice, missing=(NONE,))
        self.factors, notes = choice.read(choice.columns(pilot, name), name)
        require(self.factors, " ".join([f"{name} has no factor to probe.", *notes[:1]]))
        warn(*notes)
        self.typical = {key: _typical(values) for key, values in pilot.items()}
        # As many as are quick to draw, so that a rare NaN is met before training.
        count = np.clip(_PILOT_VALUES // math.prod(self.image_shape), _CHUNK, _PILOT)
        images = self.draw(np.arange(count))[1][:_CHUNK]
        require(np.ptp(images), f"Every pixel that {name} renders is {images.flat[0]:g}. Check it.")
        self.scale, self.span = Scale.of(images), (float(images.min()), float(images.max()))

    def _check_tracing(self) -> None:
        def example(key: jax.Array) -> tuple:
            factors = self.simulator.sample(key)
            named = isinstance(factors, Mapping) and all(isinstance(k, str) for k in factors)
            require(named and factors, f"{self.name}.sample must return a dict of factors.")
            image = self.simulator.render(key, factors)
            return {k: jnp.asarray(v) for k, v in factors.items()}, jnp.asarray(image)

        self.image_shape = image_shape(require_pure(example, self.name)[-1].shape, self.name)

    @functools.cached_property
    def behaviour(self) -> str:
        def examples(keys: jax.Array) -> tuple:
            factors = self.sample(keys)
            return factors, self.render(keys, factors)

        return behaviour_of(examples)

    def sample(self, keys: jax.Array) -> dict[str, jax.Array]:
        return dict(jax.vmap(self.simulator.sample)(keys))

    def render(self, keys: jax.Array, factors: dict) -> jax.Array:
        images = jax.vmap(self.simulator.render)(keys, factors)
        return images.astype(jnp.float32).reshape(-1, *self.image_shape)

    @functools.cached_property
    def _compiled(self) -> Any:
        def draw(numbers: jax.Array, others: jax.Array, redrawn: dict) -> tuple[dict, jax.Array]:
            own, other = (self.sample(example_keys(i, n)) for i, n in ((0, numbers), (2, others)))
            factors = {key: jnp.where(redrawn[key], other[key], own[key]) for key in own}
            return factors, self.render(example_keys(1, numbers), factors)

        return jax.jit(draw)

    def draw(self, numbers: np.ndarray, redrawn: str | None = None) -> tuple[dict, np.ndarray]:
        """The fixed examples with these numbers. The factor `redrawn` is new in every row."""
        count, parts = len(numbers), []
        images = np.empty((count, *self.image_shape), np.float32)
        flags = {key: key == redrawn for key in self.typical}
        for start in tqdm(range(0, count, _CHUNK), "simulating", leave=False, delay=2):
            rows = np.minimum(start + np.arange(_CHUNK), count - 1)
            factors, some = jax.device_get(self._compiled(numbers[rows], rows, flags))
            require(np.isfinite(some).all(), f"{self.name} renders NaN or infinity. Fix it.")
            images[start : start + _CHUNK] = some[: count - start]
            parts.append(factors)
        return jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts), images


def require_pure(example: Callable, name: str) -> list:
    """The shapes that `example(key)` returns, if compiling it would change nothing."""
    remedy = "Its `sample` and `render` must be pure JAX, with shapes that never vary."
    with blaming(f"{name} can't be compiled", remedy):
        # A new function each time, since JAX remembers the trace of one that it has seen.
        first, *others = (jax.make_jaxpr(lambda k: example(k))(evaluation_key()) for _ in range(4))
    for other in others:
        require(
            first.out_avals == other.out_avals,
            f"The shapes that {name} returns vary from call to call. Give each one shape.",
        )
        require(
            _program(first) == _program(other),
            f"{name} changes from call to call with the same key, and compiling would "
            "freeze that. Draw with jax.random, and not with NumPy or `random`.",
        )
    require(
        not any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in first.out_avals),
        f"A factor of {name} is a key. Draw an integer, and call jax.random.key on it.",
    )
    return first.out_avals


def behaviour_of(examples: Callable[[jax.Array], Any]) -> str:
    """A few numbers that change with what `examples(keys)` gives, but not with its rounding.

    A folder knows a user's object by these, since it has no file whose source could be kept.
    """
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(examples)(example_keys(0, np.arange(_BEHAVIOUR_EXAMPLES)))
    parts = []
    for output in jax.tree.leaves(outputs):
        values = np.asarray(output, float).ravel()
        length = np.linalg.norm(values) or 1
        direction = np.random.default_rng(0).standard_normal(values.size)
        parts.append(f"{length:.4g}/{values @ direction / length:z.3f}")
    return " ".join(parts)


def _typical(values: np.ndarray) -> np.ndarray:
    """The draw nearest the median, which for a vector need not be a possible value itself."""
    rows = values.reshape(len(values), -1).astype(float)
    return values[np.square(rows - np.sort(rows, 0)[len(rows) // 2]).sum(1).argmin()]


def example_keys(purpose: int, numbers: Any) -> jax.Array:
    """Of the fixed examples with these numbers, apart from every key of training."""
    key = jax.random.fold_in(evaluation_key(), 2**31 + purpose)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def _program(traced: Any) -> tuple:
    """The numbers that tracing fixed: its constants, and those written into its operations."""
    literals = [getattr(v, "val", None) for eqn in traced.eqns for v in eqn.invars]
    literals += [getattr(v, "val", None) for v in traced.jaxpr.outvars]
    values = (x for x in (*traced.consts, *literals) if x is not None)
    return tuple(
        np.asarray(x).tobytes()
        for x in values
        if not jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
    )


@dataclasses.dataclass(frozen=True)
class Simulated(ImageSource):
    """Two renderings that share every factor, but for those `redrawn` in the second.

    Attributes:
      constant: factors that have their median throughout training, and vary only for the probes.
      single: the second view is the first.
    """

    data: CheckedSimulator
    scale: Scale
    redrawn: tuple[str, ...] = ()
    constant: tuple[str, ...] = ()
    single: bool = False

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.data.image_shape

    @property
    def pixel_scale(self) -> Scale:
        return self.data.scale

    def pixel_range(self, plan: Plan) -> tuple[float, float]:
        return self.data.span

    @property
    def identity(self) -> Mapping[str, Any]:
        choice = {
            f"data.{k}": getattr(self.data.choice, k) for k in ("factors", "classes", "numbers")
        }
        return {"data.simulator": self.data.name, "data.shape": self.data.image_shape, **choice}

    @property
    def probe_key(self) -> str:
        return str(id(self.data))

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        data = self.data
        require_range("train.batch", size, 2, _MOST_VALUES // 16 // math.prod(data.image_shape))

        def views(key: jax.Array, share: Share = WHOLE) -> Views:
            keys = share.own(list(jax.random.split(key, (4, size))))
            first, other = data.sample(keys[0]), data.sample(keys[1])
            first |= {k: jnp.broadcast_to(data.typical[k], first[k].shape) for k in self.constant}
            view = self.scale(data.render(keys[2], first))
            second = first | {name: other[name] for name in self.redrawn}
            partner = view if self.single else self.scale(data.render(keys[3], second))
            return share.whole(Views(view, partner))

        return views

    def check_size(self, size: int) -> None:
        require_range("probe.events", size, 1, _MOST_VALUES // math.prod(self.data.image_shape))

    def make_probe_set(self, size: int, plan: Plan) -> ProbeSet:
        self.check_size(size)
        factors, images = self.data.draw(np.arange(size))
        columns = self.data.choice.columns(factors, self.data.name)
        typed, classes = {}, {}
        for name, pilot in self.data.factors.items():
            if is_class(pilot):
                classes[name], typed[name] = np.unique(columns[name], return_inverse=True)
            else:
                typed[name] = columns[name].astype(float)
        return ProbeSet(images, typed, Splits.in_order(size, size // 6), classes=classes)

    def replicas(self, events: int, replicas: int, plan: Plan) -> Iterator[tuple[str, np.ndarray]]:
        numbers, probed = np.arange(events).repeat(replicas), self.data.choice.factors
        for name in self.data.typical:
            if not probed or any(names_column(name, column) for column in probed):
                factors, images = self.data.draw(numbers, name)
                if np.ptp(factors[name].astype(float), axis=0).any():
                    yield name, images
