import pytest

from bitfold.ops.nearest import search

from .programs import Compiled, array

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("rows", "codes", "depth", "launches"),
    [(262144, 8192, 128, 1), (16, 2**20, 128, 0), (4096, 256, 8, 0)],
)
def test_the_kernel_takes_only_a_large_search(gpus, kernels, rows, codes, depth, launches):
    operands = array(rows, depth, dtype="float32"), array(codes, depth, dtype="float32")
    assert len(Compiled(search, *operands, device=gpus[0]).launches()) == launches


@pytest.mark.parametrize(("codes", "depth"), [(8192, 128), (1024, 4), (512, 2048)])
def test_plain_jax_writes_no_terms(gpus, plain, codes, depth):
    operands = array(65536, depth, dtype="float32"), array(codes, depth, dtype="float32")
    assert Compiled(search, *operands, device=gpus[0]).scratch < 80e6
