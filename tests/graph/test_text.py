import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jepa_readability.graph.papers import text
from jepa_readability.runtime.errors import InputError

TEXTS = {"paper": ["bb", "a"], "claim": ["a", "cccc", "bb"]}


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """The texts that reach a stand-in model, whose features are a text's length and a 1."""
    seen = []

    def embed(texts):
        seen.extend(texts)
        return [np.array([len(t), 1.0]) for t in texts]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(text, "load_model", lambda _: embed)
    return seen


def test_the_cache_is_keyed_by_text_and_model(embedded):
    features = text.embed_texts(TEXTS, "one/model")
    np.testing.assert_array_equal(features["claim"], [[1, 1], [4, 1], [2, 1]])
    assert embedded == ["a", "bb", "cccc"]
    again = text.embed_texts({"method": ["cccc", "new"]}, "one/model")
    np.testing.assert_array_equal(again["method"], [[4, 1], [3, 1]])
    text.embed_texts({"method": ["a"]}, "another/model")
    assert embedded[3:] == ["new", "a"]


def test_a_local_model_is_known_by_its_content(embedded, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    with pytest.raises(InputError, match="ONNX export"):
        text.embed_texts(TEXTS, str(folder))
    for weights, total in ((b"old", 3), (b"old", 3), (b"new", 6)):
        (folder / "model.onnx").write_bytes(weights)
        text.embed_texts(TEXTS, str(folder))
        assert len(embedded) == total


def test_minilm_puts_a_paraphrase_nearest(monkeypatch, tmp_path):
    import huggingface_hub.constants  # noqa: F401  Fixes the hub's cache before ours is moved.

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    texts = ["The drug lowered blood pressure.", "Hypertension eased with medication.", "A red car"]
    features = text.embed_texts({"claim": texts})["claim"]
    assert features.shape == (3, 384)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)
    assert features[0] @ features[1] > features[0] @ features[2] + 0.3


def test_bfloat16_features(tmp_path):
    exact = {"paper": np.float32([[1, 0.5], [-2, 3]]), "claim": np.ones((3, 2), np.float32)}
    halved = {kind: array.astype(ml_dtypes.bfloat16) for kind, array in exact.items()}
    np.savez(tmp_path / "a.npz", **halved)
    save_file(halved, tmp_path / "a.safetensors")
    for name in ("a.npz", "a.safetensors"):
        found = text.read_features(tmp_path / name, TEXTS)
        np.testing.assert_array_equal(found["paper"], exact["paper"], strict=True)


def test_precomputed_features(tmp_path):
    good = {"paper": np.eye(2), "claim": np.ones((3, 2), np.float16)}
    np.savez(tmp_path / "good.npz", **good)
    found = text.read_features(tmp_path / "good.npz", TEXTS)
    np.testing.assert_array_equal(found["paper"], np.eye(2, dtype=np.float32), strict=True)
    for claim, message in [
        (np.ones((2, 2)), "in 3 rows"),
        (np.ones((3, 4)), "one width"),
        (np.array([[0, 0], [0, np.nan], [0, 0]]), r"not finite in rows \[1\]"),
    ]:
        np.savez(tmp_path / "bad.npz", paper=good["paper"], claim=claim)
        with pytest.raises(InputError, match=message):
            text.read_features(tmp_path / "bad.npz", TEXTS)
