"""What ridge does with a plant: it reads the value and its strength, pooled and by position."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self, TypeVar

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.factors import Factors
from jepa_readability.data.folds import Fold
from jepa_readability.data.plants import BY_POSITION, LOST, PLANTED, STRENGTH, PlantedRows
from jepa_readability.data.source import ProbeSet, Source
from jepa_readability.encoders.layers import Layer, Pooled
from jepa_readability.encoders.model import Layers, Model
from jepa_readability.encoders.tokens import UNPOOLED
from jepa_readability.probes import by_position
from jepa_readability.probes.by_position import CALIBRATION, POSITION
from jepa_readability.probes.features import Scores
from jepa_readability.probes.matched import Content, changes
from jepa_readability.probes.metrics import Prediction
from jepa_readability.probes.per_image import Choice, ImageProbe, constant_guess
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.probes.regression import standardising
from jepa_readability.probes.ridge import Ridge

_FEWEST_PAIRS, _PAIRED_SHARE = 120, 1 / 3
_ROWS_PER_DIRECTION = 1.5  # With fewer, some direction may be quieter than any that was seen.

_Probe = TypeVar("_Probe", bound=Evaluator)


class PlantedRidge(Ridge):
    """Any other factor is read by plain ridge."""

    @staticmethod
    def stands_for(probe: Evaluator) -> bool:
        return type(probe) is Ridge and not probe.shots

    @classmethod
    def in_place_of(cls, probe: _Probe) -> Self | _Probe:
        return cls(**vars(probe)) if cls.stands_for(probe) else probe

    def rows(self, model: Model, source: Source) -> list[dict]:
        ((_, scores),) = self.by_layer(model, source.probe_set(self.events, self.plan), None)
        return scores.rows

    def by_layer(
        self, model: Model, examples: ProbeSet, layers: Layers
    ) -> Iterator[tuple[Layer, Scores]]:
        images: PlantedRows = examples.inputs
        count = min(len(images), max(_FEWEST_PAIRS, int(_PAIRED_SHARE * len(images))))
        paired = np.linspace(0, len(images) - 1, count).astype(int)
        readers = {POSITION: _reader(model, layers, images)}
        both = (
            by_position.encode(model, x, layers, self.pooling, readers)
            for x in (images, images.with_value(paired, images.plant.median))
        )
        targets = {PLANTED: examples.factors[PLANTED]}
        if images.plant.has_strength:
            targets[STRENGTH] = np.abs(targets[PLANTED])
        others = {name: y for name, y in examples.factors.items() if name != PLANTED}

        for layer, neutral in tqdm(list(zip(*both, strict=True)), "probing", leave=False, delay=2):
            parts = []
            for (suffix, pooling, x), (*_, before) in zip(
                _readings(layer.features), _readings(neutral.features), strict=True
            ):
                pairs = Pairs(paired, changes(x[paired], before), not images.plant.is_random)
                factors = {name + suffix: y for name, y in targets.items()}
                reader = _Matched(pairs=pairs, plan=self.plan)
                parts.append(reader.score({pooling: x}, examples._replace(factors=factors)))
            layer.features.pop(POSITION, None)
            if others:
                parts.append(self.score(layer.features, examples._replace(factors=others)))
            collapsed = all(part.rows[0]["collapsed"] for part in parts)
            rows = [row | {"collapsed": collapsed} for part in parts for row in part.rows]
            yield layer, Scores(rows, [outcome for x in parts for outcome in x.outcomes])


def _reader(model: Model, layers: Layers, images: PlantedRows) -> by_position.Reader:
    if images.plant.is_random:
        return by_position.energies(images.plant.shape)
    some = np.arange(min(CALIBRATION, len(images)))
    high, low = (images.with_value(some, x(images.values))[:] for x in (np.max, np.min))
    return by_position.weighted_tokens(model, layers, high, low)


def _readings(features: Pooled) -> Iterator[tuple[str, str, np.ndarray]]:
    """The ending of the targets' names, the pooling and the features."""
    name, pooled = by_position.pooled_embedding(features)
    both = np.hstack([pooled, features[POSITION]]) if POSITION in features else pooled
    yield "", name, both if name == UNPOOLED else pooled
    if POSITION in features and name != UNPOOLED:
        yield BY_POSITION, POSITION, both


class Pairs(NamedTuple):
    """Some examples, and what their values changed in their features."""

    rows: np.ndarray
    changes: np.ndarray
    is_linear: bool  # Whether the plant moves the features' mean, and not only their spread.

    def among(self, rows: np.ndarray) -> "Pairs":
        kept = np.isin(self.rows, rows)
        return self._replace(rows=self.rows[kept], changes=self.changes[kept])

    def weights(self, targets: np.ndarray) -> np.ndarray:
        """(targets, pairs), which give each target's slope when they multiply the changes."""
        own = targets[self.rows]
        return np.linalg.pinv(own - own.mean(0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Matched(ImageProbe):
    """Its factors are a plant's value, and perhaps then the size of that."""

    pairs: Pairs

    def score(self, features: Pooled, examples: ProbeSet) -> Scores:
        rows, outcomes = super().score(features, examples)
        (x,), targets = features.values(), np.column_stack(list(examples.factors.values()))
        limits = dict(zip(examples.factors, _limits(x, targets, self.pairs), strict=True))
        return Scores([row | limits[row["target"]] for row in rows], outcomes)

    def choose(self, features: Pooled, factors: Factors, fold: Fold) -> dict[str, Choice]:
        ((pooling, x),) = features.items()
        found = constant_guess(factors, fold)
        train, held = fold.tuning[0]
        if (pairs := self.pairs.among(train)).changes.any():
            targets = np.column_stack(list(factors.values()))
            signals = pairs.weights(targets) @ pairs.changes
            content = Content.of(x[train] - targets[train] @ signals, standardising(x, x[train])[1])
            asked, known = x[np.r_[held, fold.test]] - content.fit.centre, np.zeros(0)
            for (name, y), signal in zip(factors.items(), signals, strict=True):
                outputs = asked @ content.filters(signal)
                if len(known):  # A reader of the value also tells its size.
                    outputs = np.column_stack([outputs, np.abs(known)])
                known = _calibrated(outputs, y[held], y[train].mean())
                found[name] = Prediction(known[len(held) :])
        return {name: Choice(pooling, prediction) for name, prediction in found.items()}


def _calibrated(outputs: np.ndarray, y: np.ndarray, mean: float) -> np.ndarray:
    """The column of `outputs` that best gives `y` in its first rows, in the units of `y`."""
    outputs = outputs - outputs[: len(y)].mean(0)
    held, centred = outputs[: len(y)], y - y.mean()
    products = (centred @ held).clip(0)
    slopes = products / np.square(held).sum(0).clip(1e-300)
    best = np.argmax(slopes * products)
    explained = slopes[best] * products[best] / (centred @ centred or 1)
    # These few rows know the mean only as far as the outputs explain it.
    return slopes[best] * outputs[:, best] + explained * y.mean() + (1 - explained) * mean


def _limits(x: np.ndarray, targets: np.ndarray, pairs: Pairs) -> Iterator[dict[str, float]]:
    """For each target, the R² that unlimited rows could reach, and the rows that would settle it.

    That R² is var(y) dᵀΣ⁻¹d, for the signal d. Its estimate from pairs leaves out each pair's
    product with itself, which noise would inflate, and the `bound` adds two standard errors.
    """
    count = len(x)
    if not pairs.changes.any():
        yield from [{"bound": 0.0, "rows_needed": count}] * targets.shape[1]
        return
    unknown = {"bound": 1.0, "rows_needed": 2 * max(count, x.shape[1])}
    if not pairs.is_linear:
        yield from [{"bound": 1.0}] * targets.shape[1]
        return
    if count < _ROWS_PER_DIRECTION * x.shape[1]:
        yield from [unknown] * targets.shape[1]
        return
    fit = Content.of(x, standardising(x, x)[1]).fit
    floor = 1e-10 * fit.variances.max()
    white = (pairs.changes - pairs.changes.mean(0)) @ fit.axes / np.sqrt(fit.variances + floor)
    bound = 0.0  # Whatever tells the value tells its size too.
    for y, weights in zip(targets.T, pairs.weights(targets), strict=True):
        parts = y.std() * weights[:, None] * white
        signal, own = parts.sum(0), np.square(parts).sum(1)
        estimate = max(signal @ signal - own.sum(), 0)
        noise = parts.T @ parts if len(parts) > parts.shape[1] else parts @ parts.T
        variance = 2 * max(np.square(noise).sum() - own @ own, 0)
        margin = 2 * np.sqrt(variance + 4 * estimate * own.sum() / len(signal))
        more = max(2, margin / max(abs(LOST - estimate), LOST / 2))
        bound = max(bound, min(estimate + margin, 1))
        yield {"bound": bound, "rows_needed": round(count * more)}
