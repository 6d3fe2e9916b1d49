"""One run on several hosts. The first leads: it alone uses the folder, and the others obey it."""

import atexit
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.options import option

Tree = TypeVar("Tree")

STOP = "stop"
_ORDER_BYTES = 4096
_HEARTBEAT_SECONDS = 40
_SHUTDOWN_SECONDS = 30 * 24 * 3600  # The others wait there while the first host measures.
_LINK_FAILED = re.compile("gloo|nccl|coordination service|connection (reset|closed)", re.IGNORECASE)
_LOST = "Another host has stopped; its log says why. Run the same command on every host to resume."


class _JointError(InputError):
    """Raised on every host at once, so that none is left waiting for another."""


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes that train together, or this one alone. Counting them starts JAX."""

    together: bool = False

    @property
    def count(self) -> int:
        count = jax.process_count() if self.together else 1
        even = count == 1 or jax.device_count() == count * jax.local_device_count()
        require(even, "Every host must have the same number of devices.")
        return count

    @property
    def index(self) -> int:
        return jax.process_index() if self.together else 0

    @property
    def leads(self) -> bool:
        return self.index == 0

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Releases the other hosts, however the first one leaves the block."""
        try:
            yield
        except _JointError:
            raise
        except (InputError, OSError, KeyboardInterrupt, SystemExit):
            self.order(STOP, failed=True)
            raise
        self.order(STOP, failed=False)

    def order(self, action: str, **details: Any) -> None:
        """On the first host, tells the others what all of them do next."""
        if self.count > 1 and self.leads:
            self._exchange(json.dumps([action, details]))

    def agree_on(self, name: str, same: bool = True) -> None:
        """Stops every host unless each has the same `name` as the first."""
        if (others := np.flatnonzero(~self.gathered(np.array([same])))).size:
            raise _JointError(
                f"Hosts 0 and {others[0]} differ on {name}. "
                "Give every host the same command and files."
            )

    def next_order(self) -> tuple[str, dict]:
        action, details = json.loads(self._exchange(""))
        return action, details

    def _exchange(self, text: str) -> bytes:
        return self.from_leader(np.frombuffer(text.ljust(_ORDER_BYTES).encode(), "B")).tobytes()

    def from_leader(self, tree: Tree) -> Tree:
        """The first host's arrays. The others pass any of the same shapes."""
        return tree if self.count == 1 else multihost_utils.broadcast_one_to_all(tree)

    def gathered(self, tree: Tree) -> Tree:
        """Every host's arrays, joined on their first axis."""
        return tree if self.count == 1 else multihost_utils.process_allgather(tree, tiled=True)

    def own(self, array: np.ndarray) -> np.ndarray:
        """This host's part of an array that has a row for each device."""
        return np.split(array, self.count)[self.index]


ALONE = Hosts()


def parse(hosts: str) -> tuple[str, int, int] | None:
    """The first host's address, the number of hosts and this one's index; or None for `auto`."""
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})@(\S+:\d{1,5})", str(hosts))
    require(
        hosts == "auto" or (match and int(match[1]) < int(match[2])),
        f"{option('hosts')} must be auto, or I/N@ADDRESS:PORT with I from 0 to N − 1, not "
        f"{hosts!r}.",
    )
    return match and (match[3], int(match[2]), int(match[1]))


def _shares_its_node() -> bool:
    """Whether Open MPI or Slurm has started several processes on a node."""
    if ranks := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(ranks) > 1
    return os.environ.get("SLURM_STEP_NUM_NODES") != os.environ.get("SLURM_NTASKS")


def _local_device_ids() -> list[int] | None:
    """An empty list takes all of the node's GPUs, and None leaves the choice to JAX.

    JAX takes those in JAX_LOCAL_DEVICE_IDS, or else one for each process that Open MPI or Slurm
    has started, even if that process has a node to itself.
    """
    return None if os.environ.get("JAX_LOCAL_DEVICE_IDS") or _shares_its_node() else []


def _connect(hosts: str) -> None:
    address, count, index = parse(hosts) or (None, None, None)
    loopback = address and address.startswith(("127.", "localhost:"))
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            local_device_ids=_local_device_ids(),
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
            coordinator_bind_address=address if loopback else None,
        )
    except ValueError as error:
        raise InputError(
            f"{option('hosts', 'auto')} found no Slurm step, Open MPI job or TPU slice. Start it "
            f"with srun, or give each host {option('hosts', 'I/N@ADDRESS:PORT')}."
        ) from error
    except RuntimeError as error:
        raise InputError(f"Can't join the other hosts: {str(error).splitlines()[0]}") from error


@contextlib.contextmanager
def joined(hosts: str | None) -> Iterator[Hosts]:
    """The hosts that `hosts` names, or that the caller has joined with `jax.distributed`."""
    if hosts is not None and not jax.distributed.is_initialized():
        _connect(hosts)
    if not jax.distributed.is_initialized():
        yield ALONE
        return
    try:
        yield Hosts(together=True)
    except _JointError:
        raise
    except BaseException as error:
        # JAX's own exit would wait for the other hosts, which may be waiting for this one.
        atexit.register(os._exit, 1)
        if not isinstance(error, InputError) and _LINK_FAILED.search(str(error)):
            raise InputError(_LOST) from error
        raise
