import numpy as np
import pytest

from experiments.paper_events import open_encoder, probe_events
from jepa_readability.showers.source import simulate
from tests.study.stored import HOME, TESTS


@pytest.mark.slow
def test_our_own_particles_give_our_own_images_and_two_equal_test_sets(tmp_path):
    ours = simulate(120)
    np.savez(tmp_path / "events.npz", **ours._asdict())
    events = probe_events(tmp_path / "events.npz", spots=1000, size=0)
    assert np.linalg.norm(events.images[:120] - ours.image) < 0.01 * np.linalg.norm(ours.image)
    np.testing.assert_array_equal(events.images[120:], ours.image[110:])
    for labels in events.labels:
        np.testing.assert_array_equal(labels[120:], labels[110:120])


def test_a_stored_encoder_opens_as_a_model_with_its_step():
    model, columns = open_encoder(str(TESTS / "format1" / HOME / "seed2"), seed=1)
    assert columns == {"setting": "ijepa_shared_default", "seed": 2, "step": 20}
    assert model.tokens(np.ones((2, 16, 16, 4))).shape == (2, 16, 8)
