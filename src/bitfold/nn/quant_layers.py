"""Quantization-aware layers, and functions that calibrate, prune and deploy them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from bitfold import qat
from bitfold._compat.nnx import values
from bitfold.errors import InputError
from bitfold.nn.variables import Fixed
from bitfold.qat.schemes import Key, Padding
from bitfold.sharding.annotations import hashable
from bitfold.transform.planning import Plan, naming
from bitfold.transform.wrappers.quantized import Quantized


class _QuantLayer(nnx.Module):
    def __init__(
        self,
        shape: tuple[int, ...],
        scheme: qat.Scheme,
        use_bias: bool,
        dtype: DTypeLike,
        precision: jax.lax.PrecisionLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype, self.precision, self.calibrating = dtype, precision, False
        self._rank = len(shape)
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), shape, jnp.float32))
        self.bias = nnx.data(nnx.Param(jnp.zeros(shape[-1], jnp.float32)) if use_bias else None)
        self.mask: Fixed | None = nnx.data(None)
        self._set_scheme(scheme.calibrate(None, *self._weights()))

    def _weights(self) -> tuple[jax.Array, jax.Array | None]:
        return jax.tree.map(lambda w: w.astype(self.dtype), values((self.kernel, self.bias)))

    def _set_scheme(self, scheme: qat.Scheme) -> None:
        def variable(node: Any) -> Any:
            return jax.tree.map(Fixed, node) if isinstance(node, qat.Uniform) else nnx.Param(node)

        held = jax.tree.map(variable, scheme, is_leaf=lambda node: isinstance(node, qat.Uniform))
        self.scheme = nnx.data(held)

    def _apply(self, function: Callable[..., jax.Array], x: jax.Array, key: Key) -> jax.Array:
        x, scheme, weights = jnp.asarray(x, self.dtype), values(self.scheme), self._weights()
        if self.calibrating:
            scheme = scheme.calibrate(x, *weights)
            self._set_scheme(scheme)
            key = jax.random.key(0) if key is None else key
        mask = values(self.mask)
        return function(scheme, x, *weights, mask=mask, key=key, precision=self.precision)


class QuantDense(_QuantLayer):
    """`qat.dense`, with a LeCun normal kernel and a zero bias.

    The kernel's and the bias's quantizers are initialized from them, and the input's by
    `calibrate`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        scheme: qat.Scheme,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__((in_features, out_features), scheme, use_bias, dtype, precision, rngs)

    def __call__(self, x: jax.Array, key: Key = None) -> jax.Array:
        return self._apply(qat.dense, x, key)


class QuantConv(_QuantLayer):
    """`qat.conv`, as `QuantDense` is `qat.dense`. An int `kernel_size` means one spatial axis."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        scheme: qat.Scheme,
        *,
        strides: int | Sequence[int] = 1,
        padding: Padding = "SAME",
        input_dilation: int | Sequence[int] = 1,
        kernel_dilation: int | Sequence[int] = 1,
        groups: int = 1,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        if groups < 1 or in_features % groups or out_features % groups:
            raise InputError(
                f"groups must divide {in_features} inputs and {out_features} outputs, not {groups}."
            )
        window = kernel_size if isinstance(kernel_size, Sequence) else (kernel_size,)
        shape = (*window, in_features // groups, out_features)
        super().__init__(shape, scheme, use_bias, dtype, precision, rngs)
        self.strides, self.padding, self.groups = hashable((strides, padding, groups))
        self.input_dilation, self.kernel_dilation = hashable((input_dilation, kernel_dilation))

    def __call__(self, x: jax.Array, key: Key = None) -> jax.Array:
        names = "strides", "padding", "input_dilation", "kernel_dilation", "groups"
        convolve = functools.partial(qat.conv, **{name: getattr(self, name) for name in names})
        if jnp.ndim(x) == self.kernel.ndim - 1:  # Calibration must see a batch axis.
            return self._apply(convolve, x[None], key)[0]
        return self._apply(convolve, x, key)


def calibrate(model: nnx.Module, *args: Any, **kwargs: Any) -> None:
    """Calls `model` on a batch, and initializes each layer's quantizers from its inputs.

    This creates parameters, so build the optimizer afterwards.
    """
    layers = _layers(model).values()
    try:
        for layer in layers:
            layer.calibrating = True
        model(*args, **kwargs)  # type: ignore[operator]
    finally:
        for layer in layers:
            layer.calibrating = False


def prune(model: nnx.Module, fraction: float, *, per_layer: bool = True) -> None:
    """Gives each layer a mask from `qat.pruning_masks`. Weights that are pruned count as zero."""
    layers = _layers(model)
    kernels = {
        path: layer.kernel[...] * (1 if layer.mask is None else layer.mask[...])
        for path, layer in layers.items()
    }
    for path, mask in qat.pruning_masks(kernels, fraction, per_layer=per_layer).items():
        layers[path].mask = nnx.data(Fixed(mask))


def deploy(
    model: nnx.Module, *args: Any, call: Callable[..., Any] | None = None, **kwargs: Any
) -> Quantized:
    """Returns a copy whose layers run on packed weights, without noise. Others stay in float.

    The other arguments are an example call, as for `bitfold.quantize`.
    """
    model = nnx.clone(model)
    for path, layer in _layers(model).items():
        if layer.kernel.ndim != layer._rank:
            raise InputError(f"{path} is a stack of layers. Unstack it, or use bitfold.trainable.")
        scheme, mask = values((layer.scheme, layer.mask))
        with naming(path):
            scheme, kernel, bias = scheme.deploy(*layer._weights(), mask)
        layer._set_scheme(scheme)
        layer.kernel, layer.mask = nnx.Param(kernel), None
        layer.bias = None if bias is None else nnx.Param(bias)
    return Plan(model, call, args, kwargs).finish({})


def _layers(model: nnx.Module) -> dict[str, _QuantLayer]:
    layers = {
        ".".join(map(str, path)) or "the layer": node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, _QuantLayer)
    }
    if not layers:
        raise InputError("This model has no QuantDense or QuantConv. Use bitfold.trainable on it.")
    return layers
