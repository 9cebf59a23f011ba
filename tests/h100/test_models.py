import functools

import jax
import pytest

import bitfold
from bitfold import models
from bitfold.models.generation import programs
from bitfold.models.generation.engine import Engine

from .programs import HADAMARD, Compiled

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
        """Compiles the engine's prefill or decoding, with each of the `formats` in turn."""
        lm = models.load(checkpoint(family, **FAMILIES[family]))

        def pack(params):
            names = [name for name, w in params.items() if w.ndim > 1 and min(w.shape[-2:]) > 8]
            return params | {
                name: bitfold.pack(params[name], formats[i % len(formats)], params[name].ndim - 2)
                for i, name in enumerate(names)
            }

        lm = type(lm)(lm.config, jax.eval_shape(pack, lm.params), lm.tokenizer)
        arguments = Engine(lm, 1, 512, top=0).idle_arguments(tokens)
        run = functools.partial(programs.step, lm.config)
        return Compiled(run, lm.params, *arguments, device=gpus[0], donate_argnums=1)

    return compile_step


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_unpacks_no_matrix_and_copies_no_cache(either, step, family):
    """Unpacked, a `WIDTH` x `WIDTH` projection has `2 * WIDTH**2` bytes in bfloat16.

    The plain path fuses a row's terms into their sum if the matrix is larger, as test_ops.py shows.
    Up to this size XLA writes them out, one matrix at a time: a float32 for every four weights.
    """
    program = step(family, ["trellis4/row/rotated", "int4"], 1)
    terms, activations = WIDTH**2, 12 * 4 * 2 * WIDTH  # A dozen float32 rows of the MLP.
    assert program.scratch < (terms + activations if either == "plain" else 0.8 * WIDTH**2)
    assert program.largest_copy() < 64 * 2 * 128  # The keys of the smallest cache, Gemma's window.


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_multiplies_in_bfloat16(either, step, family):
    program = step(family, ["trellis4/row/rotated", "int4"], 32)
    # The router of four experts stays in float, and has as many numbers as a rotation.
    assert program.products(without=HADAMARD) == {"bf16"}
    assert program.largest("f32") < WIDTH**2


@pytest.mark.parametrize(
    "formats", [["int4/g128/rotated"], ["trellis4/row/rotated", "trellis5/rotated", "int6/rotated"]]
)
def test_a_rotated_llama_decodes_in_four_launches_a_layer(kernels, step, formats):
    program = step("llama", formats, 1)
    assert len(program.launches()) == 4 * LAYERS + 1  # And one for the head.
    assert not program.converts_after_launches()
