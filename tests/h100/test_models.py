import functools

import jax
import jax.numpy as jnp
import pytest

import bitfold
from bitfold import models
from bitfold.models import network
from bitfold.models.generation.programs import cache_dtypes

from .programs import Compiled, array

pytestmark = pytest.mark.slow
WIDTH, LAYERS = 1024, 2
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": SHAPE,
    "gemma3_text": SHAPE | {"head_dim": 128, "sliding_window": 64},
    "mixtral": SHAPE | EXPERTS,
    "gpt2": {"n_embd": WIDTH, "n_positions": 512},
}


@pytest.fixture
def step(gpus, checkpoint):
    def compile_step(family, formats, tokens):
        """Packs the matrices, in turn, to each of the `formats`."""
        lm = models.load(checkpoint(family, **FAMILIES[family]))

        def pack(params):
            names = [name for name, w in params.items() if w.ndim > 1 and min(w.shape[-2:]) > 8]
            return params | {
                name: bitfold.pack(params[name], formats[i % len(formats)], params[name].ndim - 2)
                for i, name in enumerate(names)
            }

        lm = type(lm)(lm.config, jax.eval_shape(pack, lm.params), lm.tokenizer)
        dtypes = cache_dtypes(lm, None)
        cache = [lm.config.initial_state(i, 512, dtype) for i, dtype in enumerate(dtypes)]

        def run(params, ids, start, cache):
            hidden, cache = network.hidden_states(lm.config, params, ids, start, cache)
            return network.logits(lm.config, params, hidden[:, -1]), cache

        integers = functools.partial(array, dtype=jnp.int32)
        operands = lm.params, integers(1, tokens), integers(1), cache
        return Compiled(run, *operands, device=gpus[0], donate_argnums=3)

    return compile_step


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_unpacks_no_matrix_and_copies_no_cache(either, step, family):
    # For the smallest matrices, XLA prefers to write out a sum's terms: a byte for each weight.
    assert step(family, ["trellis4/row/rotated", "int4"], 1).scratch < 1.2 * WIDTH**2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_is_read_in_bfloat16(either, step, family):
    program = step(family, ["trellis4/row/rotated", "int4"], 32)
    assert program.products(least=8 * WIDTH) == {"bf16"}  # Routers and rotations are smaller.
    assert program.largest("f32") < WIDTH**2


@pytest.mark.parametrize(
    "formats", [["int4/g128/rotated"], ["trellis4/row/rotated", "trellis5/rotated", "int6/rotated"]]
)
def test_a_rotated_llama_decodes_in_four_launches_a_layer(kernels, step, formats):
    program = step("llama", formats, 1)
    assert len(program.launches()) == 4 * LAYERS + 1  # And one for the head.
    assert not program.converts_after_launches()
