import os
from pathlib import Path

import jax
import pytest

# Before JAX runs anything. More devices than cores shows that nothing depends on their number.
jax.config.update("jax_num_cpu_devices", 4)

from jepa_readability import devices  # noqa: E402

devices.set_up()


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files that are not part of this repository."""
    default = Path(__file__).parents[2] / "shared"
    path = Path(os.environ.get("JEPA_READABILITY_SHARED", default))
    if not path.is_dir():
        pytest.skip(f"{path} is absent; JEPA_READABILITY_SHARED names the reference folder")
    return path
