"""Calls the CPU kernel of paged attention."""

import jax
import numpy as np

from bitfold.ops.backends import cpu
from bitfold.ops.backends.pages import PagedOperands, PagedOptions, Pages


def paged_attention(
    instruction_set: str, options: PagedOptions, operands: PagedOperands
) -> tuple[jax.Array, Pages]:
    pages, (table, sequences, prompt_lengths), positions, q, *optional = operands
    written = [] if operands.k is None else jax.tree.leaves(pages)
    y, *new = cpu.call(
        "paged_attention",
        instruction_set,
        [q.shape, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written)],
        *jax.tree.leaves((q, table, pages, sequences, prompt_lengths, positions, optional)),
        in_place={2 + i: 1 + i for i in range(len(written))},
        scale=np.float32(options.scale),
        epsilon=np.float32(options.epsilon),
        window=np.int32(options.window),
        rotated_pairs=np.int32(0 if operands.cos is None else operands.cos.shape[1]),
        optional=np.array([x is not None for x in optional], np.int32),
    )
    return y, Pages(*new) if new else pages
