"""Probes that read the features of fixed examples, and so need no model."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.source import ProbeSet, Source
from jepa_readability.encoders.layers import Layer, Pooled
from jepa_readability.encoders.model import Layers, Model
from jepa_readability.probes.metrics import Prediction, Sampling
from jepa_readability.probes.protocol import Evaluator


class Outcome(NamedTuple):
    """One factor's predictions for the test rows that have a value of it."""

    target: str
    poolings: Sequence[str]  # By fold.
    places: np.ndarray  # Of those rows, among the examples.
    truth: np.ndarray
    prediction: Prediction
    sampling: Sampling
    uneven: bool


class Scores(NamedTuple):
    rows: list[dict]  # Of the table of results.
    outcomes: Sequence[Outcome] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureProbe(Evaluator):
    """A subclass defines `score`. A model's rows are then its features, scored.

    Attributes:
      events: the most examples to use, apart from a test split of your own.
    """

    events: int = 12_000

    @property
    def reads(self) -> str | None:
        """The pooling of the features that it takes, or None for tokens."""
        return None

    @abc.abstractmethod
    def score(self, features: Pooled, examples: ProbeSet) -> Scores: ...

    @abc.abstractmethod
    def constant(self, examples: ProbeSet) -> Scores:
        """Of a guess that sees no image."""

    def by_layer(
        self, model: Model, examples: ProbeSet, layers: Layers
    ) -> Iterator[tuple[Layer, Scores]]:
        encoded = model.layers(examples.inputs, layers, self.reads)
        for layer in tqdm(encoded, "probing", leave=False, delay=2):
            yield layer, self.score(layer.features, examples)

    def rows(self, model: Model, source: Source) -> list[dict]:
        examples = source.probe_set(self.events, self.plan)
        return self.score(model.pooled(examples.inputs, self.reads), examples).rows
