import jax.numpy as jnp
import pytest

from bitfold.ops.backends.pages import CACHE_DTYPES, HeadNorms, Placement, page_shapes
from bitfold.ops.paged_attention import paged_attention

from .programs import Compiled, array

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize("tokens", [1, 2048])
def test_a_layer_is_one_call_that_updates_the_pool_in_place(kernels, gpus, tokens, dtype):
    def layer(pages, qkv, placement, positions, rotation, weights):
        options = {"scale": 0.1, "rotation": rotation, "norms": HeadNorms(*weights, 1e-6)}
        return paged_attention(*qkv, pages, placement, positions, **options)

    def floats(*shapes):
        return tuple(array(*shape, dtype=jnp.float32) for shape in shapes)

    qkv = floats(*[(tokens, heads, 128) for heads in (32, 8, 8)])
    placement = Placement(*(array(*s, dtype=jnp.int32) for s in [(16, 4096), (tokens,), (16,)]))
    others = placement.sequences, floats(*[(tokens, 64)] * 2), floats(*[(128,)] * 2)
    pages = page_shapes(4096, 8, 128, dtype)
    program = Compiled(layer, pages, qkv, placement, *others, device=gpus[0], donate_argnums=0)
    work = {"fusion", "copy", "custom-call", "while", "conditional"}
    assert [each for each in program.instructions.values() if each.opcode in work] == (
        program.launches("paged_attention")
    )
    assert len(program.launches()) == 1
    assert program.scratch < 2 * 4 * qkv[0].size + 2**21  # Rounded queries, and partial results.
