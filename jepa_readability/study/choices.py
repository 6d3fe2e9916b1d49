"""What a caller chose for `probe` or `simulate`, so that each choice applies or is refused."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from jepa_readability.runtime.errors import require, require_choice
from jepa_readability.runtime.plan import Plan
from jepa_readability.simulator import World
from jepa_readability.study.config import Keys, flatten, nest
from jepa_readability.study.defaults import defaults, resolve
from jepa_readability.study.presets import PRESETS
from jepa_readability.study.showers import ShowerSetting

# The world's other keys fix the shape of training views, whereas events always draw theirs.
EVENT_KEYS = tuple(
    key
    for key in flatten({"world": dataclasses.asdict(World())})
    if not key.startswith("world.constant_")
)
_PROBES_OBEY = ("deterministic", "kernels", "render_chunk", "renderer")


@dataclasses.dataclass
class Choices:
    """A config, and the caller's choices in it that nothing has taken up yet.

    Whatever reads a key says so with `use`, and whatever brings values of its own says so with
    `agree`. `refuse_rest` then knows what would be ignored.
    """

    config: Keys
    pending: dict[str, str]  # From a key to the flag that set it.
    preset: str | None  # None if the caller named none, which gives Kakati's values.

    @classmethod
    def create(
        cls, preset: str | None, overrides: Mapping[str, Any], flags: Mapping[str, tuple[str, Any]]
    ) -> Self:
        """`flags` gives each shorthand's key and its value, which is None if it was left out."""
        name = "paper" if preset is None else preset
        require_choice("The preset", name, tuple(PRESETS))
        given = flatten(overrides)
        short = {key: value for key, value in flags.values() if value is not None}
        # A preset's number of events is for its studies.
        base = flatten({k: v for k, v in PRESETS[name].items() if k in ("world", "encoder")})
        config, spelt_out = resolve(base, given | short), resolve(base, given)
        pending = {key: f"--config.{key}" for key in given}
        for flag, (key, _) in flags.items():
            require(
                key not in given or config[key] == spelt_out[key],
                f"--{flag} and --config.{key} disagree. Give only one of them.",
            )
            pending |= {key: f"--{flag}"} if key in short else {}
        return cls(config, pending, preset)

    def plan(self) -> Plan:
        keys = [key for key in self.config if key.removeprefix("plan.") in _PROBES_OBEY]
        self.use(*keys)
        return partial_setting(self.config, *keys).plan

    def use(self, *keys: str) -> None:
        for key in keys:
            self.pending.pop(key, None)

    def agree(self, values: Keys, source: str, remedy: str = "Leave it out.") -> None:
        """A choice may repeat one of the `values` that `source` brings, but can't change it."""
        for key in filter(values.__contains__, list(self.pending)):
            self._require_same(key, values[key], self.pending.pop(key), source, remedy)

    def agree_with_preset(self, values: Keys, source: str) -> None:
        """Likewise for the preset, where `source` leaves it nothing to decide."""
        for key, value in values.items() if self.preset else ():
            self._require_same(key, value, f"--preset={self.preset}", source, "Leave it out.")

    def _require_same(self, key: str, value: Any, flag: str, source: str, remedy: str) -> None:
        chosen = self.config[key]
        # A file may hold a number in float32.
        close = isinstance(chosen, float) and math.isclose(chosen, value, rel_tol=1e-6)
        shown = ",".join(map(str, value)) if isinstance(value, tuple) else value
        require(
            close or chosen == value,
            f"{flag} can't change {source}, where {key} is {shown}. {remedy}",
        )

    def refuse_rest(self, work: str) -> None:
        flags = ", ".join(self.pending.values())
        pronoun = "them" if len(self.pending) > 1 else "it"
        require(not flags, f"{flags} would have no effect on {work}. Leave {pronoun} out.")


def partial_setting(config: Keys, *prefixes: str, objective: str = "raw") -> ShowerSetting:
    """A reference that takes only these keys from `config`, so that no other is checked."""
    taken = {key: value for key, value in config.items() if key.startswith(prefixes)}
    return ShowerSetting(objective, nest(defaults() | taken | {"objective": objective}))
