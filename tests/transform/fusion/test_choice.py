"""What is fused depends on the kernels that a back end has, and not on a model's precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from bitfold import quantize, report
from bitfold.ops import fused
from bitfold.ops.backends import cuda
from bitfold.ops.backends.dispatch import cuda_kernel


class Hybrid(nn.Module):
    """A convnet's stem, and then a transformer's layer."""

    dtype: type

    @nn.compact
    def __call__(self, x):
        own = {"dtype": self.dtype, "param_dtype": self.dtype}
        x = nn.max_pool(nn.relu(nn.Conv(64, (3, 3), **own)(x)), (2, 2), (2, 2))
        x = nn.Conv(64, (3, 3), feature_group_count=64, **own)(x).reshape(len(x), -1, 64)
        x = x + nn.MultiHeadDotProductAttention(2, **own)(nn.LayerNorm(**own)(x))
        x = nn.RMSNorm(**own)(x)
        return x + nn.Dense(64, **own)(nn.gelu(nn.Dense(128, **own)(x)))


def hybrid(dtype):
    module, rng = Hybrid(dtype), np.random.default_rng(0)
    x = rng.normal(size=(2, 6, 6, 32)).astype(dtype)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    params = jax.tree.map(lambda p: (rng.normal(size=p.shape) / 8).astype(dtype), shapes)
    model = functools.partial(module.apply, params)
    return model, quantize(model, "int8", jax.eval_shape(lambda: x)), x


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_fused_as_float32_is(dtype):
    model, q, x = hybrid(dtype)
    assert report(q).fused == report(hybrid(jnp.float32)[1]).fused
    y, expected = q(x), np.float32(jax.jit(model)(x))
    assert y.dtype == dtype
    np.testing.assert_allclose(np.float32(y), expected, atol=0.05 * abs(expected).max())


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("NORMALIZE", {"layer norm", "RMS norm"}),
        ("DEPTHWISE", {"max pooling", "depthwise convolution + bias"}),
        ("ATTENTION", {"attention"}),
    ],
)
def test_a_kernel_for_one_op_turns_on_that_fusion_alone(op, names, monkeypatch):
    monkeypatch.setattr(fused.FUSED_MATMUL, "implementations", ())
    op = getattr(fused, op)
    monkeypatch.setattr(op, "implementations", (cuda_kernel(op.reference),))
    monkeypatch.setattr(cuda, "library", lambda: None)
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    assert set(dict(report(hybrid(jnp.bfloat16)[1]).fused)) == names


def test_cuda_fuses_a_norm_only_with_its_matmuls(monkeypatch):
    """The RMS norm has another reader too, so it stays XLA's."""
    monkeypatch.setattr(cuda, "library", lambda: None)
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    assert set(dict(report(hybrid(jnp.float32)[1]).fused)) == {
        "layer norm + matmul + bias",
        "layer norm + matmul + scale + bias",
        "matmul + bias + residual",
        "matmul + bias + tanh_gelu",
    }
