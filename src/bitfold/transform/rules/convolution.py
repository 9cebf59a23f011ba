"""The rule for convolutions: a matmul of the input's patches by the weight."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold._compat.jaxprs import Equation, type_of
from bitfold._compat.tracers import exporting
from bitfold.formats.layout import TILE
from bitfold.formats.qarray import QArray
from bitfold.ops.backends.dispatch import activation_mode
from bitfold.ops.windows import Window, is_pointwise, patches
from bitfold.transform.hooks.hooked import with_derivative
from bitfold.transform.hooks.training import TrainingWeight
from bitfold.transform.rules.products import activation
from bitfold.transform.views import packed
from bitfold.transform.views.uses import product_use
from bitfold.transform.views.view import Unsupported, Value, View, divide
from bitfold.transform.views.weights import Weights, conform

# Patches are many times the size of the input. Large ones are built in blocks that fit the CPU's
# cache. For small ones, the loop would cost more than it saves.
_MAX_PATCH_BYTES = 8 << 20
_BLOCK_BYTES = 1 << 20


def convolution(
    weights: Weights,
    eqn: Equation,
    x: Value,
    view: Value,
    *,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    input_dilation: Sequence[int],
    kernel_dilation: Sequence[int],
    numbers: lax.ConvDimensionNumbers,
    groups: int,
    batch_groups: int,
) -> list[jax.Array]:
    if not isinstance(view, View) or batch_groups > 1 or len(view.dims) < 3:
        raise Unsupported
    outputs, inputs, *taps = numbers.rhs_spec
    matrix = view.group([outputs], [*taps, inputs])
    group, columns = divide(matrix.dims[0], (groups, view.shape[outputs] // groups))
    matrix = matrix.replace(dims=(group, matrix.dims[1], columns))
    leaf = weights.leaf(view)
    is_narrow = groups > 1 and matrix.shape[2] < TILE  # The kernel would compute mostly padding.
    is_float = (
        exporting.value and isinstance(leaf, QArray) and activation_mode(leaf.format) == "float"
    )
    if is_narrow or is_float:
        obstacle = None if is_float else "a convolution with narrow groups"
        use = product_use("convolution", matrix)
        weights.record(view, dataclasses.replace(use, obstacle=obstacle))
        x = weights.as_array(x, eqn.inputs[0], eqn.name)
        return eqn.bind(x, conform(weights.read(view), eqn.inputs[1]))

    given = x
    batch, features, *space = numbers.lhs_spec
    x = activation(weights, eqn, x, 0).transpose(batch, *space, features)
    margins = [(*ends, gap - 1) for ends, gap in zip(padding, input_dilation, strict=True)]
    if np.any(margins):
        x = lax.pad(x, jnp.zeros_like(x, shape=()), [(0, 0, 0), *margins, (0, 0, 0)])
    (output,) = eqn.outputs
    places = [type_of(output).shape[dim] for dim in numbers.out_spec[2:]]
    sizes = [view.shape[dim] for dim in taps]
    windows = list(map(Window, places, sizes, strides, kernel_dilation))
    y = _convolve_in_blocks(weights, x, matrix, windows)
    batch, features, *space = numbers.out_spec
    y = conform(y.transpose(np.argsort([batch, *space, features]).tolist()), output)

    # The derivative of a float convolution is much faster than that of the patches.
    if isinstance(leaf, TrainingWeight) and not isinstance(given, View):
        rounded = packed.rounded_input(given, leaf, matrix)
        if rounded is not None:
            y = with_derivative(y, *eqn.bind(rounded, conform(weights.read(view), eqn.inputs[1])))
    return [y]


def _convolve_in_blocks(
    weights: Weights, x: jax.Array, matrix: View, windows: Sequence[Window]
) -> jax.Array:
    """As `_convolve`, on a few images, or a few lines of one image, at a time."""
    if jax.export.is_symbolic_dim(x.shape[0]):
        return jax.vmap(lambda image: _convolve(weights, image[None], matrix, windows)[0])(x)
    groups, depth, _ = matrix.shape
    places = [window.places for window in windows]
    image_bytes = 4 * math.prod(places) * groups * depth
    if is_pointwise(windows) or len(x) * image_bytes <= _MAX_PATCH_BYTES:
        return _convolve(weights, x, matrix, windows)
    images = _largest_divisor(len(x), _BLOCK_BYTES // image_bytes)
    lines = _largest_divisor(places[0], _BLOCK_BYTES * places[0] // image_bytes)
    band, bands = windows[0]._replace(places=lines), places[0] // lines

    def block(index: jax.Array) -> jax.Array:
        part = lax.dynamic_slice_in_dim(x, index // bands * images, images)
        part = lax.dynamic_slice_in_dim(part, index % bands * lines * band.stride, band.reach, 1)
        return _convolve(weights, part, matrix, [band, *windows[1:]])

    return lax.map(block, lax.iota(np.int32, len(x) // images * bands)).reshape(len(x), *places, -1)


def _convolve(weights: Weights, x: jax.Array, matrix: View, windows: Sequence[Window]) -> jax.Array:
    """Convolves padded `x` `[batch, *space, features]` with a `[groups, taps * inputs, N]` view."""
    groups, depth, _ = matrix.shape
    batch, *space, _ = x.shape
    images = jnp.moveaxis(x.reshape(batch, *space, groups, -1), -2, 0)
    rows = patches(lax.collapse(images, 0, 2), windows).reshape(groups, -1, depth)
    (y,) = weights.multiply("convolution", rows, [matrix])
    return jnp.moveaxis(y, 0, 1).reshape(batch, *(window.places for window in windows), -1)


def _largest_divisor(number: int, limit: int) -> int:
    return max((size for size in range(1, min(number, limit) + 1) if number % size == 0), default=1)
