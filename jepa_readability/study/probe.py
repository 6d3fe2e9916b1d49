"""Probing one encoder, or one array of tokens, outside a study."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.data.showers import fixed_events, probe_set_of, read_events
from jepa_readability.data.source import ProbeSet
from jepa_readability.encoders.tokens import Model, TokenFunction, check_shape
from jepa_readability.formats import read_matrix
from jepa_readability.probes.evaluators import EVALUATORS
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.study.choices import EVENT_KEYS, Choices, partial_setting
from jepa_readability.study.encoders import KINDS, check_flags, kind_of, load


def probe(
    encoder: str | os.PathLike | TokenFunction | None = None,
    *,
    events_file: str | os.PathLike | None = None,
    tokens: str | os.PathLike | np.ndarray | None = None,
    drop_tokens: int = 0,
    probe: str = "linear",
    steps: int | None = None,
    spots: int | None = None,
    events: int | None = None,
    preset: str | None = None,
    seed: int | None = None,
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
      steps: of an attention probe; Kakati's 40,000 by default.
      spots: the graininess of the fixed events; 1,000 by default.
      events: their number; 12,000 by default.
      preset: the world and the untrained encoder; `paper` by default. A run brings its own.
      seed: of the untrained encoder; 1 by default.
      checkpoint: the step of a run to load; the latest by default.
      copy: which of a run's or a checkpoint's encoders: `default`, `ema` or `online`.
      overrides: config values by dotted key, such as `probe.noise`.

    Raises:
      InputError: for unusable input, and for an argument or a key that would have no effect.
    """
    devices.set_up()
    require((encoder is None) != (tokens is None), "Give either an encoder or tokens.")
    require(
        tokens is None or events_file, "Tokens need the --events_file that they were made from."
    )
    require_choice("The probe", probe, tuple(EVALUATORS))
    require(
        probe != "movement" or events_file is None,
        "Movement draws its own events, so give it only an encoder.",
    )
    require_range("drop_tokens", drop_tokens, 0, 1024)
    kind = kind_of(encoder)
    check_flags(kind, seed=seed, checkpoint=checkpoint, copy=copy, drop_tokens=drop_tokens)

    shorthands = {
        "steps": ("probe.steps", steps),
        "spots": ("measure.spots", spots),
        "events": ("probe.events", events),
    }
    choices = Choices.create(preset, overrides or {}, shorthands)
    choices.agree({"measure.probes": (probe,)}, "the probe", "Choose it with --probe.")
    file = None if events_file is None else _read_events(events_file, choices, kind)
    function, copy = load(kind, encoder, choices, seed=seed, checkpoint=checkpoint, copy=copy)
    if file is None:
        choices.use(*EVENT_KEYS, "measure.spots")
    # The probe's own keys alone, since our encoder needn't fit the world of someone else's.
    own = partial_setting(choices.config | {"world.cells": 8}, "probe.", "measure.", "world.cells")
    choices.use(*(f"probe.{key}" for key in EVALUATORS[probe]().config))
    plan = choices.plan()
    where = f" and {events_file}" if file else ""
    choices.refuse_rest(f"the {probe} probe of {KINDS[kind]}{where}")
    require(len(own.config.measure.spots) == 1, "`probe` takes one number of --spots.")
    own.check()

    devices.announce("float32")
    showers = (own if file else partial_setting(choices.config, "world.")).source
    source = dataclasses.replace(showers, spots=own.config.measure.spots[0], stored=file)
    model = Model(lambda images: _grid_tokens(function(images), drop_tokens))
    if file and tokens is not None:
        saved = (
            read_matrix(tokens, "--tokens=") if isinstance(tokens, str | os.PathLike) else tokens
        )
        model.known = file.inputs, _grid_tokens(saved, drop_tokens)
        check_shape(model.known[1].shape, file.splits.test.stop)
    elif file:
        shape = file.inputs.shape[1:]
        expected = tuple(choices.config[f"world.{key}"] for key in ("cells", "cells", "layers"))
        remedy = "Simulate in the run's world." if kind == "run" else "Check --preset."
        require(shape == expected, f"The images are {shape}, not {expected}. {remedy}")
    try:
        rows = dataclasses.replace(own.evaluator(probe), plan=plan).rows(model, source)
    finally:
        fixed_events.cache_clear()
    return pd.DataFrame(rows).assign(copy=copy)


def _read_events(path: str | os.PathLike, choices: Choices, kind: str) -> ProbeSet:
    """Without the images, unless they are needed."""
    sized = choices.pending.keys() & {"world.cells", "world.layers"}
    arrays, known = read_events(path, images=kind != "tokens" or bool(sized))
    if "world.face" not in known:
        require(
            choices.preset or "world.face" in choices.pending,
            f"{path} lacks `face`, the width of the block, which places each particle among the "
            "tokens. Save it too, or give the --preset or --config.world.face of these events.",
        )
        known["world.face"] = choices.config["world.face"]
        require(known["world.face"] > 0, "world.face must be positive.")
    choices.agree(known, str(path), "Leave it out, or simulate other events.")
    if kind == "tokens":
        choices.agree_with_preset({"world.face": known["world.face"]}, str(path))
    return probe_set_of(arrays, known["world.face"])


def _grid_tokens(tokens: Any, drop: int) -> np.ndarray:
    array = np.asarray(tokens)
    require(
        np.can_cast(array.dtype, np.float64), f"Tokens must be real numbers, not {array.dtype}."
    )
    return array[:, drop:] if array.ndim == 3 else array
