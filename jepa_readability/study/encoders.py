"""A trained encoder, from the folder of a run or from a file."""

import os
import re
from pathlib import Path

from jepa_readability.encoders.runs import encoder_weights
from jepa_readability.encoders.tokens import TokenFunction, frozen
from jepa_readability.encoders.torch_checkpoint import read_checkpoint
from jepa_readability.models import Encoder
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path
from jepa_readability.study.config import Keys, nest
from jepa_readability.study.defaults import implied
from jepa_readability.study.register import completed
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir


def open_run(path: Path) -> tuple[Keys, Encoder, RunFolder]:
    """The stored config, the encoder and the run in a folder `WORKDIR/settings/NAME/seedN`."""
    path = path.resolve()
    require(
        re.fullmatch(r"seed\d+", path.name) and path.is_dir() and path.match("settings/*/*"),
        f"{path} is not a run. Name a folder of the form WORKDIR/settings/NAME/seedN.",
    )
    config = Workdir.open(path.parents[2]).config(path.parent.name) or {}
    require("objective" in config, f"{path} holds no encoder of images. Name a run of `run`.")
    whole = completed(config, implied())
    stored = {k: tuple(v) if isinstance(v, list) else v for k, v in whole.items()}
    return stored, Encoder(**nest(stored).encoder), RunFolder(path)


def load_encoder(
    path: str | os.PathLike, *, step: int | None = None, copy: str = "default"
) -> TokenFunction:
    """A trained encoder, as a function from images (events, x, y, layer) to tokens.

    Args:
      path: a run's folder, `WORKDIR/settings/NAME/seedN`, or a released PyTorch checkpoint.
      step: a saved step; the latest by default.
      copy: `ema`, `online`, or `default` for the EMA copy where there is one.
    """
    source = local_path(path)
    if source.is_file():
        require(step is None, f"{source} holds one step only, so don't name one.")
        return read_checkpoint(source, copy, Encoder.heads).function
    _, encoder, run = open_run(source)
    return frozen(encoder, encoder_weights(run, step, copy)[0])
