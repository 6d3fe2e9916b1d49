"""Tries the rules for the kinds of collapse on pretrained models, and on SimSiam trained to fail.

    python experiments/audit_collapse.py TEXTS.jsonl CACHE > experiments/results/audit_collapse.csv

Each line of TEXTS has a `title`, and the first 400 are embedded. SimSiam (Chen and He,
arXiv:2011.10566) learns from scikit-learn's 8 × 8 digits, and 500 held-out ones are audited. It
needs PyTorch and transformers, and about 3 minutes on one core. CACHE keeps the embeddings.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

from jepa_readability.audit import audit

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "distilbert/distilgpt2",
)
TITLES, HELD_OUT, STEPS, SEEDS = 400, 500, 1500, (0, 1, 2)
Arrays = dict[str, np.ndarray]


@torch.no_grad()
def embed(name: str, titles: list[str]) -> Arrays:
    """The last layer's first token, and its mean over tokens."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    first, mean = [], []
    for start in range(0, len(titles), 20):
        batch = tokenizer(titles[start : start + 20], padding=True, return_tensors="pt")
        tokens, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
        first.append(tokens[:, 0])
        mean.append((tokens * mask).sum(1) / mask.sum(1))
    return {"first token": torch.cat(first).numpy(), "mean token": torch.cat(mean).numpy()}


def view(images: torch.Tensor) -> torch.Tensor:
    """Each image shifted by up to a pixel, with its contrast changed and noise added."""
    count, side = len(images), torch.arange(8)
    down, across = torch.randint(3, (2, count, 1, 1))
    padded = nn.functional.pad(images, (1, 1, 1, 1))
    moved = padded[torch.arange(count)[:, None, None], down + side[:, None], across + side]
    return (moved * (0.7 + 0.6 * torch.rand(count, 1, 1)) + 0.1 * torch.randn_like(moved)).flatten(
        1
    )


def simsiam(*, batch_norm: bool, stop_gradient: bool, seed: int, steps: int = STEPS) -> Arrays:
    """The projector's output for two views of each held-out digit."""
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d if batch_norm else nn.Identity

    def hidden(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, outputs), norm(outputs), nn.ReLU())

    encoder = nn.Sequential(hidden(64, 128), hidden(128, 128), nn.Linear(128, 64), norm(64))
    predictor = nn.Sequential(hidden(64, 32), nn.Linear(32, 64))
    weights = [*encoder.parameters(), *predictor.parameters()]
    optimizer = torch.optim.SGD(weights, lr=0.05, momentum=0.9, weight_decay=1e-4)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)
    train, test = images[:-HELD_OUT], images[-HELD_OUT:]
    for _ in range(steps):
        batch = train[torch.randint(len(train), (128,))]
        views = [encoder(view(batch)) for _ in range(2)]
        targets = [z.detach() if stop_gradient else z for z in reversed(views)]
        pairs = zip(views, targets, strict=True)
        cosines = [torch.cosine_similarity(predictor(z), target) for z, target in pairs]
        optimizer.zero_grad()
        (-torch.cat(cosines).mean()).backward()
        optimizer.step()
    with torch.no_grad():
        query, candidate = (encoder.eval()(view(test)).numpy() for _ in range(2))
    return {"query": query, "candidate": candidate, "label": digits.target[-HELD_OUT:]}


def cases(texts: Path, cache: Path) -> Iterator[tuple[str, Arrays]]:
    def cached(name: str, compute: Callable[[], Arrays]) -> Arrays:
        file = cache / f"{name.replace('/', '--')}.npz"
        if not file.exists():
            np.savez(file, allow_pickle=False, **compute())
        return dict(np.load(file))

    cache.mkdir(parents=True, exist_ok=True)
    titles = pd.read_json(texts, lines=True, nrows=TITLES).title.tolist()
    for name in MODELS:
        for pooling, rows in cached(name, functools.partial(embed, name, titles)).items():
            yield f"{name}, {pooling}", {"candidate": rows}
    for batch_norm in (True, False):
        for stop_gradient in (True, False):
            for seed in SEEDS:
                options = {"batch_norm": batch_norm, "stop_gradient": stop_gradient, "seed": seed}
                name = "SimSiam " + " ".join(f"{key}={value}" for key, value in options.items())
                yield name, cached(name, functools.partial(simsiam, **options))


def measure(name: str, arrays: Arrays) -> dict:
    result = audit(**arrays)
    side = result["candidate"]
    return {
        "embeddings": name,
        "collapse": " ".join(result["collapse"]),
        **{key: side[key] for key in ("dc_energy", "rankme", "standardised_rank", "directions")},
        "possible_directions": side["possible_directions"],
        "bits": result["bits"],
        "knn": result["knn"] and result["knn"]["accuracy"],
    }


if __name__ == "__main__":
    rows = [measure(*case) for case in cases(*map(Path, sys.argv[1:]))]
    pd.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.4g")
