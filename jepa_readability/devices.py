"""Setting up the machine, and the one place where work is spread over its devices."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def set_up() -> None:
    """Makes each CPU core a device and keeps compiled programs, unless the user chose otherwise.

    Once JAX has run anything, as it may have in a notebook, the devices stay as they are.
    """
    forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not forced and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", _cores())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        jax.config.update("jax_compilation_cache_dir", str(home / "jepa_readability" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def across_devices(
    function: Callable, in_axes: Any = 0, donate: int | tuple = (), deterministic: bool = False
) -> Callable:
    """Maps `function` over a leading axis that has at most one entry per local device."""
    if not deterministic:
        return jax.pmap(function, in_axes=in_axes, donate_argnums=donate)
    # Only `jit` takes options for the compiler.
    options = {"xla_gpu_deterministic_ops": True}
    return jax.jit(
        jax.pmap(function, in_axes=in_axes), donate_argnums=donate, compiler_options=options
    )


place = across_devices(lambda tree: tree)
"""Moves host arrays to the devices. A mapped function compiles anew for each kind of input."""
