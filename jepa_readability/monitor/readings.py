"""One update's arrays as a few figures, measured on the host."""

from typing import Any, NamedTuple

import numpy as np

from jepa_readability.audit.glance import look
from jepa_readability.audit.inputs import is_finite, make_embeddings
from jepa_readability.audit.linalg import fitting_threads, sample_rows
from jepa_readability.audit.sequences import NotFiniteError, audit_sequences
from jepa_readability.audit.verdict import unless_faint

ONE, PAIR, SEQUENCES = "one matrix", "a pair", "sequences"
_QUERIES = 256  # Their mean has a standard error of about 0.1 bits.


class Reading(NamedTuple):
    """What the arrays show by themselves, with no history."""

    form: str
    verdict: str  # Of retrieval or of sequences, or `diverged`.
    figures: dict[str, float]
    collapse: list[str]  # Of the only matrix, of the candidates, or of the latents.
    of_queries: list[str]


def of_rows(query: Any, candidate: Any, names: dict[str, Any], **layout: Any) -> Reading:
    data = make_embeddings(query, candidate, names, **layout)
    form = ONE if data.query is None else PAIR
    if not all(is_finite(x) for x in (data.query, data.candidate) if x is not None):
        return Reading(form, "diverged", {}, [], [])
    with fitting_threads(*data.candidate.shape):
        found = look(data, sample_rows(len(data.candidate), _QUERIES), on_host=True)
    queries, targets = found["sides"][0], found["sides"][-1]
    # Positions differ even in a collapsed model, so they are left out of the spread.
    variance = targets["spread"].variance * (1 - (targets["shares"].category or 0))
    figures = _numbers(
        bits=found["bits"],
        bits_max=found["bits_max"],
        spread=np.sqrt(variance / data.candidate.shape[1]),
        rank=targets["standardised_rank"],
        possible_directions=targets["possible_directions"],
        dc_ratio=targets["dc_ratio"],
        category_share=targets["shares"].category,
        instance_share=targets["shares"].instance,
    )
    kinds = unless_faint(targets) if found["verdict"] == "informative" else targets["collapse"]
    of_queries = queries["collapse"] if form == PAIR else []
    return Reading(form, found["verdict"], figures, kinds, of_queries)


def of_sequences(latents: Any, predictions: Any, other_actions: Any, mask: Any) -> Reading:
    try:
        found = audit_sequences(latents, predictions, other_actions, mask=mask)
    except NotFiniteError:
        return Reading(SEQUENCES, "diverged", {}, [], [])
    same = (
        "skill",
        "action_ratio",
        "uses_actions",
        "within_share",
        "spread",
        "dc_ratio",
        "possible_directions",
    )
    figures = _numbers(**{key: found[key] for key in same}, rank=found["standardised_rank"])
    return Reading(SEQUENCES, found["verdict"], figures, found["collapse"], [])


def _numbers(**figures: Any) -> dict[str, float]:
    """Loggers refuse None, and checkpoints refuse NumPy's numbers."""
    return {name: float(value) for name, value in figures.items() if value is not None}
