"""Searches small worlds for Kakati's gap between a narrow and a wide I-JEPA predictor.

    python -m experiments.width_gap --trials=decay --seeds=1,2,3

Each run adds one row to `results/width_gap.csv`, whatever it shows, and a run that has a row is
skipped. The search uses seeds 1 to 3 alone. Nothing in it counts until fresh seeds confirm it, as
`width_gap_results` lays down.
"""

import itertools
import json
import time
from pathlib import Path

import pandas as pd
from absl import app, flags

import jepa_readability

_BASE = {
    "measure.probes": ("linear", "attention"),
    "measure.references": (),
    "probe.steps": 20_000,
    "probe.patience": 2000,
    "probe.seeds": (0,),
    "probe.noise": (0.0, 0.01, 0.1),
    "audit.every": 500,
    "plan.microbatch": 8,
    "plan.steps_per_dispatch": 50,
}
# The sum of rate × weight decay is about 10 over 8,000 steps, where `desk` has under 1.
_DECAY = {"train.learning_rate": (4e-4, 2e-3, 2e-6), "train.weight_decay": (0.3, 3.0)}
# Kakati's largest contrasts are of one view, at a graininess that varies.
_MIXED = {"views.condition": "singleview", "views.spots": 100, "views.spots_max": 10_000}
# Larger inputs end the position-only plateau sooner.
_BRIGHT = {"world.unit_energy": 10.0}
# The tour's small face and cheap masks, with the desk's many showers, buy more steps a minute.
_COMPACT = {
    "world.face": 3.75,
    "world.cells": 24,
    "world.axis_range": 0.75,
    "masks.targets": 2,
    "masks.target_area": (0.15, 0.15),
    "masks.target_aspect": (1.0, 1.0),
    "masks.context_area": (1.0, 1.0),
    "masks.context_min": 4,
    "train.batch": 16,
    "train.steps": 24_000,
}
_SINGLE = _DECAY | _BRIGHT | _COMPACT | {"views.condition": "singleview"}
# The search's `compact_layers`, with a probe that waits longer for a better step.
_CONFIRM = _SINGLE | {"world.layers": 8, "probe.patience": 4000}

# Changes to the `desk` preset.
TRIALS = {
    "desk": {},
    "decay": _DECAY,
    "bright": _DECAY | _BRIGHT,
    "forgetful": _DECAY | {"train.weight_decay": (1.0, 10.0)},
    "crowded": _DECAY | {"world.particles_min": 20, "world.particles_max": 40},
    "mixed": _DECAY | _MIXED,
    "compact": _SINGLE,
    # An encoder narrower than a patch can't keep everything by accident.
    "compact_thin": _SINGLE | {"encoder.width": 16},
    "compact_dim": _SINGLE | {"world.unit_energy": 5500.0},
    # Worlds in which there is more of the shape to read, and so more to lose.
    "compact_smooth": _SINGLE | {"measure.spots": 10_000},
    "compact_layers": _SINGLE | {"world.layers": 8},
    "compact_layers_smooth": _SINGLE | {"world.layers": 8, "measure.spots": 10_000},
    "compact_layers16": _SINGLE | {"world.layers": 16},
    # Little decay at first lets a run leave the plateau, and more of it later makes it forget.
    "compact_late": _SINGLE
    | {"world.layers": 8, "train.steps": 16_000, "train.weight_decay": (0.1, 8.0)},
    "compact_forgetful": _SINGLE | {"train.weight_decay": (1.0, 10.0)},
    # The same rate × decay, with less noise in the weights to carry shape by accident.
    "compact_calm": _SINGLE
    | {"train.learning_rate": (2e-4, 1e-3, 1e-6), "train.weight_decay": (0.6, 6.0)},
    "compact_quiet": _SINGLE
    | {"train.learning_rate": (1e-4, 5e-4, 5e-7), "train.weight_decay": (1.2, 12.0)},
    "confirm": _CONFIRM,
    "causes": _CONFIRM,
    "no_decay": _CONFIRM | {"train.weight_decay": (0.0, 0.0)},
}
_LOW_RANK = {
    "objective": f"{Path(__file__).with_name('width_gap_predictors.py')}:LowRankIJEPA",
    "ijepa.predictor_depth": 3,
}
SETTINGS = {
    "width4": {"ijepa.predictor_width": 4, "ijepa.predictor_depth": 1},
    "width8": {"ijepa.predictor_width": 8, "ijepa.predictor_depth": 1},
    "width16": {"ijepa.predictor_width": 16, "ijepa.predictor_depth": 1},
    "width64": {"ijepa.predictor_width": 64, "ijepa.predictor_depth": 1},
    "width64_depth3": {"ijepa.predictor_width": 64, "ijepa.predictor_depth": 3},
    "width64_rank8": _LOW_RANK | {"ijepa.predictor_width": 64},
    "width8_large": _LOW_RANK | {"ijepa.predictor_width": 8, "custom.mlp_ratio": 384},
    "simclr": {"objective": "simclr", "views.condition": "shared"},
    "untrained": {"objective": "untrained"},
}

_TRIALS = flags.DEFINE_list("trials", list(TRIALS), "Which worlds and schedules.")
_SETTINGS = flags.DEFINE_list("settings", ["width8", "width64"], "What is trained in each.")
_SEEDS = flags.DEFINE_list("seeds", ["1", "2", "3"], "The training seeds.")
_ATTENTION = flags.DEFINE_bool("attention", True, "If not, a later call can add that slow probe.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/width_gap", "Where the runs' folders go.")
_ROWS = flags.DEFINE_string(
    "rows", str(Path(__file__).parent / "results/width_gap.csv"), "The table to add to."
)


def config_of(trial: str, setting: str) -> dict:
    return {"preset": "desk", "settings": {setting: {}}} | _BASE | TRIALS[trial] | SETTINGS[setting]


def measure(trial: str, setting: str, seed: int) -> dict:
    """Trains and probes one encoder, and returns its row."""
    workdir, start = Path(_WORKDIR.value, f"{trial}-{setting}-{seed}"), time.process_time()
    config = config_of(trial, setting)
    config |= {} if _ATTENTION.value else {"measure.probes": ("linear",)}
    scores = jepa_readability.run(workdir, config=config, seeds=[seed], stages=["train", "measure"])
    attention = scores[scores.probe == "attention"].set_index("target")
    linear = scores[(scores.probe == "linear") & (scores.target == "z1")].set_index("noise")
    row = {"trial": trial, "setting": setting, "seed": seed}
    row |= {f"attention_{target}": score for target, score in attention.score.items()}
    row |= {"best_step": attention.best_step.get("z1"), "linear_z1": linear.score[0.0]}
    row |= {f"normalised_z1_{noise}": score for noise, score in linear.normalised_score.items()}
    row |= {"position_share": linear.position_share[0.0], "collapsed": scores.collapsed.any()}
    for log in workdir.glob("settings/*/seed*/metrics.jsonl"):
        steps = pd.DataFrame(map(json.loads, log.read_text().splitlines()))
        audits = steps.dropna(subset="bits")
        row |= audits.iloc[-1][["loss", "bits", "bits_max", "candidate_rank", "verdict"]].to_dict()
        row["last_step_not_informative"] = audits.step[audits.verdict != "informative"].max()
    return row | {"minutes": (time.process_time() - start) / 60}


def main(_: list[str]) -> None:
    path = Path(_ROWS.value)

    def stored() -> dict[tuple, dict]:
        rows = pd.read_csv(path).to_dict("records") if path.exists() else []
        return {(row["trial"], row["setting"], row["seed"]): row for row in rows}

    for seed, trial, setting in itertools.product(_SEEDS.value, _TRIALS.value, _SETTINGS.value):
        run = trial, setting, int(seed)
        old = stored().get(run, {})
        if not old or (_ATTENTION.value and pd.isna(old.get("attention_z1"))):
            row = measure(*run)
            row["minutes"] += old.get("minutes", 0)
            rows = stored() | {run: row}
            pd.DataFrame(rows.values()).to_csv(path, index=False, float_format="%.4g")


if __name__ == "__main__":
    app.run(main)
