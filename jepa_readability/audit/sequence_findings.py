"""An audit of sequences in sentences: what was found, the figures behind it, and what to try."""

from collections.abc import Iterator
from typing import Any

from jepa_readability.audit.verdict import OF_SEQUENCES, THRESHOLDS
from jepa_readability.runtime.options import option

_Result = dict[str, Any]


def explain(result: _Result) -> _Result:
    return {
        "finding": " ".join([_finding(result), *_beside_control(result)]),
        "evidence": list(_evidence(result)),
        "advice": list(_advice(result)),
        "warnings": list(_warnings(result)),
    }


def _finding(result: _Result) -> str:
    kinds = {
        "complete": "The latents are the same at every step of every episode.",
        "dimensional": "The latents use few of their directions.",
        "category": "The latents tell only how many steps have passed.",
        "instance": "The latents tell which episode they are in, and little of what happens there.",
    }
    if result["collapse"]:
        return " ".join(kinds[kind] for kind in result["collapse"])
    if result["verdict"] == "undecided":
        return "The latents change within episodes, and no rule for a collapse applies."
    if result["verdict"] == "copying":
        return "The predictions are no better than repeating the last latent."
    if result["verdict"] == "unmatched":
        return "The predictions beat repeating the last latent, but not guessing a mean."
    use = {True: ", and use the action", False: ", but ignore the action", None: ""}
    return f"The predictions beat repeating the last latent{use[result['uses_actions']]}."


def _beside_control(result: _Result) -> Iterator[str]:
    own, control = result["within_share"] or 0, result["control_within_share"] or 0
    if own < THRESHOLDS.narrower * control:
        yield (
            f"The control changes far more within episodes: by {control:.1%} of its variance, "
            f"against {own:.1%}."
        )


def _evidence(result: _Result) -> Iterator[str]:
    def interval(name: str) -> str:
        return "{:z.2f} ({:z.2f} to {:z.2f})".format(
            *(result[name + x] for x in ("", "_low", "_high"))
        )

    if (share := result["within_share"]) is not None:
        yield (
            f"{share:.1%} of the variance is within episodes. Under "
            f"{THRESHOLDS.within_instances:.0%} is an instance collapse, unless the skill is over "
            f"{OF_SEQUENCES.slow_skill}."
        )
    if (share := result["control_within_share"]) is not None:
        yield f"The control has {share:.1%} of its variance within episodes."
    if result["skill"] is not None:
        yield f"Skill over copying is {interval('skill')}, and must be over {OF_SEQUENCES.gain}."
    if result["skill_over_mean"] is not None:
        yield f"Skill over guessing a mean is {interval('skill_over_mean')}."
    if result["action_ratio"] is not None:
        yield f"Other actions multiply the error by {interval('action_ratio')}."


def _warnings(result: _Result) -> Iterator[str]:
    if result["few_directions"]:
        yield (
            f"{result['directions']} of {result['possible_directions']} directions hold nearly all "
            "the variance, which is normal only if the world is as simple."
        )
    if "instance" not in result["collapse"]:
        return
    control = result["control_within_share"]
    if control is None:
        yield f"Slow data have slow latents. Give the inputs as {option('control')} to compare."
    elif control < THRESHOLDS.within_instances:
        yield "The control is as slow, so training has kept this, and not caused it."


def _advice(result: _Result) -> Iterator[str]:
    if "instance" in result["collapse"]:
        yield (
            "Keep the variance up along time as well as across the batch, predict the action from "
            "two steps, or augment away whatever is fixed in an episode."
        )
    if result["verdict"] == "copying":
        yield "Check that prediction t is of step t + 1, and whether the latents have shrunk."
    if result["verdict"] == "unmatched":
        yield "What changes from step to step may be only noise. Check whether the latents shrank."
    if result["verdict"] == "undecided":
        yield f"Add {option('predictions')} to see whether the model knows what comes next."
    if result["verdict"] == "informative" and result["uses_actions"] is False:
        yield "A planner can't use this model. Check that the actions reach the predictor, in step."
