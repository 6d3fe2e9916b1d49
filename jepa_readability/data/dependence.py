"""Finds rows that depend on each other, so that a probe could score by recognising them.

A column or the rows' order is a suspect if the rows that it brings together have like targets. The
target is then read both ways: with such rows on both sides of a split, and with them kept together.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jepa_readability.data.columns import Columns
from jepa_readability.data.factors import Factors, is_class, is_discrete, is_known
from jepa_readability.data.folds import FOLDS, deal
from jepa_readability.data.sketches import near_copies
from jepa_readability.data.splits import FEWEST_GROUPS, NONE, linked
from jepa_readability.data.statistics import generator
from jepa_readability.data.trials import Trial, sample
from jepa_readability.formats.names import CLASS_NAME, ENDS_IN_ID, is_named
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.options import option

_FAR = 25  # Rows apart in the file, at which neighbours are compared with others.
_RUN = 100  # The most rows that a trial takes of one value, or in one stretch of the file.
_FEW_COPIES, _TIGHT_JUMP = 12, 20  # More rows, that are less near than this, may be no copies.
_SERIAL = re.compile(r"\d+")


def copies_of(
    sketches: Sequence[np.ndarray], hashes: np.ndarray, factors: Factors, least_jump: float = 0
) -> np.ndarray:
    """Codes that join equal rows, and near copies in any of the sketches.

    A good encoder draws the rows of a class together too, so a cluster that holds most of one is
    left as it is.
    """
    found = [hashes]
    for sketch in sketches:
        codes = near_copies(sketch, hashes, least_jump)
        is_a_class = np.zeros(len(codes), bool)
        for y in filter(is_discrete, factors.values()):
            table = pd.DataFrame({"y": y, "cluster": codes})
            together = table.groupby(["y", "cluster"]).y.transform("size")
            is_most = (2 * together > table.groupby("y").y.transform("size")) & (together > 1)
            is_a_class |= np.isin(codes, codes[is_most & is_known(y)])
        found.append(np.where(is_a_class, np.nan, codes))
    return linked(found)


def copies_among_embeddings(
    sketches: Sequence[np.ndarray],
    hashes: np.ndarray,
    factors: Factors,
    is_settled: bool,
    group_option: str = "data.group",
) -> np.ndarray:
    """As `copies_of`. An encoder's large, loose clusters may instead be classes that have no name.

    Those are refused if they matter, unless the user's own groups or split have settled it.
    """
    loose = copies_of(sketches, hashes, factors)
    if np.median(np.bincount(loose)[loose]) <= _FEW_COPIES:
        return loose
    tight = copies_of(sketches, hashes, factors, _TIGHT_JUMP)
    if is_settled:
        return tight
    classes = [name for name, y in factors.items() if is_class(y)]
    for trial in Search(sketches, factors, tight).both_ways(classes, loose):
        require(
            not trial.differ,
            f"The rows lie in {loose.max() + 1:,} tight clusters: {trial}. If each is one source, "
            f"such as a patient, name those with {option(group_option)}. If they are finer "
            f"classes, give {option(group_option, NONE)}.",
        )
    return loose


class BothWays(NamedTuple):
    """A target's quick scores, with a suspect's rows parted and with them kept together."""

    target: str
    metric: str
    parted: float
    together: float
    differ: bool
    chance: float

    @property
    def keeps_skill(self) -> bool:
        return self.together - self.chance > 0.4 * (self.parted - self.chance)

    def __str__(self) -> str:
        return (
            f"a quick probe of {self.target} has {self.metric} {self.parted:z.2f} if such rows are "
            f"on both sides of the split, and {self.together:z.2f} if they aren't"
        )


class Search(NamedTuple):
    """The rows, and the `groups` that are known so far. Messages name the two options."""

    sketches: Sequence[np.ndarray]
    factors: Factors
    groups: np.ndarray
    group_option: str = "data.group"
    split_option: str = "data.split"

    def everywhere(self, columns: Columns, asked: Collection[str] = ()) -> dict[str, np.ndarray]:
        """The `columns` that must group the rows. It refuses what no grouping is sure to mend.

        `asked` are the factors that the user named, which stay factors.
        """
        found, search = self._few_ids(columns, asked), self
        for name, codes in _suspects(columns).items():
            is_id = _looks_like_id(name, columns[name])
            targets = search._targets_of(name, columns[name], codes)
            worst = next((x for x in search.both_ways(targets, codes) if x.differ), None)
            if worst and not search._is_settled(name, worst, is_id, asked):
                raise InputError(
                    f"Rows with the same {name} are alike: {worst}. If {name} is an id, such as a "
                    f"patient's, give {option(self.group_option, name)}. If it is a finer "
                    f"class, give {option(self.group_option, NONE)}."
                )
            # An id costs nothing as a group, and a better encoder than the sketch may see it.
            if worst or (targets and is_id and name not in self.factors):
                found[name] = columns[name]
                factors = {k: y for k, y in search.factors.items() if k != name or k in targets}
                search = search._replace(factors=factors, groups=linked([search.groups, codes]))
        search.refuse_order()
        return found

    def _few_ids(self, columns: Columns, asked: Collection[str]) -> dict[str, np.ndarray]:
        """Those that are too few to try both ways, and each of which has one value of a target."""
        found = {}
        for name, column in columns.items():
            if not is_named(ENDS_IN_ID, name) or is_named(CLASS_NAME, name) or name in asked:
                continue
            levels, codes = np.unique(column, return_inverse=True)
            for target in (
                self._targets_of(name, column, codes) if 3 < len(levels) < FEWEST_GROUPS else ()
            ):
                if pd.Series(self.factors[target]).groupby(codes).nunique().max() == 1:
                    found[name] = column
        return found

    def leaking(self, columns: Columns) -> dict[str, np.ndarray]:
        """The `columns` that matter, whether they are ids or finer classes."""
        return {
            name: columns[name]
            for name, codes in _suspects(columns).items()
            if any(
                x.differ
                for x in self.both_ways(self._targets_of(name, columns[name], codes), codes)
            )
        }

    def beside_split(self, columns: Columns, sides: np.ndarray) -> dict[str, np.ndarray]:
        """The user's split settles what is in doubt, so only a sure id can group the rows."""
        found = {}
        others = {name: x for name, x in columns.items() if not is_named(CLASS_NAME, name)}
        for name, codes in _suspects(others).items():
            targets = self._targets_of(name, columns[name], codes)
            is_id = _looks_like_id(name, columns[name])
            if not np.isin(codes[sides > 0], codes[sides == 0]).any():
                groups_rows = (
                    targets and is_discrete(columns[name]) and (is_id or name not in self.factors)
                )
            else:
                trials = self.both_ways(targets, codes)
                groups_rows = any(x.differ and (is_id or not x.keeps_skill) for x in trials)
            if groups_rows:
                found[name] = columns[name]
        return found

    def _is_settled(self, name: str, trial: BothWays, is_id: bool, asked: Collection[str]) -> bool:
        """Whether a column that matters can only be an id."""
        if name == trial.target:
            return not trial.keeps_skill
        if name in asked or is_named(CLASS_NAME, name):
            return False
        # Of two factors of classes, either may be the other's finer class.
        may_be_finer = name in self.factors and is_class(self.factors[trial.target])
        return is_id or not (trial.keeps_skill or may_be_finer)

    def _targets_of(self, name: str, column: np.ndarray, codes: np.ndarray) -> list[str]:
        """The factors that the rows of one value share."""
        if not is_discrete(column):
            # A measurement that repeats was made once for several rows. Even steps are a design.
            steps = np.diff(np.unique(column[~np.isnan(column)]))
            is_measured = name in self.factors and steps.std() > 0.5 * steps.mean()
            return [name] if is_measured else []
        pairs = _pairs_within(codes)
        strangers = np.stack([pairs[0], generator().permutation(pairs[1])])
        targets = []
        for target, y in self.factors.items():
            levels = len(np.unique(y[is_known(y)]))
            # Holding out values that are hardly finer than the classes would hold out classes.
            is_finer = codes.max() + 1 >= 2 * levels if is_class(y) else codes.max() + 1 != levels
            if (is_finer or not is_discrete(y)) and target != name and _alike(y, pairs, strangers):
                targets.append(target)
        return targets

    def both_ways(self, targets: Sequence[str], codes: np.ndarray) -> Iterator[BothWays]:
        joined = linked([self.groups, codes])
        if not targets or not 2 * FOLDS <= joined.max() + 1 <= self.groups.max():
            return
        some = sample(joined, _RUN)
        for target in targets:
            rows = some[is_known(self.factors[target][some])]
            parts = deal(joined[rows], {target: self.factors[target][rows]}, rows, 0)
            yield from self._trials(target, rows, parts, _pairs_within(codes[rows]))

    def _trials(
        self, target: str, rows: np.ndarray, parts: np.ndarray, pairs: np.ndarray
    ) -> Iterator[BothWays]:
        """`parts` keep the suspect's `pairs` together. Both are by place among the `rows`."""
        y = self.factors[target][rows]
        if len(rows) < FEWEST_GROUPS:
            return
        usual = deal(self.groups[rows], {target: y}, rows, 0)
        by_target = np.lexsort((generator().random(len(y)), y))
        strangers = np.hstack(
            [[by_target[:-k], by_target[k:]] for k in (1, min(_FAR, len(y) // 4))]
        )
        strangers = strangers[:, parts[strangers[0]] != parts[strangers[1]]]
        metric, chance = ("accuracy", np.bincount(y).max() / len(y)) if is_class(y) else ("R²", 0)
        for sketch in self.sketches:
            trial = Trial.of(sketch[rows])
            parted, together = trial.merits(y, usual), trial.merits(y, parts)
            # Few rows make both scores noisy, so it counts too if the pairs' features are alike.
            near, far = (trial.distances[first, second] for first, second in (pairs, strangers))
            errors = 1.5 if _is_less(near, far) else 3.5
            loss = parted - together
            differ = loss.mean() > max(0.04, errors * loss.std() / np.sqrt(len(y)))
            differ &= parted.mean() > chance
            yield BothWays(target, metric, parted.mean(), together.mean(), differ, chance)

    def refuse_order(self) -> None:
        """Refuses rows whose neighbours in the file give their targets away.

        No grouping mends that, since a drift carries over from one stretch to the next.
        """
        count = len(self.groups)
        periodic = [name for name, y in self.factors.items() if _is_periodic(y)]
        sorted_classes = [y for y in self.factors.values() if is_class(y) and _is_sorted(y)]
        has_sorted_number = any(not is_class(y) and _is_sorted(y) for y in self.factors.values())
        some = sample(np.arange(count) // _RUN, _RUN)
        near, far = _apart(1, count), _apart(_FAR, count)
        for target, y in self.factors.items():
            # A grid of factors is written in order, and so is a file that is sorted by a number.
            by_design = target in periodic or (_is_sorted(y) and (periodic or has_sorted_number))
            if by_design:
                continue
            if is_class(y) and not has_sorted_number and self._drifts(y):
                raise self._about_order(f"the classes of {target} are stretches of one slow drift")
            if not _alike(y, near, far):
                continue
            rows = some[is_known(y[some])]
            key = y if is_class(y) else next(iter(sorted_classes), np.zeros(count))
            places = pd.Series(rows).groupby(key[rows]).rank(pct=True)
            stretches = np.ceil(FOLDS * places).groupby(self.groups[rows]).transform("first")
            neighbours = _apart(1, len(rows))
            neighbours = neighbours[:, np.diff(self.groups[rows]) != 0]
            trials = self._trials(target, rows, stretches.to_numpy(), neighbours)
            if worst := next((trial for trial in trials if trial.differ), None):
                raise self._about_order(str(worst))

    def _drifts(self, y: np.ndarray) -> bool:
        """Whether the rows of a class keep moving apart, the farther apart they are in the file."""
        runs = np.cumsum(np.diff(y, prepend=y[0]) != 0)
        longest = int(np.bincount(runs).max())
        if longest < 4 * _FAR:
            return False
        for sketch in self.sketches:
            squares = []
            for distance in (1, _FAR // 2, longest // 2):
                first, second = _apart(distance, len(y))[:, :: 1 + len(y) // 2000]
                gaps = (sketch[first] - sketch[second])[runs[first] == runs[second]]
                squares.append(np.median(np.square(gaps).sum(1)) if len(gaps) else np.nan)
            if 0 < 4 * squares[0] < squares[1] < squares[2] / 2:
                return self.groups.max() + 1 > len(y) / 2
        return False

    def _about_order(self, evidence: str) -> InputError:
        return InputError(
            f"Neighbouring rows are alike, as the frames of a video are: {evidence}. Name their "
            f"episodes with {option(self.group_option)}, or hold out a stretch with "
            f"{option(self.split_option)}. If the rows are independent, give "
            f"{option(self.group_option, NONE)}."
        )


def _suspects(columns: Columns) -> dict[str, np.ndarray]:
    """As codes. Ids come before the measurements that repeat with them, and the coarsest first."""
    codes = {name: linked([column]) for name, column in columns.items() if _repeats(column)}
    order = sorted(codes, key=lambda name: (not is_discrete(columns[name]), codes[name].max()))
    return {name: codes[name] for name in order}


def _repeats(column: np.ndarray) -> bool:
    is_plain = column.ndim == 1 and column.dtype.kind in "iufSU"
    return is_plain and FEWEST_GROUPS <= len(np.unique(column)) < 0.95 * len(column)


def _looks_like_id(name: str, column: np.ndarray) -> bool:
    """Whether it says so, or its values are one word with a serial number, such as `scan_07`."""
    if is_named(CLASS_NAME, name):
        return False
    if column.dtype.kind not in "SU":
        return is_named(ENDS_IN_ID, name)
    stems = {_SERIAL.sub("", value) for value in np.unique(column).astype(str)} - {""}
    return is_named(ENDS_IN_ID, name) or len(stems) == 1


def _alike(y: np.ndarray, pairs: np.ndarray, others: np.ndarray) -> bool:
    """Whether these pairs of rows differ clearly less in y than the `others` do."""

    def gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        a, b = y[first], y[second]
        both = is_known(a) & is_known(b)
        return 1.0 * (a != b)[both] if is_class(y) else np.abs(a - b)[both] / np.nanmax(np.abs(y))

    near, far = gaps(*pairs), gaps(*others)
    return _is_less(near, far) and near.mean() < 0.95 * far.mean()


def _is_less(first: np.ndarray, second: np.ndarray) -> bool:
    """On average, by three standard errors."""
    if min(len(first), len(second)) < 10:
        return False
    error = np.sqrt(first.var() / len(first) + second.var() / len(second))
    return bool(second.mean() - first.mean() > 3 * error)


def _pairs_within(codes: np.ndarray) -> np.ndarray:
    """(2, pairs) of rows that have the same code."""
    order = np.lexsort((generator().random(len(codes)), codes))
    return np.stack([order[:-1], order[1:]])[:, np.diff(codes[order]) == 0]


def _apart(distance: int, count: int) -> np.ndarray:
    first = np.arange(max(count - distance, 0))
    return np.stack([first, first + distance])


def _is_sorted(y: np.ndarray) -> bool:
    """In one pass or a few, as a file is that has one split or class after another."""
    steps = np.diff(y[is_known(y)])
    steps = steps[steps != 0]
    if is_class(y):
        return len(steps) < 3 * (y.max() + 1)
    return max(np.sum(steps > 0), np.sum(steps < 0)) >= 0.9 * len(steps)


def _is_periodic(y: np.ndarray) -> bool:
    restarts = np.flatnonzero((y[1:] == y[0]) & (y[:-1] != y[0])) + 1
    return any(np.array_equal(y[at:], y[:-at]) for at in restarts[:4] if 2 * at <= len(y))
