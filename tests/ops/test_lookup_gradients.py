import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import layers, lookup, vq

REPEATS = 4096  # Added one at a time, ones stop counting at 256 in bfloat16 and 2,048 in float16.


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("read", [lookup, layers.embed, lambda table, ids: vq.decode(ids, table)])
def test_the_gradients_of_a_repeated_id_are_summed_in_float32(read, dtype):
    table, ids = jnp.ones((3, 2), dtype), np.ones(REPEATS, np.int32)
    gradient = jax.jit(jax.grad(lambda table: read(table, ids).sum(dtype=jnp.float32)))(table)
    assert gradient.dtype == dtype
    np.testing.assert_array_equal(gradient[:, 0].astype(np.float32), [0, REPEATS, 0])


def test_a_half_precision_table_is_not_copied_to_float32():
    table = jax.ShapeDtypeStruct((4096, 64), jnp.bfloat16)
    compiled = jax.jit(lookup).lower(table, np.arange(8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size
