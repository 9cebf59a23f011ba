"""The arithmetic of quantization-aware dense and convolution layers, for any framework."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.errors import InputError
from bitfold.formats.format import fixed_activations, lowest_codes
from bitfold.formats.qarray import QArray
from bitfold.qat.quantizers import LSQ, Quantizer, StepRange, static

_BACKWARD = ("backward_weight", "backward_input", "cotangent_for_input", "cotangent_for_weight")
SITES = ("forward_weight", "forward_input", *_BACKWARD)
_ROLES = ("weight", "input", "bias")

Bilinear = Callable[[jax.Array, jax.Array], jax.Array]
Key = jax.Array | Mapping[str, jax.Array] | None
Padding = str | Sequence[tuple[int, int]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scheme:
    """How one layer is quantized. It is a pytree of its quantizers' parameters.

    Attributes:
      weight, input, bias: a quantizer each, or None to leave that in float.
      bits, grad_scale: for the quantizers that were given none of their own.
      packable: the weight's step is rounded to float16, which `deploy` needs.
      backward: whether the products of the backward pass take the "unquantized" input and weight,
        or the "quantized" ones, as plain differentiation would.
      noise: by site, the share of a tensor's largest magnitude to add to it as uniform noise.
        "forward_weight" and "forward_input" follow rounding. "backward_weight" and
        "cotangent_for_input" make the input's gradient, and "backward_input" and
        "cotangent_for_weight" the weight's.
      backward_quantizers: by one of those last four sites. Each is calibrated on every tensor that
        it meets, after the noise.
    """

    weight: Quantizer | None = None
    input: Quantizer | None = None
    bias: Quantizer | None = None
    bits: int | None = static(8)
    grad_scale: float = static(0.0)
    packable: bool = static(True)
    backward: str = static("unquantized")
    noise: Mapping[str, float] | tuple[tuple[str, float], ...] = static(())
    backward_quantizers: Mapping[str, Quantizer] | tuple[tuple[str, Quantizer], ...] = static(())

    def __post_init__(self) -> None:
        if self.backward not in ("unquantized", "quantized"):
            raise InputError(f"Unknown backward {self.backward!r}. Use unquantized or quantized.")
        for name, sites in (("noise", SITES), ("backward_quantizers", _BACKWARD)):
            given = dict(getattr(self, name))
            if unknown := given.keys() - sites:
                raise InputError(f"{name} has no site {min(unknown)!r}. Use {', '.join(sites)}.")
            object.__setattr__(self, name, tuple(item for item in sorted(given.items()) if item[1]))

    def calibrate(
        self, x: jax.Array | None, kernel: jax.Array, bias: jax.Array | None = None
    ) -> Self:
        """Returns a copy whose quantizers start from these. With no `x`, the input's does not.

        Zeros say nothing of what is still to be learned. A bias of zeros gets a range of 1, or the
        kernel's if that is wider, and a kernel of zeros the range of a LeCun normal one.
        """
        found: dict[str, Any] = {"bias": None}
        for role, sample in zip(_ROLES, (kernel, x, bias), strict=True):
            if (quantizer := getattr(self, role)) is None or sample is None:
                continue
            if role != "input" and not quantizer.signed:
                raise InputError(f"The {role}'s quantizer must be signed. Only an input's may not.")
            quantizer = self._handed(
                quantizer,
                activation=role == "input",
                packable=quantizer.packable or (role == "weight" and self.packable),
            )
            largest = lax.stop_gradient(jnp.abs(kernel).max())
            if isinstance(quantizer, StepRange) and quantizer.calibration is None:
                # A bias starts on the weights' grid.
                found[role] = quantizer.calibrate(sample, largest if role == "bias" else None)
            elif role == "input":
                found[role] = quantizer.calibrate(sample)
            else:
                usual = 3 / math.sqrt(math.prod(kernel.shape[:-1]))
                size = jnp.maximum(largest, 1) if role == "bias" else usual
                found[role] = _calibrated(quantizer, sample, size)
        return dataclasses.replace(self, **found)

    def deploy(
        self, kernel: jax.Array, bias: jax.Array | None = None, mask: jax.Array | None = None
    ) -> tuple["Scheme", QArray | jax.Array, jax.Array | None]:
        """Returns the scheme, packed kernel and bias with which `intercept` runs the trained layer.

        An input with one step, whose levels fit in int8, is multiplied as integers.
        """
        kernel = _masked(kernel, mask)
        if self.bias is not None and bias is not None:
            bias = _without_gradient(self.bias)(bias)
        rest = Scheme(input=self.input and _without_gradient(self.input), backward="quantized")
        if self.weight is None or self.weight.is_identity:
            return rest, kernel, bias
        packed = self.weight.pack(kernel, range(kernel.ndim - 1))
        if self.input is None or self.input.is_identity or self.input.rule == "off":
            return rest, packed, bias
        step, top = self.input.grid()
        lowest = -(top + 1) if self.input.signed else 0
        bits = max(2, (top - lowest).bit_length())
        if step.size > 1 or bits > 8 or lowest not in lowest_codes(bits):
            return rest, packed, bias
        format = dataclasses.replace(packed.format, activations=fixed_activations(bits))
        grid = jnp.array([[step.reshape(()), lowest]], jnp.float32)
        return rest, dataclasses.replace(packed, format=format, input_grid=grid), bias

    def _handed(self, quantizer: Quantizer, **settings: Any) -> Quantizer:
        for name in ("bits", "grad_scale"):
            if getattr(quantizer, name) is None:
                settings[name] = getattr(self, name)
        return dataclasses.replace(quantizer, **settings)


def dense(
    scheme: Scheme,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    mask: jax.Array | None = None,
    key: Key = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """Returns `Qa(x) @ Qw(kernel) + Qb(bias)`, for `x` `[..., inputs]` and `[inputs, outputs]`.

    Args:
        scheme: A calibrated one.
        mask: Zeros where the kernel is pruned.
        key: For noise. It may also map each site to its uniform draws from -1 to 1.
    """
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1]:
        raise InputError(f"Cannot multiply inputs {x.shape} by a kernel {kernel.shape}.")
    product = functools.partial(jnp.matmul, precision=precision)
    return _layer(product, scheme, x, _masked(kernel, mask), bias, key)


def conv(
    scheme: Scheme,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    input_dilation: int | Sequence[int] = 1,
    kernel_dilation: int | Sequence[int] = 1,
    groups: int = 1,
    mask: jax.Array | None = None,
    key: Key = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """As `dense`, for `x` `[batch, *space, inputs]` and `[*window, inputs / groups, outputs]`.

    The batch axis may be left out. `padding` is "SAME", "VALID", or a pair for each spatial axis.
    """
    rank = kernel.ndim - 2
    if rank < 1 or x.ndim - rank not in (1, 2) or x.shape[-1] != groups * kernel.shape[-2]:
        raise InputError(
            f"Cannot convolve inputs {x.shape} with a kernel {kernel.shape} in {groups} groups. "
            "They are [batch, *space, inputs] and [*window, inputs / groups, outputs]."
        )
    steps, gaps, holes = (
        np.broadcast_to(each, rank).tolist() for each in (strides, input_dilation, kernel_dilation)
    )
    layout = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(layout, (rank + 1, rank, *range(rank)), layout)

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            x, w, steps, padding, gaps, holes, numbers, groups, precision=precision
        )

    is_batched = x.ndim == kernel.ndim
    y = _layer(product, scheme, x if is_batched else x[None], _masked(kernel, mask), bias, key)
    return y if is_batched else y[0]


def _calibrated(quantizer: Quantizer, sample: jax.Array, size: Any) -> Quantizer:
    """Calibrates on `sample`, or if that is all zeros, so that the levels reach `size`."""
    if isinstance(quantizer, LSQ):  # Its levels reach further than its sample, by this factor.
        size /= math.sqrt(quantizer._top)
    return quantizer.calibrate(jnp.where(jnp.any(sample), sample, size).astype(sample.dtype))


def _masked(kernel: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Every quantizer keeps a zero, so this prunes the quantized weights too."""
    if mask is not None and mask.shape != kernel.shape:
        raise InputError(f"A mask has the kernel's shape, {kernel.shape}, not {mask.shape}.")
    return kernel if mask is None else jnp.where(mask != 0, kernel, 0)


def _without_gradient(quantizer: Quantizer) -> Quantizer:
    """Returns one that gives the same values, and never needs a key."""
    return dataclasses.replace(quantizer, rule="off" if quantizer.rule == "off" else "ste")


def _layer(
    product: Bilinear, scheme: Scheme, x: jax.Array, w: jax.Array, bias: jax.Array | None, key: Key
) -> jax.Array:
    def key_for(name: str) -> jax.Array | None:
        if key is None or isinstance(key, Mapping):
            return None
        return jax.random.fold_in(key, (*SITES, *_ROLES).index(name))

    def quantized(role: str, array: jax.Array) -> jax.Array:
        quantizer = getattr(scheme, role)
        return array if quantizer is None else quantizer(array, key_for(role))

    def draw(site: str, like: Any) -> jax.Array:
        if isinstance(key, Mapping) and site in key:
            return jnp.reshape(key[site], like.shape)
        if (own := key_for(site)) is None:
            raise InputError(f"Noise at {site} needs random numbers. Pass key=jax.random.key(...).")
        return jax.random.uniform(own, like.shape, minval=-1)

    dtype = jnp.result_type(x, w)
    x, w = x.astype(dtype), w.astype(dtype)
    operands = quantized("input", x), quantized("weight", w)
    if scheme.backward == "quantized" and not scheme.noise and not scheme.backward_quantizers:
        y = product(*operands)
    else:
        out = jax.eval_shape(product, x, w)
        likes = dict(zip(SITES, (w, x, w, x, out, out), strict=True))
        noise = {site: size * draw(site, likes[site]) for site, size in dict(scheme.noise).items()}
        quantizers = tuple(
            (site, _without_gradient(scheme._handed(quantizer)))
            for site, quantizer in dict(scheme.backward_quantizers).items()
        )
        saved = (x, w) if scheme.backward == "unquantized" else operands
        y = _product(product, quantizers, operands, lax.stop_gradient(saved), noise)
    if bias is None:
        return y
    return y + jnp.broadcast_to(quantized("bias", bias), y.shape).astype(dtype)


def _noisy(noise: Mapping[str, jax.Array], site: str, x: jax.Array) -> jax.Array:
    return (x + jnp.abs(x).max(initial=0) * noise[site]).astype(x.dtype) if site in noise else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(
    product: Bilinear, quantizers: Any, operands: Any, saved: Any, noise: Any
) -> jax.Array:
    """Multiplies `operands`, and finds their gradients from the `saved` input and weight."""
    x, w = operands
    return product(_noisy(noise, "forward_input", x), _noisy(noise, "forward_weight", w))


def _forward(product: Bilinear, quantizers: Any, operands: Any, saved: Any, noise: Any) -> Any:
    return _product(product, quantizers, operands, saved, noise), (saved, noise)


def _backward(product: Bilinear, quantizers: Any, residuals: Any, gradient: jax.Array) -> Any:
    (x, w), noise = residuals

    def at(site: str, tensor: jax.Array) -> jax.Array:
        tensor, quantizer = _noisy(noise, site, tensor), dict(quantizers).get(site)
        return tensor if quantizer is None else quantizer.calibrate(tensor)(tensor)

    _, to_input = jax.vjp(lambda x: product(x, at("backward_weight", w)), x)
    _, to_weight = jax.vjp(lambda w: product(at("backward_input", x), w), w)
    gradients = to_input(at("cotangent_for_input", gradient))
    return gradients + to_weight(at("cotangent_for_weight", gradient)), None, None


_product.defvjp(_forward, _backward)
