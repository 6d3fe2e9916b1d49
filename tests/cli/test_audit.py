import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jepa_readability.audit import audit, full_audit
from jepa_readability.audit.summaries import SelfTestError
from jepa_readability.cli.main import main

CANDIDATE, NOISE = np.random.default_rng(0).standard_normal((2, 60, 8), np.float32)
QUERY, CATEGORY = CANDIDATE + NOISE, np.arange(60) % 2


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {"query": QUERY, "candidate": CANDIDATE, "category": CATEGORY}
    np.savez("all.npz", **arrays)
    save_file(arrays, "all.safetensors")
    np.savez("renamed.npz", predicted=QUERY, target=CANDIDATE, aspect=CATEGORY)
    np.savez("half.npz", query=QUERY, target=CANDIDATE)
    np.savez("collapsed.npz", query=np.ones_like(QUERY), candidate=CANDIDATE)
    for name, array in arrays.items():
        np.save(name, array)
        save_file({"tensor": array}, f"{name}.safetensors")


def printed(capsys, words):
    main(["audit", *words.split()])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        "all.npz",
        "all.safetensors",
        "query.npy candidate.npy --category=category.npy",
        "query.npy --candidate=candidate.safetensors --category=all.npz",
        "--query=query.safetensors --candidate=renamed.npz:target --category=category.npy",
        "renamed.npz --query=predicted --candidate=target --category=aspect",
    ],
)
def test_every_layout_of_files_gives_the_librarys_result(capsys, words):
    found = json.loads(printed(capsys, f"{words} --json"))
    assert found == audit(QUERY, CANDIDATE, category=CATEGORY)


@pytest.mark.parametrize("words", ["query.npy", "half.npz --query=query"])
def test_one_matrix(capsys, words):
    assert printed(capsys, words).startswith("NO COLLAPSE FOUND")


def test_an_unused_array_is_pointed_out(capsys, warned):
    printed(capsys, "renamed.npz --query=predicted --candidate=target")
    assert "Not used from renamed.npz: aspect" in " ".join(warned)


def test_a_control_is_a_pair_or_one_matrix(capsys):
    paired = json.loads(printed(capsys, "collapsed.npz --control=all.npz --json"))["control"]
    assert paired["bits"] == audit(QUERY, CANDIDATE)["bits"]
    single = json.loads(printed(capsys, "all.npz --control=candidate.npy --json"))
    assert single["control"]["bits"] is None
    assert single["control"]["category_share"] == single["candidate"]["category_share"]


def test_a_collapse_fails_the_exit_status_only_on_request(capsys, tmp_path):
    assert printed(capsys, "collapsed.npz").startswith("COLLAPSED")
    assert printed(capsys, "all.npz --fail_on_collapse").startswith("INFORMATIVE")
    with pytest.raises(SystemExit) as caught:
        printed(capsys, "collapsed.npz --fail_on_collapse --json --html=out/page.html")
    assert caught.value.code == 3
    assert json.loads(capsys.readouterr().out)["verdict"] == "collapsed"
    assert "Collapsed." in (tmp_path / "out" / "page.html").read_text(encoding="utf-8")


def test_one_matrix_can_fail_on_collapse(capsys):
    assert json.loads(printed(capsys, "query.npy --fail_on_collapse --json"))["collapse"] == []
    np.save("zeros", np.zeros_like(QUERY))
    with pytest.raises(SystemExit) as caught:
        printed(capsys, "zeros.npy --fail_on_collapse --json")
    assert caught.value.code == 3
    assert json.loads(capsys.readouterr().out)["collapse"] == ["complete"]


def test_a_feature_map_with_a_mask(capsys):
    maps, mask = CANDIDATE.reshape(10, 8, 2, 3), np.arange(60).reshape(10, 2, 3) % 7 > 0
    np.save("maps", maps)
    np.save("mask", mask)
    found = json.loads(printed(capsys, "maps.npy --mask=mask.npy --channel_axis=1 --json"))
    assert (found["rows"], found["width"], found["categories"]) == (mask.sum(), 8, 6)


def test_names_cannot_steer_the_terminal(capsys):
    np.save("names", np.array(["\x1b[2Jone", "two\nlines"])[CATEGORY])
    text = printed(capsys, "all.npz --category=names.npy")
    assert r"\x1b[2Jone" in text
    assert r"two\nlines" in text


@pytest.mark.parametrize(
    "words, message",
    [
        ("", "Name the embeddings"),
        ("absent.npz", "no file absent.npz"),
        ("renamed.npz", "lacks query and candidate. It holds predicted, target, aspect"),
        ("half.npz", "lacks candidate. It holds query, target"),
        ("all.npz --label=topic", "neither a file nor a key of all.npz, which holds query"),
        ("query.npy --candidate=renamed.npz", "--candidate=renamed.npz:KEY"),
        ("query.npy candidate.npy --query=all.npz", "not both"),
        ("query.npy --reference=candidate.npy", "`reference` only shapes retrieval"),
        ("query.npy --control=all.npz --group=category.npy", "`group` only shapes retrieval"),
        ("query.npy --queries=20", "`queries` only shapes retrieval"),
        ("query.npy --channel_axis=2", "Choose from 1 to 1"),
        ("query.npy --html all.npz", "must name an .html file"),
    ],
)
def test_mistakes_get_one_line(capsys, words, message):
    with pytest.raises(SystemExit) as caught:
        printed(capsys, words)
    assert message in caught.value.code
    assert "\n" not in caught.value.code


def test_a_failed_self_test_stops_the_measurement(capsys, monkeypatch):
    def fail():
        raise SelfTestError("The self-test failed.")

    monkeypatch.setattr(full_audit, "self_test", fail)
    with pytest.raises(SystemExit, match="self-test failed"):
        printed(capsys, "all.npz")
    assert not capsys.readouterr().out
