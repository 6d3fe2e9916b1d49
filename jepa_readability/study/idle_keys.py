"""Config keys that the user gave, and that nothing in the sweep would read."""

from jepa_readability.runtime.errors import require, warn
from jepa_readability.study.config import flatten
from jepa_readability.study.defaults import OBJECTIVES
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.sweep import Sweep

# A flag of these asks for something that would not happen. Other keys also set a scale, which
# commands for several objectives and probes share.
_REFUSED = (*(f"{name}." for name in OBJECTIVES), "measure.")


def check(sweep: Sweep[FactorSetting]) -> None:
    """Refuses flags that ask for what no setting does, and names other idle keys in a note."""
    read = set().union(*map(_read_keys, sweep.settings))
    idle = {key: "No setting or probe here reads" for key in sweep.given if key not in read}
    if trained := [setting for setting in sweep.settings if setting.trains]:
        steps, longest = (
            max((step for s in trained for step in s.config.measure.steps), default=0),
            max(s.config.train.steps for s in trained),
        )
        if "measure.steps" in sweep.given and steps > longest:
            idle["measure.steps"] = f"Training ends at step {longest}, before step {steps} of"
        only_ema = all(set(s.config.measure.copies) == {"ema"} for s in trained)
        if only_ema and not any("encoder" in s.objective.ema for s in trained):
            idle["measure.copies"] = "No encoder here has the EMA copy named in"
    for key, cause in idle.items():
        refused = key in sweep.flags and key.startswith(_REFUSED)
        require(not refused, f"{cause} {key}. Change it, or leave it out.")
    for cause in dict.fromkeys(idle.values()):
        warn(f"{cause} {', '.join(key for key in idle if idle[key] == cause)}.")


def _read_keys(setting: FactorSetting) -> set[str]:
    keys = {f"probe.{key}" for probe in setting.evaluators for key in probe.config}
    sections = ("measure.", "record.", "plan.", *["audit."] * setting.trains)
    keys |= {key for key in flatten(setting.config) if key.startswith(sections)}
    return keys | setting.identity.keys()
