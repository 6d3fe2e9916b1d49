"""The graph study's named settings, and how a user's overrides change them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jepa_readability.graph.papers.objective import GraphJEPAConfig
from jepa_readability.graph.papers.synthetic import Synthetic
from jepa_readability.runtime.config import Keys, coerce, flatten, require_known, section, typed
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import LISTING, option

CONTROL = "positive_control"
DEFAULT_SETTINGS = ("baseline", "repaired", "sealed")
DEFAULTS: Keys = flatten(
    {
        "inputs": "raw",
        "links": "",
        "neighbours": 8,
        "model": dataclasses.asdict(GraphJEPAConfig()),
        "train": {"steps": 600, "batch": 128, "learning_rate": 1e-3, "schedule": "constant"},
    }
)
KEYS = DEFAULTS | flatten({"synthetic": dataclasses.asdict(Synthetic())})
# The built-in corpus is a quick demonstration.
SYNTHETIC_SCALE: Keys = {"model.width": 64, "train.steps": 300, "train.batch": 64}
_LOSSES_THAT_READ = {
    "model.anchors": ("hyperbolic", "hyperbolic_vicreg"),
    "model.temperature": ("infonce", "mixed_infonce"),
}

_REPAIR = {
    "inputs": "standardised",
    "model.loss": "infonce",
    "model.center": True,
    "train.schedule": "cosine",
}
_SEAL = {"model.leaks": "none", "model.cue": "aspect"}
_REGRESSION = {"model.loss": "cosine"}
_WHITENED = {"inputs": "whitened"}
_SKIP = _REPAIR | _SEAL | {"model.shared": True, "model.skip": "projected"}
_WHOLE_SKIP = _SKIP | {"model.skip": "whole"}
_REL_HETERO = {"model.target": "rel_hetero", "model.loss": "hyperbolic", "model.anchors": 64}
_WITH_VICREG = {"model.loss": "hyperbolic_vicreg"}

# Rabby and Auer's attempts to cure the baseline.
LADDER: dict[str, Keys] = {
    **{f"pool_{name}": {"model.pooling": name} for name in ("sum", "deepsets", "attention")},
    "whitened": _WHITENED,
    "vicreg": {"model.loss": "vicreg"},
    **{
        f"hyperbolic_{k or 'mean'}": {"model.loss": "hyperbolic", "model.anchors": k}
        for k in (0, 4, 16, 64)
    },
    **{f"depth_{depth}": {"model.depth": depth} for depth in (0, 1, 3)},
    "mixed_infonce": {"model.loss": "mixed_infonce"},
    "rel_hetero": _REL_HETERO,
    "rel_hetero_vicreg": _REL_HETERO | _WITH_VICREG,
    "rel_hetero_whitened": _REL_HETERO | _WHITENED,
    "rel_hetero_vicreg_whitened": _REL_HETERO | _WITH_VICREG | _WHITENED,
}
# The three that experiments/graph_ladder.py finds best on the `select` split, sealed. The last is
# `rel_hetero_whitened`, whose target can't keep its neighbours.
SEALED_LADDER: dict[str, Keys] = {
    "sealed_whitened": LADDER["whitened"] | _SEAL,
    "sealed_depth_0": LADDER["depth_0"] | _SEAL,
    "sealed_hyperbolic_whitened": LADDER["hyperbolic_64"] | _WHITENED | _SEAL,
}
# `sealed` is the one of these that experiments/graph_abstracts.py finds best on the `select` split.
SEALED_CANDIDATES: dict[str, Keys] = {
    "sealed_repaired": _REPAIR | _SEAL,
    "sealed_skip": _SKIP,
    "sealed_skip_whitened": _SKIP | _WHITENED,
    "sealed_whole_skip": _WHOLE_SKIP,
    "sealed_whole_skip_whitened": _WHOLE_SKIP | _WHITENED,
}
SETTINGS: dict[str, Keys] = {
    "baseline": {},
    **LADDER,
    "repaired": _REPAIR,
    "repaired_regression": _REPAIR | _REGRESSION,
    "repaired_neither": _REPAIR | {"model.center": False},
    "repaired_shared": _REPAIR | {"model.center": False, "model.shared": True},
    "repaired_both": _REPAIR | {"model.shared": True},
    "repaired_constant_rate": _REPAIR | {"train.schedule": "constant"},
    **{f"leak_{s}": _REPAIR | _SEAL | {"model.leaks": s} for s in ("both", "context", "target")},
    "sealed_baseline": _SEAL,
    **SEALED_LADDER,
    "sealed_regression": _REPAIR | _SEAL | _REGRESSION,
    **SEALED_CANDIDATES,
    "sealed": SEALED_CANDIDATES["sealed_whole_skip_whitened"],
}


def resolve(
    names: Iterable[str] | None, overrides: Mapping[str, Any], synthetic: bool
) -> tuple[dict[str, Keys], Synthetic]:
    """These settings and then the positive control, and the generator of the synthetic corpus."""
    names = coerce("A setting", DEFAULT_SETTINGS if names is None else names, DEFAULT_SETTINGS)
    require(names, f"Name at least one setting. See {option(LISTING, 'graph')}.")
    for name in names:
        require_known("setting", name, SETTINGS, f"See {option(LISTING, 'graph')}.")
    links = {
        key: ",".join(coerce(key, overrides[key], ("",))) for key in overrides.keys() & {"links"}
    }
    chosen = typed({**overrides, **links}, KEYS, "graph")
    require(chosen.get("links") or "neighbours" not in chosen, "neighbours needs links. Set both.")
    fields = section(chosen, "synthetic")
    require(
        synthetic or not fields,
        f"synthetic.* keys describe the built-in corpus, not {option('corpus')}.",
    )
    require(
        "model.leaks" not in chosen,
        "A setting's name tells its protocol. Choose a sealed_* or leak_* one, not model.leaks.",
    )

    base = DEFAULTS | (SYNTHETIC_SCALE if synthetic else {})
    chosen = {key: value for key, value in chosen.items() if key in base}
    settings = {name: base | SETTINGS[name] | chosen for name in names}
    for key, losses in _LOSSES_THAT_READ.items():
        require(
            key not in chosen or any(keys["model.loss"] in losses for keys in settings.values()),
            f"{key} needs a setting whose model.loss is {' or '.join(losses)}. Leave it out.",
        )
    # The control gets as much training as the models, and none of their other choices.
    control = {k: v for k, v in (base | _REPAIR).items() if not k.startswith("model.")}
    control |= {key: chosen[key] for key in ("train.steps", "train.batch") if key in chosen}
    return settings | {CONTROL: control}, Synthetic(**fields)
