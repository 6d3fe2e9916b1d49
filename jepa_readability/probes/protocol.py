"""What a study needs from a probe, or from any other measurement of a model."""

import abc
import dataclasses
from typing import Any, ClassVar

from jepa_readability.data.source import Source
from jepa_readability.probes.checkpoint import ProbeCheckpoint
from jepa_readability.runtime.plan import Plan, default_plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluator(abc.ABC):
    """A subclass's own fields are its config, which a folder stores beside its results.

    Attributes:
      plan: how to execute it.
      checkpoint: where a long fit may save its progress.
      fingerprint: of the source, if it is a user's.
    """

    name: ClassVar[str]
    plan: Plan = dataclasses.field(default_factory=default_plan)
    checkpoint: ProbeCheckpoint | None = None
    fingerprint: str = ""

    @property
    def config(self) -> dict[str, Any]:
        own = dataclasses.fields(self)[len(dataclasses.fields(Evaluator)) :]
        config = {field.name: getattr(self, field.name) for field in own}
        return config | ({"source": self.fingerprint} if self.fingerprint else {})

    @abc.abstractmethod
    def rows(self, model: Any, source: Source) -> list[dict]:
        """Rows of the results table, with `target` and `score`, or none if the model diverged."""
