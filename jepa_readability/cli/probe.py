"""Scores how readable shape and energy are from one encoder, or from saved tokens.

--config.KEY=VALUE sets a key of the world, the encoder or the probe. A flag or a key that would
have no effect is refused.

examples:
  jepa-readability probe --encoder=untrained --spots=100
  jepa-readability probe --encoder=runs/quick/settings/simclr_shared/seed1 --json
  jepa-readability probe --events_file=events.npz --tokens=tokens.npy --drop_tokens=1
"""

import json
import sys
from typing import Any

from absl import flags

from jepa_readability.cli import options

CONFIGURABLE = True
FLAGS: options.Flags = {
    "encoder": (str, "untrained, raw, a run's folder or a checkpoint."),
    "events_file": (str, "Events from `simulate`, not the fixed ones."),
    "tokens": (str, "FILE[:KEY] of (events, tokens, width) for that file."),
    "drop_tokens": (0, "Leading class and register tokens."),
    "probe": ("linear", "linear, attention, single, standardised, small or movement."),
    "steps": (int, "Of an attention probe; 40,000 if unset."),
    "spots": (int, "Graininess of the fixed events; 1,000 if unset."),
    "events": (int, "Number of fixed events; 12,000 if unset."),
    "preset": (str, "The world and untrained encoder; paper if unset. A run has its own."),
    "seed": (int, "Of the untrained encoder; 1 if unset."),
    "checkpoint": (int, "A run's step, if not the last."),
    "copy": ("default", "Of a run or a checkpoint: default, ema or online."),
    "json": (False, "Print JSON, not a table."),
}


def execute(values: flags.FlagValues, _: list[str], overrides: dict[str, str]) -> None:
    from jepa_readability.study.probe import probe

    arguments = values.flag_values_dict()
    as_json = arguments.pop("json")
    rows = probe(**arguments, overrides=overrides)
    if rows.collapsed.any():
        print("This encoder has collapsed, so its movement is undefined.", file=sys.stderr)
    if as_json:
        cleanest = rows[rows.noise == rows.noise.min()]
        scores = cleanest.groupby("target", sort=False).score.mean()
        parts = {"scores": scores.to_json(), "rows": rows.to_json(orient="records")}
        if "normalised_score" in rows:
            parts["noise_curve"] = _curve(rows).to_json(orient="index")
        print(json.dumps({key: json.loads(text) for key, text in parts.items()}))
    elif "normalised_score" in rows:
        # Apart, since side by side the effect of normalising would read as that of noise.
        plain = rows[rows.noise == 0].drop(columns=rows.filter(like="normalised").columns)
        if not plain.empty:
            print(_text(plain), end="\n\n")
        print(f"Scores of normalised tokens (copy: {rows['copy'][0]}), by the noise added to them:")
        print(_text(_curve(rows).reset_index()))
    else:
        print(_text(rows))


def _text(table: Any) -> str:
    return table.to_string(index=False, float_format="{:.3f}".format)


def _curve(rows: Any) -> Any:
    curve = rows.pivot_table("normalised_score", "noise", "target", sort=False)
    return curve.rename_axis(columns=None).rename(index="{:g}".format)
