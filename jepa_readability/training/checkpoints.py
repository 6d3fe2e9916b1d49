"""One checkpoint: a tree of arrays in a folder, which Orbax writes and reads."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import require_room


def write(path: Path, state: Any) -> None:
    flat = {_names(keys): leaf for keys, leaf in jax.tree.leaves_with_path(state)}
    # On a full disk Orbax's threads print pages of tracebacks. It stores small arrays twice.
    size = sum(2 * np.asarray(x).nbytes + 2048 for x in flat.values()) + 2**16
    require_room(path.parents[1], size)
    try:
        with _checkpointer() as writer:
            writer.save(path, traverse_util.unflatten_dict(flat))
    except ValueError as error:  # How TensorStore reports a failed write.
        raise OSError(f"Can't write {path.with_suffix('')}: {_gist(error)}") from error


def read(path: Path, fault: str, remedy: str) -> dict:
    """As nested dictionaries of host arrays."""
    try:
        with _checkpointer() as reader:
            return reader.restore(path)
    except Exception as error:  # Orbax and TensorStore raise many kinds, the base one too.
        raise InputError(f"The checkpoint {path} {fault} ({_gist(error)}). {remedy}") from error


def shaped_like(stored: dict, template: Any) -> Any:
    """What `read` gave, in the structure of the state that was saved."""
    flat = traverse_util.flatten_dict(stored)
    return jax.tree.map_with_path(lambda path, _: flat[_names(path)], template)


def require_storable(state: Any) -> None:
    """Refuses, from its shapes, a state that a checkpoint would lose a part of."""
    seen = set()
    for path, leaf in jax.tree.leaves_with_path(state):
        name = ".".join(_names(path))
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        require(leaf.size, f"{name} is an empty array, which can't be saved. Leave it out.")
        require(not is_key, f"{name} is a random key, which can't be saved. Use self.make_rng.")
        stored = name.replace("/", ".")  # As Orbax names it.
        require(stored not in seen, f"Two arrays would both be saved as {stored}. Rename one.")
        seen.add(stored)


def _checkpointer() -> Any:
    """For this host alone. By default Orbax waits for all of them."""
    import orbax.checkpoint as ocp  # It is slow to import, and a finished study needs none.

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _names(path: tuple) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _gist(error: Exception) -> str:
    """The last link in TensorStore's chain of causes."""
    return str(error).partition("\n")[0].partition(" [")[0].rpartition(": ")[2][:200]
