"""The encoder in a run's folder or in a checkpoint file."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax

from jepa_readability.data.pixels import Scale
from jepa_readability.encoders.exported import SUFFIX, read_encoder, write_encoder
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
    return _completed(config), RunFolder(path)


def _completed(config: Keys) -> Keys:
    whole = completed(config, implied())
    return {key: tuple(v) if isinstance(v, list) else v for key, v in whole.items()}


class Saved(NamedTuple):
    """A trained encoder, before it is built."""

    config: Keys
    variables: dict
    step: int
    copy: str
    home: Path  # Where the source of a user's own encoder is kept.


def is_exported(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and path.is_file()


def read_saved(path: Path, step: int | None, copy: str) -> Saved:
    """From a run's folder, or from a file that `export_encoder` wrote."""
    if not is_exported(path):
        config, run = open_run(path)
        variables, copy = encoder_weights(run, step, copy)
        return Saved(
            config, variables, run.steps()[-1] if step is None else step, copy, run.path.parent
        )
    variables, about = read_encoder(path)
    require(step in (None, about["step"]), f"{path} holds only step {about['step']}.")
    require(copy in ("default", about["copy"]), f"{path} holds only the {about['copy']} copy.")
    config, home = _completed(about["config"]), path.parent
    if "encoder.module" in config:  # As a file, which can be read before it is trusted.
        config, home = config | {"encoder_source": "exported"}, Path(tempfile.mkdtemp())
        custom.kept_source("encoder", home, config).write_bytes(bytes.fromhex(about["source"]))
    return Saved(config, variables, about["step"], about["copy"], home)


def export_encoder(
    run: str | os.PathLike,
    out: str | os.PathLike,
    *,
    step: int | None = None,
    copy: str = "default",
) -> Path:
    """Writes a run's encoder and its config as one new file, and returns its path.

    Args:
      run: a run's folder, `WORKDIR/settings/NAME/seedN`.
      out: a `.safetensors` file, which must not exist.
      step: a saved step; the latest by default.
      copy: `ema`, `online`, or `default` for the EMA copy where there is one.

    Returns:
      The path of `out`.
    """
    path = local_path(out)
    require(
        path.suffix.lower() == SUFFIX, f"The file to write must end in {SUFFIX}, unlike {path}."
    )
    require(not path.exists(), f"{path} exists. Delete it, or name a new file.")
    saved = read_saved(local_path(run), step, copy)
    about = {"config": saved.config, "step": saved.step, "copy": saved.copy}
    if "encoder.module" in saved.config:
        about["source"] = custom.kept_source("encoder", saved.home, saved.config).read_bytes().hex()
    write_encoder(path, saved.variables, about)
    return path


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
      path: a run's folder, `WORKDIR/settings/NAME/seedN`, a file from `export_encoder`, or one of
        Kakati's PyTorch checkpoints.
      step: a saved step; the latest by default.
      copy: `ema`, `online`, or `default` for the EMA copy where there is one.
      trust_code: allows running the source of a user's own encoder, which the folder keeps.

    Returns:
      A function from NumPy images to NumPy tokens (images, tokens, width).
    """
    source = local_path(path)
    if source.is_file() and not is_exported(source):
        require(step is None, f"{source} holds one step only, so don't name one.")
        return read_checkpoint(source, copy, Encoder.heads).function
    saved = read_saved(source, step, copy)
    return stored_encoder(saved.config, saved.variables, saved.home, trust_code=trust_code)
