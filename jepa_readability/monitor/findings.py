"""A monitor's verdict in sentences."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jepa_readability.audit.verdict import THRESHOLDS
from jepa_readability.monitor.history import SHRUNK, Judgement, Update, peak, shrinkage
from jepa_readability.monitor.readings import ONE, SEQUENCES

_FEWEST_FLAT = 4  # Updates.
_FLAT = 0.02  # Of the last loss.


def headline(updates: Sequence[Update], judgement: Judgement) -> str:
    if judgement.collapse:
        return f"collapsed ({', '.join(judgement.collapse)})"
    figures = updates[-1].reading.figures
    is_unpaired = judgement.verdict == "undecided" and "bits" not in figures
    word = "no collapse found" if is_unpaired else judgement.verdict
    return f"{word}, with a shrinking spread" if figures and shrinkage(updates) >= SHRUNK else word


def finding(updates: Sequence[Update], judgements: Sequence[Judgement]) -> str:
    verdict = judgements[-1].verdict
    count = next((i for i, x in enumerate(reversed(judgements)) if x.verdict != verdict), None)
    since = updates[-count if count else 0].step
    if verdict == "diverged":
        return f"The arrays hold NaN or infinity, from step {since:,}. Try a lower learning rate."
    sentences = [
        *_kinds(updates[-1], judgements[-1]),
        *(_of_sequences if updates[-1].reading.form == SEQUENCES else _of_rows)(updates, verdict),
        *_shrinking(updates, verdict),
        *_diverged_loss(updates),
    ]
    if verdict == "collapsed" and count:
        sentences.append(f"It was first seen at step {since:,}.")
    elif verdict == "collapsed":
        sentences.append("It was so from the first update, and an untrained model may start so.")
    elif (flat := _flat_since(updates)) is not None and verdict in ("informative", "undecided"):
        sentences.append(f"The loss has been flat since step {flat:,}, but that is no collapse.")
    return " ".join(sentences)


def _kinds(last: Update, judgement: Judgement) -> Iterator[str]:
    rank = f"{last.figure('rank'):.1f} of {last.figure('possible_directions'):.0f}"
    words = {
        "complete": "The embeddings are nearly the same for every input.",
        "dimensional": f"The embeddings use few directions: their effective rank is {rank}.",
        "category": "The embeddings tell little but their position or category.",
        "instance": "The embeddings hardly differ within an image or an episode.",
        "cluster": "Most embeddings sit on a few points.",
    }
    return (words[kind] for kind in judgement.collapse)


def _of_rows(updates: Sequence[Update], verdict: str) -> Iterator[str]:
    last, best = updates[-1], peak(updates, "bits")
    if last.reading.form == ONE:
        if verdict != "collapsed":
            yield f"The rows differ, with an effective rank of {last.figure('rank'):.1f}."
        return
    yield f"The queries recover {last.figure('bits'):z.2f} of {last.figure('bits_max'):.2f} bits."
    if last.reading.verdict == "undecided":
        yield f"A verdict on that needs {THRESHOLDS.pool} examples or more."
    elif best.figure("bits") >= max(THRESHOLDS.bits, 2 * last.figure("bits")):
        yield f"They had {best.figure('bits'):.2f} at step {best.step:,}."
    if verdict == "plateau":
        yield "They have not learned yet, but their targets have not collapsed."
    if verdict == "plateau" and last.reading.verdict == "collapsed":
        yield "A run that ends here has a category collapse."
    elif verdict in ("plateau", "unmatched"):
        yield "If this lasts, check that both matrices have the same row order."
    if verdict == "informative" and "dimensional" in last.reading.collapse:
        yield f"Their targets have a low effective rank, {last.figure('rank'):.1f}."


def _of_sequences(updates: Sequence[Update], verdict: str) -> Iterator[str]:
    figures = updates[-1].reading.figures
    if "within_share" in figures and verdict in ("collapsed", "undecided"):
        yield f"{figures['within_share']:.1%} of their variance is within episodes."
    if "skill" in figures:
        outcome = {
            "copying": ", so the model does no better than repeating the last latent",
            "unmatched": ", but guessing a mean does as well",
        }
        yield f"Skill over copying is {figures['skill']:z.2f}{outcome.get(verdict, '')}."
    if "uses_actions" in figures and verdict == "informative":
        yield f"The predictions {'use' if figures['uses_actions'] else 'ignore'} the action."


def _shrinking(updates: Sequence[Update], verdict: str) -> Iterator[str]:
    if (factor := shrinkage(updates)) >= SHRUNK and updates[-1].figure("spread"):
        yield (
            f"The spread has shrunk {factor:,.0f}-fold since step "
            f"{peak(updates, 'spread').step:,}, which lowers a squared error by itself."
        )
        if verdict != "collapsed":
            yield "A collapse may be under way."


def _diverged_loss(updates: Sequence[Update]) -> Iterator[str]:
    if latest := list(itertools.takewhile(lambda x: x.loss_diverged, reversed(updates))):
        yield f"The loss has been NaN or infinite since step {latest[-1].step:,}."


def _flat_since(updates: Sequence[Update]) -> int | None:
    known = [(x.step, x.loss) for x in updates if x.loss is not None]
    if len(known) < _FEWEST_FLAT or updates[-1].loss is None:
        return None
    steps, losses = zip(*known, strict=True)
    moved = np.flatnonzero(~np.isclose(losses, losses[-1], rtol=_FLAT, atol=0))
    first = moved.max(initial=-1) + 1
    return steps[first] if len(steps) - first >= _FEWEST_FLAT else None
