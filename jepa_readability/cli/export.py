"""Writes a run's encoder as one small file, which `probe --encoder` and `load_encoder` read.

example:
  jepa-readability export runs/quick/settings/simclr_shared/seed1 --out=simclr.safetensors
"""

from absl import flags

from jepa_readability.cli import options
from jepa_readability.runtime.errors import require

ARGUMENTS = 1
FLAGS: options.Flags = {
    "out": (str, "The .safetensors file to write. Required."),
    "checkpoint": (int, "The run's step, if not the last."),
    "copy": ("default", "Which encoder: default, ema or online."),
}


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    require(arguments and values.out, "Name both: jepa-readability export RUN --out=FILE.")
    from jepa_readability.encoders.saved import export_encoder

    path = export_encoder(arguments[0], values.out, step=values.checkpoint, copy=values.copy)
    print(f"Wrote {path}, of {path.stat().st_size / 1e6:.1f} MB.")
