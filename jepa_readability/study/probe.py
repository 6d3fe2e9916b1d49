"""Probing one encoder, or saved tokens or embeddings, with a study's sources and evaluators."""

import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from tqdm.auto import tqdm

from jepa_readability.audit import collapse_figures
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.plants import PLANTED, parse_plant
from jepa_readability.data.source import ProbeSet, Source
from jepa_readability.data.statistics import Score
from jepa_readability.data.stored import FEWEST_IMAGES, forget_datasets
from jepa_readability.encoders.model import Layers, Model, raw_model
from jepa_readability.encoders.tokens import check_shape
from jepa_readability.formats import read_matrix
from jepa_readability.probes.ceiling import WITH_CEILING, Ceiling
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.pictures import look_inside
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.report import drawing, planted
from jepa_readability.report.layers import FIGURES, check_plot, planted_curves, write_plot
from jepa_readability.report.pictures import inside
from jepa_readability.runtime import devices
from jepa_readability.runtime.config import coerce, flatten, nest, section, set_up
from jepa_readability.runtime.errors import require, require_choice, require_range, warn
from jepa_readability.runtime.files import local_path, write_bytes
from jepa_readability.study.embeddings import (
    MOST_ROWS,
    FixedSource,
    SavedRows,
    embeddings_probe_set,
    without_frames,
)
from jepa_readability.study.images import FACTOR_KEYS
from jepa_readability.study.kinds import setting_class
from jepa_readability.study.presets import CEILING
from jepa_readability.study.request import PYTORCH, Request, kind_of

_WIDEST_AUDITED = 4096  # A wider covariance would cost more than the probes.


def probe(
    encoder: Any = None,
    *,
    data: str | os.PathLike | None = None,
    layers: str | int | Sequence[int] | None = None,
    embeddings: Any = None,
    factors: Any = None,
    mask: Any = None,
    join: str | None = None,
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
    pictures: str | os.PathLike | None = None,
    save: str | os.PathLike | None = None,
    plant: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Scores one encoder, and returns rows like those of `results.csv`.

    Args:
      encoder: `untrained`, `raw`, a run's folder, a released PyTorch checkpoint, `hf:NAME` on the
        Hugging Face hub or on disk, a PyTorch module, or any function from NumPy images (images,
        height, width, channels) to vectors, tokens (images, tokens, width) or maps. The probes of
        particles need a square row-major grid.
      data: a folder or a file of images, or a simulator `FILE.py:Class`, in place of showers.
      layers: `all`, or their numbers from 1; the last by default. With it, a function may return
        a list with one entry for each layer.
      embeddings: in place of `encoder`, an array or `FILE[:KEY]` with a vector, tokens or a map
        in each row.
      factors: of `embeddings`: `FILE[:KEY]`, an array, a dict of arrays or a `DataFrame`.
      mask: of `embeddings`, 1 for a real token and 0 for padding: an array, a key of their file,
        or `FILE[:KEY]`. By default their file's `mask` or `attention_mask`, if its shape fits.
      join: the column of ids that pairs the rows of those files, or `position`. By default any ids
        that they share.
      events_file: the output of `simulate`, in place of the fixed events.
      tokens: in place of `encoder`, the tokens of `events_file`, or the `.npy` file of them.
      drop_tokens: how many class and register tokens come before the grid.
      channel_axis: of `embeddings`, if their shape doesn't show it.
      probe: `ridge`, `knn`, `linear` (with a noise curve), `attention` or `movement`; on showers
        also `single`, `standardised` or `small`. By default `ridge`, or on plain showers `linear`.
      steps: the most of an attention probe; 10,000 by default, and on showers Kakati's 40,000.
      spots: the graininess of the fixed events; 1,000 by default.
      events: the most examples to use; 12,000 by default, and 100,000 of `embeddings`.
      preset: the world and the untrained encoder; `paper` by default. A run brings its own.
      seed: of the untrained encoder or twin; 1 by default.
      checkpoint: the step of a run to load; the latest by default.
      copy: which of a run's or a checkpoint's encoders: `default`, `ema` or `online`.
      image_size: the side that images are resized to for a PyTorch model, in place of its own.
      trust_code: allows running the source of a user's own encoder, which a run's folder keeps.
      plot: a `.png`, `.pdf` or `.svg` file for the scores of `layers` or of `plant`.
      pictures: such a file for some test images, their nearest neighbours and maps of their tokens.
      save: a new `.safetensors` file for `audit`, with the probed images' mean tokens and factors.
      plant: `KIND:AMPLITUDE[,AMPLITUDE...]` adds the factor `planted` to the images, and gives the
        rows of each `amplitude`. The kinds: `pattern`, `texture`, `bits` and `FILE.py:Class`.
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
    require(saved or join is None, "--join is for --embeddings. Leave it out.")
    require(saved or mask is None, "--mask is for --embeddings. Leave it out.")
    require(
        plot is None or ((layers is not None or plant) and probe != "movement"),
        "--plot draws scores by layer or by amplitude. Add --layers=all, or --plant.",
    )
    require(not section(flatten(overrides or {}), "plant"), "Name a plant with --plant.")

    own_data = saved or data is not None or bool(flatten(overrides or {}).get("data.path"))
    require(not (own_data and events_file), "--events_file is for showers. Leave it out.")
    require(
        not (own_data and preset) or kind == "untrained",
        "On your own data, --preset only sizes the untrained encoder. Leave it out.",
    )
    require(
        plant is None or not (saved or events_file),
        "--plant changes images before they are encoded. Give an --encoder, and no saved file.",
    )
    cls = setting_class("images" if own_data else "showers")
    if probe is None:
        probe = "ridge" if own_data or plant else "linear"
    require_choice("The probe of these data", probe, tuple(cls.probes))
    require(
        not plant or probe == "movement" or issubclass(cls.probes[probe], ImageProbe),
        f"On showers the {probe} probe reads particles, and not the plant. Use ridge or knn.",
    )
    if moves := probe == "movement":
        require(not (events_file or saved), "Movement draws its own events. Give only an encoder.")
        require(layers is None, "Movement is of the last layer. Leave out --layers.")
    by_layer = layers is not None or kind in PYTORCH
    request = Request(
        kind=kind,
        encoder=encoder,
        probe=probe,
        setting_class=cls,
        compared=issubclass(cls.probes[probe], ImageProbe) or (by_layer and not moves),
        preset=preset,
        events_file=events_file,
        layers=_layer_numbers(layers),
        seed=seed,
        checkpoint=checkpoint,
        copy=copy,
        drop_tokens=drop_tokens,
        image_size=image_size,
        trust_code=trust_code,
    )
    shorthands = {
        "data": ("data.path", None if data is None else os.fspath(data)),
        "steps": ("probe.steps", steps),
        "spots": ("measure.spots", spots),
        "events": ("probe.events", events),
    }
    request.choose(overrides or {}, shorthands)
    request.agree({"measure.probes": (probe,)}, "the probe", "Choose it with --probe.")
    encodes = request.compared and kind not in ("raw", "tokens", "embeddings")
    if save is not None:
        require(encodes and not plant, "--save needs an encoder, ridge or knn, and no --plant.")
        request.save = local_path(save)
        new = request.save.suffix == ".safetensors" and not request.save.exists()
        require(new, f"--save must name a .safetensors file that doesn't exist, not {save}.")
    if pictures is not None:
        require(encodes, "--pictures needs an encoder, and ridge, knn or --layers. Leave it out.")
        request.pictures = local_path(pictures)
        check_plot(request.pictures)
    if saved:
        return _probe_embeddings(request, SavedRows(embeddings, factors, mask, channel_axis, join))
    if plot is not None:
        check_plot(local_path(plot))
    try:
        if plant is not None:
            return _probe_planted(request, plant, plot)
        rows = _probe_encoder(request, tokens)
    finally:
        forget_datasets()
    if plot is not None:
        write_plot(rows, local_path(plot))
    return rows


def _layer_numbers(layers: Any) -> Layers:
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return layers
    numbers = sorted(set(coerce("Unless it is `all`, each of --layers", layers, (0,))))
    require(numbers and numbers[0] >= 1, "Layers count from 1. Give --layers=all, or such as 1,6.")
    return numbers


def _probe_embeddings(request: Request, saved: SavedRows) -> pd.DataFrame:
    request.chosen.pop("data.path", None)  # It is refused, and needn't be opened first.
    request.fixed["probe.events"] = MOST_ROWS
    request.use(*FACTOR_KEYS)
    config = request.resolve()
    evaluator = request.evaluator(request.setting_class("embeddings", nest(config)))
    require_range("--events", config["probe.events"], FEWEST_IMAGES, 10**7)
    choice = FactorChoice(*(config[key] for key in FACTOR_KEYS))
    probe_set = embeddings_probe_set(saved, choice, config["probe.events"], request.drop_tokens)
    devices.announce("float32")
    return _compare_saved(request, evaluator, probe_set)


def _probe_encoder(request: Request, tokens: Any) -> pd.DataFrame:
    setting = request.setting_class.for_probe(request)
    evaluator, source = request.evaluator(setting), setting.source
    copy = request.saved.copy if request.saved else "none"
    require_range("--events", setting.config.probe.events, FEWEST_IMAGES, 10**7)
    if not request.repeat:
        devices.announce("float32")
    if request.kind == "tokens":
        stored = isinstance(tokens, str | os.PathLike)
        array = np.asarray(read_matrix(tokens, "--tokens=") if stored else tokens)
        require(np.can_cast(array.dtype, np.float64), f"Tokens must be real, not {array.dtype}.")
        events = source.probe_set(setting.config.probe.events, setting.plan)._replace(inputs=array)
        grid = array[:, request.drop_tokens :] if array.ndim == 3 else array
        check_shape(grid.shape, events.splits.test.stop)
        if request.compared:
            return _compare_saved(request, evaluator, events)
        model, source = (
            Model.of(np.asarray).knowing(array, None, {"tokens": grid}),
            FixedSource(events),
        )
    elif request.compared:
        require_range("encoder.patch", patch := setting.config.encoder.patch, 1, 64)
        own = request.models(setting) if request.kind != "raw" else ()
        rows = _compare(
            request, evaluator, source, itertools.chain(own, [("raw", raw_model(patch))])
        )
        return rows.assign(copy=np.where(rows.setting == "trained", copy, "none"))
    else:
        _, model = next(request.models(setting))
    return pd.DataFrame(evaluator.complete(evaluator.rows(model, source))).assign(copy=copy)


def _probe_planted(request: Request, plant: str, plot: str | os.PathLike | None) -> pd.DataFrame:
    (kind, amplitudes), parts = parse_plant(plant), []
    # The strongest comes last, for the pictures.
    for amplitude in tqdm(amplitudes[::-1], "amplitudes", leave=False, delay=2):
        request.chosen |= {"plant.kind": kind, "plant.amplitude": amplitude}
        rows, setting = _probe_encoder(request, None), request.setting_class.for_probe(request)
        if kind in WITH_CEILING and request.compared:
            ceiling = Ceiling(plan=setting.plan, events=setting.config.probe.events)
            (top,) = ceiling.complete(ceiling.rows(None, setting.source))
            rows = pd.DataFrame(
                [*rows.to_dict("records"), top | {"setting": CEILING, "copy": "none"}]
            )
        parts += rows.assign(amplitude=amplitude).to_dict("records")
        request.repeat = True
    rows = pd.DataFrame(parts)
    rows = rows.astype({"layer": "Int64"}) if request.compared else rows
    if plot is not None:
        drawing.save(
            planted.figure(planted_curves(rows), setting.planted_example()[PLANTED]),
            local_path(plot),
        )
    return rows


def _compare_saved(request: Request, evaluator: Evaluator, probe_set: ProbeSet) -> pd.DataFrame:
    models = [("embeddings", Model.of(without_frames, request.drop_tokens))]
    rows = _compare(request, evaluator, FixedSource(probe_set), models)
    return rows.assign(layer=pd.array([None] * len(rows), "Int64"), copy="none")


def _compare(
    request: Request, evaluator: Evaluator, source: Source, models: Iterable[tuple[str, Model]]
) -> pd.DataFrame:
    """Rows by `setting`, `layer` and `target`, which end with a constant guess."""
    rows: list[dict] = []
    for setting, model in models:
        inputs, factors, splits, _, groups = source.probe_set(
            evaluator.config["events"], evaluator.plan
        )
        if not rows and not request.repeat:
            require(factors, "These images have no labels to probe.")
            sizes = (split.stop - split.start for split in splits)
            print("Rows: {:,} train, {:,} validate and {:,} test.".format(*sizes), file=sys.stderr)
        chosen, pooling = (
            None if setting == "raw" else request.layers,
            evaluator.config.get("pooling"),
        )
        for layer in tqdm(model.layers(inputs, chosen, pooling), "probing", leave=False, delay=2):
            where = {"setting": setting, "layer": 0 if setting == "raw" else layer.number}
            details = _figures(layer.vectors, setting) | {"layer_name": layer.name}
            scores = evaluator.complete(evaluator.rows(layer.model, source))
            rows += [where | row | details for row in scores]
        if request.save and setting == rows[0]["setting"]:
            arrays = {**factors, "subject": groups, "embeddings": layer.vectors}
            arrays = {key: np.array(x, order="C") for key, x in arrays.items() if x is not None}
            write_bytes(request.save, safetensors.numpy.save(arrays))
        if request.pictures and setting == rows[0]["setting"]:
            span = np.min(inputs[:200]).item(), np.max(inputs[:200]).item()
            drawing.save(
                inside(look_inside(model, inputs, layer.vectors, splits, span)), request.pictures
            )
    targets, guesses = {row["target"] for row in rows}, evaluator.constant_rows(source)
    rows += [
        {"setting": "constant"} | r for r in evaluator.complete(guesses) if r["target"] in targets
    ]
    table = pd.DataFrame(rows).astype({"layer": "Int64"} | dict.fromkeys(Score._fields, float))
    return table if table.layer_name.fillna("").any() else table.drop(columns="layer_name")


def _figures(vectors: np.ndarray, setting: str) -> dict[str, Any]:
    if 2 <= vectors.shape[1] <= _WIDEST_AUDITED:
        figures = collapse_figures(vectors)
        kinds = ",".join(figures["collapse"]) or "none"
        return {key: figures[key] for key in FIGURES} | {"collapse": kinds}
    if setting != "raw":
        warn(f"Collapse figures need a width of 2 to {_WIDEST_AUDITED:,}, not {vectors.shape[1]}.")
    return dict.fromkeys(FIGURES)
