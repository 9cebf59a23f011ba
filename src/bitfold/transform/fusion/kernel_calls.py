"""Plans a convolution or a max pooling as one kernel call, with no copy into patches."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bitfold.formats.qarray import QArray
from bitfold.ops import fused
from bitfold.ops.epilogue import Epilogue
from bitfold.ops.windows import Window, Windows
from bitfold.transform.fusion.compact import Getter
from bitfold.transform.fusion.graph import Node
from bitfold.transform.views import packed
from bitfold.transform.views.uses import product_use
from bitfold.transform.views.view import Value, View
from bitfold.transform.views.weights import Weights


class WindowedCall(NamedTuple):
    """`rows` and `channels` are the result's axes.

    Attributes:
      run: Takes a `Getter`, an epilogue and any links of a chain, and gives `[rows, channels]`.
      link: Takes an epilogue, and gives this call as a link. Without it, a call takes no links.
      chains_from: The images that the call reads, if it gains by being a link.
    """

    name: str
    rows: Sequence[int]
    channels: int
    run: Callable[..., jax.Array]
    link: Callable[[Epilogue], fused.Link] | None = None
    chains_from: Node | None = None


def convolution_call(weights: Weights, node: Node, w: Value) -> WindowedCall | None:
    options = node.options
    (outputs, inputs, *taps), numbers = options["numbers"].rhs_spec, options["numbers"]
    (batch, features, *space), groups = numbers.lhs_spec, options["groups"]
    if options["batch_groups"] > 1 or not 0 < len(space) <= fused.MAX_AXES:
        return None
    places = [node.shape[dim] for dim in numbers.out_spec[2:]]
    sizes, before = [w.shape[dim] for dim in taps], [ends[0] for ends in options["padding"]]
    windows = tuple(
        map(Window, places, sizes, options["strides"], options["kernel_dilation"], before)
    )
    rows, channels = [numbers.out_spec[0], *numbers.out_spec[2:]], numbers.out_spec[1]
    order, gaps = [batch, *space, features], options["input_dilation"]
    source, windows = _unpadded(node.inputs[0], order, windows, gaps, fill=0)
    shape, dtype = [source.shape[dim] for dim in order], source.dtype

    if groups > 1 and groups == w.shape[outputs] == node.inputs[0].shape[features]:
        if not fused.can_depthwise(shape, dtype, None, windows):
            return None

        def depthwise(get: Getter, epilogue: Epilogue) -> jax.Array:
            x = _images(get(source), order, gaps)
            fits = functools.partial(fused.can_depthwise, x.shape, dtype, windows=windows)
            weight = _depthwise_weight(weights, w, [*taps, inputs], outputs, fits)
            return fused.depthwise(x, weight, epilogue, windows)

        return WindowedCall("depthwise convolution", rows, channels, depthwise)

    for depth in ([*taps, inputs], [inputs, *taps]) if groups == 1 and isinstance(w, View) else ():
        matrix = w.group([], depth, [outputs])
        span = packed.span_in_order(weights.leaf(w), matrix)
        if span and fused.can_multiply(shape, dtype, span, windows):
            channels_first = depth[0] == inputs
            break
    else:
        return None

    def link(epilogue: Epilogue) -> fused.Link:
        weights.record(w, product_use("convolution", matrix))
        return fused.Link(span, epilogue, windows, channels_first)

    def convolve(get: Getter, epilogue: Epilogue, *links: fused.Link) -> jax.Array:
        x, own = _images(get(source), order, gaps), link(epilogue)
        return fused.matmul(x, (own.span,), [epilogue], windows, channels_first, chained=links)[0]

    joins = max(gaps) == 1 and fused.can_chain_convolution(shape, span, windows, channels_first)
    return WindowedCall("convolution", rows, channels, convolve, link, source if joins else None)


def max_pool_call(node: Node) -> WindowedCall | None:
    options = node.options
    before = [ends[0] for ends in options["padding"]]
    along = list(
        map(Window, node.shape, options["sizes"], options["strides"], options["dilation"], before)
    )
    plain = [dim for dim, size in enumerate(node.inputs[0].shape) if along[dim] == Window(size, 1)]
    space = [dim for dim in range(len(along)) if dim not in plain]
    if not plain or not 0 < len(space) <= fused.MAX_AXES or max(options["input_dilation"]) > 1:
        return None
    order, windows = [*plain[:-1], *space, plain[-1]], tuple(along[dim] for dim in space)
    sizes, lead = [node.inputs[0].shape[dim] for dim in order], len(plain) - 1
    if not fused.can_depthwise([math.prod(sizes[:lead]), *sizes[lead:]], node.dtype, None, windows):
        return None

    def pool(get: Getter, epilogue: Epilogue) -> jax.Array:
        gaps = [1] * len(space)
        source, own = _unpadded(node.inputs[0], order, windows, gaps, fill=-math.inf)
        return fused.depthwise(_images(get(source), order, gaps), None, epilogue, own)

    return WindowedCall("max pooling", [*plain[:-1], *space], plain[-1], pool)


def _unpadded(
    x: Node, order: Sequence[int], windows: Windows, gaps: Sequence[int], fill: float
) -> tuple[Node, Windows]:
    """Moves the model's own padding of `x` into the windows."""
    space = order[-1 - len(windows) : -1]
    if x.op == "pad" and x.inputs[1].scalar == fill and max(gaps) == 1 and x.inputs[0].size:
        margins = x.options["margins"]
        if all(
            min(m) == m[2] == 0 and (dim in space or not any(m)) for dim, m in enumerate(margins)
        ):
            pairs = zip(windows, space, strict=True)
            windows = tuple(w._replace(padding=w.padding + margins[dim][0]) for w, dim in pairs)
            x = x.inputs[0]
    return x, windows


def _images(x: jax.Array, order: Sequence[int], gaps: Sequence[int]) -> jax.Array:
    """Returns `[batch, *space, channels]`."""
    images = x.transpose(order)
    images = images.reshape(-1, *images.shape[-1 - len(gaps) :])
    if max(gaps) > 1:
        holes = [(0, 0, gap - 1) for gap in (1, *gaps, 1)]
        images = lax.pad(images, jnp.zeros_like(images, shape=()), holes)
    return images


def _depthwise_weight(
    weights: Weights, w: Value, depth: Sequence[int], outputs: int, fits: Callable[[QArray], bool]
) -> Value:
    """Returns a packed weight with a column for each channel, or else floats `[taps, channels]`."""
    if isinstance(w, View):
        matrix, leaf = w.group([], depth, [outputs]), weights.leaf(w)
        use, span = product_use("convolution", matrix), packed.span_in_order(leaf, matrix)
        if span and span.whole and not span.weight.stack and fits(span.weight):
            weights.record(w, use)
            return span.weight
        obstacle = "a depthwise convolution that the kernel cannot read in place"
        weights.record(w, replace(use, obstacle=obstacle) if isinstance(leaf, QArray) else use)
        w = weights.read(w)
    floats = lax.stop_gradient(jnp.asarray(w, jnp.float32)).transpose(*depth, outputs)
    return floats.reshape(-1, w.shape[outputs])
