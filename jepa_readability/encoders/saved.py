"""Trained encoders on disk: in a run's folder, or exported as one file with a checksum."""

import base64
import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jepa_readability.data.exposure import Exposure
from jepa_readability.data.pixels import Scale
from jepa_readability.encoders.flax_modules import FlaxEncoder, unchanged
from jepa_readability.encoders.torch_checkpoint import read_checkpoint
from jepa_readability.models import Encoder
from jepa_readability.models.adapter import BUILT_IN, own_encoder
from jepa_readability.objectives.protocol import TARGET_STATS
from jepa_readability.runtime.config import Keys, section
from jepa_readability.runtime.errors import InputError, require, require_choice
from jepa_readability.runtime.files import local_path, write_bytes
from jepa_readability.runtime.options import option
from jepa_readability.runtime.user_code import is_custom, kept_source
from jepa_readability.training import migrate
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.workdir import Workdir

COPIES = ("default", "ema", "online")
FORMAT = 1
SUFFIX = ".safetensors"
SIZES = ("patch", "width", "depth", "heads", "mlp_ratio")
_ENTRY = "jepa_readability"


class SavedEncoder(NamedTuple):
    """A trained encoder, before it is built.

    Attributes:
      config: its setting's. A PyTorch checkpoint has only the `encoder.*` keys, and no `step`.
      origin: the file that keeps the `source` of a user's own encoder.
      prepare: checks images, and scales them as training did.
      trained_on: the hashes of its stored training images, if its run recorded them.
    """

    config: Keys
    variables: dict
    copy: str
    step: int | None = None
    origin: Path = Path()
    source: bytes = b""
    prepare: Callable = unchanged
    trained_on: np.ndarray | None = None

    @classmethod
    def read(
        cls, path: Path, step: int | None, copy: str, heads: int | None = None
    ) -> "SavedEncoder":
        """From a run's folder, an exported file, or a PyTorch checkpoint with this many heads."""
        if is_checkpoint(path):
            require(step is None, f"{path} holds one step only, so don't name one.")
            encoder, variables, copy, check = read_checkpoint(path, copy, heads)
            sizes = {f"encoder.{size}": getattr(encoder, size) for size in SIZES}
            return cls(sizes, variables, copy, prepare=check)
        saved = _read_exported(path, step, copy) if path.is_file() else _read_run(path, step, copy)
        kind = "images" if "data.shape" in saved.config else "showers"
        whole = migrate.completed(saved.config, migrate.EARLIER.get(kind, {}))
        config = {key: tuple(v) if isinstance(v, list) else v for key, v in whole.items()}
        if kind == "showers":
            return saved._replace(config=config)
        scale = Scale(config["data.mean"], config["data.std"])
        prepare = functools.partial(_scaled, scale, config["data.shape"])
        return saved._replace(config=config, prepare=prepare)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """Of the images that it was trained on, or () if it doesn't say."""
        sides = (self.config.get(f"world.{key}") for key in ("cells", "cells", "layers"))
        return self.config.get("data.shape") or tuple(filter(None, sides))

    def build(self, trust_code: bool) -> FlaxEncoder:
        module = self._module(trust_code)
        return FlaxEncoder(
            module,
            self.variables,
            self.prepare,
            self.image_shape,
            self.copy,
            self.step,
            self.exposure,
            self._scale,
        )

    @property
    def _scale(self) -> Scale | None:
        config = self.config
        return Scale(config["data.mean"], config["data.std"]) if "data.shape" in config else None

    @property
    def exposure(self) -> Exposure | None:
        config = self.config
        if "data.digest" not in config:
            return None
        digests = config["data.digest"], config.get("data.labels")
        return Exposure(self.trained_on, digests, self._scale)

    def _module(self, trust_code: bool) -> nn.Module:
        keys = section(self.config, "encoder")
        if "module" not in keys:
            return Encoder(**keys)
        if keys["module"] == BUILT_IN:
            return own_encoder(BUILT_IN, keys, self.image_shape)
        require(self.source, f"{self.origin}, which defines this encoder, is missing. Restore it.")
        require(
            trust_code,
            f"This encoder is defined by code in {self.origin}. To run that, pass "
            f"{option('trust_code', True)}.",
        )
        name = keys["module"].rpartition(":")[2]
        if self.origin.suffix == ".py":
            return own_encoder(f"{self.origin}:{name}", keys, self.image_shape)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "encoder.py")).write_bytes(self.source)
            return own_encoder(f"{file}:{name}", keys, self.image_shape)


def _scaled(scale: Scale, shape: tuple[int, ...], images: Any) -> Any:
    images = images[..., None] if images.ndim == 3 else images
    require(
        images.shape[1:] == shape, f"This encoder is for images of {shape}, not {images.shape[1:]}."
    )
    return scale(images)


def is_checkpoint(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() != SUFFIX


def _read_run(path: Path, step: int | None, copy: str) -> SavedEncoder:
    path = path.resolve()
    require(
        re.fullmatch(r"seed\d+", path.name) and path.is_dir() and path.match("settings/*/*"),
        f"{path} is not a run. Name a folder of the form WORKDIR/settings/NAME/seedN.",
    )
    folder, run = Workdir.open(path.parents[2]), RunFolder(path)
    config = folder.config(path.parent.name) or {}
    require("objective" in config, f"{path} holds no encoder of images. Name a run of `run`.")
    variables, copy = encoder_weights(run, step, copy)
    step = run.steps()[-1] if step is None else step
    file = kept_source("encoder", path.parent, config)
    source = file.read_bytes() if file.exists() else b""
    record = folder.training_images(path.parent.name)
    hashes = _as_hashes(record.read_bytes(), record) if record.exists() else None
    return SavedEncoder(config, variables, copy, step, file, source, trained_on=hashes)


def _as_hashes(content: bytes, origin: Path) -> np.ndarray:
    require(content and not len(content) % 8, f"{origin} is damaged. Delete it, and repeat `run`.")
    return np.frombuffer(content, "<i8")


def _read_exported(path: Path, step: int | None, copy: str) -> SavedEncoder:
    variables, about = read_encoder(path)
    require(step in (None, about["step"]), f"{path} holds only step {about['step']}.")
    require(copy in ("default", about["copy"]), f"{path} holds only the {about['copy']} copy.")
    config, source = migrate.config(about["config"]), bytes.fromhex(about.get("source", ""))
    hashes = (
        _as_hashes(base64.b64decode(about["trained_on"]), path) if "trained_on" in about else None
    )
    return SavedEncoder(
        config, variables, about["copy"], about["step"], path, source, trained_on=hashes
    )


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

    Examples:
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> short = {"settings": ["simclr"], "seeds": [1], "train.steps": 2}
      >>> _ = jr.run("study", data=images, config=short, stages=["train"])
      >>> print(jr.export_encoder("study/settings/simclr/seed1", "simclr.safetensors"))
      simclr.safetensors
    """
    path = local_path(out)
    require(path.suffix.lower() == SUFFIX, f"{option('out')} must end in {SUFFIX}, unlike {path}.")
    require(not path.exists(), f"{path} exists. Delete it, or name a new file.")
    saved = SavedEncoder.read(local_path(run), step, copy)
    require(saved.step is not None, f"{run} is not a run. Name WORKDIR/settings/NAME/seedN.")
    about = {"config": saved.config, "step": saved.step, "copy": saved.copy}
    if is_custom(saved.config.get("encoder.module")):
        about["source"] = saved.source.hex()
    if saved.trained_on is not None:
        about["trained_on"] = base64.b64encode(saved.trained_on.tobytes()).decode()
    write_encoder(path, saved.variables, about)
    return path


def load_encoder(
    path: str | os.PathLike,
    *,
    step: int | None = None,
    copy: str = "default",
    trust_code: bool = False,
    heads: int | None = None,
) -> FlaxEncoder:
    """A trained encoder, as a function from images (images, height, width, channels) to tokens.

    It takes images in the units that it was trained on, and scales them as training did. It works
    under `jax.jit` and `jax.grad`, and `evaluate` reads its layers.

    Args:
      path: a run's folder, `WORKDIR/settings/NAME/seedN`, a file from `export_encoder`, or one of
        Kakati's PyTorch checkpoints.
      step: a saved step; the latest by default.
      copy: `ema`, `online`, or `default` for the EMA copy where there is one.
      trust_code: allows running the source of a user's own encoder, which the folder keeps.
      heads: of attention in a PyTorch checkpoint, if its width is no standard ViT's.

    Returns:
      A function that gives tokens (images, tokens, width): NumPy's, unless JAX is tracing it. Its
      `module` and `variables` are the Flax module and its weights.

    Examples:
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> short = {"settings": ["simclr"], "seeds": [1], "train.steps": 2}
      >>> _ = jr.run("study", data=images, config=short, stages=["train"])
      >>> encoder = jr.load_encoder("study/settings/simclr/seed1")
      >>> jax.jit(lambda x: encoder(x).mean(1))(images).shape
      (120, 64)
    """
    saved = SavedEncoder.read(local_path(path), step, copy, heads)
    own = saved.config.get("encoder.heads")
    require(heads in (None, own), f"{path} has {own} heads. Leave out `heads`.")
    return saved.build(trust_code)


def encoder_weights(run: RunFolder, step: int | None, copy: str) -> tuple[dict, str]:
    """Its variables at `step`, or the latest, and their copy: by default the EMA's, if any."""
    require_choice("The copy", copy, COPIES)
    saved = run.steps()
    require(saved, f"{run.path} has no checkpoint yet.")
    require(step is None or step in saved, f"{run.path} has checkpoints at {saved}, not at {step}.")
    state = run.restore(saved[-1] if step is None else step)
    ema = state["opt_state"]["ema"].get("params", {})
    has_ema = "encoder" in ema
    require(has_ema or copy != "ema", f"{run.path.parent.name} has no EMA copy of its encoder.")
    variables = {**state.get("variables", {}), "params": state["params"]}
    target_stats = variables.pop(TARGET_STATS, {})
    if averaged := has_ema and copy != "online":
        variables |= {"params": ema, "batch_stats": target_stats}
    own = {name: tree["encoder"] for name, tree in variables.items() if "encoder" in tree}
    return own, "ema" if averaged else "online"


def checksum(arrays: dict[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def write_encoder(path: Path, variables: dict, about: dict[str, Any]) -> None:
    arrays = {k: np.array(v, order="C") for k, v in flatten_dict(variables, sep="/").items()}
    text = json.dumps({"format": FORMAT, **about})
    metadata = {_ENTRY: text, "sha256": checksum(arrays, text)}
    write_bytes(path, safetensors.numpy.save(arrays, metadata))


def read_encoder(path: Path) -> tuple[dict, dict[str, Any]]:
    """The variables, and what `write_encoder` was told of them."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            require(
                _ENTRY in metadata,
                f"{path} was not written by `export`, so nothing says what model it is. For a "
                "Hugging Face model, name its folder as hf:FOLDER.",
            )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Get it again.") from error
    intact = metadata.get("sha256") == checksum(arrays, metadata[_ENTRY])
    require(intact, f"{path} is damaged: its checksum doesn't match. Get it again.")
    about = json.loads(metadata[_ENTRY])
    require(about["format"] <= FORMAT, f"{path} is from a later release. Upgrade this one.")
    return unflatten_dict(arrays, sep="/"), about
