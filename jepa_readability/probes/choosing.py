"""From a name, a user's class or a scikit-learn estimator to a probe."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jepa_readability.probes.estimator import Estimator, is_estimator
from jepa_readability.probes.mlp import MLP
from jepa_readability.probes.movement import Movement
from jepa_readability.probes.neighbours import NearestNeighbours
from jepa_readability.probes.on_tokens import ImageAttention, NoiseCurve
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.probes.ridge import Ridge
from jepa_readability.runtime.errors import (
    InputError,
    blaming,
    require,
    require_choice,
    require_whole,
    type_name,
)
from jepa_readability.runtime.options import option
from jepa_readability.runtime.user_code import fingerprint, imports_digest, is_custom, load_class

Named = Mapping[str, type[Evaluator]]

PROBES: Named = {
    "movement": Movement,
    "ridge": Ridge,
    "knn": NearestNeighbours,
    "mlp": MLP,
    "linear": NoiseCurve,
    "attention": ImageAttention,
}
# A user's probe takes only these options of ours, so that its own defaults stand.
_SHARED = ("events", "pooling", "shots")


def as_probe(
    given: Any, named: Named = PROBES, seed: int = 0, what: str = "The probe"
) -> Evaluator:
    """From one of the `named`, `FILE.py:Class`, an `Evaluator` or its class, or an estimator."""
    if is_custom(given):
        return _from_file(given, named)
    if isinstance(given, str):
        require_choice(what, given, (*named, "FILE.py:Class"))
        return named[given]()
    if isinstance(given, type) and (issubclass(given, Evaluator) or is_estimator(given)):
        with blaming(f"{given.__name__}() failed", "Give an instance."):
            given = given()
    if isinstance(given, Evaluator):
        return given
    require(
        is_estimator(given),
        f"{what} must be a name such as ridge, an ImageProbe, or a scikit-learn estimator that can "
        f"predict, not {type_name(given)}.",
    )
    return Estimator(estimator=given, seed=seed)


def options_of(probe: Evaluator) -> list[str]:
    """The fields that `configured` may set."""
    if probe.is_built_in and not isinstance(probe, Estimator):
        return list(probe.config)
    return [key for key in _SHARED if key in probe.config and isinstance(probe, ImageProbe)]


def configured(probe: Evaluator, values: Mapping[str, Any], **more: Any) -> Evaluator:
    """With those of `values` that are its options, and with `more`."""
    changes = {key: values[key] for key in options_of(probe) if key in values} | more
    if not changes:
        return probe
    with blaming(f"Can't set {', '.join(changes)} of {type_name(probe)}", "Set them yourself."):
        return dataclasses.replace(probe, **changes)


def with_arguments(
    probe: Evaluator, pooling: str | None, max_rows: int | None, shots: int | None
) -> Evaluator:
    """With the arguments of `score` and `evaluate` that were given, which must have an effect."""
    if shots is not None:
        require_whole(option("shots"), shots, 1, 10**6)
    given = {"pooling": pooling, "events": max_rows, "shots": shots}
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - options_of(probe):
        raise InputError(f"{option(key)} has no effect on the {probe.title} probe. Leave it out.")
    return configured(probe, given)


def _from_file(name: str, named: Named) -> Evaluator:
    cls = load_class(name, Evaluator)
    title = getattr(cls, "name", "")
    require(
        re.fullmatch(r"\w{1,40}", title) and title not in (*named, "config"),
        f"{cls.__name__} needs a `name` of its own, of letters and digits.",
    )
    for key in _SHARED if issubclass(cls, ImageProbe) else ():
        same = getattr(cls, key) == getattr(ImageProbe, key)
        require(same, f"{cls.__name__} declares `{key}`, a config key. Set probe.{key}.")
    return cls(fingerprint=fingerprint(name) + imports_digest(name))
