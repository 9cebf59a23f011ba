"""Sampling runs as its plain definition on a GPU."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import SingleDeviceSharding

from bitfold.ops.sampling import Bans, pick

from ..ops.test_sampling import rows_for

pytestmark = pytest.mark.slow


def test_sampling_sorts_no_vocabulary_and_needs_little_scratch(gpus, plain):
    logits = np.zeros((16, 151_936), np.float32)
    operands = (
        logits,
        rows_for(logits),
        np.zeros((16, 131_072), np.int32),
        Bans.of([1], [2], [[3, 4]]),
    )
    device = SingleDeviceSharding(gpus[0])
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), operands
    )
    program = jax.jit(pick, static_argnums=4).lower(*abstract, 20).compile()
    sorts = re.findall(r"= \(?\w+\[16,(\d+)\].*(?: sort\(|RadixSort)", program.as_text())
    assert sorts and max(map(int, sorts)) <= 20 * 256
    assert program.memory_analysis().temp_size_in_bytes < 5 * logits.nbytes
