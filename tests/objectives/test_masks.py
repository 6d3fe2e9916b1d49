import functools

import jax
import numpy as np
import pytest

from jepa_readability.objectives.masks import Masking, bucket_lengths, sample_masks


@functools.cache
def batches(sampler):
    draw = jax.jit(sample_masks, static_argnums=(1, 2, 3))
    drawn = (jax.device_get(draw(jax.random.key(i), 128, Masking(sampler), 16)) for i in range(150))
    return [m.truncate(m.context_length[0], m.target_length[0]) for m in drawn]


def coverage(sampler, part):
    index = np.concatenate([getattr(m, part) for m in batches(sampler)], axis=None)
    return np.bincount(index, minlength=256).reshape(16, 16)


@pytest.mark.parametrize("sampler", ["original", "unbiased"])
def test_targets_are_rectangles_that_the_context_avoids(sampler):
    for masks in batches(sampler)[:20]:
        for context, targets in zip(masks.context[:8], masks.targets, strict=False):
            assert len(set(context)) == len(context) > 10
            assert not set(context) & set(targets.ravel())
            for rows, columns in zip(*np.divmod(targets, 16), strict=True):
                area = (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
                assert area == len(set(zip(rows, columns, strict=True))) == len(rows)


def test_the_original_sampler_keeps_its_quirks():
    sizes = [m.targets.shape[-1] for m in batches("original")]
    assert (min(sizes), max(sizes)) == (35, 54)
    # Lengths scatter by 12, so two means of 150 differ by about 1.4.
    assert np.mean([m.context.shape[1] for m in batches("original")]) == pytest.approx(68, abs=4)
    for part in ("context", "targets"):
        assert (
            not coverage("original", part)[15].any() and not coverage("original", part)[:, 15].any()
        )
    context = coverage("original", "context")
    assert context[:8].sum() > 3 * context[8:].sum()


@pytest.mark.parametrize("part", ["context", "targets"])
def test_the_unbiased_sampler_favours_no_side(part):
    counts = coverage("unbiased", part)
    assert counts.min() > 0
    assert counts[:8].sum() / counts.sum() == pytest.approx(0.5, abs=0.01)
    assert counts[:, :8].sum() / counts.sum() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("sampler", ["original", "unbiased"])
def test_buckets_hold_every_batch_with_little_padding(sampler):
    options = np.array(bucket_lengths(Masking(sampler), 16, 128))
    lengths = np.array([(m.context_length[0], m.target_length[0]) for m in batches(sampler)])
    fits = (lengths[:, None] <= options).all(-1)
    assert fits[:, -1].all() and options[fits.argmax(1)].sum() < 1.3 * lengths.sum()


def test_a_small_grid_gets_a_bucket_for_targets_that_do_not_overlap_and_a_tiny_one_none():
    masking = Masking("unbiased", 2, (0.15, 0.15), (1.0, 1.0), (1.0, 1.0), context_min=4)
    # Two targets of 2 × 2 tokens, apart in some image of the batch, or on each other in all.
    assert bucket_lengths(masking, 6, 16) == ((36 - 8, 4), (36 - 4, 4))
    assert len(bucket_lengths(masking, 4, 16)) == 1
