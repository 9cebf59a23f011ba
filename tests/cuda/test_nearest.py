import numpy as np
import pytest

from bitfold.ops.backends import cuda_nearest
from bitfold.ops.nearest import search

from ..ops import test_nearest as shared_search
from ..ops.test_matmul import normal


@pytest.fixture(autouse=True)
def kernel_for_any_size(monkeypatch):
    monkeypatch.setattr(cuda_nearest, "pays", lambda x, codes: True)


test_search = shared_search.test_kernels_compute_the_definition
test_search_screen = shared_search.test_the_screen_never_loses_the_nearest_code
test_search_ties = shared_search.test_ties_go_to_the_lowest_id
test_search_cancellation = shared_search.test_distances_do_not_cancel
test_search_not_finite = shared_search.test_what_is_not_finite_spoils_no_other_row


@pytest.mark.parametrize(
    ("rows", "codes", "depth", "limits"), [(300, 130, 40, 1), (33, 65, 1024, 132)]
)
def test_a_search_of_any_size(against_definition, emulator, rows, codes, depth, limits):
    if emulator:
        emulator.emulate_limits(limits, 99 << 10)
    found, expected = against_definition(lambda: search(normal(rows, depth), normal(codes, depth)))
    np.testing.assert_array_equal(found[0], expected[0])


def test_long_codes_warn(path):
    with pytest.warns(UserWarning, match="over 1024 numbers"):
        search(normal(2, 1025), normal(3, 1025))
