"""What the trainer needs from an objective."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jepa_readability.data.source import Views
from jepa_readability.runtime.errors import require, require_choice

Batch = Any

METRICS = "logged_metrics"
TARGET_STATS = "target_batch_stats"  # The EMA copy's activations have statistics of their own.
_CLOCK = "clock"
# What a row of `metrics.jsonl` holds already.
RESERVED = re.compile(
    r"step|loss|rows_lost_after|verdict|audit|collapse|bits(_max)?|dc_ratio|(category|instance)_share"
    r"|(query|candidate|standardised)_rank"
)


class Pairs(NamedTuple):
    """Rows to audit: each query should pick out its own candidate among those of its category.

    Examples:
      >>> tokens, positions = jnp.ones((2, 3, 8)), jnp.array([[0, 1, 2], [4, 5, 6]])
      >>> print(jr.objectives.Pairs.of_tokens(tokens, tokens, positions).instance)
      [0 0 0 1 1 1]
    """

    query: jax.Array  # (rows, width)
    candidate: jax.Array  # (rows, width)
    category: jax.Array | None = None  # (rows,)
    instance: jax.Array | None = None  # (rows,)
    live: jax.Array | None = None  # (rows,): false on padding

    @classmethod
    def of_tokens(
        cls, query: jax.Array, candidate: jax.Array, index: jax.Array, live: Any = True
    ) -> "Pairs":
        """From tokens (events, ..., width) at the positions `index` (events, ...)."""
        events = jnp.arange(len(index)).repeat(index[0].size)
        query, candidate = (x.reshape(index.size, -1) for x in (query, candidate))
        mask = jnp.broadcast_to(live, index.shape).ravel()
        return cls(query, candidate, index.ravel(), events, mask)


def claimant(cls: type) -> type:
    """The class that set an objective's `microbatching`."""
    return next(base for base in cls.__mro__ if "microbatching" in vars(base))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("jepa_readability.")


class Objective(nn.Module):
    """A self-supervised loss over a submodule named `encoder`.

    A subclass must define `__call__`; everything else has a default. Inside it, `make_rng` gives
    keys that follow from the seed and the step, and any variable collection but `params`, such as
    `batch_stats`, is state that is carried from step to step and checkpointed.

    Attributes:
      ema: the submodules that have an EMA copy. If `encoder` is one, its copy is what is probed.
      microbatching: whether the trainer may split a batch, into microbatches and among devices.
        Its arrays must then all have the example as their first axis. `"mean"`: the loss is a mean
        over examples. `"coupled"`: it is `self.couple(self.embed(batch))`, where `embed` treats
        each example alone. The default is `"off"`, as it is for a user's objective or encoder that
        has state. A subclass that replaces a part of the loss must make the claim again, which the
        trainer checks against an unsplit batch.

    Examples:
      >>> class Agreement(jr.objectives.Objective):
      ...     encoder: jr.models.Encoder
      ...     ema = ("encoder",)
      ...
      ...     def __call__(self, batch, target):
      ...         return jnp.square(self.encoder(batch.first) - target.encoder(batch.second)).mean()
      >>> objective = Agreement(jr.models.Encoder(width=12, depth=1))
      >>> key, views = jax.random.key(0), jr.objectives.Views(*jnp.ones((2, 4, 8, 8, 1)))
      >>> params, state = jr.objectives.init_objective(objective, key, views)
      >>> loss, _ = jr.objectives.objective_loss(objective, params, params, state, key, views)
      >>> print(f"{loss:.3f}")
      0.000
    """

    ema: ClassVar[tuple[str, ...]] = ()
    microbatching: ClassVar[str] = "off"

    def __init_subclass__(cls, **options: Any) -> None:
        # A claim is about one loss, so it lapses if any method that it covered is replaced.
        origin = claimant(cls)
        later = cls.__mro__[: cls.__mro__.index(origin)]
        replaced = {name for base in later for name in vars(base)} - {"pairs"}
        methods = {n for n in replaced if n[0] != "_" and callable(getattr(origin, n, None))}
        if methods or "__call__" in replaced:
            cls.microbatching = "off"
        super().__init_subclass__(**options)

    @nn.nowrap
    def prepare(self, key: jax.Array, data: Any) -> Batch:
        """Adds whatever is random, such as masks, to a whole batch of data."""
        return data

    @nn.nowrap
    def buckets(self, batch: Batch) -> tuple[jax.Array, Sequence[Callable[[Batch], Batch]]]:
        """Ways to cut padding from a batch, tightest first, and which of them would lose nothing.

        Each is compiled once, and a step runs the first that fits. The last must always fit.
        """
        return jnp.array([True]), [lambda batch: batch]

    def __call__(self, batch: Batch, target: Self) -> jax.Array:
        """The loss. `target` is this module with the EMA parameters, and takes no gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(batch, target).")

    @nn.nowrap
    def training_step(self) -> jax.Array:
        """The number of updates made so far."""
        return self.get_variable(_CLOCK, "step", jnp.int32(0))

    @nn.nowrap
    def log_metric(self, name: str, value: jax.Array) -> None:
        """Records a scalar beside the loss, in `metrics.jsonl` and in the report."""
        require(not RESERVED.fullmatch(name), f"A metric can't be named {name!r}. Rename it.")
        require(jnp.ndim(value) == 0, f"The metric {name!r} must be a scalar, so take its mean.")
        if self.is_mutable_collection(METRICS):
            self.put_variable(METRICS, name, jax.lax.stop_gradient(jnp.float32(value)))

    def pairs(self, batch: Batch, target: Self) -> Pairs | None:
        """What to audit during training. By default, the mean tokens of a plain pair of views."""
        if not isinstance(batch, Views):
            return None
        return Pairs(self.encoder(batch.first).mean(1), target.encoder(batch.second).mean(1))


def splitting(objective: Objective, variables: dict) -> str:
    """The objective's `microbatching`, or `off` if that may not cover the state in `variables`.

    A built-in objective's own state is updated in `couple`, or else linearly in a mean.
    """
    claim = objective.microbatching
    require_choice("An objective's microbatching", claim, ("off", "mean", "coupled"))
    owners = {owner for name, state in variables.items() if name != METRICS for owner in state}
    covered = is_built_in(claimant(type(objective))) and "encoder" not in owners
    covered &= claim != "mean" or "batch_stats" not in variables
    return claim if covered or not owners else "off"


class Context(NamedTuple):
    """What one call of an objective has, apart from its parameters and its batch."""

    variables: dict  # Its state and metrics, by collection.
    key: jax.Array | None = None
    step: Any = 0
    training: bool = False

    def rngs(self, stream: int = 0) -> dict[str, jax.Array]:
        """Flax falls back on `params` for any other name. `dropout` also marks training."""
        if self.key is None:
            return {}
        names = ("params", "dropout")[: 1 + self.training]
        return {name: jax.random.fold_in(self.key, 2 * stream + i) for i, name in enumerate(names)}

    def call(
        self, objective: Objective, params: dict, method: Any, *inputs: Any
    ) -> tuple[Any, dict]:
        """The method's result, and the variables after it."""
        variables = {**self.variables, "params": params, _CLOCK: {"step": self.step}}
        return objective.apply(
            variables, *inputs, method=method, rngs=self.rngs(), mutable=list(self.variables)
        )  # type: ignore[return-value]


def init_variables(objective: Objective, key: jax.Array, batch: Batch) -> tuple[dict, dict]:
    """New parameters for `objective`, and its other collections."""
    rngs = {"params": key, "dropout": jax.random.fold_in(key, 1)}
    loss, collections = objective.init_with_output(rngs, batch, method=lambda m, b: m(b, m))
    require(
        getattr(loss, "shape", None) == (),
        f"{type(objective).__name__} must return one scalar loss.",
    )
    variables = dict(collections)
    params = variables.pop("params")
    if objective.ema and "batch_stats" in variables:
        variables[TARGET_STATS] = jax.tree.map(jnp.copy, variables["batch_stats"])
    # `sow` makes tuples that grow at each call, and those are no state.
    leaves = {name: flatten_dict(tree).values() for name, tree in variables.items()}
    return params, {k: v for k, v in variables.items() if tuple not in map(type, leaves[k])}


def init_params(objective: Objective, key: jax.Array, batch: Batch) -> dict:
    return init_variables(objective, key, batch)[0]


def apply_with_state(
    objective: Objective,
    params: dict,
    ema: dict,
    batch: Batch,
    context: Context,
    method: Any = None,
) -> tuple[Any, dict]:
    """The loss or another method's result, with `target` bound to `ema`; and the new variables."""
    own = (
        {"batch_stats": context.variables[TARGET_STATS]}
        if TARGET_STATS in context.variables
        else {}
    )
    frozen = {
        **context.variables,
        **own,
        "params": {**params, **ema},
        _CLOCK: {"step": context.step},
    }
    target = objective.bind(
        jax.lax.stop_gradient(frozen), rngs=context.rngs(1), mutable=list(context.variables)
    )
    result, variables = context.call(objective, params, method, batch, target)
    return result, {**variables, **({TARGET_STATS: target.variables["batch_stats"]} if own else {})}


def apply(objective: Objective, params: dict, ema: dict, batch: Batch, method: Any = None) -> Any:
    """The same result, for an objective with no state and no randomness."""
    return apply_with_state(objective, params, ema, batch, Context({}), method)[0]
