import functools
import re

import numpy as np
import pytest

from bitfold.ops.sampling import Bans, pick

from ..ops.test_sampling import rows_for
from .programs import Compiled

pytestmark = pytest.mark.slow
LOGITS = np.zeros((16, 151_936), np.float32)


@pytest.fixture
def compile_pick(gpus):
    history, bans = np.zeros((16, 131_072), np.int32), Bans.of([1], [2], [[3, 4]])
    operands = LOGITS, rows_for(LOGITS), history, bans
    return lambda: Compiled(functools.partial(pick, top=20), *operands, device=gpus[0])


def test_plain_sampling_sorts_no_vocabulary_and_needs_little_scratch(plain, compile_pick):
    program = compile_pick()
    sorts = re.findall(r"= \(?\w+\[16,(\d+)\].*(?: sort\(|RadixSort)", program.text)
    assert sorts and max(map(int, sorts)) <= 20 * 256
    assert program.scratch < 5 * LOGITS.nbytes


def test_with_the_kernels_sampling_is_one_call(kernels, compile_pick):
    program = compile_pick()
    assert program.all_launches() == program.launches("sample") != []
    assert program.scratch < 1.1 * LOGITS.nbytes
