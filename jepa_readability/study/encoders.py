"""Loading each kind of encoder, for `load_encoder` and `probe`, and the choices that it uses."""

import os
import re
from pathlib import Path
from typing import Any

from jepa_readability.data.pixels import Scale
from jepa_readability.data.source import MAX_SEED
from jepa_readability.encoders.runs import encoder_weights
from jepa_readability.encoders.tokens import TokenFunction, frozen
from jepa_readability.encoders.torch_checkpoint import read_checkpoint
from jepa_readability.models import Encoder
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.plan import Plan
from jepa_readability.study import custom
from jepa_readability.study.choices import Choices, partial_setting
from jepa_readability.study.config import Keys, nest
from jepa_readability.study.defaults import implied
from jepa_readability.study.images import standardised
from jepa_readability.study.presets import REFERENCES
from jepa_readability.study.register import completed
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir

KINDS = {
    "untrained": "the untrained encoder",
    "raw": "raw patches",
    "run": "a run",
    "checkpoint": "a checkpoint file",
    "function": "your own function",
    "tokens": "saved tokens",
}
_SIZES = ("patch", "width", "depth", "heads", "mlp_ratio")
_NO_COPY = "none"  # As in `results.csv`.


def open_run(path: Path) -> tuple[Keys, RunFolder]:
    """The stored config and the run in a folder `WORKDIR/settings/NAME/seedN`."""
    path = path.resolve()
    require(
        re.fullmatch(r"seed\d+", path.name) and path.is_dir() and path.match("settings/*/*"),
        f"{path} is not a run. Name a folder of the form WORKDIR/settings/NAME/seedN.",
    )
    config = Workdir.open(path.parents[2]).config(path.parent.name) or {}
    require("objective" in config, f"{path} holds no encoder of images. Name a run of `run`.")
    whole = config if "encoder.module" in config else completed(config, implied())
    return {k: tuple(v) if isinstance(v, list) else v for k, v in whole.items()}, RunFolder(path)


def stored_encoder(
    stored: Keys, variables: dict, home: Path, plan: Plan | None = None, trust_code: bool = False
) -> TokenFunction:
    """The encoder that a stored config describes. `home` is the folder of its setting."""
    config = nest(stored)
    if "module" in config.encoder:
        file = custom.kept_source("encoder", home, stored)
        require(trust_code, f"This encoder is defined by {file}. To run that, pass --trust_code.")
        shape = stored.get("data.shape") or (
            config.world.cells,
            config.world.cells,
            config.world.layers,
        )
        name = f"{file}:{config.encoder.module.rpartition(':')[2]}"
        function = frozen(custom.build_encoder(name, config.encoder, shape), variables, plan)
    else:
        function = frozen(Encoder(**config.encoder), variables, plan)
    if "data" not in config:
        return function
    return standardised(function, Scale(config.data.mean, config.data.std), config.data.shape)


def load_encoder(
    path: str | os.PathLike,
    *,
    step: int | None = None,
    copy: str = "default",
    trust_code: bool = False,
) -> TokenFunction:
    """A trained encoder, as a function from images (images, height, width, channels) to tokens.

    It takes images in the units that it was trained on, and scales them as training did.

    Args:
      path: a run's folder, `WORKDIR/settings/NAME/seedN`, or a released PyTorch checkpoint.
      step: a saved step; the latest by default.
      copy: `ema`, `online`, or `default` for the EMA copy where there is one.
      trust_code: allows running the source of a user's own encoder, which the folder keeps.
    """
    source = local_path(path)
    if source.is_file():
        require(step is None, f"{source} holds one step only, so don't name one.")
        return read_checkpoint(source, copy, Encoder.heads).function
    stored, run = open_run(source)
    variables, _ = encoder_weights(run, step, copy)
    return stored_encoder(stored, variables, run.path.parent, trust_code=trust_code)


def kind_of(encoder: object) -> str:
    """One of `KINDS`. None stands for saved tokens."""
    if encoder is None:
        return "tokens"
    if not isinstance(encoder, str | os.PathLike):
        require(
            callable(encoder),
            f"The encoder must be a name, a path or a function, not {type(encoder).__name__}.",
        )
        return "function"
    if encoder in REFERENCES:
        return str(encoder)
    path = local_path(encoder)
    require(path.exists(), f"{path} doesn't exist. Name untrained, raw, a run or a checkpoint.")
    return "checkpoint" if path.is_file() else "run"


def check_flags(
    kind: str, *, seed: int | None, checkpoint: int | None, copy: str, drop_tokens: int
) -> None:
    """Refuses a flag that is for another kind of encoder."""
    for flag, given, kinds in (
        ("seed", seed is not None, ["untrained"]),
        ("checkpoint", checkpoint is not None, ["run"]),
        ("copy", copy != "default", ["run", "checkpoint"]),
        ("drop_tokens", drop_tokens != 0, ["function", "tokens"]),
    ):
        takers = " or ".join(KINDS[name] for name in kinds)
        require(
            not given or kind in kinds,
            f"--{flag} is for {takers}, not for {KINDS[kind]}. Leave it out.",
        )


def load(
    kind: str,
    encoder: Any,
    choices: Choices,
    *,
    seed: int | None,
    checkpoint: int | None,
    copy: str,
) -> tuple[TokenFunction, str]:
    """The encoder as a function, and which copy it is. A run also puts its world in `choices`."""
    if kind == "run":
        return _run(local_path(encoder), choices, checkpoint, copy)
    if kind == "checkpoint":
        return _checkpoint(local_path(encoder), choices, copy)
    if kind in REFERENCES:
        return _reference(kind, choices, 1 if seed is None else seed), _NO_COPY
    return encoder, _NO_COPY


def _reference(kind: str, choices: Choices, seed: int) -> TokenFunction:
    require_range("The seed", seed, 0, MAX_SEED)
    keys = [f"encoder.{size}" for size in (_SIZES if kind == "untrained" else ["patch"])]
    choices.use(*keys)
    setting = partial_setting(
        choices.config, *keys, "world.cells", "world.layers", "plan.", objective=kind
    )
    setting.check_grid()
    return setting.reference(seed).function


def _run(path: Path, choices: Choices, step: int | None, copy: str) -> tuple[TokenFunction, str]:
    stored, run = open_run(path)
    require("data.shape" not in stored, f"{path} was not trained on showers. Name its --data.")
    world, sizes = (
        {key: value for key, value in stored.items() if key.startswith(prefix)}
        for prefix in ("world.", "encoder.")
    )
    choices.agree(world, "the run", "For another world, `simulate` it and give --events_file.")
    choices.agree(sizes, "the run")
    choices.agree_with_preset(world | sizes, "the run")
    choices.config |= world
    variables, copy = encoder_weights(run, step, copy)
    return stored_encoder(stored, variables, run.path.parent, choices.plan()), copy


def _checkpoint(path: Path, choices: Choices, copy: str) -> tuple[TokenFunction, str]:
    # Weights don't show their number of heads, and a preset's is that of another encoder.
    heads = choices.config["encoder.heads"] if "encoder.heads" in choices.pending else Encoder.heads
    released = read_checkpoint(path, copy, heads, choices.plan())
    sizes = {f"encoder.{size}": getattr(released.encoder, size) for size in _SIZES}
    choices.agree(sizes, str(path))
    return released.function, released.copy
