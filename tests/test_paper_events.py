import numpy as np
import pytest

from experiments.paper_events import probe_events
from jepa_readability.showers.source import simulate


@pytest.mark.slow
def test_our_own_particles_give_our_own_images_and_two_equal_test_sets(tmp_path):
    ours = simulate(120)
    np.savez(tmp_path / "events.npz", **ours._asdict())
    events = probe_events(tmp_path / "events.npz", spots=1000, size=0)
    assert np.linalg.norm(events.images[:120] - ours.image) < 0.01 * np.linalg.norm(ours.image)
    np.testing.assert_array_equal(events.images[120:], ours.image[110:])
    for labels in events.labels:
        np.testing.assert_array_equal(labels[120:], labels[110:120])
