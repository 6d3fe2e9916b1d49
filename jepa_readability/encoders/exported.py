"""One encoder as one safetensors file, which carries its config and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import write_bytes

FORMAT = 1
SUFFIX = ".safetensors"
_ENTRY = "jepa_readability"


def _checksum(arrays: dict[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def write_encoder(path: Path, variables: dict, about: dict[str, Any]) -> None:
    arrays = {k: np.array(v, order="C") for k, v in flatten_dict(variables, sep="/").items()}
    text = json.dumps({"format": FORMAT, **about})
    metadata = {_ENTRY: text, "sha256": _checksum(arrays, text)}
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
    intact = metadata.get("sha256") == _checksum(arrays, metadata[_ENTRY])
    require(intact, f"{path} is damaged: its checksum doesn't match. Get it again.")
    about = json.loads(metadata[_ENTRY])
    require(about["format"] <= FORMAT, f"{path} is from a later release. Upgrade this one.")
    return unflatten_dict(arrays, sep="/"), about
