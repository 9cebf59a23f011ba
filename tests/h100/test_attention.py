"""XLA compiles a call of cuDNN with no device, though it asks cuDNN for no plan."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import bitfold

from .programs import Compiled, array

pytestmark = pytest.mark.slow
BATCH, TOKENS, HEADS, WIDTH = 4, 1024, 4, 256


@pytest.fixture
def encoder(kernels, monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    layer = nn.MultiHeadDotProductAttention(HEADS, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)

    def encode(variables, x, seen):
        mask = None if seen is None else nn.make_attention_mask(seen, seen)
        return layer.apply(variables, x, mask=mask)

    def make(seen, tokens=TOKENS):
        x = array(BATCH, tokens, WIDTH)
        variables = layer.init(jax.random.key(0), jnp.zeros((1, 2, WIDTH), x.dtype))
        return bitfold.quantize(functools.partial(encode, variables), "int4", x, seen), x, seen

    return make


@pytest.mark.parametrize("seen", [None, array(BATCH, TOKENS, dtype=bool)], ids=["full", "padded"])
def test_a_linen_layer_attends_by_cudnn_and_holds_no_scores(encoder, gpus, seen):
    program = Compiled(lambda model, *x: model(*x), *encoder(seen), device=gpus[0])
    assert program.text.count('custom_call_target="__cudnn$fmha') == 1
    assert program.largest("bf16") < BATCH * HEADS * TOKENS**2
    assert program.largest("f32") < BATCH * TOKENS * WIDTH


def test_an_odd_length_with_a_mask_runs_and_is_differentiated(encoder, gpus):
    """JAX refuses that only in cuDNN's training mode, which a derivative must not reach."""
    model, x, seen = encoder(array(BATCH, 77, dtype=bool), 77)
    assert (
        "__cudnn$fmha" in Compiled(lambda model, *x: model(*x), model, x, seen, device=gpus[0]).text
    )
    gradient = jax.grad(lambda x, seen: model(x, seen).astype(jnp.float32).sum())
    assert jax.eval_shape(gradient, x, seen).shape == x.shape
