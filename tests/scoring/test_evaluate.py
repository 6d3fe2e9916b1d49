import gc
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

import jepa_readability as jr
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import patchify
from tests.study.stored import TESTS

IMAGES = np.random.default_rng(0).random((240, 8, 8), "f")
FACTORS = {"top": IMAGES[:, 0].mean(1), "bright": IMAGES.mean((1, 2)) > 0.5}
DATA = jr.Dataset(IMAGES, FACTORS)
EXPORTED = TESTS / "format1_encoder.safetensors"


def row_means(images):
    return images.mean(2)[..., 0]


def scores(rows, setting="trained"):
    return rows[rows.setting == setting].score.tolist()


@pytest.mark.parametrize("probe", ["ridge", "knn", KNeighborsRegressor(3)])
def test_evaluate_is_encode_and_then_score(probe):
    top = {"top": FACTORS["top"]}
    encoded = jr.evaluate(row_means, jr.Dataset(IMAGES, top), probe=probe)
    scored = jr.score({"trained": row_means(IMAGES[..., None])}, top, probe=probe)
    for setting in ("trained", "constant"):
        assert scores(encoded.table, setting) == scores(scored.table, setting)
    assert encoded.predictions.row[:40].tolist() == scored.predictions.row[:40].tolist()


def test_objects_score_as_their_files_and_names_do(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, **FACTORS)
    named = jr.probe(row_means, data=tmp_path / "a.npz", plant="pattern:0.3,1")
    result = jr.evaluate(row_means, DATA, plants=[jr.Pattern(1), jr.Pattern(0.3)])
    columns = ["setting", "target", "amplitude", "score", "low"]
    pd.testing.assert_frame_equal(result.table[columns], named[columns])
    assert (
        len(result.plot().axes) == 4
        and "planted factor" in str(result)
        and "top: " in result.finding
    )


def test_a_pytorch_dataset_and_module_print_nothing_and_write_nothing(
    tmp_path, monkeypatch, capsys, warned
):
    monkeypatch.chdir(tmp_path)
    dataset = torch.utils.data.TensorDataset(
        torch.tensor(IMAGES[:, None]), torch.tensor(FACTORS["top"])
    )
    result = jr.evaluate({"flat": torch.nn.Flatten(), "means": row_means}, dataset)
    assert result.table.setting.tolist() == ["flat", "flat_untrained", "means", "raw", "constant"]
    assert scores(result.table, "flat") == pytest.approx(scores(result.table, "raw"))
    assert result.compare()[["first", "second"]].to_numpy().tolist() == [["flat", "means"]]
    shown = capsys.readouterr()
    assert not (shown.out or "\n" in shown.err or warned or list(tmp_path.iterdir()))


def test_a_sample_of_the_images_is_announced(warned):
    jr.evaluate(row_means, DATA, max_rows=60)
    assert warned == ["Probing 60 of 240 images, chosen at random. `max_rows` changes that."]


def test_settings_that_differ_in_their_groups_get_their_own_intervals(tmp_path):
    split = np.array(["train", "train", "val", "test"]).repeat(60)
    label = (np.arange(240) // 10) % 2
    np.savez(
        file := tmp_path / "a.npz",
        images=IMAGES,
        y=label,
        patient=np.arange(240) // 10,
        split=split,
    )
    config = {"grid": {"data.group": ["patient", "none"]}, "measure.probes": "ridge"}
    rows = jr.run(tmp_path / "s", data=file, config=config, settings=["raw"], stages=["measure"])
    rows = rows[rows.metric == "balanced_accuracy"]
    for group, row in zip(("none", "patient"), rows.itertuples(), strict=True):
        alone = jr.evaluate("raw", jr.read(file, groups=group)).table
        assert row.low == alone[alone.metric == "balanced_accuracy"].low.iloc[0]
    assert rows.low.nunique() == 2


def test_a_users_probe_reads_any_encoder(tmp_path, command):
    forest = Path(__file__).parents[2] / "examples/forest_probe.py"
    np.savez(tmp_path / "a.npz", images=255 * IMAGES, **FACTORS)
    words = "probe", f"--data={tmp_path}/a.npz", f"--encoder={EXPORTED}"
    assert "Scores of the forest probe" in command(*words, f"--probe={forest}:Forest")

    class Spoiling(jr.probes.ImageProbe):
        def predict(self, features, factors, splits):
            features *= 0
            answers = {name: y[splits.test].copy() for name, y in factors.items()}
            factors["top"] *= 0
            return answers

    table = jr.evaluate(row_means, DATA, probe=Spoiling).table
    assert set(scores(table) + scores(table, "raw")) == {1} and set(table.probe) == {"Spoiling"}


def test_a_loaded_encoder_is_the_same_under_jit_and_has_a_gradient():
    encoder, images = jr.load_encoder(EXPORTED), 255 * IMAGES[:3]
    np.testing.assert_allclose(jax.jit(encoder)(images), encoder(images), atol=1e-5)
    direction = np.random.default_rng(1).normal(size=images.shape).astype("f")
    slope = jnp.vdot(jax.grad(lambda x: encoder(x)[..., 0].sum())(images), direction)
    change = (encoder(images + direction) - encoder(images - direction))[..., 0].sum() / 2
    assert slope == pytest.approx(change, rel=0.02)
    data = jr.Dataset(255 * IMAGES, FACTORS)
    assert jr.evaluate(encoder, data).table.equals(jr.evaluate(EXPORTED, data).table)


def test_a_bound_encoder_has_layers_and_a_twin():
    encoder = Encoder(2, 8, 2, 2)
    bound = encoder.bind(encoder.init(jax.random.key(5), IMAGES[:1, ..., None]))
    result = jr.evaluate(bound, DATA, layers="all", pooling="mean")
    places = result.collapse[["setting", "layer"]].to_numpy().tolist()
    assert places == [[x, n] for x in ("trained", "untrained") for n in (1, 2)] + [["raw", 0]]
    # It may come from the user's own loop, so it is tested on the held-out rows alone.
    split = np.where(np.isin(np.arange(240), DATA.splits.test), "test", "train")
    plain = jr.evaluate(
        lambda x: bound(x), jr.Dataset(IMAGES, FACTORS, split=split), pooling="mean"
    )
    deepest = scores(result.table[result.table.layer == 2])
    assert deepest == pytest.approx(scores(plain.table), abs=1e-3)


class Dot:
    def __init__(self, noise=4.0):
        self.noise = noise

    def sample(self, key):
        return {"x": jax.random.normal(key)}

    def render(self, key, factors):
        return factors["x"] + self.noise * jax.random.normal(key, (4, 4))


class Corner(jr.Plant):
    def render(self, key, image, value):
        return image.at[0, 0].add(self.amplitude * value)


def test_a_simulator_is_read_as_its_closed_form_says():
    assert scores(jr.evaluate("raw", Dot()).table, "raw") == pytest.approx([0.5], abs=0.05)


def test_a_world_gives_the_showers_that_its_keys_give():
    def patches(images):
        return patchify(images, 4)[..., ::8]

    world = jr.World(cells=16, face=5.0, axis_range=1.0)
    by_keys = jr.probe(
        patches, preset="quick", events=120, probe="ridge", overrides={"world.cells": 16}
    )
    assert jr.probe(patches, world=world, events=120, probe="ridge").equals(by_keys)
    assert scores(jr.evaluate(patches, world, max_rows=120).table) == scores(by_keys)


def test_a_study_of_a_dataset_is_that_of_its_file_and_lets_it_go(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, **FACTORS)
    study = {"settings": ["untrained"], "seeds": [1], "stages": ["measure"]}
    keys = {"patch": 2, "width": 8, "depth": 1, "heads": 2, "embed_gain": 0.0}
    data = jr.Dataset(IMAGES, FACTORS)
    ours = jr.run(tmp_path / "a", data=data, plant=jr.Bits(1), encoder=Encoder(**keys), **study)
    named = {"data": tmp_path / "a.npz", "plant": "bits:1", "overrides": {"encoder": keys}}
    assert jr.run(tmp_path / "b", **named, **study).equals(ours)
    assert jr.run(tmp_path / "a", **named, **study).equals(ours)
    store = weakref.ref(data.images)
    del data
    gc.collect()
    assert store() is None


def test_a_folder_refuses_an_object_that_has_changed(tmp_path):
    def run(simulator, plant):
        keys = {"measure.probes": "ridge", "probe.events": 120, "measure.references": ()}
        study = {"settings": ["raw"], "stages": ["measure"], "overrides": keys}
        return jr.run(tmp_path, data=simulator, plant=plant, **study)

    assert run(Dot(), Corner(1)).equals(run(Dot(), Corner(1.0)))
    with pytest.raises(jr.InputError, match=r"data\.behaviour was"):
        run(Dot(4.1), Corner(1))
    moved = type("Corner", (jr.Plant,), {"render": lambda _, key, x, value: x.at[1, 0].add(value)})
    with pytest.raises(jr.InputError, match=r"plant\.behaviour was"):
        run(Dot(), moved(1))


def test_a_study_takes_a_world_and_a_module_from_a_file(tmp_path):
    from examples.cnn import CNN

    study = {"settings": ["untrained"], "seeds": [1], "stages": ["train"]}
    jr.run(tmp_path, world=jr.World(cells=16, layers=2), encoder=CNN(), **study)
    config = pd.read_json(tmp_path / "settings/untrained/config.json", typ="series")
    assert (config["world.layers"], config["encoder.module"]) == (2, "cnn.py:CNN")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"encoders": 3}, "not int"),
        ({"encoders": [row_means]}, "not list"),
        ({"encoders": Encoder()}, "has no weights"),
        ({"encoders": {"raw": row_means}}, "name of a reference"),
        ({"data": 3}, "`data` can't be made a Dataset.*not int"),
        ({"data": [(x, i % 3 - 1) for i, x in enumerate(IMAGES)]}, "`Dataset`'s `missing=-1`"),
        ({"data": Dot}, "Give an instance"),
        ({"data": IMAGES}, "no labels"),
        ({"plants": 0.1}, r"such as Pattern\(0.1\), not float"),
        ({"plants": [jr.Pattern("a")]}, "must be a number"),
        ({"plants": [jr.Pattern(1), jr.Texture(2)]}, "of one kind"),
        ({"layers": 2}, "Change `layers`"),
        ({"layers": 1.5}, "whole number"),
        ({"image_size": 32}, "`image_size` is for a PyTorch module"),
        ({"probe": "linear", "pooling": "mean"}, "`pooling` has no effect"),
    ],
)
def test_a_mistake_in_evaluate_is_named(arguments, cause):
    with pytest.raises(jr.InputError, match=cause):
        jr.evaluate(**{"encoders": row_means, "data": DATA} | arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        *({name: 3} for name in ("workdir", "data", "world", "encoder", "plant", "config")),
        *({name: [3]} for name in ("overrides", "preset", "settings", "stop_at", "shard")),
        {"encoder": type("Local", (Encoder,), {})()},
    ],
)
def test_a_wrong_type_in_run_writes_nothing(tmp_path, arguments):
    with pytest.raises(jr.InputError):
        jr.run(**{"workdir": tmp_path / "study"} | arguments)
    assert not list(tmp_path.iterdir())
