"""An H100 that can compile but not run, and a way to make the package take it for its device."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jepa_readability.runtime.devices import AXIS

# NVIDIA's figures for the H100 SXM, under the names of XLA's GpuTargetConfigProto.
_FIGURES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
_seconds: list[float] = []


@functools.cache
def devices() -> list:
    """The eight cards of a node."""
    figures = " ".join(f"{name}: {value}" for name, value in _FIGURES.items())
    target = (
        f'gpu_device_info {{ {figures} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    found = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x8")
    return found.devices


@contextlib.contextmanager
def pretended(count: int = 1) -> Iterator[None]:
    """Inside, the package chooses its plan, kernels and layout for `count` H100s."""
    with mock.patch.multiple(
        jax,
        default_backend=lambda: "gpu",
        local_devices=lambda: devices()[:count],
        local_device_count=lambda: count,
    ):
        yield


def compile_for(
    function: Any, *arguments: Any, mapped: bool | tuple[bool, ...] = False, count: int = 1
) -> Any:
    """A jitted or pmapped `function`, compiled for these shapes. `mapped` is by argument."""
    mesh = Mesh(np.array(devices()[:count]), AXIS)

    def shaped(tree: Any, mapped: bool) -> Any:
        on = NamedSharding(mesh, PartitionSpec(AXIS) if mapped else PartitionSpec())
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on), tree)

    lowered = function.lower(*map(shaped, arguments, np.broadcast_to(mapped, len(arguments))))
    began = time.process_time()
    compiled = lowered.compile()
    _seconds.append(time.process_time() - began)
    return compiled


def compile_seconds() -> float:
    return sum(_seconds)
