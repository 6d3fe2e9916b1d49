"""A jit-compiled probe with one hidden layer, for what is there but not linear."""

import functools
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jepa_readability.data.factors import Factors, is_class
from jepa_readability.data.statistics import Splits
from jepa_readability.probes.metrics import Prediction
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.regression import standardising

_HIDDEN = 256
_BATCH = 128
_ROUND = 20  # The steps between two looks at the validation rows.
_MOST_ROUNDS = 250
_PATIENCE = 20  # Rounds.


class MLP(ImageProbe):
    """Fits each factor by Adam, on standardised features. Validation chooses the step."""

    name: ClassVar[str] = "mlp"

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        centre, scale = standardising(features, features[splits.train])
        train, validation, test = (
            jnp.asarray((features[split] - centre) * scale, jnp.float32) for split in splits
        )
        predictions = {}
        for name, y in factors.items():
            known = y[splits.train]
            if is_class(y):
                judged = validation, y[splits.validation]
                logits = _fit(int(y.max()) + 1, (train, known), judged, test)
                shares = np.asarray(jax.nn.softmax(logits))
                predictions[name] = Prediction.of_shares(shares, known)
            else:
                mean, spread = known.mean(), known.std() or 1
                judged = validation, (y[splits.validation] - mean) / spread
                fit = np.asarray(_fit(1, (train, (known - mean) / spread), judged, test), float)
                predictions[name] = Prediction(fit[:, 0] * spread + mean)
        return predictions


class _Network(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(_HIDDEN)(x))
        # From zero, so that a factor which isn't there is met with no random guess.
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(hidden)


class _Progress(NamedTuple):
    round: Any
    params: Any
    opt_state: Any
    best_round: Any
    best_loss: Any
    best_params: Any


@functools.partial(jax.jit, static_argnums=0)
def _fit(outputs: int, train: tuple, validation: tuple, test: jax.Array) -> jax.Array:
    """The test rows' outputs, at the round with the least loss in validation."""
    network, optimizer = _Network(outputs), optax.adam(3e-3)
    start, draws = jax.random.split(jax.random.key(0))

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        found: Any = network.apply(params, x)
        if outputs == 1:
            return jnp.square(found[:, 0] - y).mean()
        return optax.softmax_cross_entropy_with_integer_labels(found, y).mean()

    def step(state: tuple, rows: jax.Array) -> tuple[tuple, None]:
        params, opt_state = state
        gradients = jax.grad(loss)(params, train[0][rows], train[1][rows])
        updates, opt_state = optimizer.update(gradients, opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    def advance(old: _Progress) -> _Progress:
        key = jax.random.fold_in(draws, old.round)
        rows = jax.random.randint(key, (_ROUND, _BATCH), 0, len(train[0]))
        (params, opt_state), _ = jax.lax.scan(step, (old.params, old.opt_state), rows)
        now = old.round + 1, loss(params, *validation), params
        best = old.best_round, old.best_loss, old.best_params
        best = jax.tree.map(functools.partial(jnp.where, now[1] < old.best_loss), now, best)
        return _Progress(old.round + 1, params, opt_state, *best)

    def goes_on(progress: _Progress) -> jax.Array:
        return (progress.round < _MOST_ROUNDS) & (progress.round < progress.best_round + _PATIENCE)

    with jax.default_matmul_precision("highest"):
        params = network.init(start, test)
        first = _Progress(0, params, optimizer.init(params), 0, loss(params, *validation), params)
        found: Any = network.apply(jax.lax.while_loop(goes_on, advance, first).best_params, test)
    return found
