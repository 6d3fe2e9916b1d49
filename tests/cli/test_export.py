import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jepa_readability as jr
from tests.study.stored import HOME

RUN = Path(__file__).parents[1] / "format1" / HOME / "seed1"
IMAGES = np.random.default_rng(0).random((2, 16, 16, 4))


@pytest.fixture
def file(tmp_path, command):
    command("export", RUN, f"--out={tmp_path}/a.safetensors")
    return tmp_path / "a.safetensors"


def test_the_file_is_the_run_s_encoder(file, command):
    np.testing.assert_array_equal(jr.load_encoder(file)(IMAGES), jr.load_encoder(RUN)(IMAGES))
    words = "--events=240", "--spots=30", "--config.probe.noise=0", "--json"
    ours, theirs = (json.loads(command("probe", f"--encoder={x}", *words)) for x in (file, RUN))
    assert ours == theirs


def test_it_holds_one_copy_at_one_step(file, refusal):
    assert "only the ema copy" in refusal("probe", f"--encoder={file}", "--copy=online")
    assert "only step 20" in refusal("probe", f"--encoder={file}", "--checkpoint=10")
    online = jr.export_encoder(RUN, file.with_stem("b"), copy="online")
    assert not np.array_equal(jr.load_encoder(online)(IMAGES), jr.load_encoder(file)(IMAGES))
    assert "exists" in refusal("export", RUN, f"--out={file}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:-9], "cut off or damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (
            lambda content: content.replace(b'encoder.heads\\": 2', b'encoder.heads\\": 1'),
            "checksum",
        ),
        (lambda _: safetensors.numpy.save({"weight": np.ones(3)}), "not written by `export`"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(file, refusal, change, cause):
    file.write_bytes(change(file.read_bytes()))
    assert cause in refusal("probe", f"--encoder={file}")


def test_probe_saves_what_audit_reads(tmp_path, command, refusal):
    images = np.random.default_rng(0).random((120, 4, 4))
    np.savez(tmp_path / "x.npz", images=images, label=np.arange(120) % 2, corner=images[:, 0, 0])
    data, file = tmp_path / "x.npz", tmp_path / "x.safetensors"
    jr.probe(lambda x: x.reshape(len(x), -1), data=data, save=file)
    saved = safetensors.numpy.load_file(file)
    np.testing.assert_allclose(saved["embeddings"][:, 0], saved["corner"], rtol=1e-6)
    assert "kNN" in command("audit", str(file))
    assert "doesn't exist" in refusal(
        "probe", f"--data={data}", "--encoder=untrained", f"--save={file}"
    )
