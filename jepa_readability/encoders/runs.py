"""The encoder in a run's checkpoint."""

from jepa_readability.objectives.protocol import TARGET_STATS
from jepa_readability.runtime.errors import require, require_choice
from jepa_readability.training import RunFolder

COPIES = ("default", "ema", "online")


def encoder_weights(run: RunFolder, step: int | None, copy: str) -> tuple[dict, str]:
    """Its variables at `step`, or the latest, and their copy: by default the EMA's, if any."""
    require_choice("The copy", copy, COPIES)
    saved = run.steps()
    require(saved, f"{run.path} has no checkpoint yet.")
    require(step is None or step in saved, f"{run.path} has checkpoints at {saved}, not at {step}.")
    state = run.restore(saved[-1] if step is None else step)
    ema = state["opt_state"]["ema"].get("params", {})
    has_ema = "encoder" in ema
    require(has_ema or copy != "ema", f"{run.path.parent.name} has no EMA copy of its encoder.")
    variables = {**state.get("variables", {}), "params": state["params"]}
    target_stats = variables.pop(TARGET_STATS, {})
    if averaged := has_ema and copy != "online":
        variables |= {"params": ema, "batch_stats": target_stats}
    own = {name: tree["encoder"] for name, tree in variables.items() if "encoder" in tree}
    return own, "ema" if averaged else "online"
