"""How long the real command takes to reach its first step, and its peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


def starts() -> Iterator[dict]:
    """Two paper-size I-JEPA seeds: with an empty compilation cache, and then again."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        for name in ("first", "second"):
            command = [
                sys.executable,
                "-m",
                "jepa_readability",
                "run",
                f"--workdir={folder}/{name}",
            ]
            command += ["--preset=paper", "--settings=ijepa_shared_default", "--seeds=1,2"]
            command += ["--stages=train", "--stop_at=2", "--config.plan.steps_per_dispatch=1"]
            began, reached = time.perf_counter(), None
            process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            metrics = Path(folder, name, "settings/ijepa_shared_default/seed1/metrics.jsonl")
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                if not reached and metrics.exists() and '"loss"' in metrics.read_text():
                    reached = time.perf_counter() - began
                time.sleep(0.05)
            if ended[1]:
                raise RuntimeError(f"{' '.join(command)} failed.")
            row = {"ours": reached, "peak_gb": ended[2].ru_maxrss * 1024 / 1e9}
            yield {"work": f"{name} start, to the end of step 1", **row}
