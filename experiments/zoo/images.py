"""The zoo's image encoders: eight objectives, each healthy and with faults, on three data sets."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from examples.sprites import Sprites
from experiments.scores import cifar
from experiments.zoo.design import CHECKPOINTS, NOISE, Checkpoint, Run
from jepa_readability.data.augmentation import Augmentation
from jepa_readability.models import Encoder
from jepa_readability.objectives import (
    BYOL,
    DINO,
    IJEPA,
    MAE,
    LeJEPA,
    Masking,
    Objective,
    Pairs,
    SimCLR,
    Views,
    init_objective,
    objective_loss,
)
from jepa_readability.objectives.ijepa import CollapsingIJEPA
from jepa_readability.objectives.losses import unit
from jepa_readability.objectives.protocol import Context, apply_with_state
from jepa_readability.runtime.plan import default_plan
from jepa_readability.training import ema_params, track_ema

DATA = ("digits", "sprites", "cifar")
SIDE, PATCH, BATCH, STEPS = 16, 4, 48, 1500
TRAINING, FITTED, AUDITED = 8000, 2000, 512  # Images.
ENCODER = Encoder(patch=PATCH, width=32, depth=2, heads=2, mlp_ratio=2, embed_gain=2.0)


class Recipe(NamedTuple):
    """The faults that need no new compilation."""

    rate: float = 3e-3
    weight_decay: float = 0.04
    ema_decay: float = 0.99
    shortcut: float = 0.0  # The size of a random tile that both views of an image share.
    identical: bool = False


class UnstoppedBYOL(BYOL):
    def __call__(self, batch: Views, target: Self) -> jax.Array:
        return super().__call__(batch, self)

    def pairs(self, batch: Views, target: Self) -> Pairs:
        return super().pairs(batch, self)


class BYOLWithoutPredictor(BYOL):
    def pairs(self, batch: Views, target: Self) -> Pairs:
        return Pairs(self.project(batch.first), target.project(batch.second))

    def __call__(self, batch: Views, target: Self) -> jax.Array:
        query, candidate, *_ = self.pairs(batch, target)
        return 2 - 2 * (unit(query) * unit(candidate)).sum(-1).mean()


class SimCLRWithoutNegatives(SimCLR):
    def couple(self, embeddings: jax.Array) -> jax.Array:
        return 1 - self._projected(embeddings).prod(1).sum(-1).mean()


class Decorrelating(SimCLR):
    """SimCLR's encoder and projector, whose outputs keep their lengths."""

    regulariser: float = 1.0

    def _projected(self, embeddings: jax.Array) -> jax.Array:
        return self.projector(embeddings)


class VICReg(Decorrelating):
    def couple(self, embeddings: jax.Array) -> jax.Array:
        first, second = jnp.unstack(self._projected(embeddings), axis=1)
        loss = 25 * jnp.square(first - second).mean()
        for moments in (jnp.cov(first.T), jnp.cov(second.T)):
            variances = jnp.diag(moments)
            hinge = jax.nn.relu(1 - jnp.sqrt(variances + 1e-4)).mean()
            across = jnp.square(moments - jnp.diag(variances)).sum() / len(variances)
            loss += self.regulariser * (12.5 * hinge + across)
        return loss


class BarlowTwins(Decorrelating):
    def couple(self, embeddings: jax.Array) -> jax.Array:
        first, second = jnp.unstack(jax.nn.standardize(self._projected(embeddings), 0), axis=1)
        correlations = first.T @ second / len(first)
        own = jnp.diag(correlations)
        across = jnp.square(correlations - jnp.diag(own)).sum()
        return jnp.square(1 - own).sum() + self.regulariser * across / len(own)


_MASKS = Masking("unbiased", targets=2, target_area=(0.1, 0.2), context_min=2)
OBJECTIVES: dict[str, Objective] = {
    "ijepa": IJEPA(ENCODER, 32, 1, _MASKS),
    "byol": BYOL(ENCODER, 128, 128, batch_norm=True),
    "simclr": SimCLR(ENCODER, 128, batch_norm=True),
    "dino": DINO(ENCODER, 128, bottleneck=32, prototypes=128, frozen_steps=100),
    "lejepa": LeJEPA(ENCODER, 128, directions=32),
    "mae": MAE(ENCODER, 32, 1),
    "vicreg": VICReg(ENCODER, 128, batch_norm=True),
    "barlow": BarlowTwins(ENCODER, 128, batch_norm=True),
}
FAULTY_OBJECTIVES: dict[tuple[str, str], Objective] = {
    ("ijepa", "no stop-gradient"): CollapsingIJEPA(ENCODER, 32, 1, _MASKS),
    ("byol", "no stop-gradient"): UnstoppedBYOL(ENCODER, 128, 128, batch_norm=True),
    ("byol", "no predictor"): BYOLWithoutPredictor(ENCODER, 128, batch_norm=True),
    ("simclr", "no regulariser"): SimCLRWithoutNegatives(ENCODER, 128, batch_norm=True),
    ("dino", "no centring"): OBJECTIVES["dino"].clone(center_momentum=1.0),
    ("dino", "no sharpening"): OBJECTIVES["dino"].clone(teacher_temperature=0.2),
    ("lejepa", "no regulariser"): OBJECTIVES["lejepa"].clone(sigreg_weight=0.0),
    ("vicreg", "no regulariser"): OBJECTIVES["vicreg"].clone(regulariser=0.0),
    ("barlow", "no regulariser"): OBJECTIVES["barlow"].clone(regulariser=0.0),
}
RECIPES = {
    "none": Recipe(),
    "high rate": Recipe(rate=0.2),
    "heavy decay": Recipe(weight_decay=10.0),
    "shortcut": Recipe(shortcut=1.0),
    "identical views": Recipe(identical=True),
    "no EMA": Recipe(ema_decay=0.0),
}
_MASKED = ("ijepa", "mae")  # They take one view.


def runs(family: str) -> Iterator[Run]:
    faults = [*RECIPES, *(fault for own, fault in FAULTY_OBJECTIVES if own == family)]
    if family in _MASKED:
        faults.remove("identical views")
    if not OBJECTIVES[family].ema:
        faults.remove("no EMA")
    for seed, data in enumerate(DATA):
        yield Run(family, "none", data, len(DATA) + seed)
    for fault in faults:
        yield from (Run(family, fault, data, seed) for seed, data in enumerate(DATA))


class Images(NamedTuple):
    training: jax.Array  # `TRAINING` of them, with repeats if there are fewer.
    probed: jax.Array  # Some of those, and then the held-out ones.
    label: np.ndarray
    fitted: np.ndarray  # Which of `probed` the probe learns from.


@functools.cache
def load(name: str, archive: str) -> Images:
    if name == "digits":
        digits = load_digits()
        pixels, label = digits.images[..., None].repeat(3, -1), digits.target
    elif name == "sprites":
        keys = jax.random.split(jax.random.key(0), (2, TRAINING + FITTED))
        factors = jax.vmap(Sprites().sample)(keys[0])
        pixels = jax.vmap(Sprites().render)(keys[1], factors)
        # An untrained encoder hardly reads the shape alone, which would leave nothing to lose.
        label = np.asarray(3 * factors["shape"] + (3 * factors["hue"]).astype(int))
    else:
        pixels, label = cifar.images(archive, (TRAINING + FITTED) // 10)
    order = np.random.default_rng(0).permutation(len(label))
    x = jax.image.resize(jnp.float32(pixels[order]), (len(label), SIDE, SIDE, 3), "linear")
    x = (x - x.mean()) / x.std()
    training = np.arange(len(x) - min(FITTED, len(x) * 2 // 5))
    probed = np.r_[training[:FITTED], len(training) : len(x)]
    fitted = probed < len(training)
    return Images(x[np.resize(training, TRAINING)], x[probed], label[order][probed], fitted)


def views(key: jax.Array, images: jax.Array, recipe: Recipe, masked: bool) -> Views:
    augment = Augmentation(crop=0.5, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)
    tile, *keys = jax.random.split(key, 3)

    def view(key: jax.Array) -> jax.Array:
        change = dataclasses.replace(augment, crop=0.9, saturation=0, hue=0) if masked else augment
        return jax.vmap(change)(*jax.random.split(key, (2, len(images))), images)

    first = view(keys[0])
    second = first if masked else jnp.where(recipe.identical, first, view(keys[1]))
    code = recipe.shortcut * jax.random.normal(tile, (len(images), PATCH, PATCH, 3))
    code = jnp.tile(code, (1, SIDE // PATCH, SIDE // PATCH, 1))
    return Views(first + code, second + code)


def optimizer(objective: Objective, recipe: Recipe) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0.05, 1.0, STEPS // 12, STEPS, 0.01)
    return optax.chain(
        optax.adamw(
            lambda count: recipe.rate * schedule(count),
            weight_decay=recipe.weight_decay,
            mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        ),
        track_ema(lambda _: recipe.ema_decay, objective.ema),
    )


@functools.cache
def compiled(objective: Objective) -> tuple[Callable, Callable, Callable]:
    """The start, one step, and what the loss compares."""
    masked = isinstance(objective, IJEPA | MAE)

    @jax.jit
    def start(key: jax.Array) -> tuple:
        params, state = init_objective(objective, key, Views(*jnp.ones((2, BATCH, SIDE, SIDE, 3))))
        return params, optimizer(objective, Recipe()).init(params), state

    @jax.jit
    def step(carry: tuple, key: jax.Array, count: int, images: jax.Array, recipe: Recipe) -> tuple:
        params, opt_state, state = carry
        pick, change, masks = jax.random.split(jax.random.fold_in(key, count), 3)
        batch = views(change, jax.random.choice(pick, images, (BATCH,)), recipe, masked)
        inputs = ema_params(opt_state), state, masks, batch, count
        differentiated = jax.value_and_grad(objective_loss, 1, has_aux=True)
        (loss, state), gradients = differentiated(objective, params, *inputs)
        updates, opt_state = optimizer(objective, recipe).update(gradients, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, state), loss

    @jax.jit
    def pairs(carry: tuple, images: jax.Array, recipe: Recipe) -> Pairs:
        params, opt_state, state = carry
        change, masks = jax.random.split(jax.random.key(0))
        batch = objective.prepare(masks, views(change, images, recipe, masked))
        inputs = ema_params(opt_state), batch, Context(state, masks)
        return apply_with_state(objective, params, *inputs, "pairs")[0]

    return start, step, pairs


@jax.jit
def _mean_tokens(params: dict, images: jax.Array) -> jax.Array:
    return ENCODER.apply({"params": params}, images).mean(1)


def score(params: dict, data: Images) -> float:
    z = np.asarray(_mean_tokens(params, data.probed))
    if not (np.isfinite(z).all() and z.any()):
        return 0.0
    z = z + NOISE * np.sqrt(np.mean(z**2)) * np.random.default_rng(0).normal(size=z.shape)
    fitted, tested = data.fitted, ~data.fitted
    probe = LinearDiscriminantAnalysis().fit(z[fitted], data.label[fitted])
    constant = np.mean(data.label[tested] == np.bincount(data.label[fitted]).argmax())
    return float(probe.score(z[tested], data.label[tested]) - constant)


def train(run: Run, archive: str) -> Iterator[Checkpoint]:
    objective = FAULTY_OBJECTIVES.get((run.family, run.fault), OBJECTIVES[run.family])
    recipe, data = RECIPES.get(run.fault, Recipe()), load(run.data, archive)
    start, step, pairs = compiled(objective)
    weights, batches = jax.random.split(jax.random.key(run.seed))

    def checkpoint(count: int, loss: float, carry: tuple) -> Checkpoint:
        audited = jax.device_get(pairs(carry, data.probed[-AUDITED:], recipe))._asdict()
        live = audited.pop("live")
        rows = slice(None) if live is None else live
        arrays = {name: x[rows] for name, x in audited.items() if x is not None}
        return Checkpoint(count, loss, score(carry[0]["encoder"], data), arrays)

    with dataclasses.replace(default_plan(), precision="float32").applied():
        carry, every = start(weights), STEPS // CHECKPOINTS
        yield checkpoint(0, float(step(carry, batches, 0, data.training, recipe)[1]), carry)
        losses = []
        for count in range(STEPS):
            carry, loss = step(carry, batches, count, data.training, recipe)
            losses.append(float(loss))
            if (count + 1) % every == 0:
                yield checkpoint(count + 1, float(np.mean(losses[-every:])), carry)
