"""What a study with the collapse control shows, in plain words and from its own figures."""

from collections.abc import Mapping

import pandas as pd

from jepa_readability.audit.verdict import THRESHOLDS

_LAST_LOSSES = 10


def _endings(metrics: Mapping, configs: Mapping, objective: str) -> pd.DataFrame:
    """The latest audit of each run that has trained, with its loss around then."""
    rows = []
    for name in (name for name in metrics if configs[name]["objective"] == objective):
        for table in metrics[name].values():
            table = table.reindex(columns=["bits", "loss"])
            if step := table.bits.last_valid_index():
                loss = table.loss.loc[:step].dropna().tail(_LAST_LOSSES).mean()
                rows.append((table.bits[step], loss))
    return pd.DataFrame(rows, columns=["bits", "loss"])


def _span(values: pd.Series, form: str) -> str:
    low, high = format(values.min(), form), format(values.max(), form)
    return low if low == high else f"{low} to {high}"


def finding(metrics: Mapping[str, Mapping[int, pd.DataFrame]], configs: Mapping) -> list[str]:
    """Sentences on I-JEPA's runs beside the control's, or none unless there are both."""
    healthy, control = (_endings(metrics, configs, o) for o in ("ijepa", "ijepa_collapsing"))
    if healthy.empty or control.empty:
        return []
    bar = THRESHOLDS.bits
    passed, missed = (int((runs.bits >= bar).sum()) for runs in (healthy, control))
    learned = "I-JEPA learned" if passed == len(healthy) else "I-JEPA has not learned in every run"
    caught = f"is not caught in {missed} of {len(control)} runs" if missed else "is caught"
    lower = control.loss.max() < healthy.loss.min()
    return [
        "The audit asks how well a prediction picks out its own event's target among others: "
        f"0 bits is chance, and {bar:g} bit is the bar.",
        f"{learned}: {passed} of {len(healthy)} runs reach the bar, with "
        f"{_span(healthy.bits, 'z.2f')} bits.",
        f"The control, which is built to collapse, {caught}: it has {_span(control.bits, 'z.2f')} "
        f"bits, {'although its loss is lower,' if lower and not missed else 'and its loss is'} "
        f"{_span(control.loss, '.1g')} against {_span(healthy.loss, '.1g')}."
        + (" The loss alone would have picked the broken model." if lower and not missed else ""),
    ]
