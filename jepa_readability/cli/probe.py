"""Scores how readable each factor is from encoders, layer by layer, or from saved embeddings.

Without --data or --embeddings, the images are showers. --config.KEY=VALUE sets a key of the world,
the data, the encoder or the probe. A flag or a key that would have no effect is refused.

examples:
  jepa-readability probe --embeddings=embeddings.npy --factors=labels.csv --probe=knn
  jepa-readability probe --data=images.npz --encoder=hf:facebook/dinov2-small --layers=all
  jepa-readability probe --data=photos/ --encoder=hf:facebook/dinov2-small \\
      --encoder=hf:microsoft/resnet-50 --shots=5
  jepa-readability probe --data=photos/ --encoder=hf:facebook/dinov2-small --plant=pattern:0.03,0.3
  jepa-readability probe --data=photos/ --encoder=hf:facebook/dinov2-small --plant=sweep
  jepa-readability probe --encoder=untrained --spots=100
  jepa-readability probe --encoder=runs/quick/settings/simclr_shared/seed1 --json
  jepa-readability probe --events_file=events.npz --tokens=tokens.npy --drop_tokens=1
"""

import itertools
import json
import sys
from pathlib import Path

from absl import flags

from jepa_readability.cli import options

CONFIGURABLE = True
FLAGS: options.Flags = {
    "encoder": (
        tuple,
        "untrained, raw, a run's folder, a checkpoint, or hf:NAME (hub or folder). Repeat it to "
        "compare several.",
    ),
    "data": (str, "Images: a folder, .zip, .parquet, .npz or .h5; or a simulator FILE.py:Class."),
    "plant": (str, f"{options.PLANT} Or sweep, for the weakest readable stripes by frequency."),
    "layers": (str, "all, or such as 1,6,12; the last if unset."),
    "plot": (
        str,
        "File for the plot of --layers, --plant or several encoders; if unset a new layers.png, "
        "planted.png or comparison.png.",
    ),
    "pictures": (
        str,
        "File for neighbours and token maps; for hf:NAME, a new pictures.png if unset.",
    ),
    "save": (str, "A new .safetensors file for the embeddings, factors and folds."),
    "predictions": (str, "A new .csv file for each test row's truth and prediction."),
    "shots": (int, "Learn from this many rows of each class, and average over draws."),
    "image_size": (int, "Side of the images that hf:NAME sees; its own if unset."),
    "embeddings": (
        tuple,
        "FILE[:KEY] with a vector, tokens or a map in each row. It may be repeated.",
    ),
    "factors": (str, "FILE[:KEY,KEY] with the factors of those rows, or of the files in --data."),
    "mask": (str, "KEY of --embeddings, or FILE[:KEY]: 1 for a real token, 0 for padding."),
    "join": (str, "The column of ids that pairs those files' rows, or position."),
    "channel_axis": (int, "Of --embeddings, if their shape doesn't show it."),
    "events_file": (str, "Events from `simulate`, not the fixed ones."),
    "tokens": (str, "FILE[:KEY] of (events, tokens, width) for that file."),
    "drop_tokens": (0, "Leading class and register tokens."),
    "probe": (
        str,
        "ridge (if unset), knn, mlp, linear (with a noise curve; if unset on showers), attention, "
        "movement or FILE.py:Class. On showers also single, standardised or small.",
    ),
    "steps": (int, "The most of an attention probe; if unset 10,000, and 40,000 on showers."),
    "spots": (int, "Graininess of the fixed events; 1,000 if unset."),
    "events": (int, "The most examples to use; 12,000 if unset, or 100,000 embeddings."),
    "preset": (str, "The world and untrained encoder; paper if unset. A run has its own."),
    "seed": (int, "Of the untrained encoder or twin; 1 if unset."),
    "checkpoint": (list, "A run's step, if not the last, or such as 100,200 to compare them."),
    "copy": ("default", "Of a run or a checkpoint: default, ema or online."),
    "trust_code": (False, "Run the source of your own encoder, which a run's folder keeps."),
    "json": (False, "Print JSON, not a table."),
}


def execute(values: flags.FlagValues, _: list[str], overrides: dict[str, str]) -> None:
    from jepa_readability.report import layers
    from jepa_readability.study.probe import probe

    options.refuse_empty(values)
    arguments = values.flag_values_dict()
    as_json = arguments.pop("json")
    if (values.layers or values.plant) and values.probe != "movement" and not values.plot:
        arguments["plot"] = _new_file("planted" if values.plant else "layers")
    encoders = values.encoder or []
    several = any(len(x or ()) > 1 for x in (encoders, values.embeddings, values.checkpoint))
    if several and not arguments["plot"]:
        arguments["plot"] = _new_file("comparison")
    pretrained = not several and "".join(encoders).startswith("hf:") and values.probe != "movement"
    if pretrained and values.data and not (values.pictures or values.plant):
        arguments["pictures"] = _new_file("pictures")
    rows = probe(**arguments, overrides=overrides)
    if plot := arguments["plot"]:
        print(f"The plot is in {plot}.", file=sys.stderr)
    if arguments["pictures"]:
        print(f"Neighbours and maps of tokens are in {arguments['pictures']}.", file=sys.stderr)
    if "setting" not in rows and rows.collapsed.any():
        print("This encoder has collapsed, so its movement is undefined.", file=sys.stderr)
    if as_json:
        print(json.dumps(layers.as_json(rows) | ({"plot": plot} if plot else {})))
    else:
        print(layers.as_text(rows))


def _new_file(stem: str) -> str:
    names = (f"{stem}-{n}.png" if n > 1 else f"{stem}.png" for n in itertools.count(1))
    return next(name for name in names if not Path(name).exists())
