import re

import jax
import numpy as np
import pytest

from bitfold.ops.backends.pages import HEAD_AXIS, Placement, page_shapes
from bitfold.ops.paged_attention import paged_attention

pytestmark = pytest.mark.devices
COUNT = 61  # Of pages. No other axis has this size.


def decode(pages, q, k, sinks):
    table = np.array([[7, 3], [5, -1]], np.int32)
    placement = Placement(table, np.array([0, 0, -1, 1], np.int32), np.array([2, 0], np.int32))

    def step(i, state):
        y, pages = state
        positions = i * np.array([2, 2, 0, 1], np.int32) + np.array([0, 1, 0, 0], np.int32)
        y, pages = paged_attention(y, k, k, pages, placement, positions, scale=1, sinks=sinks)
        return paged_attention(q + y, None, None, pages, placement, positions, scale=1)

    return jax.lax.fori_loop(0, 3, step, (q, pages))


@pytest.mark.parametrize("kernels", ["", "jax"])
@pytest.mark.parametrize("divides", [True, False], ids=["split", "replicated"])
def test_each_device_updates_its_pages_in_place(cluster, monkeypatch, divides, kernels):
    monkeypatch.setenv("BITFOLD_KERNELS", kernels)
    kv_heads = cluster.shards if divides else 3 * cluster.shards // 2  # A factor may be common.
    heads = kv_heads * cluster.shards
    shapes = page_shapes(COUNT, kv_heads, 16, "int8")
    pages = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    q, k = cluster.normal(4, heads, 16), cluster.normal(4, kv_heads, 16)
    sinks, axis = cluster.normal(heads), "model" if divides else None
    split = jax.tree.map(lambda x: cluster.put(x, *[None] * HEAD_AXIS, axis), pages)
    args = split, cluster.put(q, None, "model"), cluster.put(k, None, axis), sinks

    with cluster.active():
        program = jax.jit(lambda *a: decode(*a), donate_argnums=0).lower(*args).compile()
        found = program(*args)
    moves = rf"= \S*\[{COUNT},\S* (?:copy|dynamic-slice|all-\S+|collective-permute)\(.*"
    assert not re.findall(moves, program.as_text())
    assert divides <= ("all-" not in program.as_text())
    assert cluster.share(found[1]) == (1 / cluster.shards if divides else 1)
    cluster.close(found, jax.jit(lambda *a: decode(*a))(pages, q, k, sinks))
