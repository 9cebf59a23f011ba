"""Finds attention: a product, simple steps, a softmax, and a product of that with the values."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.formats.layout import ceil_div
from bitfold.ops import fused_attention
from bitfold.ops.backends import reference
from bitfold.ops.scores import MAX_EDITS, ScoreEdit
from bitfold.transform.fusion.compact import (
    AxisSlice,
    Getter,
    broadcast,
    compact,
    compact_shape,
    follow,
    memory_order,
    origin,
    reshaped,
    transposed,
    unmerged,
)
from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.softmax_pattern import find_softmax
from bitfold.transform.fusion.steps import Step, simple_steps
from bitfold.transform.rules.products import factor

_MAX_QUERIES = 256  # A mask or bias that has a row for each is made for so many at a time.
_QUERY_MULTIPLE = 32  # The kernels' widest tile.
_MAX_FREE_COPY = 2**16  # So few elements stay in the cache.
# The kinds of step that a `ScoreEdit` knows by another name.
_KINDS = {"sub": "add", "mul": "multiply", "div": "multiply", "keep": "mask", "hide": "mask"}


class _Edit(NamedTuple):
    """A `Step`, with its operand laid out as the weights that meet the values are."""

    kind: str
    operand: Node | None = None
    constant: float = 0.0


@dataclasses.dataclass(frozen=True)
class AttentionMatch:
    """`q`, `k` and `v` have the axes of the weights that meet the values, and one of features.

    If the model has merged the batch and the heads into one axis of those, here they are apart.
    `axes` sorts them, as `_sorted_axes` does.
    """

    nodes: Sequence[Node]
    q: Node
    k: Node
    v: Node
    key_axis: int
    axes: tuple[list[int], list[int], list[int], list[int]]
    edits: Sequence[_Edit]
    zeroes_dropped_rows: bool  # A select gives 0 for a row that it drops whole, even if it was NaN.
    has_safe_softmax: bool
    dtype: Any  # Of the kernel's operands.

    @property
    def description(self) -> str:
        names = {"tanh": "soft cap", "add": "bias", "sub": "bias", "keep": "mask", "hide": "mask"}
        parts = dict.fromkeys(names[edit.kind] for edit in self.edits if edit.kind in names)
        return " + ".join(["attention", *parts])

    def run(self, get: Getter) -> jax.Array:
        """Returns the value of the last node."""
        batch, queries, key_heads, group = axes = self.axes
        sizes = [math.prod(self.q.shape[dim] for dim in dims) for dims in axes]
        keys, rank = [self.key_axis], len(self.q.shape) - 1
        q = _grouped(self.q, get, [batch, queries, key_heads + group, [rank]])
        k, v = (_grouped(x, get, [batch, keys, key_heads, [rank]]) for x in (self.k, self.v))
        width = max(q.shape[3], v.shape[3])
        q, k, v = (_widened(x.astype(self.dtype), width) for x in (q, k, v))

        if self.has_safe_softmax:  # XLA would lay out a second copy of each for the `cond`.
            q, k, v = lax.optimization_barrier((q, k, v))

        def edits_for(block: AxisSlice | None) -> list[ScoreEdit]:
            def operand(node: Node) -> jax.Array:
                groups = batch, key_heads + group, queries, keys
                x = _grouped(node, get, groups, True, sizes[1] * k.shape[1], block)
                return jnp.broadcast_to(x, (*x.shape[:3], k.shape[1]))

            return [_as_score_edit(e, e.operand and operand(e.operand)) for e in self.edits]

        def attend(q: jax.Array, edits: Sequence[ScoreEdit]) -> jax.Array:
            y, kept = fused_attention.attend(q, k, v, edits), edits[-1].operand if edits else None
            if self.has_safe_softmax:
                y = _with_empty_rows_zeroed(y, q, k, v, edits)
            if self.zeroes_dropped_rows and kept is not None:
                y = jnp.where(kept.any(-1).swapaxes(1, 2)[..., None], y, 0)
            return y

        whole = edits_for(None)
        # In half precision, cuDNN needs all of a long sequence's queries to fill a GPU.
        is_one_block = sizes[1] <= _MAX_QUERIES or self.dtype != jnp.float32
        if is_one_block or all(x.shape[2] == 1 for x in jax.tree.leaves(whole)):
            y = attend(q, whole)
        else:
            y = _in_blocks(lambda q, block: attend(q, edits_for(block)), q, queries[0])
        return self._as_result(y[..., : self.v.shape[-1]], [dim for dims in axes for dim in dims])

    def _as_result(self, y: jax.Array, order: Sequence[int]) -> jax.Array:
        dot, weights = self.nodes[-1], self.nodes[-2]
        assert dot.eqn
        roles = factor(dot.eqn, side := dot.inputs.index(weights))
        # The features take the place of the keys, which the dot sums away.
        order = [*order, self.key_axis]
        sizes = [*(self.q.shape[dim] for dim in order[:-1]), y.shape[-1]]
        ones = sorted({*range(len(self.q.shape) - 1)} - {*order})
        y = y.reshape(sizes + [1] * len(ones)).transpose(np.argsort(order + ones))
        y = y.reshape([-1 if dim in roles.summed else n for dim, n in enumerate(weights.shape)])
        own = [*roles.summed, *roles.free] if side else [*roles.free, *roles.summed]
        return y.transpose([*roles.batch, *own]).reshape(dot.shape).astype(dot.dtype)


def find_attention(scores: Node) -> AttentionMatch | None:
    """Returns the attention whose scores are the result of this dot, if there is one."""
    if not scores.is_float or not all(x.size and x.is_float for x in scores.inputs):
        return None
    before = list(simple_steps(scores))
    if not (softmax := find_softmax(before[-1].node if before else scores)):
        return None
    after = list(simple_steps(softmax.nodes[-1], may_overflow=False))
    weights = after[-1].node if after else softmax.nodes[-1]
    dot = weights.readers[0]
    drops = [step for step in after if step.kind not in ("move", "cast")]
    if len(drops) > 1 or not all(map(_is_drop, drops)) or len(weights.readers) > 1:
        return None
    if not (dot and dot.eqn and dot.op == "dot" and dot.is_float and dot.size):
        return None
    side = dot.inputs.index(weights)
    if dot.inputs[1 - side] is weights or len(factor(dot.eqn, side).summed) != 1:
        return None

    # The softmax must run along the axis that the second product sums, and along no other.
    apart, key_axis = _batch_apart(dot, side)
    after.append(Step("move", apart))
    shape = softmax.nodes[-1].shape
    row = broadcast(Node((shape[softmax.axis],), None), shape, [softmax.axis])
    along = compact_shape(follow(row, _moves(after)))
    if not math.prod(along) == along[key_axis] == shape[softmax.axis]:
        return None
    later = [*softmax.moves, *_moves(after)]
    pair = [follow(_over_result(scores, side), _moves(before) + later) for side in (0, 1)]
    q, k = sorted(pair, key=lambda x: compact_shape(x)[key_axis])
    v = follow(_over_weights(dot, 1 - side), [apart])
    if compact_shape(q)[key_axis] > 1:
        return None
    # The kernel saves the scores, which must outweigh the copies that it needs.
    sources = scores.inputs[0].size + scores.inputs[1].size + dot.inputs[1 - side].size
    if _written_size(q, k, v) > sources + max(scores.size, _MAX_FREE_COPY):
        return None

    edits = [
        edit
        for place, step in enumerate(before)
        for edit in _as_edits(step, _moves(before[place:]) + later)
    ]
    if softmax.mask:
        edits.append(_Edit("keep", follow(softmax.mask, _moves(after)), -math.inf))
    for step in drops:
        assert step.operand
        mask = follow(step.operand, _moves(after[after.index(step) :]))
        edits.append(_Edit("drop", mask, constant=step.kind == "hide"))
    # Products of upcast halves are exact. But a model that sums its values in float32 wants that.
    types = {dot.dtype, v.dtype, *(origin(x)[0].dtype for x in scores.inputs)}
    axes = _sorted_axes(q, k, v, key_axis)
    dtype = fused_attention.operand_dtype(
        math.prod(q.shape[dim] for dim in axes[1]),
        shape[softmax.axis],
        max(q.shape[-1], v.shape[-1]),
        dot.dtype if len(types) == 1 else jnp.float32,
        [ScoreEdit(_KINDS.get(edit.kind, edit.kind), edit.constant) for edit in edits],
    )
    if dtype is None or len(edits) > MAX_EDITS:
        return None
    nodes = [scores, *(s.node for s in before), *softmax.nodes, *(s.node for s in after[:-1]), dot]
    has_select = any(step.kind != "mul" for step in drops)
    return AttentionMatch(nodes, q, k, v, key_axis, axes, edits, has_select, softmax.is_safe, dtype)


def _batch_apart(dot: Node, side: int) -> tuple[Node, int]:
    """Splits the weights' batch axes as the values' were before a merge, as for PyTorch's `bmm`.

    Returns that reshape, and its axis of keys. Merged, the heads would have to be copied.
    """
    assert dot.eqn
    weights, ours, theirs = dot.inputs[side], factor(dot.eqn, side), factor(dot.eqn, 1 - side)
    sizes, before = [[size] for size in weights.shape], unmerged(dot.inputs[1 - side])
    for dim, other in zip(ours.batch, theirs.batch, strict=True):
        sizes[dim] = before[other]
    key_axis = sum(map(len, sizes[: ours.summed[0]]))
    return reshaped(weights, [size for run in sizes for size in run]), key_axis


def _sorted_axes(
    q: Node, k: Node, v: Node, key_axis: int
) -> tuple[list[int], list[int], list[int], list[int]]:
    """Sorts the axes into the batch, the queries, the key heads and the heads that share one.

    Where there is a choice, it follows the order in memory of the queries, or of the keys if
    they are more, so that those need no copy.
    """
    shape, shared = q.shape[:-1], _shared_shape(k, v) > 1
    dims = [dim for dim, size in enumerate(shape) if size > 1 and dim != key_axis]
    by_queries, by_keys = memory_order(q), memory_order(k)
    own = sorted((dim for dim in dims if not shared[dim]), key=by_queries.__getitem__)
    queries = sorted(own, key=shape.__getitem__)[-1:]
    has_more_keys = not queries or shape[queries[0]] < shape[key_axis]
    rows, places = (key_axis, by_keys) if has_more_keys else (queries[0], by_queries)
    heads = sorted((dim for dim in dims if shared[dim]), key=places.__getitem__)
    batch = [dim for dim in heads if places[dim] < places[rows]]
    key_heads = [dim for dim in heads if dim not in batch]
    return batch, queries, key_heads, [dim for dim in own if dim not in queries]


def _shared_shape(k: Node, v: Node) -> np.ndarray:
    """Returns the shape to which the kernel needs both keys and values written out."""
    return np.maximum(compact_shape(k), compact_shape(v))


def _written_size(q: Node, k: Node, v: Node) -> int:
    """Counts the elements of the kernel's operands, and twice those that must be transposed."""
    *rows, width = _shared_shape(k, v).tolist()
    copies = sum(1 if order[-1] == max(order) else 2 for order in map(memory_order, (k, v)))
    return (math.prod(compact_shape(q)[:-1]) + copies * math.prod(rows)) * width


def _is_drop(step: Step) -> bool:
    """Whether a step only sets some weights to 0."""
    if step.kind == "mul" and step.operand:
        return origin(step.operand)[0].dtype == bool
    return step.kind in ("keep", "hide") and step.fill == 0


def _moves(steps: Sequence[Step]) -> list[Node]:
    return [step.node for step in steps if step.kind == "move"]


def _as_edits(step: Step, moves: Sequence[Node]) -> Iterator[_Edit]:
    if step.operand and step.kind in ("mul", "div") and step.operand.is_scalar:
        with np.errstate(divide="ignore"):
            factor = np.float64(step.operand.scalar) ** (1 if step.kind == "mul" else -1)
        yield _Edit("scale", constant=float(factor))
    elif step.kind not in ("move", "cast"):
        yield _Edit(step.kind, step.operand and follow(step.operand, moves), step.fill)
    # In half precision, adding -1e4 leaves nothing of a score. A fully masked row shows that.
    is_cast = step.node.op == "cast" and step.node.dtype != step.node.inputs[0].dtype
    if (is_cast or step.kind in ("add", "sub")) and step.node.dtype != jnp.float32:
        yield _Edit("round", constant=jnp.finfo(step.node.dtype).nmant)


def _as_score_edit(edit: _Edit, x: Any) -> ScoreEdit:
    kind = _KINDS.get(edit.kind, edit.kind)
    if kind == "add":
        return ScoreEdit(kind, operand=(x if edit.kind == "add" else -x).astype(jnp.float32))
    if kind == "multiply":
        x = x.astype(jnp.float32)
        return ScoreEdit(kind, operand=x if edit.kind == "mul" else 1 / x)
    if kind == "mask":
        return ScoreEdit(kind, edit.constant, x if edit.kind == "keep" else ~x)
    if kind == "drop":  # The weights are dropped where the operand equals the constant.
        return ScoreEdit(kind, operand=x.astype(bool) != bool(edit.constant))
    return ScoreEdit(kind, edit.constant)


def _over_result(dot: Node, side: int) -> Node:
    """Broadcasts an operand of a dot over the result, with what is summed as one more axis."""
    assert dot.eqn
    batch, summed, free = factor(dot.eqn, side)
    first = len(dot.shape) - len(free) if side else len(batch)
    places = [*range(len(batch)), *range(first, first + len(free))]
    return _with_features(dot.inputs[side], batch + free, summed, dot.shape, places)


def _over_weights(dot: Node, side: int) -> Node:
    """Broadcasts an operand of a dot over the other, with its own axes as one more."""
    assert dot.eqn
    ours, theirs = factor(dot.eqn, side), factor(dot.eqn, 1 - side)
    shape, places = dot.inputs[1 - side].shape, theirs.batch + theirs.summed
    return _with_features(dot.inputs[side], ours.batch + ours.summed, ours.free, shape, places)


def _with_features(
    x: Node,
    dims: Sequence[int],
    features: Sequence[int],
    shape: Sequence[int],
    places: Sequence[int],
) -> Node:
    count = math.prod(x.shape[dim] for dim in features)
    x = reshaped(transposed(x, [*dims, *features]), [*(x.shape[dim] for dim in dims), count])
    return broadcast(x, [*shape, count], [*places, len(shape)])


def _grouped(
    node: Node,
    get: Getter,
    groups: Sequence[Sequence[int]],
    keep_ones: bool = False,
    large: float = math.inf,
    block: AxisSlice | None = None,
) -> jax.Array:
    """Computes a node with one axis for each group of its own. It is constant along the others."""
    order = [dim for dims in groups for dim in dims]
    order += sorted({*range(len(node.shape))} - {*order})
    x = compact(
        transposed(node, order), get, large, block and block._replace(axis=order.index(block.axis))
    )
    sizes = dict(zip(order, x.shape, strict=True))
    for dims in groups:
        if not keep_ones or (len(dims) > 1 and any(sizes[dim] > 1 for dim in dims)):
            sizes |= {dim: node.shape[dim] for dim in dims}
    x = jnp.broadcast_to(x, list(sizes.values()))
    return x.reshape([math.prod(sizes[dim] for dim in dims) for dims in groups])


def _with_empty_rows_zeroed(
    y: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, edits: Sequence[ScoreEdit]
) -> jax.Array:
    """The kernel gives NaN for a row of -infinity. Only the scores tell that from another NaN."""

    def by_definition() -> jax.Array:
        all_keys = jnp.broadcast_to(np.array([0, k.shape[1]], np.int32), (*q.shape[:2], 2))
        operands = reference.AttentionOperands(q, k, v, all_keys, edits=tuple(edits))
        return reference.attention(reference.AttentionOptions(empty=0), operands).astype(y.dtype)

    return lax.cond(_has_nan(y), by_definition, lambda: y)


@jax.custom_batching.custom_vmap
def _has_nan(x: jax.Array) -> jax.Array:
    """Has one answer for a whole `vmap`, under which a `cond` would otherwise run both branches."""
    return jnp.isnan(x.sum(dtype=jnp.float32))


_has_nan.def_vmap(lambda size, batched, x: (_has_nan(x), False))


def _widened(x: jax.Array, width: int) -> jax.Array:
    return x if x.shape[3] == width else jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[3])])


def _in_blocks(attend: Any, q: jax.Array, axis: int) -> jax.Array:
    """Calls `attend(queries, block)` on blocks of queries. The last may overlap the one before."""
    queries = q.shape[1]
    size = ceil_div(queries, ceil_div(queries, _MAX_QUERIES) * _QUERY_MULTIPLE) * _QUERY_MULTIPLE

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, queries - size)
        part = attend(lax.dynamic_slice_in_dim(q, start, size, 1), AxisSlice(axis, start, size))
        return lax.dynamic_update_slice_in_dim(y, part, start, 1)

    return lax.fori_loop(0, ceil_div(queries, size), step, jnp.zeros_like(q))
