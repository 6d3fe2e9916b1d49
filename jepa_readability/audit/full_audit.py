"""The whole audit: every measure that the inputs allow, and what follows from them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from jepa_readability.audit import collapse, findings, phase, summaries
from jepa_readability.audit.bank import Bank, check_values, control_bank, make_bank
from jepa_readability.audit.blocks import (
    fitting_threads,
    half_the_threads,
    members,
    sample_rows,
    unit,
)
from jepa_readability.audit.frames import ranks_in_frames
from jepa_readability.audit.geometry import geometry
from jepa_readability.audit.linear_map import mapped_ranks
from jepa_readability.audit.moments import Moments, covariance
from jepa_readability.audit.pools import hard_pools, ranks_in_pools
from jepa_readability.audit.probe import knn_probe, linear_probe
from jepa_readability.audit.retrieval import Ranks, ranks
from jepa_readability.audit.selftest import self_test
from jepa_readability.audit.variance import Shares, shares
from jepa_readability.audit.verdict import THRESHOLDS, verdict
from jepa_readability.runtime.errors import require, require_range

FORMAT = 1
QUERIES, MOST_QUERIES = 4000, 100_000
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
    "knn",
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
    mask: Any = None,
    channel_axis: int | None = None,
    queries: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Audits embeddings for collapse. Arrays may come from NumPy, JAX or PyTorch.

    Args:
        query: (rows, width), or (instances, tokens, width) with the token as the category, or a
            feature map of 4 or 5 axes, whose positions are its tokens.
        candidate: row i of it is what row i of `query` should retrieve. With only one of the two,
            the kinds of collapse are judged, but there is no retrieval.
        category: integers or strings per row. A query competes within its category.
        instance: per row. An instance's other rows are no distractors, and stay on one side of
            every split.
        label: per row, a class or a multi-hot vector, which the linear probe and kNN read. Rows
            with −1, −100 or an empty string are unlabelled. By default the probe reads the
            category.
        group: per row. Hard pools are drawn from the gold item's group first.
        reference: (rows, any width), in which hard pools are nearest; by default the control.
        context: (rows, any width), what the queries were predicted from. A linear map tests
            whether it holds identity.
        control: the frozen inputs, as a (query, candidate) pair or as one matrix.
        mask: 1 for each real token or row, and 0 for padding, which every array then loses.
        channel_axis: the axis of the width. By default it is the last, but in a feature map the
            one beside its equal height and width.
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
    others = {"reference": reference, "context": context}
    bank = make_bank(query, candidate, names, others, mask=mask, channel_axis=channel_axis)
    check_values(bank)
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
        **dict.fromkeys(("verdict", "collapse", "retrieval_verdict")),
        "rows": count,
        "width": width,
        "categories": len(bank.category_names) or None,
        "instances": None if bank.instance is None else int(bank.instance.max()) + 1,
        "labels": None if bank.label is None else len(bank.label_names),
        "multi_hot": bank.label_sets is not None,
        "unnamed": dict(bank.unnamed),
        "seed": int(seed),
        "thresholds": THRESHOLDS._asdict(),
        **dict.fromkeys((*summaries.KEYS, *_PARTS)),
    }
    if bank.label_sets is not None:
        result["labels"] = bank.label_sets.shape[1]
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
    # Retrieval keeps the device busy, and meanwhile the host has work of its own.
    with half_the_threads(), ThreadPoolExecutor(1) as host:
        probed = host.submit(_probes, bank, seed)
        yield "covariance"
        spread = covariance(bank.candidate)
        pooled = spread.moments(axes=True)
        figures = host.submit(geometry, bank, spread, pooled)
        yield from _compare(bank, frozen, pooled, rows, seed, result)
        yield "spectra, shares and probes"
        result |= figures.result() | probed.result()
    lead = result["query"] or result["candidate"]
    allocation = Shares(lead["category_share"], lead["instance_share"], lead["constant"])
    retrieved = verdict(result["bits"], result["pool"], allocation, lead["dc_energy"])
    kinds = collapse.combine(lead["collapse"], result["candidate"]["collapse"], retrieved)
    result |= {"collapse": kinds, "retrieval_verdict": retrieved}
    result["verdict"] = "collapsed" if kinds else retrieved
    if bank.category is not None and len(bank.category_names) > 1:
        yield "phase analysis"
        result["phase"] = _phase(bank, bank.category, result)


def _compare(
    bank: Bank,
    frozen: Bank | None,
    pooled: Moments,
    rows: np.ndarray,
    seed: int,
    result: dict[str, Any],
) -> Iterator[str]:
    """Every retrieval that the inputs allow."""
    if bank.query is not None:
        yield from _retrieve(bank.query, bank, pooled, rows, seed, result)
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


def _probes(bank: Bank, seed: int) -> dict[str, Any]:
    name, target = ("category", bank.category) if bank.label is None else ("label", bank.label)
    if target is None:
        return {}
    split: dict[str, Any] = {"instance": bank.instance, "labelled": target >= 0, "seed": seed}
    probe = linear_probe(bank.candidate, target, sets=bank.label_sets, **split)
    scores = {"probe": probe and {"target": name, **probe._asdict()}}
    if bank.label is not None:
        vote = knn_probe(bank.candidate, target, sets=bank.label_sets, **split)
        scores["knn"] = vote and vote._asdict()
    return scores


def _brief(ranked: Ranks, seed: int) -> dict[str, float]:
    return summaries.bits_summary(ranked, seed=seed) | {"mrr": float(np.mean(1 / ranked.rank))}


def _retrieve(
    query: np.ndarray,
    bank: Bank,
    pooled: Moments,
    rows: np.ndarray,
    seed: int,
    result: dict[str, Any],
) -> Iterator[str]:
    yield "retrieval"
    framed = ranks_in_frames(
        query, bank.candidate, rows=rows, pooled=pooled, stored=True, **bank.names
    )
    ranked = result["ranks"] = framed.pop("stored")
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
    allocation = shares(frozen.candidate, **frozen.names)
    result |= zip(("category_share", "instance_share", "constant"), allocation, strict=True)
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
