"""Encoders whose truth is known get the right sentence, and the right thresholds."""

import numpy as np
import pytest

import jepa_readability as jr
from jepa_readability.encoders.model import Model
from jepa_readability.probes.by_position import encode, weighted_tokens
from jepa_readability.probes.ridge import Ridge

NOISE = np.random.default_rng(0).normal(size=(600, 12, 12, 1))
STRIPES = jr.Pattern.stripes(NOISE.shape[1:])


def flat(x):
    return x.reshape(len(x), -1)


def magnitudes(x):
    return flat(np.abs(np.fft.rfft2(x, axes=(1, 2))))


def notched(x):
    return flat(x - STRIPES * (x * STRIPES).mean((1, 2, 3), keepdims=True))


def tokens(x):
    return x.reshape(len(x), -1, 1)


@pytest.mark.parametrize(
    ("encoder", "count", "sentence"),
    [
        (flat, 60, "the planted value is kept."),
        (flat, 600, "the planted value is kept."),
        (magnitudes, 600, "the plant's strength is kept, but the network has lost its sign."),
        (
            magnitudes,
            60,
            "the plant's strength is kept, and its sign is undecided. About 170 images",
        ),
        (tokens, 600, "the tokens keep the planted value, but pooling drops it."),
        (notched, 60, "the network has lost the plant."),
    ],
)
def test_the_sentence(encoder, count, sentence):
    finding = jr.evaluate(encoder, NOISE[:count], plants="pattern:0.5").finding
    assert finding.startswith(f"At amplitude 0.5: In layer 1, {sentence}")


def test_pairs_come_near_the_closed_form_on_rows_that_are_too_few_for_ridge():
    class Plain(Ridge):
        pass

    s = 144 * 0.2**2 / 3
    paired, plain = (
        jr.evaluate("raw", NOISE[:120], plants="pattern:0.2", probe=probe).table.score[0]
        for probe in ("ridge", Plain())
    )
    assert paired == pytest.approx(s / (1 + s), abs=0.1) and plain < paired - 0.1


def test_a_signal_that_more_rows_would_show_is_not_called_lost():
    """Each column is mostly noise that the pair doesn't share. Unlimited rows give R² = 0.15."""
    rng = np.random.default_rng(1)

    def noisy(x):
        value = (x * STRIPES).mean((1, 2, 3))[:, None]
        return np.sqrt(3 * 0.15 / 0.85 / 60) * value / 10 + rng.normal(size=(len(x), 60))

    result = jr.evaluate(noisy, NOISE[:200], plants="pattern:10")
    assert "undecided" in result.finding and result.table.bound[0] > 0.15


@pytest.mark.parametrize("encoder", [flat, lambda x: x])
def test_a_texture_is_read_from_the_spectrum(encoder):
    table = jr.evaluate(encoder, NOISE, plants="texture:2").table.query("setting == 'trained'")
    assert table.score.max() > 0.7 and not table.target.str.contains("strength").any()


def test_weights_by_position_find_a_wave_in_tokens_whose_mean_is_blind():
    rng = np.random.default_rng(0)
    wave = np.outer(np.cos(np.arange(144) * np.pi / 3), rng.normal(size=64))
    clean, value = rng.normal(size=(200, 144, 64)), rng.uniform(-1, 1, 200)
    model = Model.of(lambda x: x)
    reader = weighted_tokens(model, None, clean[:8] + wave, clean[:8] - wave)
    (layer,) = encode(
        model, clean + value[:, None, None] * wave, None, "mean", {"weighted": reader}
    )
    found = {k: np.abs(np.corrcoef(value, x.T)[0, 1:]).max() for k, x in layer.features.items()}
    assert found["weighted"] > 0.95 and found["mean"] < 0.3


def test_a_sweep_finds_the_closed_form_of_a_filter():
    """Behind noise of its own, a filter with gain g needs the amplitude √(g² + 1) / (g √pixels)."""
    gains = {1: 4.0, 2: 0.5, 4: 0.0}

    def filtered(x):
        waves = (jr.Pattern.stripes(x.shape[1:], n) for n in gains)
        outputs = [g * (x * w).mean((1, 2, 3)) for g, w in zip(gains.values(), waves, strict=True)]
        # Differences along the stripes are blind to them, and are noise of the same variance.
        noise = (x[:, 0, 1:4, 0] - x[:, 1, :3, 0]) / np.sqrt(2 * 144)
        return np.column_stack(outputs) + noise

    result = jr.evaluate(filtered, NOISE, plants="sweep")
    own, raw = (
        result.table.query(f"setting == '{x}'").set_index("frequency") for x in ("trained", "raw")
    )
    for frequency, gain in list(gains.items())[:2]:
        assert own.low[frequency] < np.hypot(gain, 1) / gain / 12 < own.high[frequency]
    assert np.isnan(own.score[4]) and "none at 4 across" in result.finding
    assert raw.score.tolist() == pytest.approx([1 / 12] * 3, rel=0.15)
    assert (own.high / own.low).max() < 1.5
    (ax,) = result.plot().axes
    assert [x.get_text() for x in ax.get_xticklabels()] == ["1", "2", "4"] and ax.get_ylim()[0] < 2


def test_an_encoder_s_own_noise_counts_once():
    """The images give a variance of 1 / 144, and the mean of two noisy columns twice that."""
    rng = np.random.default_rng(1)
    wave = jr.Pattern.stripes(NOISE.shape[1:], 2)

    def noisy(x):
        return (x * wave).mean((1, 2, 3))[:, None] + rng.normal(size=(len(x), 2)) / 6

    table = jr.evaluate(noisy, rng.normal(size=(3000, 12, 12, 1)), plants="sweep", max_rows=12_000)
    found = table.table.query("setting == 'trained' and frequency == 2").iloc[0]
    assert found.score == pytest.approx(np.sqrt(3) / 12, rel=0.1)


def test_a_threshold_under_the_faintest_amplitude_is_only_a_bound():
    result = jr.evaluate("raw", NOISE * (np.arange(12) > 1)[:, None, None], plants="sweep")
    assert "raw shows have amplitude ≤ 0.0001" in result.finding and result.table.low.isna().all()


@pytest.mark.parametrize("plants", ["sweep", "pattern:0.5"])
def test_an_encoder_that_scales_only_whole_levels_is_refused(plants):
    levels = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
    with pytest.raises(jr.InputError, match="treats the two types differently"):
        jr.evaluate(lambda x: flat(x / 255 if x.dtype == np.uint8 else x), levels, plants=plants)
    assert jr.evaluate(lambda x: flat(x / 255), levels, plants=plants).finding
