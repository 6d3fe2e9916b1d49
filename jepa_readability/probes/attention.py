"""Fitting an attention probe to tokens, with several probe seeds side by side."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import tqdm

from jepa_readability.data.source import MAX_SEED, Labels
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.tokens import spool, usable_blocks
from jepa_readability.models.transformer import normalise
from jepa_readability.probes.networks import AttentionNetwork, SmallNetwork
from jepa_readability.probes.protocol import ProbeCheckpoint
from jepa_readability.runtime import signals
from jepa_readability.runtime.devices import Share, across_devices, place
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.plan import Plan, default_plan
from jepa_readability.training.gradients import accumulate
from jepa_readability.training.trainer import Layout

RESIDENT_BYTES = 2**31
_LARGEST_HALF = float(np.finfo(np.float16).max)
Network = AttentionNetwork | SmallNetwork

BATCH = 128
VALIDATE_EVERY = 100  # Steps between two looks at the validation split.
_MICROBATCH = 8  # Events that fit a CPU's cache, and the fewest that are worth a device.
_OPTIMIZER = optax.adam(2e-3)


class Rows(NamedTuple):
    """Events (..., events) for a probe to fit or read, with their masked-out slots last."""

    index: Any  # Into the pool of tokens that comes with them.
    position: Any
    targets: Any
    mask: Any


def scaled(tokens: np.ndarray, train_size: int, standardise: bool) -> np.ndarray:
    """Tokens normalised one by one, or standardised on the train split, in Kakati's float16."""
    if not standardise:
        return spool(
            np.asarray(jax.jit(normalise)(block), np.float16) for block in usable_blocks(tokens)
        )
    count = train_size * tokens.shape[1]
    mean = (
        sum(block.sum((0, 1), np.float64) for block in usable_blocks(tokens[:train_size])) / count
    )
    squares = sum(
        np.square(block - mean).sum((0, 1)) for block in usable_blocks(tokens[:train_size])
    )
    deviation = np.where(squares > 0, np.sqrt(squares / count), 1)
    standard = ((block - mean) / deviation for block in usable_blocks(tokens))
    return spool(x.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16) for x in standard)


class Batches:
    """Keeps the tokens on the devices if they are few enough, and else sends each batch's."""

    def __init__(
        self, tokens: np.ndarray, labels: Labels, devices: int, resident_bytes: int
    ) -> None:
        self._tokens, self._labels = tokens, labels
        self.resident = tokens.nbytes <= resident_bytes
        if self.resident:
            self._pool = place(np.broadcast_to(tokens, (devices, *tokens.shape)))

    def __call__(self, events: np.ndarray) -> tuple[Any, Rows]:
        """A pool of tokens for each device, and the rows of `events` (devices, ...) in it."""
        labels = self._labels
        rows = Rows(events, labels.position[events], labels.targets[events], labels.mask[events])
        if self.resident:
            return self._pool, rows
        within = np.broadcast_to(np.arange(events[0].size).reshape(events.shape[1:]), events.shape)
        return self._tokens[events.reshape(len(events), -1)], rows._replace(index=within)


def tokens_of(pool: jax.Array, rows: Rows) -> jax.Array:
    return pool[rows.index].astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class ProbeConfig:
    """The defaults are Kakati's. A `patience` stops a fit that long after its best step."""

    steps: int = 40_000
    seeds: tuple[int, ...] = (0, 1)
    patience: int = 0

    def __post_init__(self) -> None:
        require_range("probe.steps", self.steps, 1, 10**7)
        require_range("probe.patience", self.patience, 0, 10**7)
        require_range("The number of probe.seeds", len(self.seeds), 1, 64)
        require(len(set(self.seeds)) == len(self.seeds), "probe.seeds must not repeat a seed.")
        for seed in self.seeds:
            require_range("probe.seeds", seed, 0, MAX_SEED)


class Best(NamedTuple):
    """Each probe seed's best step so far."""

    error: np.ndarray  # On the validation split.
    step: np.ndarray
    predictions: np.ndarray  # For the test set.


def loss_and_gradients(
    network: Network, params: dict, pool: jax.Array, rows: Rows, microbatch: int = 0
) -> tuple[jax.Array, dict]:
    """Mean squared error over the particles, for the whole batch or `microbatch` events at a time.

    A microbatch skips the slots that none of its events fill, so sort the events by particle count.
    """
    count = jnp.maximum(rows.mask.sum(), 1) * network.outputs

    def part(rows: Rows, slots: int) -> tuple[jax.Array, dict]:
        def loss(params: dict) -> jax.Array:
            predicted = network.apply(params, tokens_of(pool, rows), rows.position[:, :slots])
            error = jnp.square(predicted - rows.targets[:, :slots, : network.outputs])
            return error.sum(where=rows.mask[:, :slots, None]) / count

        return jax.value_and_grad(loss)(params)

    slots = rows.mask.shape[1]
    if not microbatch:
        return part(rows, slots)
    lengths = sorted({-(-slots * fifths // 5) for fifths in (2, 3, 4, 5)})
    branches = [functools.partial(part, slots=length) for length in lengths]

    def shortest(rows: Rows) -> tuple[jax.Array, dict]:
        return jax.lax.switch((rows.mask.sum(1).max() > np.array(lengths)).sum(), branches, rows)

    return accumulate(shortest, _split(rows, microbatch), params)


def _split(rows: Rows, size: int) -> Rows:
    return jax.tree.map(lambda x: x.reshape(-1, size or len(x), *x.shape[1:]), rows)


@functools.cache
def programs(
    network: Network, microbatch: int, devices: int = 1, shards: int = 1
) -> tuple[Callable, Callable]:
    """`advance` and `predict`, over (devices, seeds per device). `shards` split a seed's events."""

    def advance(state: Any, pool: jax.Array, rows: Rows, steps: jax.Array) -> Any:
        def step(i: jax.Array, state: Any) -> Any:
            params, opt_state = state
            batch = jax.tree.map(lambda x: x[i], rows)
            _, gradients = loss_and_gradients(network, params, pool, batch, microbatch)
            if shards > 1:  # Each has the mean over its own particles.
                own = batch.mask.sum().astype(jnp.float32)
                total, count = Share(shards).mean((optax.tree.scale(own, gradients), own))
                gradients = optax.tree.scale(1 / jnp.maximum(count, 1 / shards), total)
            updates, opt_state = _OPTIMIZER.update(gradients, opt_state)
            return optax.apply_updates(params, updates), opt_state

        return jax.lax.fori_loop(0, steps, step, state)

    def predict(params: dict, pool: jax.Array, rows: Rows) -> Any:
        def read(rows: Rows) -> Any:
            return network.apply(params, tokens_of(pool, rows), rows.position)

        return jnp.concatenate(jax.lax.map(read, _split(rows, microbatch)))

    def over_seeds(function: Callable) -> Callable:
        def on_device(state: Any, pool: jax.Array, rows: Rows, *shared: Any) -> Any:
            def one(own: tuple) -> Any:
                return function(own[0], pool, own[1], *shared)

            # Always in float32, since a probe must read faint directions.
            with Plan("float32", kernels="cpu" if microbatch else "accelerator").applied():
                return (
                    jax.lax.map(one, (state, rows)) if microbatch else jax.vmap(one)((state, rows))
                )

        return across_devices(on_device, count=devices)

    return over_seeds(advance), over_seeds(predict)


def shuffled_epochs(rows: int, seed: int, start: int, steps: int) -> np.ndarray:
    """The rows (steps, `BATCH`) of the steps from `start` on.

    Each epoch holds every row once, in a new order, and a batch may run on into the next epoch.
    """
    first, skipped = divmod(start * BATCH, rows)
    end = skipped + steps * BATCH
    epochs = range(first, first + math.ceil(end / rows))
    orders = [np.random.default_rng([seed, epoch]).permutation(rows) for epoch in epochs]
    return np.concatenate(orders)[skipped:end].reshape(steps, BATCH)


def layout(seeds: int) -> Layout:
    """Seeds take the devices first, and any that are left over split their batches."""
    devices = jax.local_device_count()
    groups = min(seeds, devices)
    # Fits on threads, such as folds, fill the cores already, and their collectives could deadlock.
    most = devices // groups if threading.current_thread() is threading.main_thread() else 1
    shards = max(n for n in range(1, most + 1) if BATCH // _MICROBATCH % n == 0)
    return Layout(groups, -(-seeds // groups), shards)


class Fit:
    """The fits of several probe seeds to one array of scaled tokens."""

    def __init__(
        self,
        network: Network,
        tokens: np.ndarray,
        labels: Labels,
        seeds: tuple[int, ...],
        resident_bytes: int = RESIDENT_BYTES,
        plan: Plan | None = None,
        train: Any = None,
    ) -> None:
        self._train = np.arange(len(tokens))[labels.splits.train if train is None else train]
        cpu = (plan or default_plan()).kernels == "cpu"
        self._layout = groups, _, shards = layout(len(seeds))
        devices, self._seeds = groups * shards, np.resize(seeds, self._layout.places)
        self._labels, self._count, self.step = labels, len(seeds), 0
        self._particles = labels.mask.sum(1)
        # CPU devices all draw on the same memory.
        self._feed = Batches(tokens, labels, devices, resident_bytes // (devices if cpu else 1))
        self._advance, self._predict = programs(network, _MICROBATCH * cpu, devices, shards)
        states = jax.device_get([init(network, tokens.shape[1:], seed) for seed in seeds])
        self.restore({"step": 0, "states": jax.tree.map(lambda *xs: np.stack(xs), *states)})

    def snapshot(self) -> dict:
        """The step and the seeds' states, as host arrays that suit any number of devices."""

        def by_seed(x: jax.Array) -> np.ndarray:
            return np.concatenate(np.asarray(x)[:: self._layout.shards])[: self._count]

        return {"step": self.step, "states": jax.tree.map(by_seed, self._state)}

    def restore(self, snapshot: dict) -> None:
        rows = np.resize(np.arange(self._count), self._layout[:2]).repeat(self._layout.shards, 0)
        self._state = place(jax.tree.map(lambda x: x[rows], snapshot["states"]))
        self.step = int(snapshot["step"])

    def _batches(self, seed: int, start: int, steps: int) -> np.ndarray:
        """Events (steps, `BATCH`), each step's in the order of their particle counts."""
        events = self._train[shuffled_epochs(len(self._train), seed, start, steps)]
        order = np.argsort(self._particles[events], axis=1, kind="stable")
        return np.take_along_axis(events, order, axis=1)

    def _dealt(self, events: np.ndarray) -> np.ndarray:
        """From (places, ..., `BATCH`) to (devices, seeds on each, ..., a share of the events).

        They are dealt out in turn, so that shards get as many particles.
        """
        groups, seeds, shards = self._layout
        hands = events.reshape(groups, seeds, *events.shape[1:-1], -1, shards)
        return np.concatenate(np.moveaxis(hands, -1, 1))

    def _gathered(self, predictions: jax.Array) -> np.ndarray:
        """The inverse, for the (slots, outputs) of each event of one batch."""
        hands = np.asarray(predictions).reshape(self._layout.groups, -1, *predictions.shape[1:])
        return np.moveaxis(hands, 1, 3).reshape(self._layout.places, BATCH, *hands.shape[-2:])

    def advance(self, steps: int) -> None:
        """Takes at most `VALIDATE_EVERY` steps: in one dispatch, unless the tokens are streamed."""
        size = VALIDATE_EVERY if self._feed.resident else 1
        for start in range(self.step, self.step + steps, size):
            batches = [self._batches(seed, start, size) for seed in self._seeds]
            fed = self._feed(self._dealt(np.stack(batches)))
            taken = np.full(len(fed[0]), min(size, steps))
            # Waiting keeps streamed batches from piling up in memory.
            self._state = jax.block_until_ready(self._advance(self._state, *fed, taken))
        self.step += steps

    def predict(self, split: Any) -> np.ndarray:
        """(seeds, events, slots, outputs)."""
        events, parts = np.arange(len(self._labels.mask))[split], []
        for start in range(0, len(events), BATCH):
            index = events.take(start + np.arange(BATCH), mode="clip")
            fed = self._feed(self._dealt(np.tile(index, (self._layout.places, 1))))
            parts.append(self._gathered(self._predict(self._state[0], *fed)))
        return np.concatenate(parts, axis=1)[: self._count, : len(events)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def init(network: Network, shape: tuple[int, ...], seed: jax.Array) -> Any:
    params = network.init(jax.random.key(seed), jnp.zeros((1, *shape)), jnp.zeros((1, 1, 2)))
    return params, _OPTIMIZER.init(params)


def best_fits(
    network: Network,
    tokens: np.ndarray,
    labels: Labels,
    splits: Splits,
    judge: Callable[[np.ndarray], np.ndarray],
    config: ProbeConfig,
    file: ProbeCheckpoint | None = None,
    plan: Plan | None = None,
) -> Best:
    """Fits `scaled` tokens. `judge` gives each seed's error from its validation predictions.

    With a `file`, the fit goes on from it, and is saved there when due and before a signal acts.
    """
    (train, validation, test), seeds = splits, len(config.seeds)
    fit = Fit(network, tokens, labels, config.seeds, plan=plan, train=train)
    predictions = np.zeros((seeds, *labels.mask[test].shape, network.outputs))
    best = Best(np.full(seeds, np.inf), np.zeros(seeds, int), predictions)
    if file and file.path.exists():
        saved = file.restore_like({"fit": fit.snapshot(), "best": best})
        fit.restore(saved["fit"])
        best = saved["best"]

    def going() -> np.ndarray:
        return fit.step - best.step < (config.patience or np.inf)

    bar = tqdm(None, "attention", config.steps, False, initial=fit.step, unit="step", delay=2)
    with bar, signals.holding() if file else contextlib.nullcontext(signals.Held()) as interrupted:
        while fit.step < config.steps and (active := going()).any():
            fit.advance(min(VALIDATE_EVERY, config.steps - fit.step))
            error = judge(fit.predict(validation))
            if (better := active & (error < best.error)).any():
                best.error[better], best.step[better] = error[better], fit.step
                best.predictions[better] = fit.predict(test)[better]
            bar.set_postfix(best_step=best.step.tolist(), refresh=False)
            bar.update(fit.step - bar.n)
            stop = bool(interrupted)
            if file and (stop or file.due):
                file.save({"fit": fit.snapshot(), "best": best})
            if stop:
                interrupted.release()
    return best
