import os
import subprocess
import sys

import pytest

# JAX's own detection runs, and it stops where it would open a connection.
CONNECT = """
import jax
from jax._src import distributed
from jepa_readability.runtime import hosts

def stop(*_, **__):
    print(jax.config.values["jax_cuda_visible_devices"])
    raise SystemExit

distributed._jax.get_distributed_runtime_client = stop
hosts._connect("auto")
"""


def open_mpi(ranks_here):
    ranks = {"SIZE": 4, "RANK": 3, "LOCAL_SIZE": ranks_here, "LOCAL_RANK": ranks_here - 1}
    found = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
    return found | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.1:34911"}


def slurm(tasks_here):
    step = {"JOB_ID": 1, "STEP_NODELIST": "localhost", "NTASKS": 4, "PROCID": 3}
    step |= {"LOCALID": tasks_here - 1, "STEP_NUM_NODES": 4 // tasks_here}
    return {f"SLURM_{name}": value for name, value in step.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (open_mpi(2), "1"),
        (open_mpi(1), "all"),
        (slurm(2), "1"),
        (slurm(1), "all"),
        (slurm(1) | open_mpi(4), "3"),
        (slurm(1) | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
    ],
)
def test_processes_on_one_node_share_out_its_gpus(environment, gpus):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    said = subprocess.check_output([sys.executable, "-c", CONNECT], env=environment, text=True)
    assert said.strip() == gpus
