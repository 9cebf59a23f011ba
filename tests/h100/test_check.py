import numpy as np
import pytest

from bitfold.ops import cuda_check
from bitfold.ops.backends import cuda

from .programs import Compiled

pytestmark = pytest.mark.slow


def test_the_check_on_first_use_is_a_small_program_of_every_kernel(gpus, kernels):
    cases = cuda_check._cases(np.random.default_rng(0)).values()

    def run(operands):
        return [case.run(*own) for case, own in zip(cases, operands, strict=True)]

    program = Compiled(run, [case.operands for case in cases], device=gpus[0])
    assert [op for op in cuda.OPS if not program.launches(op)] == ["nearest"]
    by_tile = [len(each.arrays) > 1 for each in program.launches("matmul")]  # It has scratch.
    assert any(by_tile) and not all(by_tile)
    assert {each.arrays[0][0] for each in program.launches("unpack")} == {"s8", "bf16"}
    assert not program.control_flow() and len(program.all_launches()) < 80
