"""A graph classification study's tables, and its answers in sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.audit.verdict import THRESHOLDS
from jepa_readability.report.graph.findings import Finding
from jepa_readability.report.patches.results import STAGES

Results = dict[str, Any]


def long_table(results: Results) -> pd.DataFrame:
    """A row per system, seed and fold. A control that needs no encoder has no seed."""
    rows = [
        (system, results["seeds"][i] if system in STAGES else None, fold, accuracy)
        for system, seeds in results["folds"].items()
        for i, folds in enumerate(seeds)
        for fold, accuracy in enumerate(folds, 1)
    ]
    table = pd.DataFrame(rows, columns=["system", "seed", "fold", "accuracy"])
    return table.astype({"seed": "Int64"})


def _interval(lead: dict) -> str:
    return "{value:+z.3f} ({low:+z.3f} to {high:+z.3f})".format(**lead)


def accuracies(results: Results) -> pd.DataFrame:
    leads = results["lead_over"]
    return pd.DataFrame(
        {
            "system": name,
            "accuracy": f"{results['accuracy'][name]:.3f}",
            **{f"SD over {over}": "" if x is None else f"{x:.3f}" for over, x in spread.items()},
            "lead of trained (95% interval)": _interval(leads[name]) if name in leads else "",
        }
        for name, spread in results["spread"].items()
    )


def published(results: Results) -> pd.DataFrame:
    rows = [(source, f"{value:.3f}") for source, value in results["published"].items()]
    return pd.DataFrame(rows, columns=["published, not measured here", "accuracy"])


def _compare(results: Results, other: str, headlines: tuple[str, str, str]) -> Finding:
    """`headlines` are for a lead, for no clear difference, and for a loss."""
    lead, accuracy = results["lead_over"][other], results["accuracy"]
    outcome = 0 if lead["low"] > 0 else 2 if lead["high"] < 0 else 1
    detail = (
        f"The accuracy is {accuracy['trained']:.3f}, against {accuracy[other]:.3f} for {other}: "
        f"a difference of {_interval(lead)}."
    )
    return Finding(("good", "note", "bad")[outcome], headlines[outcome], detail)


def findings(results: Results) -> Iterator[Finding]:
    """Whether training helped, whether the model beats counting, and whether it retrieves."""
    if not results["seeds"]:
        return
    effects = ("raised the accuracy", "added nothing measurable", "lowered the accuracy")
    yield _compare(results, "untrained", tuple(f"Training {x}." for x in effects))  # type: ignore[arg-type]
    best = max(("size", "counts", "majority"), key=results["accuracy"].get)
    verbs = ("beats", "can't be told from", "trails")
    headlines = tuple(f"The model {verb} the best control without an encoder." for verb in verbs)
    yield _compare(results, best, headlines)  # type: ignore[arg-type]

    after, before = (results["retrieval"][stage] for stage in STAGES)
    verdicts = [audit["verdict"] for audit in after]
    if "undecided" in verdicts:
        yield Finding(
            "note", "Retrieval is undecided.", "There are too few finite targets to rank."
        )
        return
    good, bits = verdicts.count("informative"), [audit["bits"] for audit in after]
    detail = (
        f"They recover {np.mean(bits):z.2f} of {after[0]['bits_max']:.2f} bits, from "
        f"{np.mean([audit['bits'] for audit in before]):z.2f} at step 0. Chance is 0, and {good} "
        f"of {len(bits)} seeds reach the {THRESHOLDS.bits:g} bit that counts as retrieval."
    )
    if not good:
        yield Finding("bad", "The predictions don't retrieve their own targets.", detail)
    elif good < len(bits):
        yield Finding("note", "Only some seeds' predictions retrieve their own targets.", detail)
    else:
        yield Finding("good", "The predictions retrieve their own targets.", detail)


def as_text(results: Results) -> str:
    tables = [accuracies(results), *([published(results)] if results["published"] else [])]
    answers = "\n".join(f"{finding.headline} {finding.detail}" for finding in findings(results))
    return "\n\n".join([*(table.to_string(index=False) for table in tables), answers])
