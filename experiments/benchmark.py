"""Times this package beside plain PyTorch, at the paper's size.

command: python -m experiments.benchmark --out=speed.json
cost: about 20 minutes on 2 cores, which must be idle
"""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import pandas as pd
import torch
from absl import app, flags

from experiments.speed.machine import hardware
from jepa_readability.runtime import devices
from jepa_readability.runtime.files import write_json
from jepa_readability.runtime.plan import default_plan

CASES = ("starts", "simulator", "ijepa", "simclr", "byol", "mae", "attention", "linear")

# By default JAX takes most of a GPU's memory, which PyTorch has to share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def benchmark(
    names: Sequence[str], rounds: int, compiled: bool, seeds: Sequence[int] = (2, 1, 6)
) -> dict:
    from experiments.speed.starts import starts

    # Before this process takes hold of an accelerator.
    rows = list(starts()) if "starts" in names else []
    from experiments.speed import cases, timing

    if timing.DEVICE == "cpu" and not cases.ON_CPU:
        raise app.UsageError("PyTorch can't use this accelerator, so there is no fair baseline.")
    full, few = (2 if cases.ON_CPU else 6,), max(rounds // 4, 1)
    work = {
        "simulator": lambda: cases.simulator(max(rounds // 2, 1)),
        "ijepa": lambda: cases.steps("ijepa", rounds, compiled, tuple(seeds)),
        **{o: lambda o=o: cases.steps(o, few, compiled, full) for o in ("simclr", "byol", "mae")},
        "attention": lambda: cases.attention_probe(few, compiled),
        "linear": lambda: cases.ridge_probe(few),
    }
    peak = timing.peak_flops()
    for name in (name for name in names if name != "starts"):
        for row in work[name]():
            row["speedup"] = row["torch"] / row["ours"]
            rows.append(row | ({"floor": row["flops"] / peak} if "flops" in row else {}))
            print(rows[-1], file=sys.stderr)
    return {
        "hardware": hardware(),
        "versions": {"jax": jax.__version__, "torch": f"{torch.__version__} on {timing.DEVICE}"},
        "plan": dataclasses.asdict(default_plan()),
        "peak_gflops": peak / 1e9,
        "rounds": rounds,
        "torch_compile_tried": compiled,
        "rows": rows,
    }


def table(result: dict) -> str:
    columns = ["work", "ours", "ours_model", "torch", "torch_model", "speedup", "floor"]
    columns += ["ours_first", "peak_gb"]
    rows = pd.DataFrame(result["rows"]).reindex(columns=columns).dropna(axis=1, how="all")
    text = rows.to_string(index=False, na_rep="", float_format="{:.3g}".format)
    return f"Seconds on {result['hardware']}:\n{text}"


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    if unknown := set(options.cases) - set(CASES):
        raise app.UsageError(f"Unknown cases {sorted(unknown)}. Choose from {', '.join(CASES)}.")
    devices.set_up()
    # A first call then includes compiling.
    jax.config.update("jax_enable_compilation_cache", options.cache)
    result = benchmark(options.cases, options.rounds, options.compile, options.seeds)
    write_json(Path(options.out), result)
    print(table(result))


if __name__ == "__main__":
    flags.DEFINE_list("cases", list(CASES), "What to time.")
    flags.DEFINE_integer("rounds", 10, "Timed I-JEPA steps; others take fewer.", lower_bound=1)
    flags.DEFINE_multi_integer("seeds", [2, 1, 6], "Seeds at once, for I-JEPA. Repeats.", 1)
    flags.DEFINE_bool("compile", True, "Also try torch.compile, and keep whichever is faster.")
    flags.DEFINE_bool("cache", False, "Use JAX's compilation cache.")
    flags.DEFINE_string("out", "speed.json", "Where the JSON goes.")
    app.run(main)
