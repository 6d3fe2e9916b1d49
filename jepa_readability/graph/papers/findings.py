"""A graph study's answers to its three questions, in sentences."""

from collections.abc import Iterator

import numpy as np

from jepa_readability.audit.verdict import THRESHOLDS
from jepa_readability.graph.papers.results import SPLIT_NAMES, Results, bits_of, bound, over_seeds
from jepa_readability.report.page import Finding

_TEMPLATED = 0.5  # The index halfway from chance to certainty.


def _models(results: Results) -> dict[str, dict]:
    return {name: s for name, s in results["systems"].items() if name != "positive_control"}


def _lead(lead: dict) -> str:
    value, low, high = (bound(lead[key], "+") for key in ("value", "low", "high"))
    return f"{value} bits (95% interval {low} to {high})"


def lead(results: Results) -> str:
    """The best model on held-out papers, and one with no leak if there is any, in a sentence."""
    controls = {n: s["held_out"]["bits"] for n, s in results["controls"].items() if n != "cheat"}
    control = max(controls, key=controls.__getitem__)
    free = f"With no training, {control} recovers {controls[control]:z.2f} bits."
    models = _models(results)
    sealed = {name: system for name, system in models.items() if system["protocol"] == "sealed"}
    bits = {name: bits_of(system, "held_out") for name, system in (sealed or models).items()}
    if not bits:
        return f"No model has been measured yet. {free}"
    name = max(bits, key=lambda name: np.mean(bits[name][1]))
    before, after = bits[name]
    among = f", the best of {len(bits)} models{' with no leak' if sealed else ''},"
    leak = "" if sealed else " Text leaks between query and target in every model here."
    seeds = f"the mean of {len(after)} seeds, from {min(after):z.2f} to {max(after):z.2f}"
    return (
        f"On held-out papers, {name}{among if len(bits) > 1 else ''} recovers "
        f"{np.mean(after):z.2f} of {results['bits_max']:.2f} bits "
        f"({seeds if len(after) > 1 else 'one seed'}), against {np.mean(before):z.2f} at step 0. "
        f"{free}{leak}"
    )


def learning(results: Results) -> Iterator[Finding]:
    """Keeps learning apart from a leak, from memorising, and from what step 0 already had."""
    for name, system in _models(results).items():
        split, gain = system["split"], system["lead_over"]["step_0"]
        seen, unseen = (np.mean(bits_of(system, s)[1]) for s in ("train", "held_out"))
        start = np.mean(bits_of(system, split)[0])
        detail = (
            f"It recovers {system['bits']:z.2f} of {results['bits_max']:.2f} bits on "
            f"{SPLIT_NAMES[split]} papers, from {start:z.2f} at step 0."
        )
        if seen - unseen >= THRESHOLDS.bits:
            detail += (
                f" It memorises: {seen:.2f} on training papers, {unseen:.2f} on held-out ones."
            )
        if max(over_seeds(system, "trained", "queries", "dc_ratio")) > THRESHOLDS.dc_ratio:
            detail += " Its queries are nearly constant, so any score rests on faint differences."
        share = np.mean(over_seeds(system, "trained", "queries", "aspect_share"))
        if share > THRESHOLDS.share:
            detail += f" The aspect takes {share:.2%} of its queries' variance."
        if system["bits"] < THRESHOLDS.bits:
            verdicts = over_seeds(system, "trained", "scores", split, "verdict")
            fate = "collapsed" if "collapsed" in verdicts else "can't tell papers apart"
            yield Finding("bad", f"{name} {fate}.", detail)
        elif share > THRESHOLDS.share:
            yield Finding("bad", f"{name} keeps a paper's identity only faintly.", detail)
        elif system["protocol"] != "sealed":
            detail += (
                " Text crosses between query and target here, so it may match a text with itself."
            )
            yield Finding("note", f"{name} tells papers apart, but with a leak.", detail)
        elif gain["low"] <= 0:
            detail += f" Training changed that by {_lead(gain)}."
            yield Finding("note", f"{name} tells papers apart, but not through training.", detail)
        else:
            detail += f" Training added {_lead(gain)}, with no leak."
            yield Finding("good", f"{name} learned something about individual papers.", detail)


def ceilings(results: Results) -> Iterator[Finding]:
    controls = {name: scores for name, scores in results["controls"].items() if name != "cheat"}
    for name, system in _models(results).items():
        if system["bits"] < THRESHOLDS.bits:
            continue
        leads, split = system["lead_over"], system["split"]
        best = max(controls, key=lambda control: controls[control][split]["bits"])
        shown = dict.fromkeys(("oracle_with_paper", best))
        against = " and ".join(f"{_lead(leads[control])} against {control}" for control in shown)
        detail = f"On {SPLIT_NAMES[split]} papers it has {against}."
        if abs(leads[best]["value"]) <= THRESHOLDS.control_gap:
            detail += " A control this close to the model is no control."
        if leads[best]["low"] <= 0:
            yield Finding("note", f"{name} doesn't beat the best training-free system.", detail)
        elif system["protocol"] == "sealed":
            yield Finding("good", f"{name} beats every training-free system.", detail)
        else:
            yield Finding("note", f"{name} beats them all, with a leak that they lack.", detail)

    cheat = min(score["bits"] for score in results["controls"]["cheat"].values())
    if cheat < results["bits_max"] - THRESHOLDS.control_gap:
        detail = f"It gets {cheat:.3f} of {results['bits_max']:.3f} bits: some papers share a text."
        yield Finding("note", "Even the target's own feature misses the ceiling.", detail)
    control = results["systems"].get("positive_control")
    if control and control["bits"] < THRESHOLDS.bits:
        detail = f"It gets {control['bits']:z.2f} bits, so a model's failure here says little."
        yield Finding("bad", "The positive control failed.", detail)


def worth(results: Results) -> Iterator[Finding]:
    controls = {n: s["held_out"]["bits"] for n, s in results["controls"].items() if n != "cheat"}
    best = max(controls, key=controls.__getitem__)
    share = controls[best] / results["bits_max"]
    detail = f"With no training, {best} gets {share:.1%} of the ceiling on held-out papers."
    if share > THRESHOLDS.saturation:
        yield Finding("bad", "The task is too easy to rank models.", detail)
    else:
        yield Finding("good", "The task leaves room for a model.", detail)

    relations = results["target"]["reducibility"]
    free = [name for name, edges in relations.items() if not edges["reducible"]]
    detail = f"{len(relations) - len(free)} of {len(relations)} relations follow from node counts."
    if free:
        yield Finding("note", f"Only these edges carry information: {', '.join(free)}.", detail)
    else:
        yield Finding("bad", "The edges carry no information.", detail)

    gates = results["target"]["gates"]
    failed = [name for name, gate in gates["gates"].items() if gate["status"] == "fail"]
    yield {
        "pass": Finding("good", "The contradicting evidence passes its gates.", ""),
        "fail": Finding(
            "bad", "The contradicting evidence fails its gates:", f"{', '.join(failed)}."
        ),
        "unavailable": Finding("note", "The evidence gates can't be passed.", gates["reason"]),
    }[gates["status"]]

    style = results["target"]["templating"]
    detail = f"Function words alone name the aspect of {style['function_words']:.1%} of the texts."
    if style["index"] > _TEMPLATED:
        yield Finding("note", "The aspects are templated.", detail)
    else:
        yield Finding("good", "The aspects share their style.", detail)
