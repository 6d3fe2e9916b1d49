"""Python calls that users wait for, each beside the few lines that they would write instead.

A case returns two functions. A peer fits one split, where `score` fits six.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import jepa_readability as jr

Race = tuple[Callable[[], Any], Callable[[], Any]]
DINO = "facebook/dinov2-small"


def embeddings(rows: int, width: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Overlapping classes, or with none a number, in columns that are correlated and uneven."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=rows) if classes else rng.normal(size=rows)
    centres = np.float32(rng.normal(size=(classes or 1, width)) * np.sqrt(5 / width))
    mixing = rng.normal(size=(width, width)) / np.sqrt(np.arange(1, width + 1))[:, None]
    mixing = np.float32(mixing * rng.lognormal(0, 0.3, width))
    x = rng.standard_normal((rows, width), np.float32)
    x += centres[y] if classes else np.float32(y[:, None]) * centres
    return x @ mixing, y


def probing(probe: str, rows: int, width: int, classes: int) -> Race:
    (x, y), cut = embeddings(rows, width, classes), rows * 5 // 6

    def scikit_learn() -> float:
        from sklearn import linear_model, neural_network, pipeline, preprocessing

        model = linear_model.RidgeClassifierCV if classes else linear_model.RidgeCV
        model = model(np.logspace(-3, 5, 9))
        if probe == "mlp":
            model = neural_network.MLPClassifier((256,), early_stopping=True, random_state=0)
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), model)
        return model.fit(x[:cut], y[:cut]).score(x[cut:], y[cut:])

    def nearest() -> float:
        import torch

        unit, labels = torch.nn.functional.normalize(torch.from_numpy(x)), torch.from_numpy(y)
        near = torch.cat([(q @ unit[:cut].T).topk(20).indices for q in unit[cut:].split(1024)])
        return float((labels[near].mode().values == labels[cut:]).float().mean())

    def ours() -> Any:
        return jr.score(x, {"y": y}, probe=probe, max_rows=rows)

    return ours, nearest if probe == "knn" else scikit_learn


def pretrained(count: int, side: int) -> Race:
    """The peer is the bare forward passes, of the model and as many again for its twin."""
    import torch
    from transformers import AutoModel

    rng, model = np.random.default_rng(0), AutoModel.from_pretrained(DINO).eval()
    images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    data = jr.Dataset(images, {"y": rng.integers(10, size=count)})

    @torch.no_grad()
    def forward() -> None:
        for batch in torch.zeros(2 * count, 3, side, side).normal_().split(16):
            model(batch)

    return lambda: jr.evaluate(model, data, image_size=side), forward


def auditing(rows: int, width: int) -> Race:
    """The peer has only the spectrum, and the ranks of as many queries as the audit takes."""
    from jepa_readability.audit.linalg import sample_rows

    query, _ = embeddings(rows, width, 10)
    candidate = query + np.random.default_rng(1).standard_normal(query.shape, np.float32)

    def by_hand() -> Any:
        asked = sample_rows(rows)
        a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (query, candidate))
        ranks = [
            (a[some] @ b.T > (a[some] * b[some]).sum(1, keepdims=True)).sum(1)
            for some in np.array_split(asked, 8)
        ]
        return ranks, [np.linalg.eigvalsh(np.cov(x.T)) for x in (query, candidate)]

    return lambda: jr.audit.audit(query, candidate), by_hand


def opening(count: int, side: int) -> Race:
    """The peer only finds the exact copies."""
    rng = np.random.default_rng(0)
    images, y = rng.integers(256, size=(count, side, side, 3), dtype="u1"), np.arange(count) % 10
    return lambda: jr.Dataset(images, {"y": y}), lambda: len({x.tobytes() for x in images})


CASES: dict[str, Callable[[], Race]] = {
    f"{probe}, {rows:,} × {width:,}, {f'{classes:,} classes' if classes else 'a number'}": (
        functools.partial(probing, probe, rows, width, classes)
    )
    for probe, rows, width, classes in (
        ("ridge", 2000, 384, 10),
        ("ridge", 3000, 2048, 10),
        ("ridge", 60_000, 768, 10),
        ("ridge", 20_000, 384, 0),
        ("ridge", 100_000, 384, 1000),
        ("knn", 2000, 384, 10),
        ("knn", 60_000, 768, 10),
        ("mlp", 2000, 384, 10),
        ("mlp", 60_000, 768, 10),
    )
}
CASES |= {
    f"audit of a pair, {rows:,} × {width}": functools.partial(auditing, rows, width)
    for rows, width in ((2000, 384), (60_000, 768))
}
CASES |= {
    f"Dataset, {count:,} images of 32 pixels": functools.partial(opening, count, 32)
    for count in (2000, 50_000)
}
CASES |= {
    f"DINOv2-small, {count:,} images of {side} pixels": functools.partial(pretrained, count, side)
    for count, side in ((300, 112), (600, 224))
}
