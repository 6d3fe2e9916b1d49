"""`probe`: files, names and config keys become objects, which `scoring` then scores."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.data.plants import as_plants, is_sweep
from jepa_readability.data.source import MAX_SEED
from jepa_readability.encoders.candidates import Candidate, UntrainedFlax
from jepa_readability.encoders.saved import SIZES
from jepa_readability.formats import read_matrix
from jepa_readability.formats.reading import Location
from jepa_readability.probes.choosing import as_probe, configured, options_of
from jepa_readability.probes.features import FeatureProbe
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.config import flatten, section, set_up
from jepa_readability.runtime.errors import (
    require,
    require_whole,
)
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import as_override, option, spelt
from jepa_readability.scoring import sensitivity
from jepa_readability.scoring.encoding import Evaluation
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.score import LONE, reading_features
from jepa_readability.scoring.tokens import score_tokens
from jepa_readability.study.arguments import require_no_keys_of
from jepa_readability.study.choices import Choices
from jepa_readability.study.embeddings import GivenRows, score_given
from jepa_readability.study.encoders import (
    KINDS,
    ON_DISK,
    PYTORCH,
    as_candidate,
    layer_numbers,
    refuse_idle_arguments,
)
from jepa_readability.study.inputs import (
    FACTOR_KEYS,
    as_data_object,
    factor_choice_of,
    keys_read_by_data,
)
from jepa_readability.study.kinds import setting_class, showers
from jepa_readability.study.probe_files import ProbeFiles
from jepa_readability.study.probe_inputs import (
    own_images,
    read_saved,
    require_one_world,
    shower_images,
)
from jepa_readability.study.subjects import leading_kind, subjects_of

_PLAN_KEYS = ("plan.deterministic", "plan.kernels", "plan.render_chunk", "plan.renderer")


def probe(
    encoder: Any = None,
    *,
    data: Any = None,
    world: Any = None,
    layers: str | int | Sequence[int] | None = None,
    embeddings: Any = None,
    factors: Any = None,
    mask: Any = None,
    join: str | None = None,
    events_file: str | os.PathLike | None = None,
    tokens: str | os.PathLike | np.ndarray | None = None,
    drop_tokens: int = 0,
    channel_axis: int | None = None,
    probe: Any = None,
    steps: int | None = None,
    spots: int | None = None,
    events: int | None = None,
    preset: str | None = None,
    seed: int | None = None,
    checkpoint: int | Sequence[int] | None = None,
    copy: str = "default",
    image_size: int | None = None,
    trust_code: bool = False,
    plot: str | os.PathLike | None = None,
    pictures: str | os.PathLike | None = None,
    save: str | os.PathLike | None = None,
    predictions: str | os.PathLike | None = None,
    shots: int | None = None,
    plant: Any = None,
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Scores one encoder or several, and returns rows like those of `results.csv`.

    This is the `probe` command, which takes files and config keys. For arrays and objects, `score`
    and `evaluate` are simpler, and give a `Result`.

    Args:
      encoder: `untrained`, `raw`, a run's folder, a released PyTorch checkpoint, `hf:NAME` on the
        Hugging Face hub or on disk, a PyTorch module, or any function from NumPy images (images,
        height, width, channels) to vectors, tokens (images, tokens, width) or maps. The probes of
        particles need a square row-major grid. A list of names, or a dict, is compared on the same
        rows.
      data: a `Dataset`, a folder or a file of images, or a simulator as an object or
        `FILE.py:Class`, in place of showers.
      world: the showers' `World`, in place of the preset's.
      layers: `all`, or their numbers from 1; the last by default. With it, a function may return
        a list with one entry for each layer.
      embeddings: in place of `encoder`, an array or `FILE[:KEY]` with a vector, tokens or a map
        in each row. Several are given as encoders are.
      factors: of `embeddings`: `FILE[:KEY]`, an array, a dict of arrays or a `DataFrame`. Of
        image files, a table that names them.
      mask: of `embeddings`, 1 for a real token and 0 for padding: an array, a key of their file,
        or `FILE[:KEY]`. By default their file's `mask` or `attention_mask`, if its shape fits.
      join: the column of ids that pairs the rows of those files, or `position`. By default any ids
        that they share.
      events_file: the output of `simulate`, in place of the fixed events.
      tokens: in place of `encoder`, the tokens of `events_file`, or the `.npy` file of them.
      drop_tokens: how many class and register tokens come before the grid.
      channel_axis: of `embeddings`, if their shape doesn't show it.
      probe: `ridge`, `knn`, `mlp`, `linear` (with a noise curve), `attention` or `movement`; on
        showers also `single`, `standardised` or `small`. By default `ridge`, or on plain showers
        `linear`. It may also be `FILE.py:Class`, or anything that `evaluate` takes.
      steps: the most of an attention probe; 10,000 by default, and on showers Kakati's 40,000.
      spots: the graininess of the fixed events; 1,000 by default.
      events: the most examples to use; 12,000 by default, and 100,000 of `embeddings`.
      preset: the world and the untrained encoder; `paper` by default, but `images` for image
        files and objects. A run brings its own.
      seed: of the untrained encoder or twin; 1 by default.
      checkpoint: the step of a run to load, or a list to compare; the latest by default.
      copy: which of a run's or a checkpoint's encoders: `default`, `ema` or `online`.
      image_size: the side that images are resized to for a PyTorch model, in place of its own.
      trust_code: allows running the source of a user's own encoder, which a run's folder keeps.
      plot: a `.png`, `.pdf` or `.svg` file for the scores of `layers`, `plant` or several encoders.
      pictures: such a file for some test images, their nearest neighbours and maps of their tokens.
      save: a new `.safetensors` file with the probed images' embeddings, factors and folds, in
        your order. As `embeddings` and `factors` it gives the same scores, and `audit` reads it.
      predictions: a new `.csv` file for each test row's truth and prediction.
      shots: learn from this many rows of each class, and average over 18 draws of them.
      plant: `KIND:AMPLITUDE[,AMPLITUDE...]` adds the factor `planted` to the images, and gives the
        rows of each `amplitude`. The kinds: `pattern`, `texture`, `bits` and `FILE.py:Class`.
        It may also be a `Plant`, or a list of them, or `sweep` as in `evaluate`.
      overrides: config values by dotted key, such as `probe.noise`.

    Returns:
      Rows with `target`, `metric`, `score`, and its 95% interval `low` to `high`. With `ridge`,
      `knn`, `layers` or a PyTorch model, they also have `layer`, the figures of collapse, and
      `setting`: `trained` or `embeddings`, and the references `untrained`, `raw` and `constant`.
      For several encoders, its `attrs` have the `finding` and the paired `comparisons`.

    Raises:
      InputError: for unusable input, and for an argument or a key that would have no effect.

    Examples:
      >>> z = np.random.default_rng(0).normal(size=(120, 4))
      >>> np.savez("saved.npz", z=z, first=z[:, 0])
      >>> rows = jr.probe(embeddings="saved.npz:z", factors="saved.npz:first")
      >>> rows[["setting", "target", "metric"]]
            setting target metric
      0  embeddings  first     r2
      1    constant  first     r2
    """
    with spelt(as_override):
        set_up(overrides)
        keys = flatten(overrides or {})
        if data is not None and embeddings is None and isinstance(factors, Location):
            require(
                "data.table" not in keys,
                f"Give {option('factors')} or {option('data.table')}, not both.",
            )
            keys["data.table"], factors = os.fspath(factors), None
        role, given = _given(encoder, tokens, embeddings, factors, events_file)
        subjects = subjects_of(role, given, checkpoint)
        kinds = list(dict.fromkeys(subject.kind for subject in subjects.values()))
        kind, several = leading_kind(kinds), len(subjects) > 1
        require_whole(option("drop_tokens"), drop_tokens, 0, 1024)
        refuse_idle_arguments(
            kinds,
            {
                "seed": seed,
                "checkpoint": checkpoint,
                "copy": None if copy == "default" else copy,
                "drop_tokens": drop_tokens or None,
                "layers": layers,
                "image_size": image_size,
                "trust_code": trust_code or None,
                "mask": mask,
                "join": join,
                "channel_axis": channel_axis,
            },
        )
        own_data = kind == "embeddings" or data is not None or bool(keys.get("data.path"))
        _refuse_mixed_images(kind, own_data, world, events_file, preset, plant)
        require(not section(keys, "plant"), f"Name a plant with {option('plant')}.")
        if world is not None:
            require_no_keys_of("world", keys)
            keys |= showers().world_keys(world, for_training=False)

        is_path = isinstance(data, Location)
        data_object = None if data is None or is_path else as_data_object(data)
        cls = setting_class("images" if own_data else "showers")
        path = os.fspath(data) if is_path else None
        if is_sweep(plant) and events is None and "probe.events" not in keys:
            events = sensitivity.IMAGES
        choices = Choices.of(
            keys, cls.defaults(), data=path, steps=steps, spots=spots, events=events, shots=shots
        )

        layers = layer_numbers(layers)
        if probe is None:
            probe = "ridge" if own_data or plant else "linear"
        reader = as_probe(probe, cls.probes, what="The probe of these data")
        reads_features = isinstance(reader, FeatureProbe)
        require(
            reads_features or not (events_file or kind == "embeddings"),
            f"The {reader.title} probe draws its own events. Give only an encoder.",
        )
        # Whether the encoder stands beside its references, layer by layer.
        by_layer = layers is not None or several or kind in PYTORCH
        compared = isinstance(reader, ImageProbe) or (by_layer and reads_features)
        require(compared or not several, f"The {reader.title} probe takes one encoder at a time.")
        _check_seed(seed, has_new_weights=compared or kind == "untrained")
        remedy = f"Choose it with {option('probe')}."
        choices.require_same({"measure.probes": (probe,)}, "the probe", remedy)
        reader = _configured(reader, choices, quick=compared and not own_data)
        # A file that we saved may hold several encoders' embeddings.
        is_saved = isinstance(embeddings, Location) and str(embeddings).endswith(".safetensors")
        files = ProbeFiles.of(plot, pictures, save, predictions)
        require(
            not (is_sweep(plant) and (pictures or predictions)),
            f"A sweep gives only thresholds. Leave out {option('pictures')} and "
            f"{option('predictions')}.",
        )
        files.check(
            encodes=compared and kind not in ("raw", "tokens", "embeddings"),
            has_plant=plant is not None,
            has_curve=reads_features
            and (layers is not None or plant is not None or several or is_saved),
            predicts=isinstance(reader, ImageProbe),
        )

        applied = {key for each in kinds for key in _keys_of_probe(reader, each, compared)}
        work = f"the {reader.title} probe of {KINDS[kind]} here"
        if kind == "embeddings":
            choices.refuse_all_but({*applied, *FACTOR_KEYS}, work)
            sources = {name or LONE: subject.given for name, subject in subjects.items()}
            rows = GivenRows(None, factors, mask, join, drop_tokens, channel_axis)
            choice, max_rows = factor_choice_of(choices.values), choices.values.get("probe.events")
            result = score_given(sources, rows, choice, reading_features(reader), max_rows)
            files.write(result, by_layer=False)
            return _as_rows(result, compared)

        on_disk = {
            name: read_saved(local_path(subject.given), subject.step, copy, trust_code, choices)
            for name, subject in subjects.items()
            if subject.kind in ON_DISK
        }
        require_one_world(on_disk)
        saved = next((x for name, x in on_disk.items() if subjects[name].kind == kind), None)
        applied |= {key for x in on_disk.values() for key in x.config if key.startswith("encoder.")}
        if own_data:
            choices.refuse_all_but(
                {*applied, *keys_read_by_data(choices.values, data_object)}, work
            )
            require(
                compared or kind != "raw", "Movement is of tokens. For pixels, use ridge or knn."
            )
            images = own_images(choices, data_object, kinds, preset, saved, image_size)
        else:
            run = saved if kind == "run" else None
            chosen = showers().choose_showers(choices, preset, events_file, run, kind != "tokens")
            choices.refuse_all_but({*applied, *chosen.keys}, work)
            images = shower_images(chosen, kinds, compared)

        if kind == "tokens":
            assert isinstance(reader, FeatureProbe)
            tokens = read_matrix(tokens, "tokens") if isinstance(tokens, Location) else tokens
            examples = images.source.probe_set(reader.events, reader.plan)
            result = score_tokens(tokens, drop_tokens, examples, reader)
            files.write(result, by_layer=False)
            return _as_rows(result, compared)

        candidates: dict[str, Candidate] = {}
        for name, subject in subjects.items():
            if subject.kind == "raw":
                candidates[name] = images.pixels
            elif subject.kind == "untrained" and images.untrained:
                candidates[name] = UntrainedFlax(images.untrained)
            else:
                built = on_disk[name].build(trust_code) if name in on_disk else subject.given
                candidates[name] = as_candidate(
                    built, drop_tokens=drop_tokens, image_size=image_size, layers=layers
                )
        evaluation = Evaluation(
            probe=reader,
            layers=layers,
            plants=() if plant is None or is_sweep(plant) else as_plants(plant),
            sweeps=is_sweep(plant),
            seed=1 if seed is None else seed,
            pixels=images.pixels if compared else None,
            inspect=files.inspect,
        )
        result = evaluation.of(candidates, images.source)
        files.write(result, by_layer=layers is not None and plant is None)
        return _as_rows(result, compared)


def _given(
    encoder: Any, tokens: Any, embeddings: Any, factors: Any, events_file: Any
) -> tuple[str, Any]:
    """What is to be probed, after the name of its argument."""
    sources = {"tokens": tokens, "embeddings": embeddings, "encoder": encoder}
    given = [name for name, source in sources.items() if source is not None]
    require(len(given) == 1, "Give either an encoder or tokens or embeddings.")
    require(
        tokens is None or events_file,
        f"Tokens need the {option('events_file')} that they were made from.",
    )
    require(
        (embeddings is None) == (factors is None),
        f"{option('embeddings')} and {option('factors')} go together. Give both.",
    )
    return given[0], sources[given[0]]


def _refuse_mixed_images(
    kind: str, own_data: bool, world: Any, events_file: Any, preset: str | None, plant: Any
) -> None:
    for argument, given in (("events_file", events_file), ("world", world)):
        require(not (own_data and given), f"{option(argument)} is for showers. Leave it out.")
    require(
        not (own_data and preset) or kind == "untrained",
        f"On your own data, {option('preset')} only sizes the untrained encoder. Leave it out.",
    )
    require(
        plant is None or not (kind == "embeddings" or events_file),
        f"{option('plant')} changes images before they are encoded. Give an {option('encoder')}, "
        "and no saved file.",
    )


def _check_seed(seed: int | None, has_new_weights: bool) -> None:
    if seed is None:
        return
    require_whole("The seed", seed, 0, MAX_SEED)
    require(
        has_new_weights,
        f"{option('seed')} is for the untrained encoder, or a twin, which this probe doesn't "
        "score. Leave it out.",
    )


def _configured(probe: Evaluator, choices: Choices, quick: bool) -> Evaluator:
    """If `quick`, it has no noise curve unless one was chosen, since each layer's takes long."""
    values = ({"noise": (0.0,)} if quick else {}) | section(choices.values, "probe")
    plan = section({k: x for k, x in choices.values.items() if k in _PLAN_KEYS}, "plan")
    if plan:
        return configured(probe, values, plan=dataclasses.replace(probe.plan, **plan))
    return configured(probe, values)


def _keys_of_probe(probe: Evaluator, kind: str, compared: bool) -> set[str]:
    """The config keys that have an effect, whatever the images are."""
    keys = {"measure.probes", *(f"probe.{key}" for key in options_of(probe))}
    if kind == "raw":
        keys.discard("probe.pooling")
    if kind != "embeddings":
        keys.update(_PLAN_KEYS)
    if kind == "untrained":
        keys.update(f"encoder.{size}" for size in SIZES)
    reads_patches = not isinstance(probe, ImageProbe) and (compared or kind == "raw")
    return keys | {"encoder.patch"} if reads_patches else keys


def _as_rows(result: Result, compared: bool) -> pd.DataFrame:
    """The columns that apply. An encoder that stands alone needs no `setting` and no `layer`."""
    alone = [] if compared else ["setting", "layer"]
    rows = result.rows.drop(columns=["seed", "step", *alone])
    if len(result.encoders) > 1:
        rows.attrs = {"finding": result.finding}
        if result.has_predictions:
            rows.attrs["comparisons"] = result.compare().to_dict("records")
    return rows
