"""Graph-JEPA (Rabby and Auer, arXiv:2608.20516): hide an aspect, and predict its latent."""

import dataclasses
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jepa_readability.graph.layers import MLP, Linear
from jepa_readability.graph.papers.corpus import ASPECTS
from jepa_readability.graph.papers.encoder import (
    HEADS,
    POOLINGS,
    GraphEncoder,
    Mixer,
    Nodes,
    mean_by_paper,
    with_neighbours,
)
from jepa_readability.graph.papers.graphs import Graphs
from jepa_readability.objectives import losses
from jepa_readability.objectives.losses import unit
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.training.optimizer import OptimizerConfig, cosine, track_ema

_CHOICES = {
    "leaks": ("both", "context", "target", "none"),
    "cue": ("walk", "aspect"),
    "pooling": POOLINGS,
    "target": ("patch", "rel_hetero"),
    "loss": ("cosine", "hyperbolic", "vicreg", "hyperbolic_vicreg", "infonce", "mixed_infonce"),
    "skip": ("none", "projected", "whole"),
}
# What goes with an aspect when it is hidden.
_DEPENDANTS = {"claim": ("evidence", "implication")}
_VISIBLE = {hidden: [aspect for aspect in ASPECTS if aspect != hidden] for hidden in ASPECTS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphJEPAConfig:
    """The model's choices. The defaults are the published baseline.

    Attributes:
      leaks: which side is encoded on the whole graph: `both` is the published protocol, and `none`
        the sealed one. With `context` the hidden text reaches the query, and with `target` the
        visible text reaches the target.
      cue: what tells the predictor which patch is hidden.
      target: the hidden aspect's `patch`, or `rel_hetero`, which adds its nodes' neighbours.
      anchors: of the hyperbolic loss; 0 takes the target's coordinate mean.
      center: removes each aspect's mean from its targets.
      shared: one input projection for all node types.
      skip: a learned gate mixes in the input features, `projected` to the model's width, or
        `whole` beside the latent.
    """

    leaks: str = "both"
    cue: str = "walk"
    width: int = 128
    depth: int = 2
    pooling: str = "mean"
    target: str = "patch"
    loss: str = "cosine"
    anchors: int = 0
    temperature: float = 0.07
    center: bool = False
    shared: bool = False
    skip: str = "none"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        require_range("width", self.width, HEADS, 2048)
        require(self.width % HEADS == 0, f"width must be a multiple of {HEADS}.")
        require_range("depth", self.depth, 0, 3)
        require_range("anchors", self.anchors, 0, self.width)
        require_range("temperature", self.temperature, 1e-3, 100)
        require(
            self.cue == "aspect" or self.leaks in ("both", "context"),
            "Random walks reveal the hidden nodes' number, so a sealed context needs cue=aspect.",
        )
        require(
            not self.hyperbolic or self.skip == "none",
            "Hyperbolic targets have no room for the input features. Set skip=none.",
        )
        require(
            self.target == "patch" or self.leaks in ("both", "target"),
            "The rel_hetero target holds visible text, so a sealed target needs target=patch.",
        )
        require(
            self.target == "patch" or not self.hyperbolic or self.anchors,
            "The rel_hetero target's coordinate mean is always 0. Set anchors to 1 or more.",
        )

    @property
    def hyperbolic(self) -> bool:
        return self.loss.startswith("hyperbolic")


class RawSkip(nn.Module):
    """Mixes the input features into a latent, by a gate that starts at one half."""

    kind: str

    @nn.compact
    def __call__(self, latent: jax.Array, raw: jax.Array) -> jax.Array:
        if self.kind == "none":
            return latent
        gate = jax.nn.sigmoid(self.param("gate", nn.initializers.zeros, ()))
        if self.kind == "whole":
            # A cosine between two of these is (1 − gate) · the latents' + gate · the features'.
            return jnp.concatenate([(1 - gate) ** 0.5 * unit(latent), gate**0.5 * unit(raw)], -1)
        return (1 - gate) * latent + gate * Linear(latent.shape[-1], name="projection")(raw)


def skip_gate(params: dict) -> float | None:
    """The input features' share in the queries, if the model has a skip."""
    return float(jax.nn.sigmoid(params["skip"]["gate"])) if "skip" in params else None


def frozen_latents(graphs: Graphs) -> Pairs:
    """The mean input features of what is visible, the paper node included, and of what is not."""
    means = {k: mean_by_paper(graphs, k, graphs.features[k]) for k in ("paper", *ASPECTS)}
    visible = [sum(means[kind] for kind in ("paper", *_VISIBLE[a])) / 3 for a in ASPECTS]
    return Pairs(jnp.stack(visible, 1), jnp.stack([means[a] for a in ASPECTS], 1))


class GraphJEPA(Objective):
    """Every paper of a batch has each of its aspects hidden in turn."""

    relations: tuple[str, ...]
    config: GraphJEPAConfig = GraphJEPAConfig()
    links: tuple[str, ...] = ()

    @property
    def ema(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("encoder",) if self.config.skip == "none" else ("encoder", "skip")

    def setup(self) -> None:
        s = self.config
        self.encoder = GraphEncoder(
            self.relations, s.width, s.depth, s.pooling, s.shared, self.links
        )
        self.skip = RawSkip(s.skip)
        self.mixer = Mixer()
        self.cue = Linear(s.width)
        out = 2 * max(s.anchors, 1) if s.hyperbolic else s.width
        self.predictor = MLP((s.width, s.width, out))

    def whole_nodes(self, graphs: Graphs) -> Nodes:
        """Each node's latent, after messages have crossed the whole graph."""
        return self.encoder.propagate(graphs, self.encoder.project(graphs), graphs.features)

    def whole_patches(self, graphs: Graphs) -> jax.Array:
        """Those nodes' patches, (papers, aspects, width)."""
        nodes = self.whole_nodes(graphs)
        return jnp.stack([self.encoder.patch(graphs, nodes, a) for a in ASPECTS], 1)

    def claims_without_evidence(self, graphs: Graphs) -> jax.Array:
        """Each claim's latent. With its evidence, an edge's type would give a challenge away."""
        kinds = [kind for kind in graphs.features if kind != "evidence"]
        return self.encoder.propagate(graphs, self.encoder.project(graphs), kinds)["claim"]

    def visible_patches(self, graphs: Graphs) -> jax.Array:
        """(2 visible aspects, papers, hidden aspect, width)."""
        if self.config.leaks in ("both", "context"):
            patches = dict(zip(ASPECTS, self.whole_patches(graphs).swapaxes(0, 1), strict=True))
            return jnp.stack([jnp.stack([patches[a] for a in _VISIBLE[h]]) for h in ASPECTS], 2)
        alone, views = self.encoder.project(graphs), []
        for hidden in ASPECTS:
            gone = (hidden, *_DEPENDANTS.get(hidden, ()))
            nodes = self.encoder.propagate(graphs, alone, [k for k in alone if k not in gone])
            pair = [self.encoder.patch(graphs, nodes, aspect) for aspect in _VISIBLE[hidden]]
            views.append(jnp.stack(pair))
        return jnp.stack(views, 2)

    def predict(self, graphs: Graphs, visible: jax.Array) -> jax.Array:
        context = self.mixer(visible.reshape(2, -1, visible.shape[-1])).reshape(visible.shape[1:])
        cue = graphs.walks if self.config.cue == "walk" else jnp.eye(len(ASPECTS))
        return self.skip(self.predictor(context + self.cue(cue)), frozen_latents(graphs).query)

    def _linked_aspects(self, graphs: Graphs) -> jax.Array | int:
        """Each aspect's mean over the cited and citing papers, or 0 if there are none."""
        if not (near := graphs.neighbours) or near.linked is None:
            return 0
        nodes, weights = self.whole_nodes(near.linked), near.weights.sum(1)
        means = jnp.stack([mean_by_paper(near.linked, a, nodes[a]) for a in ASPECTS], 1)
        total = jnp.einsum("pk,pkaw->paw", weights, means.reshape(*weights.shape, *means.shape[1:]))
        return total / jnp.maximum(weights.sum(1), 1)[:, None, None]

    def targets(self, graphs: Graphs) -> jax.Array:
        """What is predicted, before any centring."""
        if self.config.target == "rel_hetero":
            patches = with_neighbours(
                graphs, self.whole_nodes(graphs), self._linked_aspects(graphs)
            )
        elif self.config.leaks in ("both", "target"):
            patches = self.whole_patches(graphs)
        else:
            alone = self.encoder.project(graphs)
            own = {a: self.encoder.propagate(graphs, alone, [a])[a] for a in ASPECTS}
            patches = jnp.stack([self.encoder.patch(graphs, own, a) for a in ASPECTS], 1)
        if self.config.hyperbolic:
            return losses.on_hyperbola(patches, self.config.anchors)
        return self.skip(patches, frozen_latents(graphs).candidate)

    def pairs(self, batch: Graphs, target: Self) -> Pairs:
        """(papers, aspects, width): with each aspect hidden, the prediction and its answer."""
        return Pairs(self.predict(batch, self.visible_patches(batch)), target.targets(batch))

    def __call__(self, batch: Graphs, target: Self) -> jax.Array:
        s = self.config
        visible = self.visible_patches(batch)
        queries, targets = self.predict(batch, visible), target.targets(batch)
        if s.center:
            targets -= targets.mean(0)
        error = losses.huber if s.hyperbolic else losses.cosine
        if s.loss.endswith("vicreg"):
            return losses.vicreg(queries, targets, visible, error)
        if s.loss == "infonce":
            return losses.info_nce(queries, targets, s.temperature)
        if s.loss == "mixed_infonce":
            return losses.mixed_info_nce(queries, targets, s.temperature)
        return error(queries, targets)


class FrozenPredictor(Objective):
    """The positive control: a small MLP from the visible input features to the hidden ones."""

    width: int = 256
    temperature: float = 0.07

    @nn.compact
    def pairs(self, batch: Graphs, target: Self) -> Pairs:
        visible, hidden, *_ = frozen_latents(batch)
        cue = jnp.broadcast_to(jnp.eye(len(ASPECTS)), (batch.papers, len(ASPECTS), len(ASPECTS)))
        predictor = MLP((self.width, hidden.shape[-1]), name="predictor")
        return Pairs(predictor(jnp.concatenate([visible, cue], -1)), hidden)

    def __call__(self, batch: Graphs, target: Self) -> jax.Array:
        return losses.info_nce(*self.pairs(batch, target)[:2], self.temperature)


@dataclasses.dataclass(frozen=True)
class GraphOptimizerConfig(OptimizerConfig):
    """Adam with an L2 penalty on every parameter, and an EMA decay that rises on a cosine."""

    weight_decay: tuple[float, ...] = (1e-5, 1e-5)

    def ema_decay_at(self, count: Any) -> jax.Array:
        start, end = self.ema_decay
        return cosine(start, end, self.steps)(count)

    def optimizer(self, ema: tuple[str, ...]) -> optax.GradientTransformation:
        return optax.named_chain(
            ("penalty", optax.add_decayed_weights(self.weight_decay_at)),
            ("adam", optax.scale_by_adam()),
            ("rate", optax.scale_by_learning_rate(self.learning_rate_at)),
            ("ema", track_ema(self.ema_decay_at, ema)),
        )
