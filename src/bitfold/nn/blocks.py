"""A projection, self-attention, and the wrapper for video networks."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from bitfold import layers
from bitfold._compat.nnx import values
from bitfold.errors import InputError
from bitfold.ops.attention import check_dropout_rate
from bitfold.sharding.annotations import Annotation, constrain, hashable

_GLOROT, _LECUN = nnx.initializers.glorot_uniform(), nnx.initializers.lecun_normal()


class Projection(nnx.Module):
    """`layers.project`, with its kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        kernel_init: nnx.Initializer = _GLOROT,
        kernel_sharding: Annotation = None,
        sharding: Annotation = None,
        rngs: nnx.Rngs,
    ) -> None:
        kernel = kernel_init(rngs.params(), (in_features, out_features), jnp.float32)
        self.kernel = nnx.Param(constrain(kernel, kernel_sharding))
        self.sharding = hashable(sharding)

    def __call__(self, x: jax.Array) -> jax.Array:
        return layers.project(x, values(self.kernel), self.sharding)


class SelfAttention(nnx.Module):
    """`layers.self_attention`, with its weights. `eval()` turns dropout off."""

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        qkv_features: int | None = None,
        use_bias: bool = True,
        causal: bool = False,
        dropout_rate: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        kernel_sharding: Annotation = None,
        rngs: nnx.Rngs,
    ) -> None:
        width = features if qkv_features is None else qkv_features
        if heads < 1 or width % heads:
            raise InputError(f"heads is {heads}. Give a divisor of qkv_features, which is {width}.")
        check_dropout_rate(dropout_rate)

        def start(init: nnx.Initializer, *lead: int) -> jax.Array:
            # Initialized as a matrix, so that fan-in and fan-out are right.
            return init(rngs.params(), (*lead, width), jnp.float32).reshape(*lead, heads, -1)

        kernels = (constrain(start(kernel_init, features), kernel_sharding) for _ in "qkv")
        self.kernels = nnx.data([nnx.Param(kernel) for kernel in kernels])
        self.biases = nnx.data([nnx.Param(start(bias_init)) for _ in "qkv"] if use_bias else None)
        self.causal, self.dropout_rate, self.deterministic = causal, dropout_rate, False
        self.dtype, self.precision = dtype, precision

    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, *, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        return layers.self_attention(
            x,
            values(self.kernels),
            values(self.biases),
            mask,
            causal=self.causal,
            dropout_rate=0.0 if self.deterministic else self.dropout_rate,
            dropout_key=dropout_key,
            dtype=self.dtype,
            precision=self.precision,
        )


class OverFrames(nnx.Module):
    """`layers.over_frames` around a module that is called as `network(rows, shift)`."""

    def __init__(
        self, network: Any, *, fraction: float = 0.125, round_to_bf16: bool = False
    ) -> None:
        self.network, self.fraction, self.round_to_bf16 = network, fraction, round_to_bf16

    def __call__(self, x: jax.Array, frames: int | None = None) -> jax.Array:
        return layers.over_frames(
            self.network, x, frames, fraction=self.fraction, round_to_bf16=self.round_to_bf16
        )
