"""The rule for convolutions: a matmul of the input's patches by the weight."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.formats import TILE
from bitfold.transform.jaxprs import Step, conform
from bitfold.transform.products import activation, merge
from bitfold.transform.uses import product_use
from bitfold.transform.views import Unsupported, Value, View, divide
from bitfold.transform.weights import Weights


def convolution(
    weights: Weights,
    step: Step,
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
    if not isinstance(view, View) or batch_groups > 1:
        raise Unsupported
    outputs, inputs, *taps = numbers.rhs_spec
    matrix = view.group([outputs], [*taps, inputs])
    group, columns = divide(matrix.dims[0], (groups, view.shape[outputs] // groups))
    matrix = matrix.replace(dims=(group, matrix.dims[1], columns))
    if groups > 1 and matrix.shape[2] < TILE:  # The kernel would compute mostly padding.
        use = product_use("convolution", matrix)
        weights.record(view, dataclasses.replace(use, obstacle="a convolution with narrow groups"))
        x = weights.as_array(x, step.inputs[0], step.name)
        return step.bind(x, conform(weights.read(view), step.inputs[1]))

    batch, features, *space = numbers.lhs_spec
    x = activation(weights, step, x, 0).transpose(batch, *space, features)
    margins = [(*ends, gap - 1) for ends, gap in zip(padding, input_dilation, strict=True)]
    if np.any(margins):
        x = lax.pad(x, jnp.zeros_like(x, shape=()), [(0, 0, 0), *margins, (0, 0, 0)])
    (output,) = step.outputs
    places = [output.aval.shape[dim] for dim in numbers.out_spec[2:]]
    for dim in reversed(range(len(space))):
        x = _windows(
            x, 1 + dim, places[dim], view.shape[taps[dim]], strides[dim], kernel_dilation[dim]
        )

    # The axes of `x` are now batch, a place and a tap for each spatial axis, group and feature.
    x = x.reshape(*x.shape[:-1], groups, -1)
    last = x.ndim - 1
    patches = merge(x, [last - 1], [0, *range(1, last - 1, 2)], [*range(2, last - 1, 2), last])
    (y,) = weights.multiply("convolution", patches, [matrix])
    y = jnp.moveaxis(y, 0, 1).reshape(len(x), *places, -1)
    batch, features, *space = numbers.out_spec
    return [conform(y.transpose(np.argsort([batch, *space, features]).tolist()), output)]


def _windows(x: jax.Array, axis: int, places: int, taps: int, stride: int, gap: int) -> jax.Array:
    """Replaces an axis by two: the place of a window, and the tap within it."""
    if taps == stride and gap == 1:  # Windows that tile the axis need no copy.
        x = lax.slice_in_dim(x, 0, places * taps, axis=axis)
        return x.reshape(*x.shape[:axis], places, taps, *x.shape[axis + 1 :])
    reach = (places - 1) * stride + 1
    starts = range(0, taps * gap, gap)
    return jnp.stack([lax.slice_in_dim(x, at, at + reach, stride, axis) for at in starts], axis + 1)
