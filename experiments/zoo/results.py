"""The zoo's two tables: each measure's errors, and how well it chooses a checkpoint.

    python -m experiments.zoo.results

`design` says what is chosen on which runs. Our alarm is any last verdict but `informative`.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from experiments.zoo.design import HELD_OUT, TUNING, WORLDS, Run, is_broken
from experiments.zoo.measures import RIVALS
from experiments.zoo.train import ROWS
from jepa_readability.data.statistics import bootstrap

RUN = list(Run._fields)
CHOOSERS = (*RIVALS, "bits_or_skill", "last_informative")


class Rule(NamedTuple):
    """An alarm where `sign` times the measure is over `threshold`."""

    column: str
    sign: int
    threshold: float

    def alarms(self, ends: pd.DataFrame) -> pd.Series:
        """A measure that is undefined, as in a diverged run, raises the alarm."""
        return ~(self.sign * ends[self.column] <= self.threshold)

    def __str__(self) -> str:
        return f"{self.column} {'>' if self.sign > 0 else '<'} {self.sign * self.threshold:.3g}"


def endings(rows: pd.DataFrame) -> pd.DataFrame:
    """Each run's last row, with its truth, and each rival over its value at step 0."""
    first, last = (rows.groupby(RUN).nth(i).set_index(RUN) for i in (0, -1))
    ends = last.join((last[list(RIVALS)] / first[list(RIVALS)]).add_suffix("_over_first"))
    ends = ends.assign(untrained=first.score).reset_index()
    return ends.assign(broken=list(map(is_broken, ends.family, ends.untrained, ends.score)))


def best_rule(measure: str, ends: pd.DataFrame) -> Rule:
    def rules() -> Iterator[Rule]:
        for column, sign in itertools.product((measure, f"{measure}_over_first"), (1, -1)):
            values = np.unique(sign * ends[column].dropna())
            yield from (Rule(column, sign, x) for x in (values[1:] + values[:-1]) / 2)

    return min(rules(), key=lambda rule: (rule.alarms(ends) != ends.broken).sum())


def errors(ends: pd.DataFrame) -> pd.DataFrame:
    tuning, held_out = (ends.family.isin(families) for families in (TUNING, HELD_OUT))
    rules = [best_rule(measure, ends[tuning]) for measure in RIVALS]
    alarms = {"our verdict": ends.verdict != "informative"} | {
        str(x): x.alarms(ends) for x in rules
    }
    return pd.DataFrame(
        {
            "measure": name,
            "misses": (ends.broken & ~alarm)[held_out].sum(),
            "false alarms": (alarm & ~ends.broken)[held_out].sum(),
            "errors on images": (alarm != ends.broken)[held_out & ~ends.family.isin(WORLDS)].sum(),
            "errors in tuning": (alarm != ends.broken)[tuning].sum(),
        }
        for name, alarm in alarms.items()
    )


def choices(rows: pd.DataFrame) -> pd.DataFrame:
    """By run, measure and sign: Kendall's τ with the score, and the score lost by its choice."""
    rows = rows[rows.step > 0].assign(
        score=rows.score.clip(0),  # A world model's has no floor.
        bits_or_skill=rows.bits.fillna(rows.skill).where(rows.verdict != "collapsed"),
        last_informative=rows.step.where(rows.verdict == "informative", -1 / rows.step),
    )
    found = []
    for run, own in rows.groupby(RUN):
        for measure, sign in [*itertools.product(CHOOSERS, (1, -1)), ("step", 1)]:
            values = (sign * own[measure]).fillna(-np.inf)[::-1]  # The later of equals.
            tau = stats.kendalltau(values, own.score[::-1]).statistic
            found.append((*run, measure, sign, tau, own.score.max() - own.score[values.idxmax()]))
    return pd.DataFrame(found, columns=[*RUN, "measure", "sign", "tau", "lost"])


def choosing(rows: pd.DataFrame) -> pd.DataFrame:
    """Each measure on the held-out runs, with its better sign, and the best in tuning first."""
    found = choices(rows)
    tuned = found[found.family.isin(TUNING)].groupby(["measure", "sign"]).lost.mean().sort_values()
    held_out = found[found.family.isin(HELD_OUT)].groupby(["measure", "sign"])
    last, table = held_out.get_group(("step", 1)).lost.to_numpy(), []
    for key, in_tuning in tuned.groupby("measure").head(1).items():
        own = held_out.get_group(key)
        gain = last - own.lost.to_numpy()
        interval = bootstrap(lambda runs, gain=gain: gain[runs].mean(), len(gain), 4000)
        table.append((*key, in_tuning, own.tau.mean(), own.lost.mean(), gain.mean(), *interval))
    columns = ["measure", "sign", "lost in tuning", "tau", "lost", "gain on last", "low", "high"]
    return pd.DataFrame(table, columns=columns)


if __name__ == "__main__":
    table = pd.read_csv(ROWS)
    last = endings(table)
    print(last.groupby(last.family.isin(HELD_OUT).rename("held out")).broken.agg(["size", "sum"]))
    print(errors(last).to_string(index=False))
    print(choosing(table).round(4).to_string(index=False))
    lost = choices(table).query("sign == 1 and measure in ('bits_or_skill', 'step')")
    print(lost.pivot_table("lost", "family", "measure").round(4))
    wrong = last[last.broken == (last.verdict == "informative")]
    print(wrong[[*RUN, "untrained", "score", "verdict", "collapse", "bits", "rank"]].to_string())
