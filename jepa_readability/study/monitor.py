"""The collapse audit during training, on one fixed batch that no run trains on."""

import functools
import operator

import jax
import numpy as np
from jax.tree_util import Partial

from jepa_readability.audit.glance import glance
from jepa_readability.data.source import Source, evaluation_key
from jepa_readability.objectives.protocol import Batch, Pairs, apply_with_state
from jepa_readability.report.factors.curves import verdict_word
from jepa_readability.runtime.devices import RUNS_ONCE
from jepa_readability.runtime.errors import warn
from jepa_readability.runtime.plan import Plan
from jepa_readability.study.setting import Setting
from jepa_readability.training import Callback, State


@functools.lru_cache(maxsize=1)
def examples(source: Source, size: int, plan: Plan) -> Batch:
    # As an argument, stored data stays out of the compiled program.
    draw = source.batches(size, plan)
    draw = draw if isinstance(draw, Partial) else Partial(draw)
    return jax.jit(operator.call, compiler_options=RUNS_ONCE)(draw, evaluation_key())


def audit(setting: Setting) -> Callback:
    objective = setting.objective

    @functools.cache
    def batch() -> Batch:
        drawn = examples(setting.source, setting.config.audit.events, setting.plan)
        prepare = jax.jit(objective.prepare, compiler_options=RUNS_ONCE)
        prepared = jax.device_get(prepare(jax.random.key(0), drawn))
        fits, buckets = objective.buckets(prepared)
        return buckets[int(np.argmax(fits))](prepared)

    @jax.jit
    def pairs(state: State, batch: Batch) -> Pairs | None:
        with jax.default_matmul_precision("highest"):
            inputs = objective, state.params, state.ema, batch, state.context()
            return apply_with_state(*inputs, "pairs")[0]

    @functools.cache
    def warn_once() -> None:
        warn(
            f"The audit is off for {setting.name}: its `pairs` returns None, as the default does "
            "once `prepare` changes the batch's type. Define `pairs`, or set audit.every=0."
        )

    def measure(state: State) -> dict:
        audited = jax.device_get(pairs(state, batch()))
        if audited is None:
            warn_once()
            return {}
        mask = slice(None) if audited.live is None else audited.live
        row = glance(*jax.tree.map(lambda x: x[mask], audited[:4]))
        return row | {"audit": verdict_word(row["verdict"], row.get("collapse"))}

    return Callback(setting.config.audit.every, measure, shown=("bits", "audit"))
