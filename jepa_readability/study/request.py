"""What a caller asks of `probe`, so that each choice either applies or is refused."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jepa_readability.data.source import MAX_SEED
from jepa_readability.data.stored import StoredImages
from jepa_readability.encoders import hub
from jepa_readability.encoders.model import Layers, Model, frozen
from jepa_readability.encoders.saved import SIZES, SavedEncoder, is_checkpoint
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.config import Keys, coerce, flatten, refuse_unused, section
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.user_code import is_custom
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.presets import REFERENCES

ENCODERS = {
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
_PROBES_OBEY = ("plan.deterministic", "plan.kernels", "plan.render_chunk", "plan.renderer")


def kind_of(encoder: object) -> str:
    """One of `ENCODERS`."""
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
    return "checkpoint" if is_checkpoint(path) else "run"


@dataclasses.dataclass(kw_only=True)
class Request:
    """The arguments of `probe`. Whatever reads a config key says so with `use` or `agree`.

    Attributes:
      setting_class: of the data's kind.
      compared: whether the encoder is to stand beside its references, layer by layer.
      chosen: the caller's config keys.
      unused: those of them that nothing has taken up yet, each with the flag that set it.
      fixed: keys that follow from the other arguments.
    """

    kind: str
    encoder: Any
    probe: str
    setting_class: type[FactorSetting]
    compared: bool
    preset: str | None
    events_file: Any
    layers: Layers
    seed: int | None
    checkpoint: int | None
    copy: str
    drop_tokens: int
    image_size: int | None
    trust_code: bool
    pictures: Path | None = None
    save: Path | None = None
    adapted: tuple = ()
    repeat: bool = False  # Whether the same images have just been probed, under another plant.
    default_preset: str = "paper"
    chosen: Keys = dataclasses.field(default_factory=dict)
    unused: dict[str, str] = dataclasses.field(default_factory=dict)
    fixed: Keys = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        """Refuses a flag that is for another kind of encoder."""
        twinned = ["run", "checkpoint", *PYTORCH]
        for flag, given, kinds in (
            ("seed", self.seed is not None, ["untrained", *(twinned if self.compared else [])]),
            ("checkpoint", self.checkpoint is not None, ["run"]),
            ("copy", self.copy != "default", ["run", "checkpoint"]),
            ("drop_tokens", self.drop_tokens, ["function", "tokens", "embeddings", "module"]),
            ("layers", self.layers is not None, ["untrained", *twinned, "function"]),
            ("image_size", self.image_size is not None, PYTORCH),
            ("trust_code", self.trust_code, ["run"]),
        ):
            takers = " or ".join(ENCODERS[name] for name in kinds)
            require(
                not given or self.kind in kinds,
                f"--{flag} is for {takers}, not for {ENCODERS[self.kind]}. Leave it out.",
            )
        require_range("drop_tokens", self.drop_tokens, 0, 1024)
        require_range("The seed", self.seed or 0, 0, MAX_SEED)
        if self.image_size is not None:
            require_range("--image_size", self.image_size, 4, 2048)

    def choose(self, overrides: Mapping[str, Any], flags: Mapping[str, tuple[str, Any]]) -> None:
        """`flags` gives each shorthand's key and its value, which is None if it was left out."""
        self.chosen = flatten(overrides)
        self.unused = {key: f"--config.{key}" for key in self.chosen}
        for flag, (key, value) in flags.items():
            if value is not None:
                same = self._typed(key, self.chosen.get(key, value)) == self._typed(key, value)
                require(same, f"--{flag} and --config.{key} disagree. Give only one of them.")
                self.chosen[key], self.unused[key] = value, f"--{flag}"
        require("encoder.module" not in self.chosen, "Name the encoder with --encoder.")

    def _typed(self, key: str, value: Any) -> Any:
        return coerce(key, value, self.setting_class.defaults().get(key, 0))

    def resolve(self) -> Keys:
        """The config so far. A preset gives only its world and its encoder."""
        cls = self.setting_class
        own = {k: v for k, v in cls.defaults().items() if k.startswith("probe.")} | self.fixed
        preset = self.default_preset if self.preset is None else self.preset
        return cls.resolve(preset, own, self.chosen) | {"objective": "untrained"}

    def use(self, *keys: str) -> None:
        for key in keys:
            self.unused.pop(key, None)

    def agree(self, values: Keys, source: str, remedy: str = "Leave it out.") -> None:
        """A choice may repeat one of the `values` that `source` brings, but can't change it."""
        for key in filter(values.__contains__, list(self.unused)):
            fault = f"{self.unused.pop(key)} can't change {source}"
            _require_same(key, self._typed(key, self.chosen[key]), values[key], fault, remedy)

    def agree_with_preset(self, values: Keys, source: str) -> None:
        """Likewise for the preset, where `source` leaves it nothing to decide."""
        config, fault = self.resolve(), f"--preset={self.preset} can't change {source}"
        for key in values if self.preset else ():
            _require_same(key, config.get(key), values[key], fault, "Leave it out.")

    def evaluator(self, setting: FactorSetting) -> Evaluator:
        """The probe, once every other choice has been taken up."""
        evaluator = setting.evaluator(self.probe)
        self.use(*(f"probe.{k}" for k in evaluator.config if (self.kind, k) != ("raw", "pooling")))
        if self.kind != "embeddings":
            self.use(*_PROBES_OBEY)
        if self.kind == "untrained":
            self.use(*(f"encoder.{size}" for size in SIZES))
        if self.kind == "raw" and not self.compared:
            self.use("encoder.patch")
        refuse_unused(self.unused.values(), f"the {self.probe} probe of {ENCODERS[self.kind]} here")
        return evaluator

    @functools.cached_property
    def saved(self) -> SavedEncoder | None:
        if self.kind not in ("run", "checkpoint"):
            return None
        # Weights don't show their number of heads, and a preset's is that of another encoder.
        heads = self.chosen.get("encoder.heads")
        heads = None if heads is None else self._typed("encoder.heads", heads)
        saved = SavedEncoder.read(
            path := local_path(self.encoder), self.checkpoint, self.copy, heads
        )
        self.agree(flatten(section(saved.config, "encoder"), "encoder."), str(path))
        require(
            not self.trust_code or is_custom(saved.config.get("encoder.module")),
            f"--trust_code has no effect, since {path} has the built-in encoder. Leave it out.",
        )
        return saved

    def models(self, setting: FactorSetting) -> Iterator[tuple[str, Model]]:
        """The encoder, and then the same architecture with new weights. Each is built in turn."""
        seed = 1 if self.seed is None else self.seed
        if self.kind in REFERENCES:
            yield self.kind, setting.reference(self.kind, seed, self.compared)
        elif self.kind == "function":
            yield "trained", Model.of(self.encoder, self.drop_tokens, self.layers is not None)
        elif saved := self.saved:
            module = saved.module(self.trust_code)
            freeze = functools.partial(frozen, module, plan=setting.plan, all_layers=self.compared)
            yield "trained", freeze(saved.variables).after(saved.prepare)
            variables = setting.untrained_variables(module, seed, saved.prepare)
            yield "untrained", freeze(variables).after(saved.prepare)
        else:
            require(
                setting.image_shape == setting.clean_shape,
                "This plant adds channels, which a pretrained model has no weights for. Plant "
                "pattern or texture.",
            )
            hub.need("torch", "A Hugging Face model")
            from jepa_readability.encoders.torch_modules import adapt

            source = str(self.encoder).removeprefix(_HUB) if self.kind == "hub" else self.encoder
            clean = setting.clean_source
            some = clean.probe_set(120, setting.plan).inputs[:64]
            if not self.adapted:  # Once for all of a plant's amplitudes.
                model = adapt(source, self.drop_tokens)
                # A crop would cut off what a simulator has put at a known place.
                span, crops = setting.pixel_range(), isinstance(clean, StoredImages)
                self.adapted = model, model.preprocessing_for(some, span, self.image_size, crops)
            model, preprocessing = self.adapted
            yield "trained", model.model(preprocessing)
            yield "untrained", model.twin(seed, some, preprocessing).model(preprocessing)


def _require_same(key: str, chosen: Any, value: Any, fault: str, remedy: str) -> None:
    # A file may hold a number in float32.
    close = isinstance(chosen, float) and math.isclose(chosen, value, rel_tol=1e-6)
    shown = ",".join(map(str, value)) if isinstance(value, tuple) else value
    require(close or chosen == value, f"{fault}, where {key} is {shown}. {remedy}")
