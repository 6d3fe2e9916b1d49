"""The whole audit: every measure that the inputs allow, and what follows from them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from jepa_readability.audit import findings, phase, summaries
from jepa_readability.audit.bank import Bank, control_bank, make_bank
from jepa_readability.audit.blocks import fitting_threads, members, sample_rows, unit
from jepa_readability.audit.frames import ranks_in_frames
from jepa_readability.audit.linear_map import mapped_ranks
from jepa_readability.audit.moments import moments
from jepa_readability.audit.pools import hard_pools, ranks_in_pools
from jepa_readability.audit.probe import linear_probe
from jepa_readability.audit.retrieval import Ranks, ranks
from jepa_readability.audit.selftest import self_test
from jepa_readability.audit.spectra import spectra
from jepa_readability.audit.variance import Shares, shares
from jepa_readability.audit.verdict import THRESHOLDS, verdict
from jepa_readability.runtime.errors import require, require_range

FORMAT = 1
QUERIES, MOST_QUERIES = 4000, 100_000
_SCATTERED = 600
_PARTS = (
    "query",
    "candidate",
    "distribution",
    "by_category",
    "cosine",
    "identical",
    "frames",
    "linear_map",
    "hard_pools",
    "control",
    "probe",
    "phase",
)


def audit(
    query: Any = None,
    candidate: Any = None,
    *,
    category: Any = None,
    instance: Any = None,
    label: Any = None,
    group: Any = None,
    reference: Any = None,
    context: Any = None,
    control: Any = None,
    queries: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Audits embeddings for collapse. Arrays may come from NumPy, JAX or PyTorch.

    Args:
        query: (rows, width), or (instances, tokens, width) with the token as the category.
        candidate: row i of it is what row i of `query` should retrieve. With only one of the two,
            there are spectra and shares, but no retrieval.
        category: integers or strings per row. A query competes within its category.
        instance: per row. An instance's other rows are no distractors, and stay on one side of
            every split.
        label: per row, what the linear probe reads; by default the category. Rows with −1, −100 or
            an empty string are unlabelled.
        group: per row. Hard pools are drawn from the gold item's group first.
        reference: (rows, any width), in which hard pools are nearest; by default the control.
        context: (rows, any width), what the queries were predicted from. A linear map tests
            whether it holds identity.
        control: the frozen inputs, as a (query, candidate) pair or as one matrix.
        queries: how many rows are sampled as queries; 4,000 by default. Every row is a candidate.
        seed: of that sample, the splits and the bootstraps.

    Returns:
        Plain values, as `jepa-readability audit --json` prints them. `describe` words them.

    Raises:
        InputError: for arrays that can't be audited.
    """
    asking = QUERIES if queries is None else queries
    whole = isinstance(asking, int | np.integer) and isinstance(seed, int | np.integer)
    require(whole, "queries and seed must be integers.")
    require_range("queries", asking, THRESHOLDS.pool, MOST_QUERIES)
    require_range("seed", seed, 0, 2**32)
    names = {"category": category, "instance": instance, "label": label, "group": group}
    bank = make_bank(query, candidate, names, {"reference": reference, "context": context})
    frozen = None if control is None else control_bank(bank, control)
    if bank.query is None:
        _refuse_unused(bank, frozen, queries)
    if frozen and bank.reference is None:
        bank = bank._replace(reference=frozen.candidate)
    require(
        bank.group is None or bank.reference is not None,
        "group only shapes hard pools, which need a reference or a control. Add one.",
    )

    count, width = bank.candidate.shape
    result: dict[str, Any] = {
        "format": FORMAT,
        "verdict": None,
        "rows": count,
        "width": width,
        "categories": len(bank.category_names) or None,
        "instances": None if bank.instance is None else int(bank.instance.max()) + 1,
        "labels": None if bank.label is None else int(bank.label.max()) + 1,
        "unnamed": dict(bank.unnamed),
        "seed": int(seed),
        "thresholds": THRESHOLDS._asdict(),
        **dict.fromkeys((*summaries.KEYS, *_PARTS)),
    }
    threads = fitting_threads(count // (result["categories"] or 1), width)
    with threads, tqdm(bar_format="{desc}", disable=None, leave=False) as bar:
        for step in _measure(bank, frozen, sample_rows(count, asking, seed), seed, result):
            bar.set_description_str(f"Auditing: {step}")
    return result | findings.explain(result)


def _refuse_unused(bank: Bank, frozen: Bank | None, queries: int | None) -> None:
    """One matrix has no retrieval, unless a context or a paired control asks in its place."""
    asks = bank.context is not None or (frozen and frozen.query is not None)
    given = {"reference": bank.reference, "group": bank.group, "queries": None if asks else queries}
    for name, value in given.items():
        require(
            value is None,
            f"`{name}` only shapes retrieval, which needs both a query and a candidate matrix. "
            f"Add the other matrix, or leave `{name}` out.",
        )


def _measure(
    bank: Bank, frozen: Bank | None, rows: np.ndarray, seed: int, result: dict[str, Any]
) -> Iterator[str]:
    """Fills `result`, and names each step before it takes it."""
    yield "self-test"
    result["self_test"] = list(self_test())
    yield "spectra and shares"
    result |= _geometry(bank)
    if bank.query is not None:
        yield from _retrieve(bank.query, bank, rows, seed, result)
    lead = result["query"] or result["candidate"]
    allocation = Shares(lead["category_share"], lead["instance_share"], lead["constant"])
    result["verdict"] = verdict(result["bits"], result["pool"], allocation, lead["dc_energy"])

    # Queries that retrieve well need no map to show that they hold identity.
    weak = bank.query is not None and result["bits"] <= THRESHOLDS.identity_bits
    source = bank.context if bank.context is not None else bank.query if weak else None
    if source is not None:
        yield "linear map"
        mapped = mapped_ranks(source, bank.candidate, rows=rows, seed=seed, **bank.names)
        name = "query" if bank.context is None else "context"
        result["linear_map"] = mapped and {"from": name, **_brief(mapped, seed)}

    pools = None
    if bank.query is not None and bank.reference is not None:
        yield "hard pools"
        pools = hard_pools(bank.reference, rows=rows, group=bank.group, seed=seed, **bank.names)
        result["hard_pools"] = _in_pools(bank.query, bank, pools, rows, seed)
    own = result.pop("ranks", None)
    if frozen:
        yield "control"
        result["control"] = _control(frozen, own, pools, rows, seed)

    target = bank.category if bank.label is None else bank.label
    if target is not None:
        yield "linear probe"
        probe = linear_probe(
            bank.candidate, target, instance=bank.instance, labelled=target >= 0, seed=seed
        )
        name = "category" if bank.label is None else "label"
        result["probe"] = probe and {"target": name, **probe._asdict()}
    if bank.category is not None and len(bank.category_names) > 1:
        yield "phase analysis"
        result["phase"] = _phase(bank, bank.category, result)


def _brief(ranked: Ranks, seed: int) -> dict[str, float]:
    return summaries.bits_summary(ranked, seed=seed) | {"mrr": float(np.mean(1 / ranked.rank))}


def _allocation(matrix: np.ndarray, bank: Bank) -> dict[str, Any]:
    allocation = shares(matrix, **bank.names)
    return dict(zip(("category_share", "instance_share", "constant"), allocation, strict=True))


def _geometry(bank: Bank) -> dict[str, Any]:
    shown = sample_rows(len(bank.candidate), _SCATTERED)
    sides: dict[str, Any] = {}
    for name, matrix in (("query", bank.query), ("candidate", bank.candidate)):
        if matrix is None:
            continue
        pooled = moments(matrix, axes=True)
        points, axes = np.zeros((len(shown), 2)), pooled.axes[:2]
        points[:, : len(axes)] = (matrix[shown].astype(np.float64) - pooled.mean) @ axes.T
        points /= np.sqrt(pooled.eigenvalues.sum()) or 1
        sides[name] = {
            **spectra(matrix, pooled=pooled, **bank.names),
            **_allocation(matrix, bank),
            "scatter": points.round(4).tolist(),
        }
    lead = sides.get("query", sides["candidate"])
    codes = [] if bank.category is None else bank.category[shown]
    return {
        **{key: lead[key] for key in ("category_share", "instance_share", "dc_ratio", "dc_energy")},
        "query_rank": sides["query"]["rank"] if "query" in sides else None,
        "candidate_rank": sides["candidate"]["rank"],
        "scatter_categories": [bank.category_names[code] for code in codes],
        **sides,
    }


def _retrieve(
    query: np.ndarray, bank: Bank, rows: np.ndarray, seed: int, result: dict[str, Any]
) -> Iterator[str]:
    yield "retrieval"
    ranked = result["ranks"] = ranks(query, bank.candidate, rows=rows, **bank.names)
    result |= summaries.summarise(ranked, seed=seed)
    result["distribution"] = summaries.distribution(ranked)
    asking, gold = query[rows], bank.candidate[rows]
    result["cosine"] = float(np.einsum("ij,ij->i", unit(asking), unit(gold)).mean(dtype=np.float64))
    result["identical"] = bool(np.array_equal(asking, gold))
    if bank.category is not None:
        codes, each = bank.category[rows], summaries.query_bits(ranked)
        result["by_category"] = [
            {
                "name": bank.category_names[codes[at[0]]],
                "bits": float(each[at].mean()),
                "bits_max": summaries.bits_max(ranked.take(at)),
                "queries": len(at),
            }
            for at in members(codes, len(rows))
        ]
    yield "frames"
    framed = ranks_in_frames(query, bank.candidate, rows=rows, **bank.names)
    result["frames"] = {name: _brief(value, seed) for name, value in framed.items()}


def _in_pools(
    query: np.ndarray, bank: Bank, pools: np.ndarray, rows: np.ndarray, seed: int
) -> dict[str, Any]:
    by_size = ranks_in_pools(query, bank.candidate, pools, rows=rows, **bank.names)
    return {str(size): _brief(value, seed) for size, value in by_size.items()}


def _control(
    frozen: Bank, own: Ranks | None, pools: np.ndarray | None, rows: np.ndarray, seed: int
) -> dict[str, Any]:
    result = dict.fromkeys((*summaries.KEYS, "distribution", "difference", "hard_pools"))
    result |= _allocation(frozen.candidate, frozen)
    if frozen.query is not None:
        ranked = ranks(frozen.query, frozen.candidate, rows=rows, **frozen.names)
        result |= summaries.summarise(ranked, seed=seed)
        result["distribution"] = summaries.distribution(ranked)
        if own is not None:
            result["difference"] = summaries.paired_bootstrap(own, ranked, seed=seed)._asdict()
        if pools is not None:
            result["hard_pools"] = _in_pools(frozen.query, frozen, pools, rows, seed)
    return result


def _phase(bank: Bank, category: np.ndarray, result: dict[str, Any]) -> dict[str, Any]:
    share = result["candidate"]["category_share"]
    kappa, epsilon = phase.estimate(bank.query, bank.candidate, category)
    pool = max(2, min(result["pool"] or result["rows"] // result["categories"], phase.POOL))
    alone = float(phase.predict([share], pool=pool).mean())
    fitted = float(phase.predict([share], kappa=kappa, epsilon=epsilon, pool=pool).mean())
    top = float(summaries.ceiling(pool))
    # A pool beyond the model's largest is compared by the share of the ceiling that it reaches.
    measured = result["bits"] / result["bits_max"] * top if result["bits_max"] else None
    return {
        "share": share,
        "kappa": kappa,
        "epsilon": epsilon,
        "pool": pool,
        "bits_max": top,
        "bits_from_share": alone,
        "bits_predicted": fitted,
        "bits_measured": measured,
        "match_from_share": None if measured is None else abs(alone - measured) <= phase.MATCH,
        "match": None if measured is None else abs(fitted - measured) <= phase.MATCH,
    }
