import numpy as np
import pytest
from scipy import stats

from jepa_readability.report.summary import mann_whitney


@pytest.mark.parametrize("levels", [2, 4, 10**9])
def test_the_p_value_is_that_of_all_permutations_with_ties_or_without(levels):
    rng = np.random.default_rng(0)
    for sizes in ((4, 4), (3, 6), (5, 2), (5, 5)):
        a, b = (rng.integers(levels, size=n) + shift for shift, n in enumerate(sizes))
        every = stats.PermutationMethod(n_resamples=np.inf)
        assert mann_whitney(a, b)[0] == pytest.approx(stats.mannwhitneyu(a, b, method=every).pvalue)
