"""Setting up the machine, and the one place where work is spread over its devices."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jepa_readability.runtime.errors import note, require, warn
from jepa_readability.runtime.options import option

AXIS = "devices"  # The name of the axis that `across_devices` maps.
# Compiler options for a program whose compiling would take far longer than its running.
RUNS_ONCE: dict[str, Any] = {"xla_backend_optimization_level": 0}
# Autotuning would pick kernels by their timings, which vary.
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
# Without autotuning, Triton's matrix products make a step 2.6 times as long as cuBLAS's do.
_CUBLAS = "--xla_gpu_enable_triton_gemm=false"
_MOST_THREADS = 4
_ROOT = Path("/")
Tree = TypeVar("Tree")


def set_up() -> None:
    """Makes each CPU core a device and keeps compiled programs, unless the user chose otherwise.

    Once JAX has run anything, as it may have in a notebook, the devices stay as they are.
    """
    # JAX would take 75% of a GPU at once, and leave a PyTorch model too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_prefer_vector_width" not in flags:  # XLA would use only half of AVX-512's.
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()
    forced = "xla_force_host_platform_device_count" in flags
    if not forced and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", _cores())
    _set_up_cache()
    if not jax.distributed.is_initialized():
        _check_slice()


def _check_slice() -> None:
    """JAX would wait for a slice's other hosts, so this comes before it starts."""
    wanted = "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    bounds = {"TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"}
    if wanted and importlib.util.find_spec("libtpu") and not bounds <= os.environ.keys():
        several = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
        remedy = (
            f"On a TPU slice, give `run` {option('hosts', 'auto')} on every host. Or let each work "
            f"alone: give it its own {option('shard')}, and set TPU_PROCESS_BOUNDS=1,1,1 and "
            "TPU_CHIPS_PER_PROCESS_BOUNDS to one host's chips, such as 2,2,1."
        )
        require(not several, f"This host is one of several. {remedy}")
        note(f"Starting the TPU. If nothing follows, it is waiting for other hosts. {remedy}")


def make_deterministic() -> None:
    """Makes a GPU repeat every result of this process bit for bit. XLA reads its flags once."""
    flags = os.environ.get("XLA_FLAGS", "")
    if _DETERMINISTIC in flags:
        return
    if not _has_started():
        os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISTIC} {_CUBLAS}".strip()
        return
    require(
        jax.default_backend() != "gpu",
        "plan.deterministic must be known before JAX starts. Restart Python and make this the "
        f"first call, or set XLA_FLAGS='{_DETERMINISTIC} {_CUBLAS}'.",
    )


def _has_started() -> bool:
    """JAX shows it only by refusing to change the number of CPU devices."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def describe() -> str:
    """Such as `2 × cpu`."""
    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"


def announce(plan: object, hosts: int = 1) -> None:
    """Says where and how the work runs, and warns if that leaves a GPU idle."""
    each = f", on each of {hosts} hosts" if hosts > 1 else ""
    note(f"Device: {describe()}{each}. Plan: {plan}.")
    if jax.default_backend() == "cpu" and (kind := _gpu()):
        extra = '".[cuda]"' if kind == "NVIDIA GPU" else "JAX's ROCm plugin"
        warn(
            f"JAX is using the CPU, and not this machine's {kind}. Install {extra}, and "
            "check the driver and JAX_PLATFORMS."
        )
    if _gpu() == "NVIDIA GPU" and _installed("jax-cuda12-plugin", "nvidia-cudnn-cu13"):
        warn(
            "JAX's CUDA 12 plugin is installed beside the cuDNN of CUDA 13, whose files overwrite "
            'those of its own. Beside PyPI\'s torch, install ".[cuda13]" in a new environment.'
        )


def _installed(*names: str) -> bool:
    return all(list(importlib.metadata.distributions(name=name)) for name in names)


def _gpu() -> str | None:
    """The machine's GPU, whether or not JAX can use it. JAX itself warns of an idle TPU."""
    files = {"dev/nvidia[0-9]*": "NVIDIA GPU", "usr/lib/wsl/lib/libcuda.so*": "NVIDIA GPU"}
    files["dev/kfd"] = "AMD GPU"
    return next((kind for pattern, kind in files.items() if any(_ROOT.glob(pattern))), None)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def across_devices(
    function: Callable,
    in_axes: Any = 0,
    donate: int | tuple = (),
    count: int | None = None,
    all_hosts: bool = False,
) -> Callable:
    """Maps `function` over a leading axis with an entry for each local device, or for `count`.

    With `all_hosts`, every host must make each call, and `AXIS` runs over all their devices.
    """
    devices = None if all_hosts else jax.local_devices()[:count]
    return jax.pmap(function, AXIS, in_axes=in_axes, devices=devices, donate_argnums=donate)


def place(tree: Any) -> Any:
    """Moves host arrays to the devices, a row to each, as a mapped function would return them."""

    def put(x: np.ndarray) -> jax.Array:
        mesh = Mesh(jax.local_devices()[: len(x)], (AXIS,))
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(AXIS)))

    return jax.tree.map(put, tree)


def on_threads(function: Callable, items: Sequence) -> Iterator:
    """`map` on a few threads, for work that is partly the host's."""
    pool = ThreadPoolExecutor(min(_cores(), _MOST_THREADS))
    device = jax.config.values["jax_default_device"]

    def work(item: Any) -> Any:
        with jax.default_device(device):
            return function(item)

    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _set_up_cache() -> None:
    """Keeps compiled programs in the user's folder or else our own, if that can be written."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jepa_readability" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    name = jax.config.values["jax_compilation_cache_dir"]
    if not name or "://" in name or not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        # On a GPU, XLA's autotuner would stop the job at its first write.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_compilation_cache_dir", "")
        warn(
            f"Compiled programs won't be kept, since {name} can't be written ({error.strerror}). "
            "JAX_COMPILATION_CACHE_DIR names another folder."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Share:
    """Inside a mapped function, each run of `count` devices splits the first axis of a batch.

    With a count of 1, every method returns its argument, in a mapped function or outside one.
    """

    count: int = 1
    _gathered: list[tuple[jax.Array, jax.Array]] = dataclasses.field(default_factory=list)

    def own(self, tree: Tree) -> Tree:
        """This device's examples. An array from `whole` gives its part back, and is never sent."""

        def part(x: jax.Array) -> jax.Array:
            for whole, own in self._gathered:
                if x is whole:
                    return own
            size = len(x) // self.count
            return jax.lax.dynamic_slice_in_dim(
                x, jax.lax.axis_index(AXIS) % self.count * size, size
            )

        return tree if self.count == 1 else jax.tree.map(part, tree)

    def whole(self, tree: Tree) -> Tree:
        """The examples of all the devices, in order."""

        def gather(x: jax.Array) -> jax.Array:
            whole = jax.lax.all_gather(x, AXIS, axis_index_groups=self._groups(), tiled=True)
            self._gathered.append((whole, x))
            return whole

        return tree if self.count == 1 else jax.tree.map(gather, tree)

    def mean(self, tree: Tree) -> Tree:
        """The mean over the devices, which is the same on each."""
        if self.count == 1:
            return tree
        return jax.lax.pmean(tree, AXIS, axis_index_groups=self._groups())

    def _groups(self) -> list[list[int]]:
        return np.arange(jax.lax.axis_size(AXIS)).reshape(-1, self.count).tolist()


WHOLE = Share()
