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
    assert not program.control_flow() and len(program.all_launches()) < 80
