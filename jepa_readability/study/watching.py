"""The collapse audit during training, on one fixed batch that no run trains on."""

import functools

import jax
import numpy as np

from jepa_readability.audit.glance import glance
from jepa_readability.errors import warn
from jepa_readability.objectives.protocol import Batch, Pairs, apply
from jepa_readability.probes.events import events_key, render_chunk
from jepa_readability.report.curves import verdict_word
from jepa_readability.simulator import Viewing, Views, World, sample_views
from jepa_readability.study.setting import Setting
from jepa_readability.training import Callback, State


@functools.lru_cache(maxsize=1)
def _views(world: World, viewing: Viewing, events: int) -> Views:
    return jax.jit(lambda: sample_views(events_key(0), events, viewing, world, render_chunk()))()


def watchers(setting: Setting) -> list[Callback]:
    """The audit as a callback, unless `audit.every` is 0."""
    objective = setting.objective

    @functools.cache
    def batch() -> Batch:
        views = _views(setting.world, setting.viewing, setting.config["audit.events"])
        prepared = jax.device_get(jax.jit(objective.prepare)(jax.random.key(0), views))
        fits, trims = objective.trims(prepared)
        return trims[int(np.argmax(fits))](prepared)

    @jax.jit
    def pairs(params: dict, ema: dict, batch: Batch) -> Pairs | None:
        with jax.default_matmul_precision("highest"):
            return apply(objective, params, ema, batch, "pairs")

    @functools.cache
    def warn_once() -> None:
        warn(
            f"The audit is off for {setting.name}: its `pairs` returns None, as the default does "
            "once `prepare` changes the batch's type. Define `pairs`, or set audit.every=0."
        )

    def measure(state: State) -> dict:
        found = jax.device_get(pairs(state.params, state.ema, batch()))
        if found is None:
            warn_once()
            return {}
        live = slice(None) if found.live is None else found.live
        row = glance(*jax.tree.map(lambda x: x[live], found[:4]))
        return row | {"audit": verdict_word(row["verdict"])}

    every = setting.config["audit.every"]
    return [Callback(every, measure, shown=("bits", "audit"))] if every else []
