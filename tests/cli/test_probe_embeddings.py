import functools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

import jepa_readability

ROWS = 300


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Sorted by class, so that a split in order would test on a class that it never saw."""
    folder, rng = tmp_path_factory.mktemp("embeddings"), np.random.default_rng(1)
    kind, noise = np.arange(ROWS) // 100, rng.normal(size=ROWS)
    x = np.hstack([8 * np.eye(3)[kind], np.zeros((ROWS, 5))]) + rng.normal(size=(ROWS, 8))
    table = pd.DataFrame({"kind": np.array(list("abc"))[kind], "sum": x[:, 4] + x[:, 5]})
    table = table.assign(noise=noise)
    np.save(folder / "x.npy", x := x.astype(np.float32))
    table.to_csv(folder / "y.csv", index=False)
    return x, table, ("probe", f"--embeddings={folder}/x.npy", f"--factors={folder}/y.csv")


def scores(x, factors, **options):
    rows = jepa_readability.probe(embeddings=x, factors=factors, **options)
    return rows[rows.setting == "embeddings"].set_index("target").score.to_dict()


def test_ridge_reads_what_is_there_and_nothing_else(command, saved):
    result = json.loads(command(*saved[2], "--json"))
    assert result["scores"]["kind"] == 1 and result["scores"]["sum"] > 0.999
    assert result["scores"]["noise"] < 0.1
    guess = result["references"]["constant"]
    assert guess["kind"] < 0.45 and guess["sum"] <= 0
    assert all(row["low"] <= row["score"] <= row["high"] for row in result["rows"])
    assert result["scores"] == pytest.approx(scores(*saved[:2]), abs=1e-6)
    assert "constant" in command(*saved[2])


def test_knn_agrees_with_scikit_learn(saved):
    x, table, _ = saved
    test, train = np.arange(50), np.arange(50, ROWS)
    split = np.where(np.arange(ROWS) < 50, "test", "train")
    y = table["sum"].to_numpy()
    expected = KNeighborsRegressor(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07)).fit(
        x[train], y[train]
    )
    found = scores(x, {"y": y, "split": split}, probe="knn")
    assert found == {"y": pytest.approx(expected.score(x[test], y[test]))}


def test_tokens_and_maps_are_pooled(saved):
    x, table, _ = saved
    spread = np.random.default_rng(2).normal(size=x.shape).astype(np.float32)
    tokens = np.stack([x + spread, x - spread] * 2, 1)
    expected = pytest.approx(scores(x, table), abs=1e-4)
    mean = functools.partial(scores, factors=table, overrides={"probe.pooling": "mean"})
    assert mean(tokens) == expected
    assert mean(tokens.swapaxes(1, 2).reshape(ROWS, 8, 2, 2)) == expected
    assert mean(np.concatenate([spread[:, None], tokens], 1), drop_tokens=1) == expected
    first = {"drop_tokens": 1, "overrides": {"probe.pooling": "class"}}
    assert scores(np.stack([x, spread], 1), table, **first) == expected


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--layers=all", "--layers is for"),
        ("--probe=small", "ridge, knn"),
        ("--probe=linear", "use ridge or knn"),
        ("--probe=movement", "only an encoder"),
        ("--encoder=raw", "Give either"),
        ("--data=x.npz", "--data would have no effect"),
        ("--spots=30", "--spots would have no effect"),
        ("--seed=2", "--seed is for"),
        ("--preset=quick", "--preset only sizes"),
        ("--drop_tokens=1", "no axis of tokens"),
        ("--config.probe.pooling=grid", "probe.pooling has no effect"),
        ("--config.probe.neighbours=3", "no effect on the ridge probe"),
        ("--plot=a.png", "Add --layers"),
        ("--events=5", "--events must be between"),
    ],
)
def test_a_flag_without_effect_is_refused(refusal, saved, flag, cause):
    assert cause in refusal(*saved[2], flag)


def test_unusable_rows_are_named(saved):
    x, table, _ = saved
    seventh = np.arange(ROWS) == 7
    for embeddings, factors, cause in [
        (np.where(seventh[:, None], np.nan, x), table, "Row 7 of"),
        (x, table[:-1], "each of the 300 rows"),
        (x[:20], table[:20], "has 20 rows"),
        (x, None, "go together"),
    ]:
        with pytest.raises(jepa_readability.InputError, match=cause):
            scores(embeddings, factors)


@pytest.mark.parametrize("header, key", [(True, "mass"), (False, "8")])
def test_a_factor_is_no_dimension(saved, tmp_path, header, key):
    x, table, _ = saved
    frame = pd.DataFrame(x, columns=list("abcdefgh")).assign(mass=table.noise)
    frame.to_csv(file := tmp_path / "t.csv", index=False, header=header)
    expected = scores(x, table.noise)["factor"]
    assert scores(file, f"{file}:{key}") == {key: pytest.approx(expected, abs=1e-4)}


def test_padding_is_left_out_of_the_mean(command, saved, tmp_path):
    x, table, _ = saved
    rng, y = np.random.default_rng(3), table["sum"].to_numpy()
    mask = np.arange(5) < rng.integers(2, 6, (ROWS, 1))
    tokens = np.where(mask[..., None], x[:, None] + rng.normal(size=(ROWS, 5, 8)), np.nan)
    expected = pytest.approx(scores(np.nanmean(tokens, 1), {"y": y}), abs=1e-4)
    np.savez(own := tmp_path / "own.npz", z=tokens, attention_mask=mask, y=y)
    np.savez(named := tmp_path / "named.npz", z=tokens, real=mask, y=y)
    assert scores(own, own) == expected
    flags = f"--embeddings={named}", f"--factors={named}", "--mask=real", "--json"
    assert json.loads(command("probe", *flags))["scores"] == expected
    expected = pytest.approx(scores(np.nanmean(tokens[:, 1:], 1), y), abs=1e-4)
    assert scores(tokens, y, mask=mask, drop_tokens=1) == expected
    with pytest.raises(jepa_readability.InputError, match="begin with padding"):
        scores(tokens[:, ::-1], y, mask=mask[:, ::-1], drop_tokens=1)


@pytest.mark.parametrize("mark", [-1, -100])
def test_unlabelled_rows_are_left_out(saved, capsys, mark):
    x, kind = saved[0], np.arange(ROWS) // 100
    assert scores(x, np.where(kind, 1, -1)) == {"factor": 1}
    assert "unlabelled" not in capsys.readouterr().err
    assert scores(x, np.where(np.arange(ROWS) % 3, kind, mark)) == {"factor": 1}
    assert "in 100 of 300 rows" in capsys.readouterr().err


def test_multi_hot_factors_in_bfloat16_beside_their_embeddings(saved, tmp_path):
    x = torch.tensor(saved[0])
    torch.save({"z": x, "labels": (hot := x[:, :2] > 4).bfloat16()}, file := tmp_path / "f.pt")
    found = scores(file, f"{file}:labels")
    assert found == pytest.approx(scores(x, {"labels": hot.float()}))
