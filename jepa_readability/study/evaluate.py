"""`evaluate`: a caller's encoders and images become objects, which `scoring` then scores."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jepa_readability.data.dataset import Dataset
from jepa_readability.data.plants import as_plants, is_sweep
from jepa_readability.data.simulated import Simulated
from jepa_readability.data.source import MAX_SEED, ImageSource
from jepa_readability.data.stored import StoredImages
from jepa_readability.encoders.candidates import RAW, Candidate, Pixels, UntrainedFlax
from jepa_readability.encoders.saved import load_encoder
from jepa_readability.probes.choosing import PROBES, as_probe, with_arguments
from jepa_readability.probes.features import FeatureProbe
from jepa_readability.report.layers import TWIN
from jepa_readability.report.scores import CEILING, CONSTANT
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import require, require_whole
from jepa_readability.runtime.options import arguments_of, option
from jepa_readability.scoring import sensitivity
from jepa_readability.scoring.encoding import UNNAMED, Evaluation
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.score import named_settings
from jepa_readability.study.encoders import (
    ON_DISK,
    as_candidate,
    kind_of,
    layer_numbers,
    pixels_for,
    preset_encoder,
    refuse_idle_arguments,
)
from jepa_readability.study.inputs import Data, as_data_object, open_data
from jepa_readability.study.kinds import is_world, showers


def evaluate(
    encoders: Any,
    data: Any,
    *,
    probe: Any = "ridge",
    layers: str | int | Sequence[int] | None = None,
    plants: Any = None,
    seed: int = 1,
    pooling: str | None = None,
    max_rows: int | None = None,
    drop_tokens: int = 0,
    image_size: int | None = None,
    shots: int | None = None,
) -> Result:
    """Encodes images, and scores how well each factor can be read from the result.

    Each encoder stands beside its untrained twin, if it has one, the `raw` pixels and a `constant`
    guess. A lone encoder's setting is `trained`, and its twin's `untrained`.

    Every image is tested, in six folds, unless the data bring a split. An encoder of ours is tested
    only on images that it wasn't trained on. For any other that was, give the data a `split`.

    Args:
      encoders: a PyTorch module; `hf:NAME` on the Hugging Face hub or on disk; a run's folder, an
        exported file or what `load_encoder` gives; a bound Flax module; `untrained`; `raw`; or any
        function from NumPy images (images, height, width, channels) to vectors, tokens or maps. A
        dict of them is scored on the same rows. Its keys become the `setting`, and a twin's is
        `KEY_untrained`.
      data: a `Dataset` or whatever makes one, a path that `read` takes, a simulator, or a `World`.
      probe: as in `score`, or `movement`, or any `probes.Evaluator`. In a `World`, `linear` and
        `attention` read each particle.
      layers: `all`, or their numbers from 1; the last by default. With it, a function may return a
        list with an entry for each layer.
      plants: a `Plant`, or a list of one kind. Each adds the factor `planted` to the images, and
        gives the rows of its `amplitude`. `sweep` finds the weakest stripes that each layer shows,
        at each `frequency`, on 480 images by default.
      seed: of untrained weights, and of an estimator that has no `random_state`.
      pooling: as in `score`, or `pooler` for a model's own embedding.
      max_rows: the most examples to use, apart from a test split of your own; 12,000 by default.
      drop_tokens: how many class and register tokens a function or a module gives first.
      image_size: the side that images are resized to for a PyTorch model, in place of its own.
      shots: as in `score`.

    Returns:
      A `Result`.

    Raises:
      InputError: for unusable input, and for an argument that would have no effect.

    Examples:
      >>> images = np.random.default_rng(0).random((300, 8, 8))
      >>> data = jr.Dataset(images, {"brightness": images.mean((1, 2))})
      >>> result = jr.evaluate(lambda x: x.mean(1)[..., 0], data)
      >>> print(result.finding)
      brightness: trained has R² 1.000 (...), against 1.000 for raw and ... for constant.
    """
    devices.set_up()
    require_whole(option("seed"), seed, 0, MAX_SEED)
    given = by_name(encoders)
    kinds = {name: kind_of(encoder) for name, encoder in given.items()}
    refuse_names_of_references(kinds)
    require_whole(option("drop_tokens"), drop_tokens, 0, 1024)
    arguments = {"layers": layers, "drop_tokens": drop_tokens or None, "image_size": image_size}
    refuse_idle_arguments(dict.fromkeys(kinds.values()), arguments)
    layers = layer_numbers(layers)
    sweeps = is_sweep(plants)
    plants = () if plants is None or sweeps else as_plants(plants)
    if sweeps and max_rows is None and probe == "ridge":
        max_rows = sensitivity.IMAGES
    named = showers().PROBES if is_world(data) else PROBES
    reader = with_arguments(as_probe(probe, named, seed), pooling, max_rows, shots)

    if is_world(data):
        source, untrained = showers().in_world(data)
        pixels = Pixels(untrained.patch)
    else:
        source = source_of(_opened(data))
        untrained = preset_encoder("images", source.image_shape, {})
        pixels = pixels_for(source.image_shape)

    candidates: dict[str, Candidate] = {}
    for name, encoder in given.items():
        if kinds[name] == "raw":
            candidates[name] = pixels
        elif kinds[name] == "untrained":
            candidates[name] = UntrainedFlax(untrained)
        else:
            encoder = load_encoder(encoder) if kinds[name] in ON_DISK else encoder
            candidates[name] = as_candidate(
                encoder, drop_tokens=drop_tokens, image_size=image_size, layers=layers
            )
    references = pixels if isinstance(reader, FeatureProbe) else None
    evaluation = Evaluation(
        probe=reader, layers=layers, plants=plants, sweeps=sweeps, seed=seed, pixels=references
    )
    return evaluation.of(candidates, source)


def _opened(data: Any) -> Data:
    if not isinstance(data, str | os.PathLike):
        return open_data({}, as_data_object(data))
    with arguments_of("read"):
        return open_data({"data.path": os.fspath(data)})


def source_of(data: Data) -> ImageSource:
    """A user's images or simulator, to be probed and not trained on."""
    if isinstance(data, Dataset):
        return StoredImages(data, data.scale)
    return Simulated(data, data.scale)


def by_name(encoders: Any) -> dict[str, Any]:
    if isinstance(encoders, Mapping):
        return named_settings(encoders, "encoders", reserved=[CONSTANT, CEILING])
    return {UNNAMED: encoders}


def refuse_names_of_references(kinds: Mapping[str, str]) -> None:
    for name, kind in kinds.items():
        is_twins = name.endswith(TWIN) and name.removesuffix(TWIN) in kinds
        is_pixels = name == RAW and kind != "raw"
        require(
            not (is_twins or is_pixels), f"{name!r} is the name of a reference. Choose another."
        )
