"""From embeddings and their factors to a `Result`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jepa_readability.data.columns import as_columns, require_one_order, steps_of
from jepa_readability.data.dataset import FEWEST_IMAGES
from jepa_readability.data.roles import Annotations, factor_choice
from jepa_readability.data.source import MAX_SEED, ProbeSet
from jepa_readability.data.splits import FEWEST_GROUPS, MOST_ROWS, linked, row_hashes
from jepa_readability.encoders.layers import Layer
from jepa_readability.probes.choosing import as_probe, with_arguments
from jepa_readability.probes.features import FeatureProbe
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.report.scores import CONSTANT
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import InputError, require, require_whole, warn
from jepa_readability.runtime.options import option
from jepa_readability.scoring.embeddings import EmbeddingArray, as_array
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.scorecard import Scorecard, warn_of_sample

LONE = "embeddings"  # The setting of an array that has no name.


def score(
    embeddings: Any,
    factors: Any,
    *,
    groups: Any = None,
    split: Any = None,
    probe: Any = "ridge",
    seed: int = 0,
    classes: Sequence[str] | None = None,
    numbers: Sequence[str] | None = None,
    missing: Any = None,
    pooling: str | None = None,
    mask: Any = None,
    drop_tokens: int = 0,
    channel_axis: int | None = None,
    max_rows: int | None = None,
    shots: int | None = None,
) -> Result:
    """Scores how well each factor can be read from embeddings, on rows that the probe never saw.

    Without a `split`, every row is tested once, in six folds; past 20,000 rows, one fold is.
    `groups`, `split`, `classes`, `numbers` and `missing` are as in `Dataset`.

    Args:
      embeddings: an array or a tensor with a vector, tokens or a feature map in each row. A dict
        of them is scored on the same folds, and its keys become the `setting`.
      factors: a dict of arrays, a `DataFrame`, or one array. For sequences of (episodes, steps,
        width), one of (episodes, steps, ...) is read from each step, and an episode is a group.
      probe: `ridge`, `knn`, `mlp`, or for tokens `linear` (with a noise curve) or `attention`. Or
        any scikit-learn estimator, or your subclass of `probes.ImageProbe`.
      seed: of the folds, and of an estimator that has no `random_state`.
      pooling: of tokens: `mean`, `class`, `grid2` or `grid`. By default training rows choose.
      mask: (rows, tokens), 1 for a real token and 0 for padding.
      drop_tokens: how many class and register tokens come before the others.
      channel_axis: of a feature map, if its shape doesn't show it.
      max_rows: the most rows to use, apart from a test split of your own; 100,000 by default.
      shots: learn from this many rows of each class, and average over 18 draws of them.

    Returns:
      A `Result`, which also has the score of a `constant` guess.

    Raises:
      InputError: for unusable input, and for an argument that would have no effect.

    Examples:
      >>> from sklearn.datasets import load_digits
      >>> pixels, digit = load_digits(return_X_y=True)
      >>> print(jr.score(pixels, {"digit": digit}, probe="knn").finding)
      digit: embeddings has accuracy 0.9... (...), against 0.1... for constant.
    """
    devices.set_up()
    require_whole(option("seed"), seed, 0, MAX_SEED)
    reader = reading_features(with_arguments(as_probe(probe, seed=seed), pooling, max_rows, shots))

    if isinstance(embeddings, Mapping):
        given = named_settings(embeddings, "embeddings", reserved=[CONSTANT])
    else:
        given = {LONE: embeddings}
    require_one_order([*given.values(), factors, groups, split])
    given = {name: as_array(f"`{name}`", array) for name, array in given.items()}
    counts = {name: len(array) for name, array in given.items()}
    require(len(set(counts.values())) == 1, f"The embeddings differ in their rows: {counts}.")

    shape = next(iter(given.values())).shape
    columns = as_columns(factors, shape[0])
    steps = 0 if pooling or drop_tokens else steps_of(shape, columns)
    arrays = {
        name: EmbeddingArray.of(f"`{name}`", array, mask, drop_tokens, channel_axis, steps)
        for name, array in given.items()
    }
    choice = factor_choice(classes=classes, numbers=numbers, missing=missing)
    annotations = Annotations.of_arrays(columns, shape[0], groups, split, choice, steps)
    if max_rows is None and reader.events != FeatureProbe.events:
        max_rows = reader.events  # A probe object's own.
    return score_embeddings(arrays, annotations, reader, max_rows, seed)


def named_settings(given: Mapping, what: str, reserved: Sequence[str]) -> dict[str, Any]:
    """A caller's dict, whose keys may be numbers such as epochs, by the names of its settings."""
    named = {str(name): thing for name, thing in given.items()}
    require(named, f"The dict of {what} is empty.")
    require(len(named) == len(given) and all(named), f"The {what} each need a name of their own.")
    for name in reserved:
        require(name not in named, f"{name!r} is the name of a reference. Choose another.")
    return named


def reading_features(probe: Evaluator) -> FeatureProbe:
    if not isinstance(probe, FeatureProbe):
        raise InputError(f"The {probe.title} probe needs an encoder, and not just its embeddings.")
    return probe


def score_embeddings(
    arrays: Mapping[str, EmbeddingArray],
    annotations: Annotations,
    probe: FeatureProbe,
    max_rows: int | None = None,
    seed: int = 0,
    audits: bool = False,
) -> Result:
    """Divides the rows once, and scores each array on them."""
    max_rows = MOST_ROWS if max_rows is None else max_rows
    require_whole(option("events"), max_rows, FEWEST_IMAGES, 10**7)
    kept = next(iter(arrays.values())).kept
    annotations, copies = inspected(arrays.values(), annotations)

    division = annotations.divide(copies, max_rows, seed, embedded=True)
    examples = ProbeSet.of_rows(None, annotations.factors, division, annotations.classes, seed)
    examples = examples._replace(rows=kept[examples.user_rows])
    if len(kept) > max_rows:
        warn_of_sample(examples.size, len(kept), "rows")
    if division.dropped:
        warn(f"{division.dropped:,} rows are left out, since a copy of each is held out.")
    if not division.own_test:
        examples = examples.crossed()
    layers = ((name, x.layer(examples.user_rows, probe.reads)) for name, x in arrays.items())
    return score_layers(layers, examples, probe, audits)


def inspected(
    arrays: Iterable[EmbeddingArray], annotations: Annotations
) -> tuple[Annotations, np.ndarray]:
    """`Annotations.inspect`, of the rows that are more than padding."""
    arrays = list(arrays)
    hashes, sketches = zip(*(array.survey() for array in arrays), strict=True)
    annotations, copies = annotations.of_rows(arrays[0].kept).inspect(
        list(sketches), _copies(hashes), embedded=True
    )
    require(annotations.factors, "There is no factor to probe: only constants, ids or groups.")
    return annotations, copies


def score_layers(
    layers: Iterable[tuple[str, Layer]], examples: ProbeSet, probe: FeatureProbe, audits: bool
) -> Result:
    """Each is the features of the `examples`, after its setting."""
    devices.announce("float32")
    card, settings = Scorecard(probe, audits), []
    for name, layer in layers:
        card.score({"setting": name, "step": None}, layer, examples)
        settings.append(name)
    card.score_constant({}, examples)
    return card.result(settings, examples.seed)


def _copies(hashes: Sequence[np.ndarray]) -> np.ndarray:
    """Codes that join the rows which are equal in any of the arrays, and so may be one input.

    An array that has collapsed to a few points shows no copies, unless all have collapsed.
    """
    telling = [x for x in hashes if len(np.unique(x)) >= FEWEST_GROUPS]
    return linked(telling) if telling else row_hashes(np.column_stack(hashes))
