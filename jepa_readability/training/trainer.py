"""One seed's training step, and many seeds' side by side."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jepa_readability.data.source import BatchFunction
from jepa_readability.objectives.protocol import METRICS, Context, Objective, init_variables
from jepa_readability.runtime.devices import across_devices, place
from jepa_readability.runtime.plan import Plan
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.optimizer import OptimizerConfig

# Keys depend on seed, purpose and step alone, never on the device or on other seeds.
_INIT, _DATA, _MASKS, _OBJECTIVE = range(4)
_SEEDS_AXIS = "seeds"


class State(NamedTuple):
    """Everything that one seed needs to go on."""

    seed: jax.Array
    step: jax.Array
    params: dict
    opt_state: Any
    variables: dict = {}  # noqa: RUF012  # The objective's state and latest metrics.

    @property
    def ema(self) -> dict:
        return self.opt_state["ema"].params

    def context(self, training: bool = False) -> Context:
        return Context(self.variables, _key(self.seed, _OBJECTIVE, self.step), self.step, training)

    def metrics(self, loss: Any) -> dict[str, Any]:
        return {"loss": loss, **self.variables.get(METRICS, {})}


def _key(seed: jax.Array, purpose: int, step: jax.Array | int = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), step)


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """Trains `objective` on `batch_function(key)`, which runs inside the compiled step.

    A batch function that draws from stored arrays should hold them in a `jax.tree_util.Partial`.
    They then go to each device once, rather than into the compiled program.
    """

    objective: Objective
    batch_function: BatchFunction
    optimizer_config: OptimizerConfig
    plan: Plan

    @functools.cached_property
    def _optimizer(self) -> optax.GradientTransformation:
        return self.optimizer_config.optimizer(self.objective.ema)

    @functools.cached_property
    def source(self) -> Partial:
        """The batch function, in a form that a compiled function can take as an argument."""
        function = self.batch_function
        return function if isinstance(function, Partial) else Partial(function)

    def batch(
        self, seed: jax.Array, step: jax.Array | int, source: BatchFunction | None = None
    ) -> Any:
        """The prepared batch that `seed` meets after `step` updates."""
        data = (source or self.batch_function)(_key(seed, _DATA, step))
        return self.objective.prepare(_key(seed, _MASKS, step), data)

    @functools.cached_property
    def init(self) -> Callable[[int], State]:
        """From a seed to its state before the first update."""

        def init(seed: jax.Array, source: Partial) -> State:
            batch = self.batch(seed, 0, source)
            params, variables = init_variables(self.objective, _key(seed, _INIT), batch)
            return State(seed, jnp.int32(0), params, self._optimizer.init(params), variables)

        compiled = jax.jit(init)
        return lambda seed: compiled(np.int32(seed), self.source)

    def update(
        self, state: State, batch: Any, seeds_axis: str | None = None
    ) -> tuple[State, jax.Array]:
        """One optimiser step, and the loss before it."""
        inputs = self.objective, state.params, state.ema, batch, self.plan.microbatch, seeds_axis
        with self.plan.applied():
            loss, gradients, variables = loss_and_gradients(*inputs, state.context(training=True))
        updates, opt_state = self._optimizer.update(gradients, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        return State(state.seed, state.step + 1, params, opt_state, variables), loss  # type: ignore[arg-type]

    def on_device(self, states: State, steps: jax.Array, source: Partial) -> tuple[State, dict]:
        """What one device runs for its seeds between two visits of the host.

        Seeds on a device share a bucket, which changes their rounding. So all draw their batches
        for the same step, even those that sit it out, and none depends on how far another has come.
        """
        starts, stops = states.step, states.step + steps
        axis = _SEEDS_AXIS if len(steps) > 1 else None

        def one(at: jax.Array, state: State, moves: jax.Array) -> tuple[State, jax.Array]:
            new, loss = self.update(state, self.batch(state.seed, at, source), axis)
            return jax.tree.map(functools.partial(jnp.where, moves), new, state), loss

        def alone(at: jax.Array, states: State, _: jax.Array) -> tuple[State, jax.Array]:
            state = jax.tree.map(lambda x: x[0], states)
            return jax.tree.map(lambda x: x[None], one(at, state, jnp.array(True)))

        each = jax.vmap(one, (None, 0, 0), axis_name=axis) if axis else alone
        slots = jnp.arange(self.plan.steps_per_dispatch)

        def step(at: jax.Array, carry: tuple[State, dict]) -> tuple[State, dict]:
            states, loss = each(at, carry[0], (starts <= at) & (at < stops))
            now, metrics = starts[:, None] + slots == at, states.metrics(loss)
            return states, {k: jnp.where(now, metrics[k][:, None], v) for k, v in carry[1].items()}

        last = jnp.where(steps > 0, stops, 0).max()
        first = jnp.where(steps > 0, starts, last).min()
        logs = dict.fromkeys(states.metrics(0), jnp.zeros((len(steps), len(slots))))
        return jax.lax.fori_loop(first, last, step, (states, logs))

    @functools.cached_property
    def mapped(self) -> Any:
        """`on_device`, over the devices."""
        return across_devices(self.on_device, donate=0, deterministic=self.plan.deterministic)

    @functools.cached_property
    def _sources(self) -> Callable[[int], Partial]:
        source = self.source

        @functools.cache
        def sources(devices: int) -> Partial:
            copies = jax.tree.map(lambda x: np.broadcast_to(x, (devices, *np.shape(x))), source)
            return place(copies) if jax.tree.leaves(copies) else copies

        return sources

    def advance(self, states: State, steps: np.ndarray) -> tuple[State, dict]:
        """Gives each seed of a `stack` its own number of steps, (devices, seeds per device).

        Returns the new stack, and each step's metrics, padded to `plan.steps_per_dispatch`.
        The old stack is donated. Any number of steps up to that limit runs the same program.
        """
        return self.mapped(states, steps, self._sources(len(steps)))

    def memory(self, layout: tuple[int, int]) -> int:
        """The bytes that `advance` needs on each device. It reuses the compilation."""
        states = stack([jax.device_get(self.init(0))], layout)
        lowered = self.mapped.lower(states, np.zeros(layout, np.int32), self._sources(layout[0]))
        used = lowered.compile().memory_analysis()
        return used.temp_size_in_bytes + used.argument_size_in_bytes

    def layout(self, seeds: int) -> tuple[int, int]:
        """Devices, and seeds on each, that train these seeds in the fewest and evenest waves."""
        devices = min(seeds, jax.local_device_count())
        waves = -(-seeds // (devices * self.plan.seeds_per_device))
        return devices, -(-seeds // (devices * waves))


def stack(states: Sequence[State], layout: tuple[int, int]) -> State:
    """States side by side, with leading axes `layout`. Copies of the last fill spare places."""
    filled = [*states, *[states[-1]] * (layout[0] * layout[1] - len(states))]
    return place(jax.tree.map(lambda *xs: np.stack(xs).reshape(*layout, *xs[0].shape), *filled))


def unstack(states: State, count: int) -> list[State]:
    """The first `count` states of a stack, as host arrays."""
    flat = jax.tree.map(lambda x: np.array(x).reshape(-1, *x.shape[2:]), states)
    return [jax.tree.map(lambda x, i=i: x[i, ...], flat) for i in range(count)]
