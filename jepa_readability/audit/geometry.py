"""What an audit measures of each matrix by itself: spectra, shares and the kinds of collapse."""

from typing import Any

import numpy as np

from jepa_readability.audit import collapse
from jepa_readability.audit.bank import Bank
from jepa_readability.audit.blocks import sample_rows
from jepa_readability.audit.moments import Covariance, Moments, covariance
from jepa_readability.audit.spectra import TOP, lidar, rank_within, spectra
from jepa_readability.audit.variance import allocate

_SCATTERED = 600


def geometry(bank: Bank, spread: Covariance, stats: Moments) -> dict[str, Any]:
    """These entries of an audit's result, given the candidates' covariance and its axes."""
    shown = sample_rows(len(bank.candidate), _SCATTERED)
    both = {"query": bank.query, "candidate": bank.candidate}
    views = {name: matrix for name, matrix in both.items() if matrix is not None}
    spreads = {name: covariance(views[name]) if name == "query" else spread for name in views}
    joint = lidar(list(views.values()), bank.instance, list(spreads.values()))
    sides: dict[str, Any] = {}
    for name, matrix in views.items():
        pooled = spreads[name].moments(axes=True) if name == "query" else stats
        points, axes = np.zeros((len(shown), 2)), pooled.axes[:2]
        points[:, : len(axes)] = (matrix[shown].astype(np.float64) - pooled.mean) @ axes.T
        points /= np.sqrt(pooled.eigenvalues.sum()) or 1
        sides[name] = _side(matrix, bank, spreads[name], pooled)
        sides[name] |= {"lidar": joint, "scatter": points.round(4).tolist()}
    lead = sides.get("query", sides["candidate"])
    codes = [] if bank.category is None else bank.category[shown]
    return {
        **{key: lead[key] for key in ("category_share", "instance_share", "dc_ratio", "dc_energy")},
        "query_rank": sides["query"]["rank"] if "query" in sides else None,
        "candidate_rank": sides["candidate"]["rank"],
        "scatter_categories": [bank.category_names[code] for code in codes],
        **sides,
    }


def _side(matrix: np.ndarray, bank: Bank, spread: Covariance, pooled: Moments) -> dict[str, Any]:
    shares, groups = allocate(matrix, **bank.names, label=bank.label)
    figures = collapse.judge(spread, groups) | spectra(spread, pooled)
    words = {"category": bank.category_names, "label": bank.label_names}
    classes = {role: groups[role] for role in words if role in groups}
    single = len(bank.category_names) < 2
    return figures | {
        "rank": figures["pooled_rank"] if single else rank_within(matrix, bank.category),
        "category_share": shares.category,
        "instance_share": shares.instance,
        "label_share": groups["label"].share if "label" in groups else None,
        "constant": shares.constant,
        "one_point_per": [role for role in classes if collapse.are_points(classes[role])],
        "shrunken": {
            role: [words[role][code] for code in collapse.shrunken(classes[role])]
            for role in classes
        },
        "spectrum": (pooled.eigenvalues[:TOP] / pooled.eigenvalues.sum()).tolist(),
    }
