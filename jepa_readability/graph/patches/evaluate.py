"""Graph classification by cross-validation, for a model and for its controls."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from jepa_readability.audit.glance import glance
from jepa_readability.audit.linalg import fitting_threads
from jepa_readability.data.source import evaluation_key
from jepa_readability.graph.patches.batches import Batch, PatchedGraphs, chunks
from jepa_readability.graph.patches.objective import PatchJEPA
from jepa_readability.graph.patches.tu import GraphSet
from jepa_readability.objectives.protocol import Context, apply_with_state
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.errors import require, warn

FOLDS = 10
_MOST_COUNTS = 1000


def check_classes(graphs: GraphSet) -> None:
    counts = np.sort(np.unique(graphs.classes, return_counts=True)[1])
    require(
        len(counts) > 1 and counts[-1] >= FOLDS and counts[-2] > 1,
        f"{FOLDS} folds need a class of {FOLDS} graphs and another of 2, but the largest in "
        f"{graphs.name}_graph_labels.txt have {counts[::-1][:2].tolist()}. Add graphs.",
    )
    if counts[0] < FOLDS:
        warn(f"A class has only {counts[0]} of the graphs, so some of the {FOLDS} folds lack it.")


def cross_validate(features: np.ndarray, classes: np.ndarray, classifier: Any = None) -> dict:
    """The accuracy in each fold, and whether each graph was classed correctly when held out.

    The folds depend on `classes` alone. The default is logistic regression with C = 1, on features
    that are standardised by each fold's training graphs.
    """
    classifier = classifier or make_pipeline(StandardScaler(), LogisticRegression(max_iter=10_000))
    with warnings.catch_warnings(), fitting_threads(*features.shape):
        warnings.filterwarnings("ignore", "The least populated class")  # `check_classes` says so.
        folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(features, classes))
        correct = (
            cross_val_predict(classifier, features.astype(float), classes, cv=folds) == classes
        )
    return {
        "folds": [float(correct[test].mean()) for _, test in folds],
        "correct": correct.astype(int).tolist(),
    }


def label_counts(graphs: GraphSet) -> np.ndarray:
    """(graphs, labels): the nodes with each of the commonest labels, or without labels, degrees."""
    labels, nodes = graphs.node_features.labels, len(graphs.graph_of)
    labels = labels if labels.size else np.bincount(graphs.edges[:, 0], minlength=nodes)[:, None]
    of_graph = sparse.csr_array((np.ones(nodes), (graphs.graph_of, np.arange(nodes))))
    return (of_graph @ OneHotEncoder(max_categories=_MOST_COUNTS).fit_transform(labels)).toarray()


def controls(graphs: GraphSet) -> dict[str, dict]:
    """The scores that need no encoder."""
    edges = graphs.edge_counts() / 2
    size = np.log1p(np.column_stack([graphs.node_counts(), edges]))
    counts = np.log1p(np.column_stack([label_counts(graphs), edges]))
    features = {"size": size, "counts": counts}
    if (attributes := graphs.node_features.attributes).size:
        sizes = graphs.node_counts()
        features["attributes"] = (
            np.add.reduceat(attributes, np.cumsum(sizes) - sizes) / sizes[:, None]
        )
    scores = {name: cross_validate(x, graphs.classes) for name, x in features.items()}
    return scores | {"majority": cross_validate(size, graphs.classes, DummyClassifier())}


@functools.partial(jax.jit, static_argnums=0)
def _read(objective: PatchJEPA, weights: tuple, batch: Batch, key: jax.Array) -> tuple:
    params, ema, variables = weights
    with jax.default_matmul_precision("highest"):
        batch = objective.prepare(key, batch)
        return apply_with_state(objective, params, ema, batch, Context(variables), "read")[0]


def read_graphs(objective: PatchJEPA, checkpoint: dict, source: PatchedGraphs, batch: int) -> list:
    """`objective.read` of every graph, in the set's order."""
    ema = checkpoint["opt_state"]["ema"]["params"]
    weights = jax.device_put((checkpoint["params"], ema, checkpoint["variables"]))
    parts = [
        (graphs, *jax.device_get(_read(objective, weights, chunk, evaluation_key(i))))
        for i, (graphs, chunk) in enumerate(chunks(source.store, source.options["count"], batch))
    ]
    graphs, *outputs = map(np.concatenate, zip(*parts, strict=True))
    return [x[np.unique(graphs, return_index=True)[1]] for x in outputs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(Evaluator):
    """For each checkpoint of a model: its accuracy, and whether it retrieves its own targets."""

    name = "classification"
    batch: int

    def rows(self, model: tuple[PatchJEPA, list[dict]], source: Any) -> list[dict]:
        (objective, checkpoints), rows = model, []
        for checkpoint in checkpoints:
            embeddings, predictions, answers, real = read_graphs(
                objective, checkpoint, source, self.batch
            )
            if not np.isfinite(embeddings).all():
                return []
            audit = glance(predictions[real], answers[real], instance=np.nonzero(real)[0])
            retrieval = {key: audit[key] for key in ("bits", "bits_max", "verdict")}
            rows.append(
                cross_validate(embeddings, source.graphs.classes) | {"retrieval": retrieval}
            )
        return rows
