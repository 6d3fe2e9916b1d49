"""Probing one encoder, or saved tokens or embeddings, outside a study."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.pixels import NO_AUGMENTATION
from jepa_readability.data.showers import MIN_EVENTS, fixed_events, probe_set_of, read_events
from jepa_readability.data.simulated import Simulated
from jepa_readability.data.source import ProbeSet, Source
from jepa_readability.data.stored import FEWEST_IMAGES, Dataset, StoredImages
from jepa_readability.encoders.layers import Network, Selection
from jepa_readability.encoders.tokens import Model, check_shape
from jepa_readability.formats import read_matrix
from jepa_readability.probes.evaluators import EVALUATORS, ObjectProbe
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.report.layers import check_plot, write_plot
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.runtime.files import local_path
from jepa_readability.study.choices import EVENT_KEYS, Choices, partial_setting
from jepa_readability.study.comparison import compare
from jepa_readability.study.config import coerce, set_up
from jepa_readability.study.embeddings import ROWS, Inputs, embeddings_probe_set, without_frames
from jepa_readability.study.images import open_data
from jepa_readability.study.request import KINDS, PYTORCH, Loaded, Request, kind_of

_FACTOR_KEYS = ("data.factors", "data.classes", "data.numbers")


def probe(
    encoder: Any = None,
    *,
    data: str | os.PathLike | None = None,
    layers: str | int | Sequence[int] | None = None,
    embeddings: Any = None,
    factors: Any = None,
    mask: Any = None,
    events_file: str | os.PathLike | None = None,
    tokens: str | os.PathLike | np.ndarray | None = None,
    drop_tokens: int = 0,
    channel_axis: int | None = None,
    probe: str | None = None,
    steps: int | None = None,
    spots: int | None = None,
    events: int | None = None,
    preset: str | None = None,
    seed: int | None = None,
    checkpoint: int | None = None,
    copy: str = "default",
    image_size: int | None = None,
    trust_code: bool = False,
    plot: str | os.PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Scores one encoder, and returns rows like those of `results.csv`.

    Args:
      encoder: `untrained`, `raw`, a run's folder, a released PyTorch checkpoint, `hf:NAME` on the
        Hugging Face hub or on disk, a PyTorch module, or any function from NumPy images (images,
        height, width, channels) to vectors, tokens (images, tokens, width) or maps. The probes of
        particles need a square row-major grid.
      data: a file of images and factors, or a simulator `FILE.py:Class`, in place of showers.
      layers: `all`, or their numbers from 1; the last by default. With it, a function may return
        a list with one entry for each layer.
      embeddings: in place of `encoder`, an array or `FILE[:KEY]` with a vector, tokens or a map
        in each row.
      factors: of `embeddings`: `FILE[:KEY]`, an array, a dict of arrays or a `DataFrame`.
      mask: of `embeddings`, 1 for a real token and 0 for padding: an array, a key of their file,
        or `FILE[:KEY]`. By default their file's `mask` or `attention_mask`, if its shape fits.
      events_file: the output of `simulate`, in place of the fixed events.
      tokens: in place of `encoder`, the tokens of `events_file`, or the `.npy` file of them.
      drop_tokens: how many class and register tokens come before the grid.
      channel_axis: of `embeddings`, if their shape doesn't show it.
      probe: `ridge` (the default with `data` or `embeddings`), `knn` or `movement`, and on showers
        also `linear` (the default there), `attention`, `single`, `standardised` or `small`.
      steps: of an attention probe; Kakati's 40,000 by default.
      spots: the graininess of the fixed events; 1,000 by default.
      events: the most examples to use; 12,000 by default, and 100,000 of `embeddings`.
      preset: the world and the untrained encoder; `paper` by default. A run brings its own.
      seed: of the untrained encoder or twin; 1 by default.
      checkpoint: the step of a run to load; the latest by default.
      copy: which of a run's or a checkpoint's encoders: `default`, `ema` or `online`.
      image_size: the side that images are resized to for a PyTorch model, in place of its own.
      trust_code: allows running the source of a user's own encoder, which a run's folder keeps.
      plot: a `.png`, `.pdf` or `.svg` file for the scores of `layers`.
      overrides: config values by dotted key, such as `probe.noise`.

    Returns:
      Rows with `target`, `metric`, `score`, and its 95% interval `low` to `high`. With `ridge`,
      `knn`, `layers` or a PyTorch model, they also have `layer`, the figures of collapse, and
      `setting`: `trained` or `embeddings`, and the references `untrained`, `raw` and `constant`.

    Raises:
      InputError: for unusable input, and for an argument or a key that would have no effect.
    """
    set_up(overrides)
    sources = {"tokens": tokens, "embeddings": embeddings, "encoder": encoder}
    given = [name for name, source in sources.items() if source is not None]
    require(len(given) == 1, "Give either an encoder or tokens or embeddings.")
    kind = given[0] if encoder is None else kind_of(encoder)
    saved = kind == "embeddings"
    require(
        tokens is None or events_file, "Tokens need the --events_file that they were made from."
    )
    require(saved == (factors is not None), "--embeddings and --factors go together. Give both.")
    require(saved or channel_axis is None, "--channel_axis is for --embeddings. Leave it out.")
    require(saved or mask is None, "--mask is for --embeddings. Leave it out.")
    require(plot is None or layers is not None, "--plot draws scores by layer. Add --layers=all.")

    shorthands = {
        "data": ("data.path", None if data is None else os.fspath(data)),
        "steps": ("probe.steps", steps),
        "spots": ("measure.spots", spots),
        "events": ("probe.events", events),
    }
    choices = Choices.create(preset, overrides or {}, shorthands)
    own_data = saved or bool(choices.config["data.path"])
    require(not (own_data and events_file), "--events_file is for showers. Leave it out.")
    require(
        not (own_data and preset) or kind == "untrained",
        "On your own data, --preset only sizes the untrained encoder. Leave it out.",
    )
    probe = ("ridge" if own_data else "linear") if probe is None else probe
    _check_probe(probe, own_data, saved, events_file, layers)
    choices.agree({"measure.probes": (probe,)}, "the probe", "Choose it with --probe.")
    compared = issubclass(EVALUATORS[probe], ImageProbe) or (
        probe != "movement" and (layers is not None or kind in PYTORCH)
    )
    options = seed, checkpoint, copy, drop_tokens, image_size, trust_code
    request = Request(kind, encoder, compared, _selection(layers), *options)
    if saved:
        return _probe_embeddings(
            request, choices, probe, Inputs(embeddings, factors, mask, channel_axis)
        )
    if plot is not None:
        check_plot(local_path(plot))
    try:
        if own_data:
            rows = _probe_data(request, choices, probe)
        else:
            rows = _probe_showers(request, choices, probe, events_file, tokens)
    finally:
        fixed_events.cache_clear()
    if plot is not None:
        write_plot(rows, local_path(plot))
    return rows


def _check_probe(probe: str, own_data: bool, saved: bool, events_file: Any, layers: Any) -> None:
    require_choice("The probe", probe, tuple(EVALUATORS))
    require(
        not own_data or not issubclass(EVALUATORS[probe], ObjectProbe),
        f"The {probe} probe reads showers' particles. Use ridge or knn on your data.",
    )
    if probe == "movement":
        alone = events_file is None and not saved
        require(alone, "Movement draws its own events, so give it only an encoder.")
        require(layers is None, "Movement is of the last layer. Leave out --layers.")


def _selection(layers: Any) -> Selection:
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return layers
    numbers = sorted(set(coerce("Unless it is `all`, each of --layers", layers, (0,))))
    require(numbers and numbers[0] >= 1, "Layers count from 1. Give --layers=all, or such as 1,6.")
    return numbers


def _evaluator(request: Request, choices: Choices, probe: str, where: str = "") -> Any:
    """The probe, once every other choice has been taken up."""
    keys = [f"probe.{key}" for key in EVALUATORS[probe]().config]
    if request.compared and "probe.noise" not in choices.pending:
        choices.config["probe.noise"] = (0.0,)  # A noise curve for each layer takes far longer.
    pixels = request.kind == "raw"
    choices.use(*(key for key in keys if not (pixels and key == "probe.pooling")))
    own = partial_setting(choices.config, "probe.")
    plan = own.plan if request.kind == "embeddings" else choices.plan()
    choices.refuse_rest(f"the {probe} probe of {KINDS[request.kind]}{where}")
    return dataclasses.replace(own.evaluator(probe), plan=plan)


def _probe_embeddings(
    request: Request, choices: Choices, probe: str, inputs: Inputs
) -> pd.DataFrame:
    most = choices.config["probe.events"] if "probe.events" in choices.pending else ROWS
    require_range("--events", most, FEWEST_IMAGES, 10**7)
    choices.use(*_FACTOR_KEYS)
    evaluator = _evaluator(request, choices, probe)
    choice = FactorChoice(*(choices.config[key] for key in _FACTOR_KEYS))
    probe_set = embeddings_probe_set(inputs, choice, most, request.drop_tokens)
    devices.announce("float32")
    return _compare_saved(request, evaluator, probe_set)


def _compare_saved(request: Request, evaluator: Any, probe_set: ProbeSet) -> pd.DataFrame:
    network = Network.of(without_frames, request.drop_tokens)
    rows = compare(evaluator, probe_set, {"embeddings": lambda: network})
    return rows.assign(layer=pd.array([None] * len(rows), "Int64"), copy="none")


def _probe_data(request: Request, choices: Choices, probe: str) -> pd.DataFrame:
    require_range("--events", choices.config["probe.events"], FEWEST_IMAGES, 10**7)
    data = open_data(choices.config)
    source: Source
    if isinstance(data, Dataset):
        choices.use("data.images")
        source = StoredImages(data, data.scale, NO_AUGMENTATION)
    else:
        source = Simulated(data, data.scale)
    choices.use("data.path", *_FACTOR_KEYS)
    loaded = None if request.kind in PYTORCH else request.load(choices, data)
    evaluator = _evaluator(request, choices, probe, " on your data")
    devices.announce("float32")
    if loaded is None:
        example = source.probe_set(FEWEST_IMAGES, evaluator.plan).inputs[:1][0]
        loaded = request.load_pytorch(data.span, example)
    return _rows(request, loaded, evaluator, source, patch=1)


def _probe_showers(
    request: Request, choices: Choices, probe: str, events_file: Any, tokens: Any
) -> pd.DataFrame:
    kind = request.kind
    file = None if events_file is None else _read_events(events_file, choices, kind)
    loaded = None if kind in (*PYTORCH, "tokens") else request.load(choices, None)
    if file is None:
        choices.use(*EVENT_KEYS, "measure.spots")
    if request.compared and issubclass(EVALUATORS[probe], ObjectProbe):
        choices.use("encoder.patch")  # Of the pixels.
        require_range("encoder.patch", choices.config["encoder.patch"], 1, 64)
    # The probe's own keys alone, since our encoder needn't fit the world of someone else's.
    own = partial_setting(choices.config | {"world.cells": 8}, "probe.", "measure.", "world.cells")
    evaluator = _evaluator(request, choices, probe, f" and {events_file}" if file else "")
    require(len(own.config.measure.spots) == 1, "`probe` takes one number of --spots.")
    own.check()

    devices.announce("float32")
    showers = (own if file else partial_setting(choices.config, "world.")).source
    source = dataclasses.replace(showers, spots=own.config.measure.spots[0], stored=file)
    if file and kind == "tokens":
        return _probe_tokens(request, evaluator, file, tokens)
    if file:
        shape = file.inputs.shape[1:]
        expected = tuple(choices.config[f"world.{key}"] for key in ("cells", "cells", "layers"))
        remedy = "Simulate in the run's world." if kind == "run" else "Check --preset."
        require(shape == expected, f"The images are {shape}, not {expected}. {remedy}")
    if loaded is None:
        # Of the first events, so that the scale doesn't depend on their number.
        some = source.probe_set(MIN_EVENTS, evaluator.plan).inputs[:MIN_EVENTS]
        loaded = request.load_pytorch((float(some.min()), float(some.max())), some[0])
    return _rows(request, loaded, evaluator, source, choices.config["encoder.patch"])


def _probe_tokens(request: Request, evaluator: Any, events: ProbeSet, tokens: Any) -> pd.DataFrame:
    stored = isinstance(tokens, str | os.PathLike)
    array = np.asarray(read_matrix(tokens, "--tokens=") if stored else tokens)
    require(
        np.can_cast(array.dtype, np.float64), f"Tokens must be real numbers, not {array.dtype}."
    )
    grid = array[:, request.drop_tokens :] if array.ndim == 3 else array
    check_shape(grid.shape, events.splits.test.stop)
    if request.compared:
        return _compare_saved(request, evaluator, events._replace(inputs=array))
    return pd.DataFrame(evaluator.score(grid, events.objects)).assign(copy="none")


def _rows(
    request: Request, loaded: Loaded, evaluator: Any, source: Source, patch: int
) -> pd.DataFrame:
    network = loaded.network
    if not request.compared:
        model = Model(network.last)
        return pd.DataFrame(evaluator.rows(model, source)).assign(copy=loaded.copy)
    name = "untrained" if request.kind == "untrained" else "trained"
    networks = {} if request.kind == "raw" else {name: lambda: network}
    networks |= {"untrained": loaded.twin} if loaded.twin else {}
    probe_set = source.probe_set(evaluator.events, evaluator.plan)
    rows = compare(evaluator, probe_set, networks, request.layers, patch)
    return rows.assign(copy=np.where(rows.setting == "trained", loaded.copy, "none"))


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
