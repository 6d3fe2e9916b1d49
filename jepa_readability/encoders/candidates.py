"""Each kind of encoder that can be probed, and the models that it gives: itself and its twin."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from jepa_readability.data.exposure import Exposure
from jepa_readability.data.source import ImageSource
from jepa_readability.encoders import hub
from jepa_readability.encoders.flax_modules import FlaxEncoder, raw_model, untrained_encoder
from jepa_readability.encoders.model import Model
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option
from jepa_readability.runtime.plan import Plan

TRAINED, UNTRAINED, RAW = "trained", "untrained", "raw"


class Conditions(NamedTuple):
    """What the models are built for."""

    source: ImageSource
    plan: Plan
    events: int  # The size of the probe set.
    seed: int  # Of new weights.
    all_layers: bool  # Whether a model must give every layer that it can.
    planted: bool = False  # Whether images with a plant are compared with those without.


class Entrant(NamedTuple):
    """One model to probe."""

    role: str  # `TRAINED`, `UNTRAINED` or `RAW`.
    model: Model
    copy: str = "none"
    step: int | None = 0


class Candidate(abc.ABC):
    @property
    def exposure(self) -> Exposure | None:
        """To stored images in training, which must then not test it."""
        return None

    @abc.abstractmethod
    def models(self, conditions: Conditions) -> Iterator[Entrant]:
        """The encoder, and then any twin with new weights. Each is built when it is needed."""


@dataclasses.dataclass(frozen=True)
class Pixels(Candidate):
    """The images themselves, whose tokens are patches of this side."""

    patch: int

    def models(self, conditions: Conditions) -> Iterator[Entrant]:
        yield Entrant(RAW, raw_model(self.patch))


@dataclasses.dataclass(frozen=True)
class Function(Candidate):
    """Any function of NumPy images. If `listed`, it may return a list of layers."""

    function: Callable
    drop_tokens: int = 0
    listed: bool = False

    def models(self, conditions: Conditions) -> Iterator[Entrant]:
        model = Model.of(self.function, self.drop_tokens, self.listed)
        clean = conditions.source.clean
        if conditions.planted and clean.image_shape == conditions.source.image_shape:
            examples = clean.probe_set(conditions.events, conditions.plan)
            _require_same_on_floats(model, np.asarray(examples.inputs[:16]))
        yield Entrant(TRAINED, model, step=None)


def _require_same_on_floats(model: Model, images: np.ndarray) -> None:
    """A plant makes whole levels floats, which a function may take to be in other units."""
    if images.dtype.kind == "f":
        return
    first, again, of_floats = (
        model(x).astype(float) for x in (images, images, images.astype(np.float32))
    )
    own_noise = np.linalg.norm(again - first)
    require(
        not np.linalg.norm(of_floats - first) > 3 * own_noise + 0.01 * np.linalg.norm(first),
        f"Planted images are float32, in the units of your {images.dtype} ones, and the encoder "
        "treats the two types differently. Make it scale both alike, or give it floats.",
    )


@dataclasses.dataclass(frozen=True)
class UntrainedFlax(Candidate):
    """A module with new weights. Without `prepare`, it sees standardised images."""

    module: nn.Module
    prepare: Callable | None = None

    def models(self, conditions: Conditions) -> Iterator[Entrant]:
        source, plan, events, seed, all_layers, _ = conditions
        prepare = self.prepare or source.scale.__call__
        encoder = untrained_encoder(self.module, prepare, seed, source, events, plan)
        yield Entrant(UNTRAINED, encoder.model(plan, all_layers))


@dataclasses.dataclass(frozen=True)
class TrainedFlax(Candidate):
    encoder: FlaxEncoder

    @property
    def exposure(self) -> Exposure | None:
        return self.encoder.exposure

    def models(self, conditions: Conditions) -> Iterator[Entrant]:
        encoder, shape = self.encoder, conditions.source.image_shape
        require(
            encoder.image_shape in ((), shape),
            f"This encoder is for images of {encoder.image_shape}, not {shape}. Give it the "
            f"{option('data')} that it was trained on, at that size.",
        )
        if encoder.scale is not None:
            examples = conditions.source.clean.probe_set(conditions.events, conditions.plan)
            encoder.require_units(examples.inputs[:256])
        model = encoder.model(conditions.plan, conditions.all_layers)
        yield Entrant(TRAINED, model, encoder.copy, encoder.step)
        yield from UntrainedFlax(encoder.module, encoder.prepare).models(conditions)


@dataclasses.dataclass(frozen=True)
class Torch(Candidate):
    """A PyTorch module, or the name of a model on the Hugging Face hub or on disk."""

    module_or_name: Any
    drop_tokens: int = 0
    image_size: int | None = None

    @functools.cached_property
    def _adapted(self) -> Any:
        hub.need("torch", "A Hugging Face model")
        from jepa_readability.encoders.torch_modules import adapt

        return adapt(self.module_or_name, self.drop_tokens)

    def models(self, conditions: Conditions) -> Iterator[Entrant]:
        source, plan, events, seed, _, planted = conditions
        clean = source.clean
        require(
            source.image_shape == clean.image_shape,
            "This plant adds channels, which a pretrained model has no weights for. Plant "
            "pattern or texture.",
        )
        model = self._adapted
        some = clean.probe_set(events, plan).inputs[:64]
        span = clean.pixel_range(plan)
        preprocessing = model.preprocessing_for(some, span, self.image_size, clean.croppable)
        preprocessing = dataclasses.replace(preprocessing, unrounded=planted)
        yield Entrant(TRAINED, model.model(preprocessing), step=None)
        yield Entrant(UNTRAINED, model.twin(seed, some, preprocessing).model(preprocessing))
