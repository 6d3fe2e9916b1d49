import pytest

from experiments.kill_and_resume import trial


@pytest.mark.slow
def test_a_killed_sweep_resumes_bit_for_bit(tmp_path):
    counts, different = trial(tmp_path, kills=3, seed=0)
    assert counts["kills while training"] and counts["items compared per sweep"] > 20
    assert not different
