import json

import jax
import pytest

from jepa_readability import InputError
from jepa_readability.study import run as running
from jepa_readability.study.sweep import make_sweep
from tests import tiny

HEADER = """
import dataclasses
import flax.linen as nn
from jepa_readability.models import Encoder
from jepa_readability.objectives import IJEPA, Masking, Objective, SimCLR

class CNN(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Conv(8, (4, 4), 4)(images).reshape(len(images), -1, 8)
"""
LOSS = """
    def __call__(self, batch, target):
        return self.encoder(batch[0]).mean()
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mine.py"


def prepare(file):
    config = {"settings": {"mine": {"objective": f"{file}:Mine"}}}
    return running.prepare(None, None, [1], config, tiny.CONFIG)[0]


@pytest.mark.parametrize(
    "source",
    [
        "class Mine(Objective):\n    encoder: CNN = CNN()",
        "class Mine(Objective):\n    encoder: CNN",
        "class Mine(Objective):\n    encoder: 'CNN'",
        "class Mine(Objective):\n    encoder: nn.Module = dataclasses.field(default_factory=CNN)",
        "class Mine(Objective):\n    encoder: Encoder = Encoder(depth=2)",
        "class Mine(SimCLR):\n    encoder = CNN()",
    ],
)
def test_a_declared_encoder_is_not_swapped_for_ours(file, source):
    file.write_text(HEADER + source + LOSS)
    with pytest.raises(InputError, match="declares an encoder of its own"):
        prepare(file)


def test_an_encoder_built_inside_is_refused_before_training(file):
    source = "class Mine(Objective):\n    encoder: nn.Module\n    @nn.compact"
    file.write_text(HEADER + source + LOSS.replace("self.encoder", "CNN()"))
    with pytest.raises(InputError, match=r"never calls self\.encoder"):
        prepare(file)


def test_declared_defaults_beat_ours_and_yield_to_flags(file):
    fields = "    predictor_width: int = 48\n    masking: Masking = Masking(targets=2)"
    file.write_text(f"{HEADER}class Mine(IJEPA):\n{fields}")

    def built(**flags):
        mine = make_sweep(overrides={"objective": f"{file}:Mine"} | flags).settings[0].objective
        return mine.predictor_width, mine.predictor_depth, mine.masking.targets

    assert built() == (48, 1, 2)
    assert built(**{"ijepa.predictor_width": 16, "masks.targets": 3}) == (16, 1, 3)


def test_the_folder_keeps_the_source_and_comments_don_t_count(file, tmp_path):
    source = f"{HEADER}class Mine(Objective):\n    encoder: Encoder{LOSS}"
    file.write_text(source)
    folder = running.register(tmp_path / "study", prepare(file), True)
    (folder.run("mine", 1).path / "checkpoints/1").mkdir(parents=True)
    stored = (folder.setting("mine") / "config.json").read_text()

    file.write_text(f'"""A docstring."""\n# A comment.\n{source}\n\n')
    running.register(folder.path, prepare(file), True)
    assert (folder.setting("mine") / "config.json").read_text() == stored
    copy = folder.setting("mine") / f"objective-{json.loads(stored)['objective_source']}.py"
    assert copy.read_text() == source

    file.write_text(source.replace("mean()", "sum()"))
    with pytest.raises(InputError, match=f"objective_source was .* kept as {copy}"):
        running.register(folder.path, prepare(file), True)


def test_a_batch_of_another_type_gets_a_note_that_the_audit_is_off(file, capsys):
    changed = "    def prepare(self, key, views):\n        return [views.first]"
    file.write_text(f"{HEADER}class Mine(Objective):\n    encoder: Encoder{LOSS}{changed}")
    setting = prepare(file).settings[0]
    state, (audit,) = jax.device_get(setting.trainer.init(1)), setting.callbacks()
    assert audit.measure(state) == audit.measure(state) == {}
    assert capsys.readouterr().err.count("The audit is off for mine") == 1
