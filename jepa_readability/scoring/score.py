"""From embeddings and their factors to a `Result`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jepa_readability.data.dataset import FEWEST_IMAGES
from jepa_readability.data.roles import Annotations, factor_choice, require_one_order
from jepa_readability.data.source import MAX_SEED, ProbeSet
from jepa_readability.data.splits import FEWEST_GROUPS, MOST_ROWS, linked, row_hashes
from jepa_readability.probes.choosing import as_probe, with_arguments
from jepa_readability.probes.features import FeatureProbe
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import InputError, require, require_whole, warn
from jepa_readability.runtime.options import option
from jepa_readability.scoring.embeddings import EmbeddingArray
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.scorecard import CONSTANT, Scorecard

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
) -> Result:
    """Scores how well each factor can be read from embeddings, on rows that the probe never saw.

    `groups`, `split`, `classes`, `numbers` and `missing` are as in `Dataset`.

    Args:
      embeddings: an array or a tensor with a vector, tokens or a feature map in each row. A dict
        of them is scored on the same split, and its keys become the `setting`.
      factors: a dict of arrays, a `DataFrame`, or one array.
      probe: `ridge`, `knn`, `mlp`, or for tokens `linear` (with a noise curve) or `attention`. Or
        any scikit-learn estimator, or your subclass of `probes.ImageProbe`.
      seed: of the split, and of an estimator that has no `random_state`.
      pooling: of tokens: `mean`, `class`, `grid2` or `grid`. By default the validation rows choose.
      mask: (rows, tokens), 1 for a real token and 0 for padding.
      drop_tokens: how many class and register tokens come before the others.
      channel_axis: of a feature map, if its shape doesn't show it.
      max_rows: the most rows to use, apart from a test split of your own; 100,000 by default.

    Returns:
      A `Result`, which also has the score of a `constant` guess.

    Raises:
      InputError: for unusable input, and for an argument that would have no effect.

    Examples:
      >>> from sklearn.datasets import load_digits
      >>> pixels, digit = load_digits(return_X_y=True)
      >>> print(jr.score(pixels, {"digit": digit}, probe="knn").finding)
      digit: embeddings has accuracy 0.9... (...), against 0.0... for constant.
    """
    devices.set_up()
    require_whole(option("seed"), seed, 0, MAX_SEED)
    reader = with_arguments(as_probe(probe, seed=seed), pooling, max_rows)

    if isinstance(embeddings, Mapping):
        given = named_settings(embeddings, "embeddings", reserved=[CONSTANT])
    else:
        given = {LONE: embeddings}
    arrays = {
        name: EmbeddingArray.of(f"`{name}`", array, mask, drop_tokens, channel_axis)
        for name, array in given.items()
    }
    counts = {name: len(array) for name, array in arrays.items()}
    require(len(set(counts.values())) == 1, f"The embeddings differ in their rows: {counts}.")

    require_one_order([*given.values(), factors, groups, split])
    choice = factor_choice(classes=classes, numbers=numbers, missing=missing)
    annotations = Annotations.of_arrays(factors, max(counts.values()), groups, split, choice)
    return score_embeddings(arrays, annotations, reader, max_rows, seed)


def named_settings(given: Mapping, what: str, reserved: Sequence[str]) -> dict[str, Any]:
    """A caller's dict, whose keys may be numbers such as epochs, by the names of its settings."""
    named = {str(name): thing for name, thing in given.items()}
    require(named, f"The dict of {what} is empty.")
    require(len(named) == len(given) and all(named), f"The {what} each need a name of their own.")
    for name in reserved:
        require(name not in named, f"{name!r} is the name of a reference. Choose another.")
    return named


def score_embeddings(
    arrays: Mapping[str, EmbeddingArray],
    annotations: Annotations,
    probe: Evaluator,
    max_rows: int | None = None,
    seed: int = 0,
    audits: bool = False,
) -> Result:
    """Divides the rows once, and scores each array on them."""
    if not isinstance(probe, FeatureProbe):
        raise InputError(f"The {probe.title} probe needs an encoder, and not just its embeddings.")
    require(annotations.factors, "There is no factor to probe: only constants, ids or groups.")
    if max_rows is None:
        # A probe's default suits rows that must be encoded, and these cost far less.
        max_rows = MOST_ROWS if probe.events == FeatureProbe.events else probe.events
    require_whole(option("events"), max_rows, FEWEST_IMAGES, 10**7)

    examples = _examples(list(arrays.values()), annotations, max_rows, seed)
    assert examples.rows is not None
    devices.announce("float32")
    card = Scorecard(probe, audits)
    for name, array in arrays.items():
        card.score(
            {"setting": name, "step": None}, array.layer(examples.rows, probe.reads), examples
        )
    card.score_constant({}, examples)
    return card.result(list(arrays), seed)


def _examples(
    arrays: list[EmbeddingArray], annotations: Annotations, max_rows: int, seed: int
) -> ProbeSet:
    first = arrays[0]
    division = annotations.divide(_copies(arrays), max_rows, seed, first.kept, embedded=True)
    if len(first.kept) > max_rows:
        warn(
            f"Probing {max_rows:,} of {len(first.kept):,} rows, chosen at random. "
            f"{option('events')} changes that."
        )
    if division.copies:
        warn(f"{division.copies:,} rows are left out, since a copy of each is held out.")
    return ProbeSet.of_rows(
        first, annotations.factors, division.splits, division.groups, annotations.classes
    )


def _copies(arrays: list[EmbeddingArray]) -> np.ndarray:
    """Codes that join the rows which are equal in any of the arrays, and so may be one input.

    An array that has collapsed to a few points shows no copies, unless all have collapsed.
    """
    hashes = [array.hashes() for array in arrays]
    telling = [x for x in hashes if len(np.unique(x)) >= FEWEST_GROUPS]
    return linked(telling) if telling else row_hashes(np.column_stack(hashes))
