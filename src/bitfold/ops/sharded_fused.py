"""Runs the fused operations on each device's part of their operands.

Each function takes the operation, and then its arguments.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from bitfold._compat.partitioning import Splits, partitioned
from bitfold.formats.qarray import QArray
from bitfold.formats.shards import depth_units
from bitfold.meshes import Axes
from bitfold.ops.backends import reference
from bitfold.ops.backends.dispatch import Op, current
from bitfold.ops.backends.reference import MatmulOptions
from bitfold.ops.epilogue import Epilogue
from bitfold.ops.matmul import MATMUL
from bitfold.ops.norms import Norm
from bitfold.ops.sharded import Layout, multiply_shard, shard_index
from bitfold.ops.spans import Span, Spans
from bitfold.ops.windows import Windows

_ROWS = PartitionSpec("row")


def matmul(
    normalize: Op,
    run: Callable[..., list[jax.Array]],
    options: MatmulOptions,
    x: jax.Array,
    norm: Norm | None,
    spans: Spans,
    *epilogues: Epilogue,
) -> list[jax.Array]:
    """A device that holds whole columns makes the fused call. Any other runs the steps apart."""
    if options.chained:
        step = functools.partial(matmul, normalize, run)
        return reference.in_turn(step, options, x, norm, spans, *epilogues)
    if options.is_gated and len({(s.whole, s.weight.pitch) for s in spans}) > 1:
        spans = tuple(span.replace(whole=False) for span in spans)  # So that both are as wide.
    layouts = [Layout.of(span.weight, index, None) for index, span in enumerate(spans)]
    wholes, dtypes, backend = [s.whole for s in spans], [s.dtype for s in spans], current()
    widths = [span.weight.pitch if span.whole else span.count for span in spans]
    # The labels of the products' columns, and then of the epilogues'. A gate's two must agree.
    columns = [own.columns if whole else None for own, whole in zip(layouts, wholes, strict=True)]
    finished = columns[:1] * 2 if options.is_gated else columns
    depth = layouts[0].depth if len(spans) == 1 and not options.windows and not norm else None

    def labels() -> tuple[Any, Any]:
        weights = [own.specs(span.weight) for own, span in zip(layouts, spans, strict=True)]
        rows = PartitionSpec("row", *[None] * (x.ndim - 2), depth)
        inputs = weights, rows, _labels(norm, None), [PartitionSpec()] * len(spans)
        results = [PartitionSpec("row", label) for label in finished]
        return (*inputs, list(map(_labels, epilogues, finished))), results[options.is_gated :]

    def join(weights: Any, firsts: Any) -> Spans:
        return tuple(map(Span, weights, firsts, widths, wholes, [None] * len(dtypes), dtypes))

    def on_one(weights: Any, x: jax.Array, norm: Any, firsts: Any, epilogues: Any) -> Any:
        return run(options, x, norm, join(weights, firsts), *epilogues)

    def on_shard(
        splits: Splits, weights: Any, x: jax.Array, norm: Any, firsts: Any, epilogues: Any
    ) -> Any:
        given = join(weights, firsts)
        local = tuple(own.local_span(s, splits) for own, s in zip(layouts, given, strict=True))
        if all(local) and [splits[c] for c in columns] == [splits[c] for c in finished]:
            return run(options, x, norm, local, *epilogues)

        def multiply(mode: str, rows: jax.Array, _: None, spans: Spans) -> list[jax.Array]:
            ys = (
                multiply_shard(lambda *call: MATMUL(backend, *call), mode, splits, rows, None, *own)
                for own in zip(spans, layouts, strict=True)
            )
            moves = zip(ys, columns, finished, widths, strict=True)
            return [_resplit(y, splits[old], splits[new], width) for y, old, new, width in moves]

        x = normalize(backend, None, x, norm) if norm else x
        return reference.fused_matmul(options, x, None, given, *epilogues, multiply=multiply)

    weights, firsts = [span.weight for span in spans], [span.starts() for span in spans]
    padded = [
        _widened(each.narrowed(span.count), width) if span.whole else each
        for each, span, width in zip(epilogues, spans, widths, strict=True)
    ]
    operands = weights, x, norm, firsts, padded
    units = {own.depth: depth_units(w) for own, w in zip(layouts, weights, strict=True)}
    units |= {own.columns: w.codes.shape[-3] for own, w in zip(layouts, weights, strict=True)}
    ys = partitioned(on_one, operands, labels, on_shard=on_shard, weights=1, units=units)
    return [y[:, : span.count] for y, span in zip(ys, spans, strict=False)]


def _resplit(y: jax.Array, old: Axes, new: Axes, width: int) -> jax.Array:
    """Splits the last axis, which is `width` long in all, over other mesh axes."""
    if old == new:
        return y
    y = lax.all_gather(y, old, axis=y.ndim - 1, tiled=True) if old else y
    size = width // lax.axis_size(new) if new else width
    return lax.dynamic_slice_in_dim(y, shard_index(new) * size, size, axis=-1)


def depthwise(
    run: Callable[..., jax.Array], windows: Windows, x: jax.Array, w: Any, epilogue: Epilogue
) -> jax.Array:
    """Splits by image and by channel. `w` is a `QArray`, an array or None."""
    channels, layout = x.shape[-1], Layout.of(w, 0, None) if isinstance(w, QArray) else None
    label, width = (layout.columns, layout.shape[-1]) if layout else ("channel", channels)

    def labels() -> tuple[Any, Any]:
        taps = layout.specs(w) if layout else None if w is None else PartitionSpec(None, label)
        images = PartitionSpec("row", *[None] * (x.ndim - 2), label)
        return (taps, images, _labels(epilogue, label)), PartitionSpec("row", label)

    def on_one(w: Any, x: jax.Array, epilogue: Epilogue) -> jax.Array:
        w = layout.local(w, collections.defaultdict(tuple)) if layout else w
        return run(windows, x, w, epilogue)

    units = {layout.depth: 1, label: w.codes.shape[-3]} if layout else {}
    operands = w, *_widened((x, epilogue), width)
    return partitioned(on_one, operands, labels, weights=1, units=units)[:, :channels]


def normalize(run: Callable[..., jax.Array], options: None, x: jax.Array, norm: Norm) -> jax.Array:
    """Splits by row."""
    labels = (_ROWS, _labels(norm, None)), _ROWS
    return partitioned(lambda *own: run(options, *own), (x, norm), lambda: labels)


def _labels(arrays: Epilogue | Norm | None, columns: str | None) -> Any:
    return jax.tree.map(lambda x: PartitionSpec(*("row", columns)[-x.ndim :]), arrays)


def _widened(tree: Any, width: int) -> Any:
    """Pads the last axis of each array as a weight's columns are padded, to split as they do."""

    def pad(x: jax.Array) -> jax.Array:
        missing = width - x.shape[-1]
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x

    return jax.tree.map(pad, tree)
