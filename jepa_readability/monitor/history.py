"""The verdict that a run's history supports, where one reading alone could mislead."""

from collections.abc import Sequence
from typing import NamedTuple

from jepa_readability.audit.verdict import OF_SEQUENCES, THRESHOLDS
from jepa_readability.monitor.readings import ONE, PAIR, SEQUENCES, Reading

SHRUNK = 10.0  # The greatest spread or rank so far, over the present one.
_LEAST_RANK = 2.0
_STEADY_EXAMPLES = 64  # With fewer, their number alone can change what the rank shows.


class Update(NamedTuple):
    step: int
    loss: float | None  # None too if it is not finite, which JSON and plots can't take.
    reading: Reading
    examples: int
    loss_diverged: bool

    def figure(self, name: str) -> float:
        return self.reading.figures.get(name, 0.0)


class Judgement(NamedTuple):
    verdict: str
    collapse: list[str]  # The kinds behind a verdict of `collapsed`.


def judge(updates: Sequence[Update]) -> Judgement:
    """Of the last update."""
    reading = updates[-1].reading
    if reading.verdict == "diverged":
        return Judgement("diverged", [])
    if kinds := _kinds(updates):
        return Judgement("collapsed", kinds)
    if reading.form == PAIR and reading.verdict in ("collapsed", "unmatched"):
        # Every I-JEPA starts with predictions that know only their position.
        from_the_start = updates[0].step <= 1
        if from_the_start and not any(x.reading.verdict == "informative" for x in updates):
            return Judgement("plateau", [])
        if reading.verdict == "collapsed":
            constant = "complete" in reading.of_queries
            return Judgement("collapsed", ["complete" if constant else "category"])
    return Judgement(reading.verdict, [])


def is_cut_short(examples: int, last: Update) -> bool:
    """Whether a batch is so much smaller than the last that its verdict can't replace that one."""
    cannot_retrieve = examples < min(last.examples, THRESHOLDS.pool)
    return cannot_retrieve or examples < min(last.examples / 2, _STEADY_EXAMPLES)


def peak(updates: Sequence[Update], name: str) -> Update:
    return max(updates, key=lambda update: update.reading.figures.get(name, -float("inf")))


def best_step(updates: Sequence[Update], judgements: Sequence[Judgement]) -> int | None:
    """That of the most bits or skill after step 0 that hasn't collapsed; of equals the latest."""
    updates = [x for x, judged in zip(updates, judgements, strict=True) if not judged.collapse]
    name = "skill" if updates and updates[-1].reading.form == SEQUENCES else "bits"
    measured = [x for x in reversed(updates) if x.step and name in x.reading.figures]
    return peak(measured, name).step if measured else None


def shrinkage(updates: Sequence[Update]) -> float:
    """The greatest spread so far, over the last. It is capped, since a spread may be 0."""
    greatest = peak(updates, "spread").figure("spread")
    return greatest / max(updates[-1].figure("spread"), 1e-9 * greatest) if greatest else 1.0


def _kinds(updates: Sequence[Update]) -> list[str]:
    last = updates[-1]
    form, kinds = last.reading.form, list(last.reading.collapse)
    if "complete" not in kinds and _is_closing_on_its_mean(updates):
        kinds.insert(0, "complete")
    if form == SEQUENCES:
        return kinds or ["dimensional"] * _has_lost_its_directions(updates)
    # A healthy model has a low rank too, behind a bottleneck or on simple data.
    least = max(_LEAST_RANK, peak(updates, "rank").figure("rank") / SHRUNK)
    if form != ONE and "dimensional" in kinds and last.figure("rank") >= least:
        kinds.remove("dimensional")
    return kinds


def _is_closing_on_its_mean(updates: Sequence[Update]) -> bool:
    """Rows that shrink along with their mean have only changed their unit."""
    ratio, before = (x.figure("dc_ratio") for x in (updates[-1], peak(updates, "spread")))
    closing = shrinkage(updates) >= SHRUNK and ratio >= SHRUNK * before
    retrieves = updates[-1].reading.verdict == "informative"
    return closing and ratio > (THRESHOLDS.dc_ratio if retrieves else 1)


def _has_lost_its_directions(updates: Sequence[Update]) -> bool:
    """Whether a world model owes its modest skill to the one direction that it has left."""
    last = updates[-1]
    return (
        last.reading.verdict == "informative"
        and last.figure("skill") <= OF_SEQUENCES.slow_skill
        and last.figure("rank") < min(_LEAST_RANK, peak(updates, "rank").figure("rank") / 2)
    )
