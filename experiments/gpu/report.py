"""Compiles the package's programs for an H100, and prints what each would move and hold.

command: scripts/compile_for_gpu --setting=ijepa_shared_default --seeds=3 --hlo=step.hlo
cost: about 2 minutes. Nothing runs, so no figure here is a time on a GPU.
"""

import collections
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import pandas as pd
from absl import app, flags

from experiments.gpu import h100, programs
from experiments.gpu.traffic import Kernel, Module, traffic
from jepa_readability import InputError
from jepa_readability.study.sweep import make_sweep


def rows(program: programs.Program) -> list[dict]:
    module, memory = Module(program.compiled.as_text()), program.compiled.memory_analysis()
    found = []
    for bucket, share in enumerate(program.shares):
        kernels = module.kernels(bucket)
        calls = collections.Counter(kernel.kind for kernel in kernels)
        found.append(
            {
                "program": program.name,
                "bucket": bucket,
                "share": share,
                "traffic_gb": traffic(kernels) / program.seeds / 1e9,
                "kernels": sum(kernel.launches for kernel in kernels),
                "cudnn_forward": calls["__cudnn$fmhaSoftmax"],
                "cudnn_backward": calls["__cudnn$fmhaSoftmaxBackward"],
                "working_gb": memory.temp_size_in_bytes / 1e9,
            }
        )
    return found


def _layer(kernel: Kernel) -> str:
    if "cudnn" in kernel.kind:
        return "attention"
    named = re.findall(r"\b(qkv|proj|fc[12]|norm)[12]?/|\b(Block)/", kernel.source)
    return (named[-1][0] or "in a block, unnamed") if named else "outside the blocks"


def profile(program: programs.Program, bucket: int) -> pd.Series:
    """Traffic in GB per seed, by the layer after which each kernel is named."""
    kernels = Module(program.compiled.as_text()).kernels(bucket)
    sizes = pd.Series([traffic([kernel]) / program.seeds / 1e9 for kernel in kernels])
    return sizes.groupby([_layer(kernel) for kernel in kernels]).sum().sort_values(ascending=False)


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    if arguments[1:] or not all("=" in text for text in options.set):
        raise app.UsageError("Give only flags, and write each --set as KEY=VALUE.")
    if options.devices > 1 and options.work != "step":
        raise app.UsageError("--devices is for --work=step.")
    if options.hlo:
        Path(options.hlo).write_text("")  # Fails now, rather than after compiling.
    jax.config.update("jax_platforms", "cpu")
    overrides = dict(text.split("=", 1) for text in options.set)
    with h100.pretended(options.devices):
        try:
            setting = make_sweep(options.preset, [options.setting], overrides=overrides).settings[0]
            setting.check()
        except InputError as error:
            sys.exit(f"error: {error}")
        print(
            f"Compiled, not run, for {h100.devices()[0].device_kind}. Plan: {setting.trainer.plan}."
        )
        found = programs.WORK[options.work](setting, options.seeds)
    if options.hlo:
        Path(options.hlo).write_text("\n".join(program.compiled.as_text() for program in found))
    table = pd.DataFrame([row for program in found for row in rows(program)])
    print(table.to_string(index=False, float_format="{:.3g}".format))
    if options.work == "step":
        median = int((table.share.cumsum() >= 0.5).argmax())
        print(
            f"\nTraffic per seed, step and card: {table.traffic_gb[median]:.2f} GB in the median "
            f"bucket, and {table.traffic_gb @ table.share:.2f} GB on average. The former by "
            "layer:"
        )
        print(profile(found[0], median).to_string(float_format="{:.2f}".format))
    print(f"\nCompiling took {h100.compile_seconds():.0f} s of CPU time.")


if __name__ == "__main__":
    flags.DEFINE_string("setting", "ijepa_shared_default", "What to compile for.")
    flags.DEFINE_string("preset", "paper", "Its scale.")
    flags.DEFINE_integer("seeds", 3, "Seeds to train.", lower_bound=1, upper_bound=1024)
    flags.DEFINE_integer("devices", 1, "Cards, for the step.", lower_bound=1, upper_bound=8)
    flags.DEFINE_enum("work", "step", list(programs.WORK), "Which programs.")
    flags.DEFINE_multi_string("set", [], "KEY=VALUE of a config key, such as plan.microbatch=32.")
    flags.DEFINE_string("hlo", None, "A file for the optimised modules' text.")
    app.run(main)
