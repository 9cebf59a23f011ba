import numpy as np
import pytest

from bitfold.ptq.gram import Gram


def summed(x):
    gram = Gram(x.shape[1])
    for part in np.split(x, [5]):
        gram.add(part / 2, np.full(len(part), 4, np.float32))
    return gram.total()


@pytest.mark.parametrize("rows", [5, 1100])
def test_each_entry_is_as_precise_as_its_own_channels_allow(path, rows):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(rows, 403)) * np.logspace(-12, 12, 403)).astype(np.float32)
    x[:, 7] = 0
    exact, sums = x.T.astype("f8") @ x.astype("f8"), summed(x)
    sizes = np.sqrt(np.diag(exact))
    noise = (2 / 12 / rows) ** 0.5 * 3.2 / 127  # A run of rows reaches about 3.2 deviations.
    assert (abs(sums - exact) <= 6 * noise * np.outer(sizes, sizes)).all()
    np.testing.assert_array_equal(sums, sums.T)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows(path, value):
    x = np.ones((70, 300), np.float32)
    x[9, 200] = value
    with np.errstate(all="ignore"):
        assert not np.isfinite(summed(x)[200]).any()
