"""`Monitor`: the audit, repeated as a model trains."""

import math
import operator
import os
import textwrap
from pathlib import Path
from typing import Any

import pandas as pd

from jepa_readability.data.arrays import to_numpy
from jepa_readability.monitor import findings
from jepa_readability.monitor.history import (
    Judgement,
    Update,
    best_step,
    is_cut_short,
    judge,
    shrinkage,
)
from jepa_readability.monitor.readings import ONE, PAIR, SEQUENCES, Reading, of_rows, of_sequences
from jepa_readability.runtime.errors import require, require_whole, warn

_PREFIX = "audit/"
_FORMAT = 1


class Monitor:
    """Watches for a collapse in your own training loop, in any framework.

    It works in NumPy on the host, and leaves your accelerator, threads and random state alone.
    Printing it shows the verdict and the finding.

    `update(step, query, candidate)` takes one matrix or a pair, with `category`, `instance`,
    `mask` and `channel_axis` as in `audit`. For sequences, give it `latents`, and perhaps
    `predictions`, `other_actions` and `mask`, as in `audit_sequences`. Any form may add the `loss`.
    Use the same held-out examples each time, from step 0. It returns numbers for a logger, under
    names such as `audit/bits`, `audit/spread` and `audit/collapsed`. A last batch that is too short
    to judge is skipped, with a warning, and returns an empty dict.

    `write(path)` draws the history as an HTML page. `state_dict()` and `load_state_dict(state)`
    carry it through a checkpoint.

    Attributes:
      verdict: `informative`, `collapsed` or `diverged`; `plateau`, if a pair has not learned yet;
        `unmatched` or `copying`, as in the audits; or `undecided`, if one matrix has not collapsed.
      collapse: the kinds of collapse behind that verdict.
      finding: the verdict in sentences.
      best_step: the checkpoint to keep, which has the most bits or skill and has not collapsed.
        It is None if there is none, or for one matrix.
      history: a `DataFrame` with each update's verdict and figures, by step.

    Examples:
      >>> z = np.random.default_rng(0).normal(size=(200, 16))
      >>> monitor = jr.audit.Monitor()
      >>> monitor.update(0, z)["audit/collapsed"]
      0.0
      >>> figures = monitor.update(100, 1 + z / 50)
      >>> print(monitor)
      Step 100: COLLAPSED (COMPLETE). ... 50-fold since step 0...
    """

    def __init__(self) -> None:
        self._updates: list[Update] = []
        self._judgements: list[Judgement] = []
        self._figures: list[dict[str, float]] = []

    def update(
        self,
        step: int,
        query: Any = None,
        candidate: Any = None,
        *,
        latents: Any = None,
        predictions: Any = None,
        other_actions: Any = None,
        category: Any = None,
        instance: Any = None,
        mask: Any = None,
        channel_axis: int | None = None,
        loss: Any = None,
    ) -> dict[str, float]:
        step, loss = _number("step", step), None if loss is None else float(_number("loss", loss))
        require_whole("step", step, 0, 2**63)
        require(
            self.step is None or step > self.step,
            f"Step {step} doesn't come after the last update, at step {self.step}. Count the steps "
            "of all epochs, and make a new Monitor for a new run.",
        )
        if latents is None and predictions is None and other_actions is None:
            given = query if candidate is None else candidate
            require(given is not None, "Give a query or a candidate matrix, or `latents`.")
            form = ONE if query is None or candidate is None else PAIR
        else:
            of_pairs = (query, candidate, category, instance, channel_axis)
            require(
                latents is not None and all(x is None for x in of_pairs),
                "Sequences are given as `latents`, with only `predictions`, `other_actions`, "
                "`mask` and `loss` beside them.",
            )
            given, form = latents, SEQUENCES
        first = self._updates[0].reading.form if self._updates else form
        require(
            form == first, f"This monitor has watched {first}, and now gets {form}. Make another."
        )

        examples = operator.length_hint(given)
        if examples and self._updates and is_cut_short(examples, self._updates[-1]):
            warn(
                f"The monitor skips step {step:,}, whose {examples} examples are too few to judge."
            )
            return {}
        if form == SEQUENCES:
            reading = of_sequences(latents, predictions, other_actions, mask)
        else:
            names = {"category": category, "instance": instance}
            reading = of_rows(query, candidate, names, mask=mask, channel_axis=channel_axis)
        # It doesn't decide the verdict, since mixed precision skips a step whose loss overflows.
        diverged = loss is not None and not math.isfinite(loss)
        self._add(Update(step, None if diverged else loss, reading, examples, diverged))
        return {_PREFIX + name: value for name, value in self._figures[-1].items()}

    @property
    def step(self) -> int | None:
        """That of the last update."""
        return self._updates[-1].step if self._updates else None

    @property
    def verdict(self) -> str:
        return self._judgements[-1].verdict if self._updates else "undecided"

    @property
    def collapse(self) -> list[str]:
        return list(self._judgements[-1].collapse) if self._updates else []

    @property
    def finding(self) -> str:
        if not self._updates:
            return "There has been no update yet."
        return findings.finding(self._updates, self._judgements)

    @property
    def best_step(self) -> int | None:
        return best_step(self._updates, self._judgements)

    @property
    def history(self) -> pd.DataFrame:
        rows = [
            {"verdict": judged.verdict, "collapse": ", ".join(judged.collapse), "loss": x.loss}
            | own
            for x, judged, own in zip(self._updates, self._judgements, self._figures, strict=True)
        ]
        table = pd.DataFrame(rows, pd.Index([x.step for x in self._updates], name="step"))
        return table.astype({"loss": float}) if rows else table

    def write(self, path: str | os.PathLike, *, title: str = "training") -> Path:
        from jepa_readability.report.history import write_history_page

        require(self._updates, "There is nothing to write yet. Call `update` first.")
        return write_history_page(self.history, path, title, self._headline(), self.finding)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, which JSON and PyTorch's weights-only loader both take."""
        updates = [x._asdict() | {"reading": x.reading._asdict()} for x in self._updates]
        return {"format": _FORMAT, "updates": updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_ours = isinstance(state, dict) and state.get("format") == _FORMAT and "updates" in state
        require(is_ours, "This is not what a Monitor's `state_dict` returns in this release.")
        self._updates, self._judgements, self._figures = [], [], []
        for update in state["updates"]:
            self._add(Update(**update | {"reading": Reading(**update["reading"])}))

    def __repr__(self) -> str:
        if not self._updates:
            return self.finding
        return textwrap.fill(f"Step {self.step:,}: {self._headline().upper()}. {self.finding}", 100)

    def _headline(self) -> str:
        return findings.headline(self._updates, self._judgements[-1])

    def _add(self, update: Update) -> None:
        self._updates.append(update)
        self._judgements.append(judge(self._updates))
        figures = dict(update.reading.figures)
        if "spread" in figures:
            figures["shrinkage"] = shrinkage(self._updates)
        figures["collapsed"] = float(self.verdict in ("collapsed", "diverged"))
        self._figures.append(figures)


def _number(name: str, given: Any) -> Any:
    """From Python's, NumPy's, JAX's or PyTorch's."""
    array = to_numpy(name, given)
    is_number = array.size == 1 and array.dtype.kind in "iufV"
    require(is_number, f"{name} must be one number, as in update(step, a, b, loss=loss).")
    return array.item()
