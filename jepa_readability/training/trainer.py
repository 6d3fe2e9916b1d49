"""One seed's training step, and many seeds' side by side."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jepa_readability.data.source import BatchFunction, Stream, as_argument
from jepa_readability.objectives.protocol import (
    METRICS,
    TARGET_STATS,
    Batch,
    Context,
    Objective,
    init_variables,
    splitting,
)
from jepa_readability.runtime.devices import AXIS, RUNS_ONCE, WHOLE, Share, across_devices
from jepa_readability.runtime.hosts import ALONE, Hosts
from jepa_readability.runtime.plan import Plan
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.optimizer import OptimizerConfig

# Keys depend on seed, purpose and step alone, never on the device or on other seeds.
_INIT, _DATA, _MASKS, _OBJECTIVE = range(4)
_SEEDS_AXIS = "seeds"
_NEVER = 2**31 - 1
# The update and the exchange of gradients, which more devices don't shrink, as a share of a step.
_UNSPLIT_WORK = 0.1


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


def data_key(seed: jax.Array, step: jax.Array | int) -> jax.Array:
    return _key(seed, _DATA, step)


class Layout(NamedTuple):
    """Seeds × data. Each group of `shards` devices splits the batches of its `seeds` seeds."""

    groups: int
    seeds: int
    shards: int = 1

    @property
    def places(self) -> int:
        return self.groups * self.seeds


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """Trains `objective` on `batch_function(key)`, which runs inside the compiled step.

    A batch function that draws from stored arrays should hold them in a `jax.tree_util.Partial`.
    They then go to each device once, rather than into the compiled program.

    Attributes:
      stream: the stored rows that the batch function needs, if they don't fit on a device.
      splittable: false once a check has shown that batches must stay whole.
      encoder_start: the encoder's variables at step 0, by collection, in place of new ones.
    """

    objective: Objective
    batch_function: BatchFunction
    optimizer_config: OptimizerConfig
    plan: Plan
    stream: Stream | None = None
    hosts: Hosts = ALONE
    splittable: bool = True
    encoder_start: dict | None = None

    @functools.cached_property
    def _optimizer(self) -> optax.GradientTransformation:
        return self.optimizer_config.optimizer(self.objective.ema)

    @functools.cached_property
    def source(self) -> Partial:
        return as_argument(self.batch_function)

    def batch(
        self, seed: jax.Array, step: jax.Array | int, source: BatchFunction | None = None
    ) -> Batch:
        """The prepared batch that `seed` meets after `step` updates."""
        data = (source or self.batch_function)(data_key(seed, step))
        return self.objective.prepare(_key(seed, _MASKS, step), data)

    @functools.cached_property
    def _start(self) -> tuple[jax.stages.Traced, Batch]:
        batches = []

        def init(seed: jax.Array, source: Partial) -> State:
            batch = self.batch(seed, 0, source)
            batches.append(jax.tree.map(jax.typeof, batch))
            params, variables = init_variables(self.objective, _key(seed, _INIT), batch)
            return State(seed, jnp.int32(0), params, self._optimizer.init(params), variables)

        return jax.jit(init, compiler_options=RUNS_ONCE).trace(np.int32(0), self.source), batches[0]

    @functools.cached_property
    def init(self) -> Callable[[int], State]:
        """From a seed to its state before the first update."""
        compiled = self._start[0].lower().compile()
        return lambda seed: self._started(compiled(np.int32(seed), self.source))

    def _started(self, state: State) -> State:
        if not self.encoder_start:
            return state
        start = self.encoder_start | {TARGET_STATS: self.encoder_start.get("batch_stats")}
        variables = {
            name: tree | {"encoder": jax.tree.map(jnp.array, start[name])}
            if start.get(name)
            else tree
            for name, tree in {**state.variables, "params": state.params}.items()
        }
        params = variables.pop("params")
        return state._replace(
            params=params, opt_state=self._optimizer.init(params), variables=variables
        )

    @property
    def shapes(self) -> State:
        """Those of a state. Finding them meets every check of sizes, and computes nothing."""
        return self._start[0].out_info

    @property
    def batch_shapes(self) -> Batch:
        return self._start[1]

    @property
    def batch_size(self) -> int:
        return jax.tree.leaves(self.batch_shapes)[0].shape[0]

    @property
    def splits(self) -> bool:
        """Whether a batch may be worked on in parts."""
        return self.splittable and splitting(self.objective, self.shapes.variables) != "off"

    def update(
        self, state: State, batch: Batch, seeds_axis: str | None = None, share: Share = WHOLE
    ) -> tuple[State, jax.Array]:
        """One optimiser step on a whole batch, and the loss before it."""
        inputs = self.objective, state.params, state.ema, batch, self.plan.microbatch, seeds_axis
        with self.plan.applied():
            loss, gradients, variables = loss_and_gradients(*inputs, state.context(True), share)
        updates, opt_state = self._optimizer.update(gradients, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        return State(state.seed, state.step + 1, params, opt_state, variables), loss  # type: ignore[arg-type]

    def on_device(
        self,
        states: State,
        steps: jax.Array,
        source: Partial,
        rows: jax.Array | None = None,
        shards: int = 1,
    ) -> tuple[State, dict]:
        """What one device runs for its seeds between two visits of the host.

        Seeds on a device share a bucket, which changes their rounding. So all draw their batches
        for the same step, even those that sit it out, and none depends on how far another has come.
        `rows` is a window of the stream. Metrics are padded to `plan.steps_per_dispatch`.
        """
        starts, stops = states.step, states.step + steps
        axis = _SEEDS_AXIS if len(steps) > 1 else None
        # Every device must meet every collective, so groups then loop over the same steps.
        waits = 1 < shards < jax.lax.axis_size(AXIS)
        # Inside a loop, a CPU differentiates convolutions some thirty times as slowly.
        loops = self.plan.steps_per_dispatch > 1

        def one(at: jax.Array, state: State, moves: Any, rows: jax.Array | None) -> tuple:
            share = Share(shards)
            options: dict = {"share": share} if shards > 1 else {}
            if rows is not None:
                options["fetched"] = rows[at % len(rows)]
            batch = self.batch(state.seed, at, functools.partial(source, **options))
            new, loss = self.update(state, batch, axis, share)
            return jax.tree.map(functools.partial(jnp.where, moves), new, state), loss

        def alone(at: jax.Array, *stacked: Any) -> tuple[State, jax.Array]:
            state, moves, rows = jax.tree.map(lambda x: x[0], stacked)
            # A constant spares a selection of the whole state.
            return jax.tree.map(
                lambda x: x[None], one(at, state, moves if waits or not loops else True, rows)
            )

        each = jax.vmap(one, (None, 0, 0, 0), axis_name=axis) if axis else alone
        slots = jnp.arange(self.plan.steps_per_dispatch)

        def step(at: jax.Array, carry: tuple[State, dict]) -> tuple[State, dict]:
            states, loss = each(at, carry[0], (starts <= at) & (at < stops), rows)
            now, metrics = starts[:, None] + slots == at, states.metrics(loss)
            return states, {k: jnp.where(now, metrics[k][:, None], v) for k, v in carry[1].items()}

        first = jnp.where(steps > 0, starts, _NEVER).min()
        last = jnp.where(steps > 0, stops, 0).max()
        if waits:
            first, last = jax.lax.pmin(first, AXIS), jax.lax.pmax(last, AXIS)
        logs = dict.fromkeys(states.metrics(0), jnp.zeros((len(steps), len(slots))))
        return (
            jax.lax.fori_loop(first, last, step, (states, logs))
            if loops
            else step(first, (states, logs))
        )

    @functools.cached_property
    def mapped(self) -> Callable[[Layout], Any]:
        """From a layout to `on_device` over its devices. It donates the states."""

        @functools.cache
        def mapped(layout: Layout) -> Any:
            step = functools.partial(self.on_device, shards=layout.shards)
            count = layout.groups * layout.shards
            return across_devices(step, donate=0, count=count, all_hosts=self.hosts.count > 1)

        return mapped

    def layout(self, seeds: int) -> Layout:
        """The layout that trains these seeds soonest, in the fewest and evenest waves."""
        local, hosts = jax.local_device_count(), self.hosts.count
        seeds = min(seeds, self.plan.seeds_at_once * hosts or seeds)

        def layout(shards: int) -> Layout:
            groups = local * hosts // shards
            groups = groups if hosts > 1 else min(groups, seeds)  # No host may stay out.
            waves = -(-seeds // (groups * self.plan.seeds_per_device))
            return Layout(groups, -(-seeds // (groups * waves)), shards)

        def time(layout: Layout) -> float:
            turns = -(-seeds // layout.places) * layout.seeds
            return turns * (1 / layout.shards + _UNSPLIT_WORK)

        def suits(shards: int) -> bool:
            whole_hosts = shards % local == 0 and local * hosts % shards == 0
            even = hosts == 1 or local % shards == 0 or whole_hosts
            return even and self.splits and self.batch_size % shards == 0

        most = min(self.plan.devices_per_seed or local * hosts, local * hosts)
        return min(map(layout, [1, *filter(suits, range(2, most + 1))]), key=time)
