"""The whole audit: every measure that the inputs allow, and what follows from them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from jepa_readability.audit import findings, phase, summaries
from jepa_readability.audit.frames import mapped_ranks, ranks_in_frames
from jepa_readability.audit.geometry import (
    TOP,
    Shares,
    allocate,
    lidar,
    rank_within,
    shares,
    spectra,
)
from jepa_readability.audit.inputs import (
    Embeddings,
    check_values,
    control_embeddings,
    make_embeddings,
)
from jepa_readability.audit.linalg import (
    Covariance,
    Moments,
    covariance,
    fitting_threads,
    half_the_threads,
    members,
    sample_rows,
    unit,
)
from jepa_readability.audit.probe import knn_probe, labelled_examples, linear_probe
from jepa_readability.audit.retrieval import Ranks, hard_pools, ranks, ranks_in_pools
from jepa_readability.audit.summaries import self_test
from jepa_readability.audit.verdict import (
    THRESHOLDS,
    are_points,
    combine,
    judge,
    shrunken,
    unless_faint,
    verdict,
)
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.errors import require, require_range

FORMAT = 1
QUERIES, MOST_QUERIES = 4000, 100_000
_PARTS = (
    *("query", "candidate", "distribution", "by_category", "cosine", "identical", "frames"),
    *("linear_map", "hard_pools", "control", "probe", "knn", "phase"),
)
_SCATTERED = 600
_CATEGORY_ROWS = 10_000


def audit(
    query: Any = None,
    candidate: Any = None,
    *,
    category: Any = None,
    instance: Any = None,
    label: Any = None,
    group: Any = None,
    subject: Any = None,
    split: Any = None,
    reference: Any = None,
    context: Any = None,
    control: Any = None,
    mask: Any = None,
    channel_axis: int | None = None,
    missing: Sequence[object] = (),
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
            with NaN, NA, −1 or the like are unlabelled. By default the probe reads the category.
        group: per row. Hard pools are drawn from the gold item's group first.
        subject: per row, such as a patient. Its rows stay on one side of the probe's split.
        split: per row, `train`, `val` or `test`, for the probe and kNN. By default it is drawn as
            `score` draws it.
        reference: (rows, any width), in which hard pools are nearest; by default the control.
        context: (rows, any width), what the queries were predicted from. A linear map tests
            whether it holds identity.
        control: the frozen inputs, as a (query, candidate) pair or as one matrix.
        mask: 1 for each real token or row, and 0 for padding, which every array then loses.
        channel_axis: the axis of the width. By default it is the last, but in a feature map the
            one beside its equal height and width.
        missing: the names that stand for none, in place of the usual ones, or `["none"]`.
        queries: how many rows are sampled as queries; 4,000 by default. Every row is a candidate.
        seed: of that sample, the splits and the bootstraps.

    Returns:
        Plain values, as the `audit` command prints them in JSON. `describe` words them.

    Raises:
        InputError: for arrays that can't be audited.

    Examples:
      >>> z = np.random.default_rng(0).normal(size=(200, 16))
      >>> jr.audit.audit(z + 0.1 * z[::-1], z)["verdict"]
      'informative'
      >>> jr.audit.audit(z[:, :1] * np.ones(16))["collapse"]
      ['dimensional']
    """
    asking = QUERIES if queries is None else queries
    whole = isinstance(asking, int | np.integer) and isinstance(seed, int | np.integer)
    require(whole, "queries and seed must be integers.")
    require_range("queries", asking, THRESHOLDS.pool, MOST_QUERIES)
    require_range("seed", seed, 0, 2**32)
    names = {"category": category, "instance": instance, "label": label, "group": group}
    names |= {"subject": subject, "split": split}
    marks = coerce("missing", str(missing), ("",))
    others = {"reference": reference, "context": context}
    data = make_embeddings(
        query, candidate, names, others, mask=mask, channel_axis=channel_axis, missing=marks
    )
    check_values(data)
    frozen = None if control is None else control_embeddings(data, control)
    if data.query is None:
        _refuse_unused(data, frozen, queries)
    if frozen and data.reference is None:
        data = data._replace(reference=frozen.candidate)
    require(
        data.group is None or data.reference is not None,
        "group only shapes hard pools, which need a reference or a control. Add one.",
    )

    count, width = data.candidate.shape
    result: dict[str, Any] = {
        "format": FORMAT,
        **dict.fromkeys(("verdict", "collapse", "retrieval_verdict", "beaten_by_control")),
        "rows": count,
        "width": width,
        "categories": len(data.category_names) or None,
        "instances": None if data.instance is None else int(data.instance.max()) + 1,
        "labels": None if data.label is None else len(data.label_names),
        "multi_hot": data.label_sets is not None,
        "unnamed": dict(data.unnamed),
        "seed": int(seed),
        "thresholds": THRESHOLDS._asdict(),
        **dict.fromkeys((*summaries.KEYS, *_PARTS)),
    }
    if data.label_sets is not None:
        result["labels"] = data.label_sets.shape[1]
    threads = fitting_threads(count // (result["categories"] or 1), width)
    with threads, tqdm(bar_format="{desc}", disable=None, leave=False) as bar:
        for step in _measure(data, frozen, sample_rows(count, asking, seed), seed, result):
            bar.set_description_str(f"Auditing: {step}")
    return result | findings.explain(result)


def _refuse_unused(data: Embeddings, frozen: Embeddings | None, queries: int | None) -> None:
    """One matrix has no retrieval, unless a context or a paired control asks in its place."""
    asks = data.context is not None or (frozen and frozen.query is not None)
    given = {"reference": data.reference, "group": data.group, "queries": None if asks else queries}
    for name, value in given.items():
        require(
            value is None,
            f"`{name}` only shapes retrieval, which needs both a query and a candidate matrix. "
            f"Add the other matrix, or leave `{name}` out.",
        )


def _measure(
    data: Embeddings, frozen: Embeddings | None, rows: np.ndarray, seed: int, result: dict[str, Any]
) -> Iterator[str]:
    """Fills `result`, and names each step before it takes it."""
    yield "self-test"
    result["self_test"] = list(self_test())
    # Retrieval keeps the device busy, and meanwhile the host has work of its own.
    with half_the_threads(), ThreadPoolExecutor(1) as host:
        probed = host.submit(_probes, data, seed)
        yield "covariance"
        spread = covariance(data.candidate)
        pooled = spread.moments(axes=True)
        figures = host.submit(_geometry, data, spread, pooled)
        yield from _compare(data, frozen, pooled, rows, seed, result)
        yield "spectra, shares and probes"
        result |= figures.result() | probed.result()
    lead = result["query"] or result["candidate"]
    allocation = Shares(lead["category_share"], lead["instance_share"], lead["constant"])
    energies = lead["dc_energy"], result["candidate"]["dc_energy"]
    retrieved = verdict(result["bits"], result["pool"], allocation, *energies)
    if retrieved == "informative":  # Then faint differences are no noise.
        for side in (lead, result["candidate"]):
            side["collapse"] = unless_faint(side)
    kinds = combine(lead["collapse"], result["candidate"]["collapse"], retrieved)
    result |= {"collapse": kinds, "retrieval_verdict": retrieved}
    result["verdict"] = "collapsed" if kinds else retrieved
    if difference := (result["control"] or {}).get("difference"):
        result["beaten_by_control"] = difference["high"] < -THRESHOLDS.control_gap
    if data.category is not None and len(data.category_names) > 1:
        yield "phase analysis"
        result["phase"] = _phase(data, data.category, result)


def _compare(
    data: Embeddings,
    frozen: Embeddings | None,
    pooled: Moments,
    rows: np.ndarray,
    seed: int,
    result: dict[str, Any],
) -> Iterator[str]:
    """Every retrieval that the inputs allow."""
    if data.query is not None:
        yield from _retrieve(data.query, data, pooled, rows, seed, result)
    # Queries that retrieve well need no map to show that they hold identity.
    weak = data.query is not None and result["bits"] <= THRESHOLDS.identity_bits
    source = data.context if data.context is not None else data.query if weak else None
    if source is not None:
        yield "linear map"
        mapped = mapped_ranks(source, data.candidate, rows=rows, seed=seed, **data.names)
        name = "query" if data.context is None else "context"
        result["linear_map"] = mapped and {"from": name, **_brief(mapped, seed)}

    pools = None
    if data.query is not None and data.reference is not None:
        yield "hard pools"
        pools = hard_pools(data.reference, rows=rows, group=data.group, seed=seed, **data.names)
        result["hard_pools"] = _in_pools(data.query, data, pools, rows, seed)
    own = result.pop("ranks", None)
    if frozen:
        yield "control"
        result["control"] = _control(frozen, own, pools, rows, seed)


def _probes(data: Embeddings, seed: int) -> dict[str, Any]:
    """Of the label or, without one, a linear probe of the category on a sample of the rows."""
    split: dict[str, Any] = {
        "instance": data.instance,
        "subject": data.subject,
        "split": data.split,
    }
    if data.label is not None:
        examples = labelled_examples(
            data.candidate, data.label, sets=data.label_sets, seed=seed, inspects=True, **split
        )
        probe, vote = linear_probe(examples, seed), knn_probe(examples)
        return {
            "probe": probe and {"target": "label", **probe._asdict()},
            "knn": vote and vote._asdict(),
        }
    if data.category is None or len(data.category_names) < 2:
        return {}
    rows = sample_rows(len(data.category), _CATEGORY_ROWS, seed)
    split = {role: None if names is None else names[rows] for role, names in split.items()}
    examples = labelled_examples(data.candidate[rows], data.category[rows], seed=seed, **split)
    probe = linear_probe(examples, seed)
    return {"probe": probe and {"target": "category", **probe._asdict()}}


def _brief(ranked: Ranks, seed: int) -> dict[str, float]:
    return summaries.bits_summary(ranked, seed=seed) | {"mrr": float(np.mean(1 / ranked.rank))}


def _retrieve(
    query: np.ndarray,
    data: Embeddings,
    pooled: Moments,
    rows: np.ndarray,
    seed: int,
    result: dict[str, Any],
) -> Iterator[str]:
    yield "retrieval"
    framed = ranks_in_frames(
        query, data.candidate, rows=rows, pooled=pooled, stored=True, **data.names
    )
    ranked = result["ranks"] = framed.pop("stored")
    result |= summaries.summarise(ranked, seed=seed)
    result["distribution"] = summaries.distribution(ranked)
    asking, gold = query[rows], data.candidate[rows]
    result["cosine"] = float(np.einsum("ij,ij->i", unit(asking), unit(gold)).mean(dtype=np.float64))
    result["identical"] = bool(np.array_equal(asking, gold))
    if data.category is not None:
        codes, each = data.category[rows], summaries.query_bits(ranked)
        result["by_category"] = [
            {
                "name": data.category_names[codes[at[0]]],
                "bits": float(each[at].mean()),
                "bits_max": summaries.bits_max(ranked.take(at)),
                "queries": len(at),
            }
            for at in members(codes, len(rows))
        ]
    result["frames"] = {name: _brief(value, seed) for name, value in framed.items()}


def _in_pools(
    query: np.ndarray, data: Embeddings, pools: np.ndarray, rows: np.ndarray, seed: int
) -> dict[str, Any]:
    by_size = ranks_in_pools(query, data.candidate, pools, rows=rows, **data.names)
    return {str(size): _brief(value, seed) for size, value in by_size.items()}


def _control(
    frozen: Embeddings, own: Ranks | None, pools: np.ndarray | None, rows: np.ndarray, seed: int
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


def _phase(data: Embeddings, category: np.ndarray, result: dict[str, Any]) -> dict[str, Any]:
    share = result["candidate"]["category_share"]
    kappa, epsilon = phase.estimate(data.query, data.candidate, category)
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


def _geometry(data: Embeddings, spread: Covariance, stats: Moments) -> dict[str, Any]:
    """These entries of an audit's result, given the candidates' covariance and its axes."""
    shown = sample_rows(len(data.candidate), _SCATTERED)
    both = {"query": data.query, "candidate": data.candidate}
    views = {name: matrix for name, matrix in both.items() if matrix is not None}
    spreads = {name: covariance(views[name]) if name == "query" else spread for name in views}
    joint = lidar(list(views.values()), data.instance, list(spreads.values()))
    sides: dict[str, Any] = {}
    for name, matrix in views.items():
        pooled = spreads[name].moments(axes=True) if name == "query" else stats
        points, axes = np.zeros((len(shown), 2)), pooled.axes[:2]
        points[:, : len(axes)] = (matrix[shown].astype(np.float64) - pooled.mean) @ axes.T
        points /= np.sqrt(pooled.eigenvalues.sum()) or 1
        sides[name] = _side(matrix, data, spreads[name], pooled)
        sides[name] |= {"lidar": joint, "scatter": points.round(4).tolist()}
    lead = sides.get("query", sides["candidate"])
    codes = [] if data.category is None else data.category[shown]
    return {
        **{key: lead[key] for key in ("category_share", "instance_share", "dc_ratio", "dc_energy")},
        "query_rank": sides["query"]["rank"] if "query" in sides else None,
        "candidate_rank": sides["candidate"]["rank"],
        "scatter_categories": [data.category_names[code] for code in codes],
        **sides,
    }


def _side(
    matrix: np.ndarray, data: Embeddings, spread: Covariance, pooled: Moments
) -> dict[str, Any]:
    shares, groups = allocate(matrix, **data.names, label=data.label)
    figures = judge(matrix, spread, groups, **data.names) | spectra(spread, pooled)
    words = {"category": data.category_names, "label": data.label_names}
    classes = {role: groups[role] for role in words if role in groups}
    single = len(data.category_names) < 2
    return figures | {
        "rank": figures["pooled_rank"] if single else rank_within(matrix, data.category),
        "category_share": shares.category,
        "instance_share": shares.instance,
        "label_share": groups["label"].share if "label" in groups else None,
        "constant": shares.constant,
        "one_point_per": [role for role in classes if are_points(classes[role])],
        "shrunken": {
            role: [words[role][code] for code in shrunken(classes[role])] for role in classes
        },
        "spectrum": (pooled.eigenvalues[:TOP] / pooled.eigenvalues.sum()).tolist(),
    }
