"""The encoder in a run's folder or in a checkpoint file."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax

from jepa_readability.data.pixels import Scale
from jepa_readability.encoders.runs import encoder_weights
from jepa_readability.encoders.tokens import TokenFunction, frozen
from jepa_readability.encoders.torch_checkpoint import read_checkpoint
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import untrained
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.plan import Plan
from jepa_readability.study import custom
from jepa_readability.study.config import Keys, nest
from jepa_readability.study.defaults import implied
from jepa_readability.study.images import standardised
from jepa_readability.study.register import completed
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir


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
    stored: Keys,
    variables: dict | int,
    home: Path,
    plan: Plan | None = None,
    trust_code: bool = False,
    freeze: Callable = frozen,
) -> TokenFunction:
    """The encoder that a stored config describes, with these variables or new ones from a seed.

    `home` is the folder of its setting.
    """
    config, shape = nest(stored), image_shape(stored)
    encoder: nn.Module
    if "module" in config.encoder:
        file = custom.kept_source("encoder", home, stored)
        require(trust_code, f"This encoder is defined by {file}. To run that, pass --trust_code.")
        name = f"{file}:{config.encoder.module.rpartition(':')[2]}"
        encoder = custom.build_encoder(name, config.encoder, shape)
    else:
        encoder = Encoder(**config.encoder)
    if isinstance(variables, int):
        variables = untrained(encoder, jax.random.key(variables), shape)
    function = freeze(encoder, variables, plan)
    if "data" not in config:
        return function
    return standardised(function, Scale(config.data.mean, config.data.std), config.data.shape)


def image_shape(keys: Keys) -> tuple[int, ...]:
    return keys.get("data.shape") or tuple(keys[f"world.{k}"] for k in ("cells", "cells", "layers"))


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
