"""The name of the hardware, for a result's record."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import jax


def hardware() -> str:
    name, info = jax.local_devices()[0].device_kind, Path("/proc/cpuinfo")
    if name == "cpu" and info.exists():
        name = next(iter(re.findall(r"model name\s*: (.*)", info.read_text())), platform.machine())
    return f"{jax.local_device_count()} × {name}"


def platform_of_a_new_process() -> str:
    """Such as `cpu` or `gpu`. The caller doesn't take hold of an accelerator by asking."""
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(command, text=True).strip()
