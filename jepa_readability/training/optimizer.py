"""AdamW on Kakati's schedules, with the EMA target in its state."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jepa_readability.runtime.errors import require, require_range


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """Length and schedules of a run. The defaults are Kakati's.

    Attributes:
      steps: the number of updates.
      warmup_steps: those over which the rate rises. A study takes 8% unless it is set.
      learning_rate: at the start, after the linear warm-up, and at the end of a cosine.
      weight_decay: at the start and end of a cosine. Only matrices decay.
      ema_decay: at the start and end of a line, or with `ema_cosine` of a cosine.
      clip: the largest norm of the whole gradient, or 0 for any.
      ema_cosine: whether the EMA's decay follows a cosine.

    Examples:
      >>> config = jr.training.OptimizerConfig(steps=1000, warmup_steps=80)
      >>> optimizer = config.optimizer(ema=("encoder",))  # An optax transformation.
      >>> print(f"{config.learning_rate_at(79):.4f}")
      0.0010
    """

    steps: int = 250_000
    warmup_steps: int = 20_000
    learning_rate: tuple[float, ...] = (2e-4, 1e-3, 1e-6)
    weight_decay: tuple[float, ...] = (0.04, 0.4)
    ema_decay: tuple[float, ...] = (0.996, 1.0)
    clip: float = 0.0
    ema_cosine: bool = False

    def __post_init__(self) -> None:
        require_range("train.steps", self.steps, 1, 10**9)
        require_range("train.warmup_steps", self.warmup_steps, 0, self.steps)
        require_range("train.clip", self.clip, 0, 10**9)
        for name, form, top in (
            ("learning_rate", "(start, peak, end)", 10**9),
            ("weight_decay", "(start, end)", 10**9),
            ("ema_decay", "(start, end)", 1),
        ):
            values = getattr(self, name)
            require(len(values) == form.count(",") + 1, f"train.{name} must be {form}.")
            for value in values:
                require_range(f"train.{name}", value, 0, top)

    # These take the number of updates made so far, as optax's schedules do. The original counts
    # its first update as step 1 for the rate and the weight decay, but as 0 for the EMA.

    def learning_rate_at(self, count: Any) -> jax.Array:
        start, peak, end = self.learning_rate
        warmup = self.warmup_steps
        rising = optax.linear_schedule(start, peak, max(warmup, 1))
        falling = cosine(peak, end, max(self.steps - warmup, 1))
        return jnp.asarray(optax.join_schedules([rising, falling], [warmup])(count + 1))

    def weight_decay_at(self, count: Any) -> jax.Array:
        return cosine(self.weight_decay[0], self.weight_decay[1], self.steps)(count + 1)

    def ema_decay_at(self, count: Any) -> jax.Array:
        start, end = self.ema_decay
        schedule = cosine if self.ema_cosine else optax.linear_schedule
        return jnp.asarray(schedule(start, end, self.steps)(count))

    def optimizer(self, ema: tuple[str, ...]) -> optax.GradientTransformation:
        """The optimiser, whose state's `"ema"` entry tracks the named submodules."""
        return optax.named_chain(
            ("clip", optax.clip_by_global_norm(self.clip) if self.clip else optax.identity()),
            ("adam", optax.scale_by_adam()),
            ("decay", optax.add_decayed_weights(self.weight_decay_at, _matrices)),
            ("rate", optax.scale_by_learning_rate(self.learning_rate_at)),
            ("ema", track_ema(self.ema_decay_at, ema)),
        )


def cosine(start: float, end: float, steps: int) -> Callable[[Any], Any]:
    """Unlike optax's own `alpha`, this can also rise from 0."""
    return lambda count: end + optax.cosine_decay_schedule(start - end, steps)(count)


def _matrices(params: dict) -> dict:
    return jax.tree.map(lambda p: p.ndim > 1, params)


class EmaState(NamedTuple):
    step: jax.Array
    params: dict


def track_ema(
    decay: float | optax.Schedule, names: tuple[str, ...]
) -> optax.GradientTransformation:
    """Keeps ema ← d · ema + (1 − d) · params for the named subtrees, after each update.

    It must come last in a chain, since it adds the updates to see the new parameters.

    Args:
      decay: d, as a number or as a schedule of the updates made so far.
      names: keys of the parameters, such as an objective's `ema`.

    Examples:
      >>> optimizer = optax.chain(optax.sgd(1.0), jr.training.track_ema(0.75, ("w",)))
      >>> params = {"w": jnp.zeros(())}
      >>> _, state = optimizer.update({"w": -4.0}, optimizer.init(params), params)
      >>> print(jr.training.ema_params(state)["w"])  # A quarter of the way from 0 to 4.
      1.0
    """
    if not callable(decay):
        require_range("The decay", decay, 0, 1)
    require(isinstance(names, tuple | list), f"`names` must be a tuple of keys, not {names!r}.")
    schedule = decay if callable(decay) else optax.constant_schedule(decay)

    def init(params: Any) -> EmaState:
        for name in names:
            require(name in params, f"The objective's `ema` names {name!r}, which it doesn't use.")
        # Copies, since a buffer can be donated only once.
        copies = {name: jax.tree.map(jnp.copy, params[name]) for name in names}
        return EmaState(jnp.zeros((), jnp.int32), copies)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, EmaState]:
        require(params is not None, "track_ema needs the parameters. Pass them to `update`.")
        new = {name: optax.apply_updates(params[name], updates[name]) for name in names}
        rate = 1 - schedule(state.step)
        ema = jax.tree.map(lambda old, p: old + rate * (p - old), state.params, new)
        return updates, EmaState(state.step + 1, ema)

    return optax.GradientTransformation(init, update)


def ema_params(opt_state: Any) -> dict:
    """The averaged parameters in an optimiser's state, wherever `track_ema` stands in it.

    Examples:
      >>> state = jr.training.track_ema(0.99, ("encoder",)).init({"encoder": 2.0, "head": 3.0})
      >>> list(jr.training.ema_params(state))
      ['encoder']
    """
    parts = jax.tree.leaves(opt_state, is_leaf=lambda part: isinstance(part, EmaState))
    found = [part for part in parts if isinstance(part, EmaState)]
    require(len(found) == 1, "The optimiser needs one track_ema, at the end of its chain.")
    return found[0].params
