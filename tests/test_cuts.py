"""The best cut of some rows."""

import numpy as np
import pytest
from scipy.stats import entropy

from ppmix.data.cuts import best_cut, partition


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, np.uint8])
def test_a_cut_gains_by_kittler_and_illingworths_criterion_in_any_dtype(dtype, rng):
    z = np.arange(300) < 100
    x = np.round(rng.normal(np.where(z, 200, 60), 10))
    weight = rng.integers(1, 4, len(x))
    cut = best_cut(x[:, None].astype(dtype), weight.astype(float), np.zeros(1))
    np.testing.assert_array_equal(cut.side, z)
    x, z = x.repeat(weight), z.repeat(weight)
    shares = np.array([z.mean(), 1 - z.mean()])
    gain = np.log(x.std()) - shares @ np.log([x[z].std(), x[~z].std()]) - entropy(shares)
    assert cut.gain == pytest.approx(len(x) * gain, rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_missing_cells_make_no_parts(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1200, 2)) + np.outer(np.arange(1200) % 3, [6, 0])
    x[rng.random(1200) < 0.7, 1] = np.nan
    assert partition(x, np.ones(1200), np.zeros(2)).max() == 2
