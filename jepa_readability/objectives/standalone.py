"""An objective in your own training loop: two pure functions, as optax has."""

from typing import Any

import jax

from jepa_readability.objectives.protocol import (
    Context,
    Objective,
    apply_with_state,
    init_variables,
)
from jepa_readability.runtime.errors import require, type_name


def init_objective(objective: Objective, key: jax.Array, views: Any) -> tuple[dict, dict]:
    """New parameters for an objective and its encoder, and its state.

    Args:
      objective: such as `IJEPA(encoder)`.
      key: draws the parameters.
      views: a batch of `Views`, of which only the shape matters.

    Returns:
      The parameters, with the encoder's under `"encoder"`; and the state, such as batch statistics
      and logged metrics, which may be empty.

    Examples:
      >>> objective = jr.objectives.SimCLR(jr.models.Encoder(width=12, depth=1))
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 8, 8, 1)))
      >>> params, state = jr.objectives.init_objective(objective, jax.random.key(0), views)
      >>> sorted(params)
      ['encoder', 'projector']
    """
    _check(objective, views)

    @jax.jit
    def init(key: jax.Array, views: Any) -> tuple[dict, dict]:
        masks, weights = jax.random.split(key)
        return init_variables(objective, weights, objective.prepare(masks, views))

    return init(key, views)


def objective_loss(
    objective: Objective,
    params: dict,
    ema: dict,
    state: dict,
    key: jax.Array,
    views: Any,
    step: Any = 0,
) -> tuple[jax.Array, dict]:
    """The loss on a batch, and the state after it. Differentiate it with `has_aux=True`.

    Args:
      objective: such as `IJEPA(encoder)`.
      params: from `init_objective`, and then from the optimiser.
      ema: the target's parameters, from `training.ema_params`; or `{}` for an objective with none.
      state: from `init_objective`, and then from the step before.
      key: draws masks and dropout. Give a new one at each step.
      views: a batch of `Views`, standardised, with their channels last.
      step: the number of updates so far, for an objective that has a schedule.

    Examples:
      >>> objective = jr.objectives.SimCLR(jr.models.Encoder(width=12, depth=1))
      >>> key, views = jax.random.key(0), jr.objectives.Views(*jnp.ones((2, 4, 8, 8, 1)))
      >>> params, state = jr.objectives.init_objective(objective, key, views)
      >>> loss, state = jr.objectives.objective_loss(objective, params, {}, state, key, views)
      >>> print(f"{loss:.3f} {np.log(7):.3f}")  # Each image has 7 others, and all are equal.
      1.946 1.946
    """
    _check(objective, views)
    # Without its own parameters, the target would silently be the online network.
    require(
        set(ema) >= set(objective.ema),
        f"{type_name(objective)} needs the EMA of {', '.join(objective.ema)}. End the optimiser's "
        "chain with track_ema(decay, objective.ema), and give ema_params(opt_state).",
    )
    masks, randomness = jax.random.split(key)
    context = Context(state, randomness, step, training=True)
    return apply_with_state(objective, params, ema, objective.prepare(masks, views), context)


def _check(objective: Objective, views: Any) -> None:
    is_objective = isinstance(objective, Objective)
    require(
        is_objective, f"The objective must be such as IJEPA(encoder), not {type_name(objective)}."
    )
    is_bare = hasattr(views, "shape") or type(views) in (tuple, list)
    require(not is_bare, f"The batch must be Views(first, second), not {type_name(views)}.")
