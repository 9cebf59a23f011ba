"""Operations that do several steps of a model in one kernel call, for the replay to use.

They take and return float32, run on one device, and have no derivatives: the replay takes those
from the model's own steps.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold._compat.partitioning import may_split
from bitfold.formats.format import Format
from bitfold.formats.qarray import QArray
from bitfold.ops.backends.reference import Norm
from bitfold.ops.backends.table import REFERENCE, Backend, activation_mode, choose, current
from bitfold.ops.batching import any_batched, batch_all, merge_leading
from bitfold.ops.epilogue import Affine, Epilogue
from bitfold.ops.matmul import span_matmul
from bitfold.ops.scores import ScoreEdit
from bitfold.ops.spans import Spans
from bitfold.ops.windows import Windows, patch_rows

MAX_AXES = 3  # Of an image, as `Windows::kAxes` in kernels/cpu/windows.h.


def obstacle() -> str | None:
    """Says why the replay should leave a model's steps apart, if it should."""
    if "convolution" not in current().kernels:
        return "only the CPU kernels do that"
    return "JAX has several devices" if may_split() else None


def can_convolve(format: Format) -> bool:
    is_rounded_in_xla = activation_mode(format) in ("fixed", "half")
    return not is_rounded_in_xla and choose("convolution", format) is not REFERENCE


def can_attend(head_size: int) -> bool:
    return choose("edited_attention", head_size) is not REFERENCE


def convolve(
    x: jax.Array,
    spans: Spans,
    epilogues: Sequence[Epilogue],
    windows: Windows = (),
    channels_first: bool = False,
    is_gated: bool = False,
) -> list[jax.Array]:
    """Multiplies the `patch_rows` of `x` `[batch, *space, C]` by each span, which has one entry.

    Each result is `[batch * places, count]`, after its epilogue. With no windows this is a matmul.
    If a matmul of two spans `is_gated`, its one result is the product of theirs.
    """
    format = spans[0].weight.format
    options = activation_mode(format), windows, channels_first, is_gated
    return _run("convolution", choose("convolution", format), options, x, tuple(spans), *epilogues)


def depthwise(
    x: jax.Array, w: QArray | jax.Array | None, epilogue: Epilogue, windows: Windows
) -> jax.Array:
    """Convolves each channel of `x` `[batch, *space, C]` alone, giving `[batch * places, C]`.

    `w` is `[taps, C]`, or a `QArray` with a column for each channel. None takes maxima instead.
    """
    return _run("depthwise", choose("depthwise", None), (windows,), x, w, epilogue)


def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array, norm: Norm) -> jax.Array:
    """Normalizes each row of `x` `[rows, n]`."""
    return _run("normalize", choose("normalize", None), (norm,), x, Affine(scale, bias))


def attend(q: jax.Array, k: jax.Array, v: jax.Array, edits: Sequence[ScoreEdit]) -> jax.Array:
    """As `attention` with a scale of 1 and these edits. A row of only -infinity gives NaN."""
    return _attend(choose("edited_attention", q.shape[-1]), q, k, v, tuple(edits))


@jax.jit(static_argnums=(0, 1, 2))
def _run(op: str, backend: Backend, options: tuple[Any, ...], *operands: Any) -> Any:
    """Under `vmap`, gives the kernel more rows, unless they would be copies or weights differ."""
    definition = _convolve_in_steps if op == "convolution" else REFERENCE.kernels[op].run
    in_steps = functools.partial(definition, *options)
    if backend is REFERENCE:
        return in_steps(*operands)
    call = jax.custom_batching.custom_vmap(functools.partial(backend.kernels[op].run, *options))

    @call.def_vmap
    def _(size: int, batched: Any, x: jax.Array, w: Any, *epilogues: Epilogue) -> Any:
        def joined(array: Any, has: Any) -> Any:
            return jax.tree.map(merge_leading, batch_all(size, array, has))

        by_column = [(each.scale, each.bias, each.earlier) for each in batched[2:]]
        if size == 0 or not batched[0] or any_batched((batched[1], by_column)):
            results = _mapped(in_steps, batched)(x, w, *epilogues)
        else:
            own = (
                dataclasses.replace(each, residual=joined(each.residual, has.residual))
                for each, has in zip(epilogues, batched[2:], strict=True)
            )
            rows = call(merge_leading(x), w, *own)
            results = jax.tree.map(lambda y: y.reshape(size, -1, y.shape[1]), rows)
        return results, jax.tree.map(lambda _: True, results)

    return call(*operands)


def _convolve_in_steps(
    mode: str,
    windows: Windows,
    channels_first: bool,
    is_gated: bool,
    x: jax.Array,
    spans: Spans,
    *epilogues: Epilogue,
) -> list[jax.Array]:
    sums = span_matmul(patch_rows(x, windows, channels_first)[None], *spans)
    ys = [finish(y[0]) for finish, y in zip(epilogues, sums, strict=True)]
    return [jnp.multiply(*ys)] if is_gated else ys


@jax.jit(static_argnums=0)
def _attend(backend: Backend, *operands: Any) -> jax.Array:
    call = jax.custom_batching.custom_vmap(backend.kernels["edited_attention"].run)

    @call.def_vmap
    def _(size: int, batched: Any, *operands: Any) -> tuple[jax.Array, bool]:
        (queries, heads, width), key_heads = operands[0].shape[-3:], operands[1].shape[-2]
        # The kernel would need a copy of shared keys or values for each element of the batch.
        if size == 0 or (not all(batched[1:3]) and queries * heads < 2 * key_heads * width):
            return _mapped(REFERENCE.kernels["edited_attention"].run, batched)(*operands), True
        qkv = batch_all(size, operands[:3], tuple(batched[:3]))

        def joined(operand: jax.Array, has: bool) -> jax.Array:
            if not has and len(operand) == 1:
                return operand
            return merge_leading(jnp.broadcast_to(operand, qkv[0].shape[:2] + operand.shape[-3:]))

        edits = jax.tree.map(joined, operands[3], batched[3])
        return call(*map(merge_leading, qkv), edits).reshape(qkv[0].shape), True

    return call(*operands)


def _mapped(function: Callable[..., Any], batched: Any) -> Callable[..., Any]:
    return jax.vmap(function, jax.tree.map(lambda has: 0 if has else None, tuple(batched)))
