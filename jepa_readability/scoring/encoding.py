"""From encoders and a source of images to a `Result`: encode, and then score."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.dataset import FEWEST_IMAGES
from jepa_readability.data.exposure import unseen_division
from jepa_readability.data.plants import Plant, Planted, checked_plant, kind_of_plant
from jepa_readability.data.source import ImageSource, ProbeSet
from jepa_readability.data.stored import StoredImages
from jepa_readability.encoders.candidates import (
    RAW,
    Candidate,
    Conditions,
    Entrant,
    Pixels,
    TrainedFlax,
)
from jepa_readability.encoders.layers import Layer
from jepa_readability.encoders.model import Layers, Model
from jepa_readability.probes.ceiling import WITH_CEILING, Ceiling
from jepa_readability.probes.features import FeatureProbe, Outcome
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.planted import PlantedRidge
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.report.layers import TWIN
from jepa_readability.report.scores import CEILING
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import note, require, require_whole
from jepa_readability.runtime.options import option
from jepa_readability.scoring import sensitivity
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.scorecard import Scorecard, warn_of_sample

UNNAMED = ""  # The key of a lone encoder, whose setting is then its role.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How encoders are to be scored.

    Attributes:
      probe: it also says how many examples are used, and how the work is executed.
      layers: which of an encoder's layers are scored.
      plants: the images are scored once with each, from the faintest up.
      sweeps: whether to find the weakest readable stripes at each frequency, in place of scoring.
      seed: of untrained weights.
      pixels: the reference that keeps everything. With None, there are no references at all.
      inspect: gets each encoder's setting and model, the examples, and its deepest layer with the
        outcomes there.
    """

    probe: Evaluator
    layers: Layers = None
    plants: Sequence[Plant] = ()
    sweeps: bool = False
    seed: int = 1
    pixels: Pixels | None = None
    inspect: Callable[[str, Model, ProbeSet, Layer, Sequence[Outcome]], None] | None = None

    def __post_init__(self) -> None:
        require_whole(option("events"), self._events, FEWEST_IMAGES, 10**7)
        require(
            not self.sweeps or PlantedRidge.stands_for(self.probe),
            f"A sweep has a linear reader of its own. Leave out {option('probe')} and "
            f"{option('shots')}.",
        )
        if not isinstance(self.probe, FeatureProbe):
            require(
                self.layers is None,
                f"The {self.probe.title} probe is of the last layer. Leave out {option('layers')}.",
            )
        elif not isinstance(self.probe, ImageProbe):
            require(
                not self.plants,
                f"On showers the {self.probe.title} probe reads particles, and not the plant. Use "
                "ridge or knn.",
            )

    @property
    def _events(self) -> int:
        return getattr(self.probe, "events", FeatureProbe.events)

    def of(self, encoders: Mapping[str, Candidate], source: ImageSource) -> Result:
        """Scores each encoder, by name, on the same examples of `source`."""
        if self.sweeps:
            return self._sweep(encoders, source)
        source, crosses = _unseen(source, encoders.values())
        planted = [_planted(source, plant) for plant in self.plants]
        sources: Sequence[ImageSource] = planted or [source]
        devices.announce("float32")
        if isinstance(source, StoredImages) and isinstance(self.probe, FeatureProbe):
            used = len(source.probe_set(self._events, self.probe.plan).inputs)
            warn_of_sample(used, sum(map(len, source.data.splits)), "images")
        card = Scorecard(self.probe, audits=self.pixels is not None)
        own: list[str] = []
        for each in tqdm(sources, "amplitudes", leave=False, delay=2, disable=not planted):
            own = self._score_all(card, encoders, each, crosses)
        example = planted[-1].example(self._events, self.probe.plan) if planted else None
        return card.result(own, self.seed, example)

    def _sweep(self, encoders: Mapping[str, Candidate], source: ImageSource) -> Result:
        assert isinstance(self.probe, ImageProbe)
        devices.announce("float32")
        examples = source.probe_set(self._events, self.probe.plan)
        note(f"The sweep takes {examples.size:,} images. {option('events')} changes that.")
        std, own = np.array(source.pixel_scale.std, np.float32), []
        card = Scorecard(self.probe, audits=False)
        for setting, entrant, is_own in self._entrants(encoders, source):
            where = {"setting": setting, "copy": entrant.copy, "step": entrant.step}
            layers = None if entrant.role == RAW else self.layers
            rows = sensitivity.sweep(entrant.model, examples, std, layers, self.probe.pooling)
            where |= {"layer": 0} if entrant.role == RAW else {}
            card.add_rows(where, self.probe.complete(list(rows)))
            own += [setting] if is_own else []
        return card.result(own, self.seed)

    def _score_all(
        self, card: Scorecard, encoders: Mapping[str, Candidate], source: ImageSource, crosses: bool
    ) -> list[str]:
        """Returns the settings of the encoders themselves."""
        plant = source.plant.plant if isinstance(source, Planted) else None
        shared = {} if plant is None else {"amplitude": float(plant.amplitude)}
        examples = None
        if isinstance(self.probe, FeatureProbe):
            examples = source.probe_set(self.probe.events, self.probe.plan)
            require(examples.factors, "These images have no labels to probe.")
            examples = examples.crossed() if crosses and examples.objects is None else examples
        own: list[str] = []
        for setting, entrant, is_own in self._entrants(encoders, source):
            where = {"setting": setting, "copy": entrant.copy, "step": entrant.step, **shared}
            if examples is None:
                card.add_rows(where, self.probe.complete(self.probe.rows(entrant.model, source)))
            else:
                self._score(card, where, entrant, examples, is_own)
            if is_own:
                own.append(setting)
        if self.pixels and examples is not None:
            card.score_constant(shared, examples)
        if self.pixels and examples and plant and kind_of_plant(plant) in WITH_CEILING:
            rows = Ceiling().complete(Ceiling.of(plant, examples))
            card.add_rows({"setting": CEILING, **shared}, rows)
        return own

    def _entrants(
        self, encoders: Mapping[str, Candidate], source: ImageSource
    ) -> Iterator[tuple[str, Entrant, bool]]:
        """Each model after its setting, and with whether it is one of the encoders themselves."""
        has_references = self.pixels is not None
        all_layers = has_references or self.layers is not None
        planted = self.sweeps or bool(self.plants)
        conditions = Conditions(
            source, self.probe.plan, self._events, self.seed, all_layers, planted
        )
        for name, candidate in encoders.items():
            models = candidate.models(conditions)
            entrant = next(models)
            yield name or entrant.role, entrant, True
            for twin in models if has_references else ():
                yield name + TWIN if name else twin.role, twin, False
        if self.pixels and not any(isinstance(x, Pixels) for x in encoders.values()):
            yield RAW, next(self.pixels.models(conditions)), False

    def _score(
        self,
        card: Scorecard,
        where: dict[str, Any],
        entrant: Entrant,
        examples: ProbeSet,
        is_own: bool,
    ) -> None:
        assert isinstance(self.probe, FeatureProbe)
        model, is_pixels = entrant.model, entrant.role == RAW
        probe = PlantedRidge.in_place_of(self.probe) if self.plants else self.probe
        scored = probe.by_layer(model, examples, None if is_pixels else self.layers)
        for layer, scores in scored:
            card.add(where | {"layer": 0 if is_pixels else layer.number}, layer, scores, examples)
        if is_own and self.inspect:
            self.inspect(where["setting"], model, examples, layer, scores.outcomes)


def _unseen(source: ImageSource, encoders: Collection[Candidate]) -> tuple[ImageSource, bool]:
    """The source with test rows that no encoder was trained on, and whether every row is such."""
    if not isinstance(source, StoredImages):
        # A simulator's examples are all new, but a run's encoder should score as in its study.
        return source, not any(isinstance(x, TrainedFlax) for x in encoders)
    division = unseen_division(
        source.data, [x.exposure for x in encoders if x.exposure is not None]
    )
    if division is None:
        return source, not source.data.division.own_test
    return dataclasses.replace(source, division=division), False


def _planted(source: ImageSource, plant: Plant) -> Planted:
    checked = checked_plant(plant, source.pixel_scale, source.image_shape)
    return Planted(source, checked, source.scale.sized(checked.shape[-1]))
