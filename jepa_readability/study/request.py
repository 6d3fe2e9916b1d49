"""Loading each kind of encoder for `probe`, and the choices that each one uses."""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jepa_readability.data.simulated import CheckedSimulator
from jepa_readability.data.source import MAX_SEED
from jepa_readability.data.stored import Dataset
from jepa_readability.encoders import hub
from jepa_readability.encoders.layers import Network, Selection, frozen_layers
from jepa_readability.encoders.tokens import TokenFunction, frozen
from jepa_readability.encoders.torch_checkpoint import read_checkpoint
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import untrained
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.files import local_path
from jepa_readability.study.choices import Choices, partial_setting
from jepa_readability.study.encoders import image_shape, is_exported, read_saved, stored_encoder
from jepa_readability.study.images import fitted
from jepa_readability.study.presets import REFERENCES

KINDS = {
    "untrained": "the untrained encoder",
    "raw": "raw patches",
    "run": "a run",
    "checkpoint": "a checkpoint file",
    "function": "your own function",
    "tokens": "saved tokens",
    "embeddings": "saved embeddings",
    "module": "a PyTorch module",
    "hub": "a Hugging Face model",
}
PYTORCH = ("module", "hub")
_HUB = "hf:"
_SIZES = ("patch", "width", "depth", "heads", "mlp_ratio")
_NO_COPY = "none"  # As in `results.csv`.

Data = Dataset | CheckedSimulator


def kind_of(encoder: object) -> str:
    """One of `KINDS`."""
    if not isinstance(encoder, str | os.PathLike):
        require(
            callable(encoder),
            f"The encoder must be a name, a path or a function, not {type(encoder).__name__}.",
        )
        torch = sys.modules.get("torch")
        return "module" if torch and isinstance(encoder, torch.nn.Module) else "function"
    if encoder in REFERENCES:
        return str(encoder)
    if str(encoder).startswith(_HUB):
        return "hub"
    path = local_path(encoder)
    require(
        path.exists(),
        f"{path} doesn't exist. Name untrained, raw, a run, a checkpoint or {_HUB}NAME.",
    )
    pretrained = (path / "config.json").is_file() and any(path.glob("*.safetensors"))
    require(not pretrained, f"{path} is not a run. For a pretrained model, write {_HUB}{path}.")
    return "checkpoint" if path.is_file() and not is_exported(path) else "run"


class Loaded(NamedTuple):
    """An encoder, and how to make the same architecture with new weights."""

    network: Network
    twin: Callable[[], Network] | None = None
    copy: str = _NO_COPY


@dataclasses.dataclass(frozen=True)
class Request:
    """An encoder, and the flags of `probe` that say how to load it.

    Attributes:
      compared: whether it is to stand beside its references, layer by layer.
    """

    kind: str
    encoder: Any
    compared: bool
    layers: Selection
    seed: int | None
    checkpoint: int | None
    copy: str
    drop_tokens: int
    image_size: int | None
    trust_code: bool

    def __post_init__(self) -> None:
        """Refuses a flag that is for another kind of encoder."""
        twinned = ["run", "checkpoint", *PYTORCH]
        for flag, given, kinds in (
            ("seed", self.seed is not None, ["untrained", *twinned * self.compared]),
            ("checkpoint", self.checkpoint is not None, ["run"]),
            ("copy", self.copy != "default", ["run", "checkpoint"]),
            ("drop_tokens", self.drop_tokens, ["function", "tokens", "embeddings", "module"]),
            ("layers", self.layers is not None, ["untrained", *twinned, "function"]),
            ("image_size", self.image_size is not None, PYTORCH),
            ("trust_code", self.trust_code, ["run"]),
        ):
            takers = " or ".join(KINDS[name] for name in kinds)
            require(
                not given or self.kind in kinds,
                f"--{flag} is for {takers}, not for {KINDS[self.kind]}. Leave it out.",
            )
        require_range("drop_tokens", self.drop_tokens, 0, 1024)
        require_range("The seed", self._seed, 0, MAX_SEED)
        if self.image_size is not None:
            require_range("--image_size", self.image_size, 4, 2048)

    @property
    def _seed(self) -> int:
        return 1 if self.seed is None else self.seed

    @property
    def _freeze(self) -> Callable:
        return frozen_layers if self.compared else frozen

    def load(self, choices: Choices, data: Data | None) -> Loaded:
        """Any but a PyTorch model. Without `data`, a run also puts its world in `choices`."""
        if self.kind == "run":
            return self._run(choices, data)
        if self.kind == "checkpoint":
            return self._checkpoint(choices, data)
        if self.kind == "function":
            return Loaded(Network.of(self.encoder, self.drop_tokens, self.layers is not None))
        return Loaded(Network.of(self._reference(choices, data), listed=True))

    def load_pytorch(self, span: tuple[float, float], example: np.ndarray) -> Loaded:
        """For images like `example`, whose least and greatest pixel are `span`."""
        hub.need("torch", "A Hugging Face model")
        from jepa_readability.encoders.torch_inputs import black_and_white
        from jepa_readability.encoders.torch_modules import TorchModel, adapt

        source = str(self.encoder).removeprefix(_HUB) if self.kind == "hub" else self.encoder
        model = adapt(source, self.drop_tokens)
        inputs = model.inputs()
        # A plain module says nothing of its units, so floats are taken to be in them already.
        if type(model) is not TorchModel or example.dtype == np.uint8:
            inputs = dataclasses.replace(inputs, span=black_and_white(span))
        if self.image_size:
            inputs = dataclasses.replace(inputs, size=(self.image_size,) * 2)
        print(inputs.describe(example.shape), file=sys.stderr)
        return Loaded(model.network(inputs), lambda: model.twin(self._seed).network(inputs))

    def _reference(self, choices: Choices, data: Data | None) -> TokenFunction:
        if self.kind == "raw" and self.compared:
            return np.asarray  # Every comparison has the pixels.
        keys = [f"encoder.{size}" for size in (["patch"] if self.kind == "raw" else _SIZES)]
        if data is None:
            choices.use(*keys)
            setting = partial_setting(
                choices.config, *keys, "world.cells", "world.layers", "plan.", objective=self.kind
            )
            setting.check_grid()
            if self.kind == "raw":
                return setting.reference(self._seed).function
            sizes = {key: choices.config[key] for key in (*keys, "world.cells", "world.layers")}
        else:
            require(self.kind != "raw", "Movement is of tokens. For pixels, use ridge or knn.")
            suited = fitted(choices.config, choices.pending)
            choices.use(*keys)
            sizes = {key: suited.get(key, choices.config[key]) for key in keys}
            sizes |= {key: suited[key] for key in ("data.mean", "data.std")}
            sizes["data.shape"] = data.image_shape
        return stored_encoder(sizes, self._seed, Path(), choices.plan(), freeze=self._freeze)

    def _run(self, choices: Choices, data: Data | None) -> Loaded:
        path = local_path(self.encoder)
        stored, variables, _, copy, home = read_saved(path, self.checkpoint, self.copy)
        world, sizes = (
            {key: value for key, value in stored.items() if key.startswith(prefix)}
            for prefix in ("world.", "encoder.")
        )
        if data is None:
            require(
                "data.shape" not in stored, f"{path} was not trained on showers. Name its --data."
            )
            remedy = "For another world, `simulate` it and give --events_file."
            choices.agree(world, "the run", remedy)
            choices.agree_with_preset(world | sizes, "the run")
            choices.config |= world
        else:
            shape = image_shape(stored)
            require(
                shape == data.image_shape,
                f"{path} is for images of {shape}, not {data.image_shape}. Name its own --data.",
            )
        choices.agree(sizes, "the run")
        require(
            not self.trust_code or "encoder.module" in stored,
            f"--trust_code has no effect, since {path} has the built-in encoder. Leave it out.",
        )
        options = home, choices.plan(), self.trust_code, self._freeze

        def network(weights: dict | int) -> Network:
            return Network.of(stored_encoder(stored, weights, *options), listed=True)

        return Loaded(network(variables), lambda: network(self._seed), copy)

    def _checkpoint(self, choices: Choices, data: Data | None) -> Loaded:
        path, plan = local_path(self.encoder), choices.plan()
        # Weights don't show their number of heads, and a preset's is that of another encoder.
        chosen = "encoder.heads" in choices.pending
        heads = choices.config["encoder.heads"] if chosen else Encoder.heads
        released = read_checkpoint(path, self.copy, heads, plan, self._freeze)
        sizes = {f"encoder.{size}": getattr(released.encoder, size) for size in _SIZES}
        choices.agree(sizes, str(path))
        sizes |= {key: choices.config[key] for key in ("world.cells", "world.layers")}

        def twin() -> Network:
            shape = data.image_shape if data else image_shape(sizes)
            variables = untrained(released.encoder, jax.random.key(self._seed), shape)
            return Network.of(frozen_layers(released.encoder, variables, plan), listed=True)

        return Loaded(Network.of(released.function, listed=True), twin, released.copy)
