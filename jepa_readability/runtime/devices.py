"""Setting up the machine, and the one place where work is spread over its devices."""

import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jepa_readability.runtime import compile_cache
from jepa_readability.runtime.errors import require, warn

_MOST_THREADS = 4
_ROOT = Path("/")
_TPU_PCI_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}  # v2 to 7x.
_ALONE = (
    "On a TPU slice, give each host its own --shard, and set TPU_PROCESS_BOUNDS=1,1,1 and "
    "TPU_CHIPS_PER_PROCESS_BOUNDS to one host's chips, such as 2,2,1."
)


def set_up() -> None:
    """Makes each CPU core a device and keeps compiled programs, unless the user chose otherwise.

    Once JAX has run anything, as it may have in a notebook, the devices stay as they are.
    """
    forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not forced and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", _cores())
    compile_cache.set_up()
    _work_alone()


def _work_alone() -> None:
    wanted = "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    bounds = {"TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"}
    if wanted and _accelerator() == "TPU" and not bounds <= os.environ.keys():
        # JAX would wait for the slice's other hosts, so this comes before it starts.
        several = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
        require(not several, f"This host must work alone. {_ALONE}")
        _say_once(f"Starting the TPU. If nothing follows, it is waiting for other hosts. {_ALONE}")
    require(
        jax.process_count() == 1, f"JAX has joined several hosts, which must work alone. {_ALONE}"
    )


def describe() -> str:
    """Such as `2 × cpu`."""
    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"


def announce(plan: object) -> None:
    """Says where and how the work runs, and warns if that leaves an accelerator idle."""
    _work_alone()
    print(f"Device: {describe()}. Plan: {plan}.", file=sys.stderr)
    if jax.default_backend() == "cpu" and (kind := _accelerator()):
        extra = {"NVIDIA GPU": '".[cuda]"', "TPU": '".[tpu]"'}.get(kind, "JAX's ROCm plugin")
        warn(
            f"JAX is using the CPU, and not this machine's {kind}. Install {extra}, and "
            "check the driver and JAX_PLATFORMS."
        )
    cudnn = (list(importlib.metadata.distributions(name=f"nvidia-cudnn-cu{n}")) for n in (12, 13))
    if _accelerator() == "NVIDIA GPU" and all(cudnn):
        warn(
            "The cuDNN of CUDA 12 and that of CUDA 13 are installed over each other. Beside PyPI's "
            'torch, install ".[cuda13]" in a new environment.'
        )


@functools.cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr)


def _accelerator() -> str | None:
    """What the machine has, whether or not JAX can use it."""
    for vendor in _ROOT.glob("sys/bus/pci/devices/*/vendor"):
        google = vendor.read_text().strip() == "0x1ae0"
        if google and vendor.with_name("device").read_text().strip() in _TPU_PCI_IDS:
            return "TPU"
    files = {"dev/nvidia[0-9]*": "NVIDIA GPU", "usr/lib/wsl/lib/libcuda.so*": "NVIDIA GPU"}
    files["dev/kfd"] = "AMD GPU"
    return next((kind for pattern, kind in files.items() if any(_ROOT.glob(pattern))), None)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def across_devices(
    function: Callable, in_axes: Any = 0, donate: int | tuple = (), deterministic: bool = False
) -> Callable:
    """Maps `function` over a leading axis that has at most one entry per local device."""
    if not deterministic:
        return jax.pmap(function, in_axes=in_axes, donate_argnums=donate)
    # Only `jit` takes options for the compiler. Autotuning would pick by timings, which vary.
    options = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
    return jax.jit(
        jax.pmap(function, in_axes=in_axes), donate_argnums=donate, compiler_options=options
    )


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


place = across_devices(lambda tree: tree)
"""Moves host arrays to the devices. A mapped function compiles anew for each kind of input."""
