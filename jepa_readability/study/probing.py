"""Probing one encoder, or one array of tokens, outside a study."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability import devices
from jepa_readability.arrays import map_npy, read_npz
from jepa_readability.errors import require, require_choice, require_range
from jepa_readability.files import local_path
from jepa_readability.probes.events import Truth, simulate, truth_of
from jepa_readability.probes.tokens import TokenFunction, check_shape, encode
from jepa_readability.simulator import World
from jepa_readability.study.catalogue import REFERENCES
from jepa_readability.study.encoders import open_run, reference_encoder, trained_encoder
from jepa_readability.study.readings import movement_rows, probe_rows
from jepa_readability.study.released import released_encoder
from jepa_readability.study.setting import PROBES, Setting
from jepa_readability.study.sweep import make_sweep

_TRUTH = {"mask": (), "xy": (2,), "z": (2,), "energy": ()}


def probe(
    encoder: str | os.PathLike | TokenFunction | None = None,
    *,
    events_file: str | os.PathLike | None = None,
    tokens: str | os.PathLike | np.ndarray | None = None,
    drop_tokens: int = 0,
    probe: str = "linear",
    steps: int | None = None,
    spots: int = 1000,
    events: int = 12_000,
    preset: str = "paper",
    seed: int = 1,
    checkpoint: int | None = None,
    copy: str = "default",
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Scores one encoder, and returns rows like those of `results.csv`.

    Args:
      encoder: `untrained`, `raw`, a run's folder, a released PyTorch checkpoint, or any function
        from NumPy images (events, x, y, layer) to tokens (events, tokens, width) on a square
        row-major grid.
      events_file: the output of `simulate`, in place of the fixed events.
      tokens: in place of `encoder`, the tokens of `events_file`, or the `.npy` file of them.
      drop_tokens: how many class and register tokens come before the grid.
      probe: `linear`, `attention`, `single`, `standardised`, `small` or `movement`.
      steps: of an attention probe; the paper's 40,000 by default.
      spots: the graininess of the fixed events.
      events: their number.
      preset: the world and the untrained encoder. A run brings its own.
      seed: of the untrained encoder.
      checkpoint: the step of a run to load; the latest by default.
      copy: which of a run's encoders: `default`, `ema` or `online`.
      overrides: config values by dotted key, such as `probe.noise`.
    """
    devices.set_up()
    require((encoder is None) != (tokens is None), "Give either an encoder or tokens.")
    require(
        tokens is None or events_file, "Tokens need the --events_file that they were made from."
    )
    require_choice("The probe", probe, PROBES)
    require_range("drop_tokens", drop_tokens, 0, 1024)
    asked = {"measure.probes": probe, "measure.spots": spots, "probe.events": events}
    asked |= {} if steps is None else {"probe.steps": steps}
    reference = encoder if encoder in REFERENCES else "untrained"
    sweep = make_sweep(preset, [str(reference)], [seed], asked, overrides)
    setting = sweep.settings[0]
    if isinstance(encoder, str | os.PathLike) and encoder not in REFERENCES:
        path = local_path(encoder)
        require(path.exists(), f"{path} doesn't exist. Name untrained, raw, a run or a checkpoint.")
        if path.is_file():
            require(checkpoint is None, f"{path} holds one step only, so don't name one.")
            encoder = released_encoder(path, copy, setting.encoder.heads)
        else:
            trained, run = open_run(path)
            encoder = trained_encoder(trained, run, checkpoint, copy)
            world = {
                k: v for k, v in trained.config.items() if k.startswith(("world.", "encoder."))
            }
            setting = Setting(setting.name, setting.config | world)
    setting.check()
    function = encoder if callable(encoder) else reference_encoder(setting, seed)

    def grid_tokens(images: np.ndarray) -> np.ndarray:
        return _grid_tokens(function(images), drop_tokens)

    if probe == "movement":
        require(events_file is None, "Movement draws its own events, so give it only an encoder.")
        return pd.DataFrame(movement_rows(grid_tokens, setting.world, spots))
    if events_file is None:
        made = simulate(setting.config["probe.events"], spots, world=setting.world)._asdict()
        arrays, face = made, setting.world.face
    else:
        arrays = read_npz(events_file, [*_TRUTH, *(["image"] if tokens is None else [])], ["face"])
        face = float(arrays.get("face", World.face))
    truth = _truth(arrays, face)

    if encoder is not None:
        images = arrays["image"]
        expected = (len(truth.live), *setting.world.image_shape)
        require(
            images.shape == expected,
            f"The images are {images.shape}, not {expected}. Check --preset.",
        )
        array = encode(grid_tokens, images)
    else:
        given = map_npy(tokens) if isinstance(tokens, str | os.PathLike) else tokens
        array = _grid_tokens(given, drop_tokens)
        check_shape(array.shape, len(truth.live))
    return pd.DataFrame(probe_rows(probe, array, truth, setting.method(probe)))


def _grid_tokens(tokens: Any, drop: int) -> np.ndarray:
    array = np.asarray(tokens)
    require(
        np.can_cast(array.dtype, np.float64), f"Tokens must be real numbers, not {array.dtype}."
    )
    return array[:, drop:] if array.ndim == 3 else array


def _truth(arrays: Mapping[str, np.ndarray], face: float) -> Truth:
    mask = arrays["mask"]
    for key, tail in _TRUTH.items():
        values = arrays[key]
        fits = (
            mask.ndim == 2 and values.shape == (*mask.shape, *tail) and values.dtype.kind in "biuf"
        )
        require(
            fits and np.isfinite(values).all(),
            f"The events' `{key}` {values.shape} is not as `simulate` writes it. Simulate again.",
        )
    return truth_of(mask, arrays["xy"], arrays["z"], arrays["energy"], face)
