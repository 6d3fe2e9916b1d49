import tracemalloc

import numpy as np
import pytest

from jepa_readability import InputError
from jepa_readability.audit import audit
from jepa_readability.audit.glance import glance

RNG = np.random.default_rng(0)
TOKENS, NOISE = RNG.standard_normal((2, 20, 18, 8), np.float32)
QUERY = TOKENS + NOISE
MASK = np.arange(18) < RNG.integers(12, 17, (20, 1))


@pytest.mark.parametrize(
    "positions, axis, given",
    [
        ((3, 6), 1, 1),
        ((3, 6), -1, 3),
        ((2, 3, 3), 1, None),
        ((2, 3, 3), -1, None),
        ((2, 3, 3), 2, 2),
        ((18,), 1, 1),
    ],
)
def test_a_feature_map_is_its_positions_as_tokens(positions, axis, given):
    maps = [np.moveaxis(x.reshape(20, *positions, 8), -1, axis).copy() for x in (QUERY, TOKENS)]
    label = RNG.integers(2, size=(20, 18))
    found = audit(*maps, label=label.reshape(20, *positions), channel_axis=given)
    assert found == audit(QUERY, TOKENS, label=label)
    assert glance(*maps, channel_axis=given) == glance(QUERY, TOKENS)


@pytest.mark.parametrize("shape", [(20, 8, 3, 3), (20, 3, 3, 8)])
def test_a_square_map_shows_its_channels_and_says_so(shape, capsys):
    result = audit(RNG.standard_normal(shape))
    assert (result["width"], result["categories"]) == (8, 9)
    assert "read as 8 channels" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(20, 4, 4, 4), (20, 8, 3, 6), (20, 2, 8, 3, 3)])
def test_an_ambiguous_map_is_refused(shape):
    with pytest.raises(InputError, match="`channel_axis=1`"):
        audit(np.ones(shape))


@pytest.mark.parametrize("padding", [0, np.nan])
def test_a_mask_drops_the_padding_from_every_array(padding):
    query, tokens = (np.where(MASK[..., None], x, np.float32(padding)) for x in (QUERY, TOKENS))
    instance, token = np.nonzero(MASK)
    hot = RNG.random((20, 3)) < 0.5
    flat = {"category": token, "instance": instance}
    found = audit(query, tokens, mask=MASK * 1, label=hot, control=(tokens, query))
    rows = (QUERY[MASK], TOKENS[MASK])
    assert found == audit(*rows, label=hot[instance], control=rows[::-1], **flat)
    assert glance(query, tokens, mask=MASK) == glance(*rows, **flat)


def test_a_mask_that_looks_inverted_is_pointed_out(capsys):
    audit(TOKENS, mask=~MASK)
    assert "invert it" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"mask": MASK.T}, r"need \(20, 18\)"),
        ({"mask": MASK * -1e9}, "other values than 0 and 1"),
        ({"mask": MASK * 0}, "under 2 rows"),
        ({"query": TOKENS * MASK[..., None]}, "give a `mask`"),
        ({"label": np.full((20, 3), 2)}, "multi-hot"),
        ({"label": np.ones((19, 3))}, "Give one per row"),
        ({"channel_axis": 0}, "Choose from 1 to 2"),
    ],
)
def test_mistakes_name_their_remedy(arguments, message):
    with pytest.raises(InputError, match=message):
        audit(**{"query": TOKENS} | arguments)


@pytest.mark.parametrize("masked", [False, True])
def test_a_mapped_matrix_is_never_copied(tmp_path, masked):
    shape = (2000, 128, 6, 6) if masked else (72_000, 128)
    np.save(tmp_path / "rows", RNG.standard_normal(shape, np.float32))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    mask = RNG.random((2000, 6, 6)) < 0.9 if masked else None
    names = {"category": np.zeros(len(rows)), "instance": np.arange(len(rows))}
    audit(TOKENS)  # Imports and the self-test are no part of the measurement.
    tracemalloc.start()
    result = audit(rows, mask=mask, **names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["collapse"] == []
    assert peak < rows.nbytes / 2
