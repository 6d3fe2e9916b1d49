"""Frozen features of the nodes' texts: from a sentence model, or from a user's file."""

import contextlib
import hashlib
import itertools
import os
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
from tqdm.auto import tqdm

from jepa_readability.formats.reading import open_arrays
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import read_json
from jepa_readability.runtime.options import option

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"  # The ONNX export of sentence-transformers' model.
WIDEST = 8192

Texts = Mapping[str, Sequence[str]]
Features = dict[str, np.ndarray]
Embedder = Callable[[Sequence[str]], Iterable[np.ndarray]]

_ALIASES = ("all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2")
_WEIGHTS = ("onnx/model.onnx", "model.onnx")
_CACHE = "text-1.sqlite"  # The number is the format's version.
_SAVE_EVERY = 256


def embed_texts(texts: Texts, model: str = DEFAULT_MODEL) -> Features:
    """One row per text. Each distinct text is embedded once per model, and then comes from disk."""
    identity = model_identity(model)

    def key(text: str) -> bytes:
        return hashlib.sha256(f"{identity}\0{text}".encode()).digest()

    home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "jepa_readability"
    home.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(home / _CACHE, timeout=60)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")

            def find(text: str) -> tuple[bytes] | None:
                query = "SELECT vector FROM vectors WHERE key = ?"
                return cache.execute(query, [key(text)]).fetchone()

            distinct = dict.fromkeys(itertools.chain(*texts.values()))
            # Texts of like length share a batch, so that little of it is padding.
            if new := sorted((text for text in distinct if not find(text)), key=len):
                vectors = tqdm(load_model(model)(new), "embedding", len(new), unit="text")
                rows = zip(map(key, new), (v.astype("<f4").tobytes() for v in vectors), strict=True)
                while some := list(itertools.islice(rows, _SAVE_EVERY)):
                    with cache:
                        cache.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", some)
            return {
                kind: np.stack([np.frombuffer(find(text)[0], "<f4") for text in nodes])  # type: ignore[index]
                for kind, nodes in texts.items()
            }
    except sqlite3.Error as error:
        raise InputError(
            f"Can't use the cache {home / _CACHE} ({error}). Delete it, or set XDG_CACHE_HOME."
        ) from error


def load_model(model: str) -> Embedder:
    """An ONNX sentence model, from a local folder or else from the Hugging Face hub."""
    try:
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
    except ImportError as error:
        raise InputError(
            "Embedding text needs `pip install 'jepa_readability[text]'`. Or pass "
            f"{option('features')}."
        ) from error
    folder = Path(model).expanduser()
    folder = folder if folder.is_dir() else _download(model_identity(model))
    weights, pooling = _weights(folder), folder / "1_Pooling" / "config.json"
    first_token = pooling.exists() and read_json(pooling).get("pooling_mode_cls_token")
    name = f"jepa_readability/{uuid.uuid4().hex}"  # fastembed registers a name only once.
    TextEmbedding.add_custom_model(
        name,
        PoolingType.CLS if first_token else PoolingType.MEAN,
        normalization=True,
        sources=ModelSource(hf=name),
        dim=0,
        model_file=weights,
    )
    try:
        embedder = TextEmbedding(name, cache_dir=str(folder), specific_model_path=str(folder))
    except Exception as error:  # ONNX Runtime and the tokeniser raise the base class.
        raise InputError(f"Can't load the model in {folder} ({error}). Export it again.") from error
    return lambda texts: embedder.embed(texts, batch_size=32)


def _download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", *_WEIGHTS]))
    except Exception as error:  # The hub's errors, and those of its HTTP client, share no base.
        raise InputError(
            f"{model} is no folder, and the model hub didn't give it ({type(error).__name__}). "
            f"Check the name and the connection, or pass a local {option('text_model')} or "
            f"{option('features')}."
        ) from error


def _weights(folder: Path) -> str:
    files = [name for name in _WEIGHTS if (folder / name).is_file()]
    require(files, f"{folder} has no {' or '.join(_WEIGHTS)}. Name a model's ONNX export.")
    return files[0]


def model_identity(model: str) -> str:
    """A hub model's name, or a digest of a local one's content, wherever it lies."""
    folder, digest = Path(model).expanduser(), hashlib.sha256()
    if not folder.is_dir():
        return DEFAULT_MODEL if model in _ALIASES else model
    for path in [folder / _weights(folder), *sorted(folder.glob("**/*.json"))]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_features(path: str | os.PathLike, texts: Texts) -> Features:
    """A file or a folder with one array per node type, whose rows follow `texts`."""
    saved, features = open_arrays(path), {}
    for kind in texts:
        array = saved.read(kind)
        numbers = array.dtype.kind in "fiu" or array.dtype == ml_dtypes.bfloat16
        require(
            array.ndim == 2 and len(array) == len(texts[kind]) and numbers,
            f"`{kind}` in {path} must be numbers in {len(texts[kind]):,} rows, not {array.dtype} "
            f"of shape {array.shape}. {option('write_texts')}, of the `graph` command, lists the "
            "texts in order.",
        )
        with np.errstate(over="ignore"):
            features[kind] = array = np.ascontiguousarray(array, np.float32)
        broken = np.flatnonzero(~np.isfinite(array).all(1))
        require(not broken.size, f"`{kind}` in {path} is not finite in rows {broken[:5]}.")
    widths = sorted({array.shape[1] for array in features.values()})
    require(
        len(widths) == 1 and 2 <= widths[0] <= WIDEST,
        f"The arrays of {path} must share one width from 2 to {WIDEST:,}, not {widths}.",
    )
    return features
