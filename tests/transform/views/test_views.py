"""Weights that are rearranged before they are used."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bitfold import intercept, pack, quantize, report

# The function, the shapes of the weight and the input, and the axes to pack along.
PRODUCTS = {
    "whole window": (
        lambda w, x: x @ lax.dynamic_slice(w, (0, 0), w.shape),
        (40, 21),
        (3, 40),
        (0,),
    ),
    "matmul": (lambda w, x: x @ w, (40, 21), (3, 40), (0,)),
    "vector": (lambda w, x: x @ w, (40, 21), (40,), (0,)),
    "on the left": (lambda w, x: w @ x, (21, 40), (40, 3), (1,)),
    "transposed": (lambda w, x: jnp.dot(x, w.T), (21, 40), (2, 3, 40), (1,)),
    "into heads": (lambda w, x: jnp.einsum("bd,dhk->hbk", x, w), (40, 3, 7), (2, 40), (0,)),
    "out of heads": (lambda w, x: jnp.einsum("bkh,hkd->bd", x, w), (3, 20, 9), (2, 20, 3), (0, 1)),
    "heads first": (lambda w, x: jnp.einsum("bd,hdk->bhk", x, w), (3, 40, 7), (2, 40), (1,)),
    "wide heads": (lambda w, x: jnp.einsum("bd,hkd->bkh", x, w), (3, 32, 40), (2, 40), (2,)),
    "batched": (lambda w, x: jnp.einsum("bed,edf->bef", x, w), (3, 40, 7), (2, 3, 40), (1,)),
    "batch last": (lambda w, x: jnp.einsum("bed,dfe->bef", x, w), (40, 7, 3), (2, 3, 40), (0,)),
    "apart": (lambda w, x: jnp.einsum("bij,ifj->bf", x, w), (5, 20, 9), (2, 5, 9), (0, 2)),
    "merged": (lambda w, x: x @ w.reshape(60, 9), (3, 20, 9), (2, 60), (0, 1)),
    "columns": (lambda w, x: x @ w[:, 5:38], (40, 50), (3, 40), (0,)),
    "strided columns": (lambda w, x: x @ w[:, 1::3], (40, 50), (3, 40), (0,)),
    "sparse columns": (lambda w, x: x @ w[:, 1::20], (40, 50), (3, 40), (0,)),
    "reversed": (lambda w, x: x @ w[::-1, ::-1], (40, 20), (3, 40), (0,)),
    "rows": (lambda w, x: x @ w[7:37], (40, 21), (3, 30), (0,)),
    "strided rows": (lambda w, x: x @ w[1::2], (40, 21), (3, 20), (0,)),
    "layer": (lambda w, x: x @ w[2], (4, 40, 21), (3, 40), (1,)),
    "listed": (lambda w, x: x @ list(w)[1].T, (4, 21, 40), (3, 40), (2,)),
    "third": (lambda w, x: x @ w.reshape(40, 3, 17)[:, 1], (40, 51), (3, 40), (0,)),
    "interleaved": (
        lambda w, x: jnp.einsum("bd,dhk->bhk", x, w.reshape(40, 2, 3, 16)[:, :, 2]),
        (40, 96),
        (3, 40),
        (0,),
    ),
    "broadcast": (lambda w, x: x @ jnp.broadcast_to(w, (2, 40, 21)), (40, 21), (2, 3, 40), (0,)),
    "copied": (lambda w, x: x @ lax.stop_gradient(jnp.array(w)[None])[0], (40, 21), (3, 40), (0,)),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_rearranged_weight_reaches_the_kernel(bench, case):
    function, shape, x, axes = PRODUCTS[case]
    q = bench.function(function, bench.normal(*shape), bench.normal(*x), matmul=1)
    (weight,) = report(q).weights
    assert (weight.axes, weight.uses, weight.note) == (axes, ("matmul",), "")


@pytest.mark.parametrize("index", [0, 2, -1, 99])
def test_traced_indices_choose_layers_rows_and_columns(bench, index):
    def f(w, x, i):
        layer = lax.dynamic_slice_in_dim(w[i], 3 * i, 30, axis=0)
        return x @ lax.dynamic_slice_in_dim(layer, 5 * i, 11, axis=1)

    bench.function(f, bench.normal(4, 40, 21), bench.normal(3, 30), jnp.int32(index), matmul=1)


LOOKUPS = {
    "index": lambda w, ids: w[ids],
    "take": lambda w, ids: jnp.take(w, ids, axis=0),
    "clip": lambda w, ids: jnp.take(w, ids, axis=0, mode="clip"),
    "fill": lambda w, ids: w.at[ids].get(mode="fill", fill_value=7.0),
    "vmap": lambda w, ids: jax.vmap(lambda i: w[i])(ids.ravel()),
    "scalar": lambda w, ids: w[ids[0, 1]],
    "scalar take": lambda w, ids: jnp.take(w, ids[1, 0], axis=0),
    "part of each row": lambda w, ids: w[ids, 3:20],
    "transposed": lambda w, ids: w.T[:, ids],
    "narrow ids": lambda w, ids: w[ids.astype(jnp.uint8)],
    "window": lambda w, ids: 2 * lax.dynamic_slice_in_dim(w, ids[0, 1], 4),
    "whole window": lambda w, ids: 2 * lax.dynamic_slice(w, (0, 0), w.shape),
}


@pytest.mark.parametrize("case", LOOKUPS)
def test_lookups_unpack_rows_and_keep_their_behaviour_out_of_range(bench, case):
    ids = jnp.array([[0, 5, 299], [300, -1, -400]])
    q = bench.function(LOOKUPS[case], bench.normal(300, 40), ids, lookup=1)
    (weight,) = report(q).weights
    assert (weight.axes, weight.uses, weight.note) == ((1,), ("lookup",), "")


def test_a_tied_table_is_packed_once_for_the_lookup_and_the_head(bench):
    table = bench.normal(50, 40)
    f = lambda p, ids: p["embed"][ids] @ p["head"].T  # noqa: E731
    q = bench.function(f, {"embed": table, "head": table}, jnp.arange(60) % 50, matmul=1, lookup=1)
    (weight,) = report(q).weights
    assert (weight.path, weight.aliases, weight.uses) == ("embed", ("head",), ("lookup", "matmul"))
    assert q.model.args[0]["embed"] is q.model.args[0]["head"]


def test_rows_of_stacked_tables_are_looked_up(bench):
    w, ids = bench.normal(3, 30, 40), jnp.array([[1, 2], [29, 0], [7, 7]])
    bench.function(lambda w, ids: jax.vmap(lambda t, i: t[i])(w, ids), w, ids, lookup=1)
    bench.function(lambda w, ids: w[jnp.arange(3)[:, None], ids], w, ids, lookup=1)
    bench.function(lambda w, ids: w[ids % 3] + 1, w, ids, lookup=1)


@pytest.mark.parametrize("pick", [lambda w, i: w[i], lambda w, i: jnp.take(w, i, axis=0)])
def test_gathered_experts_are_multiplied_in_place(bench, pick):
    def f(p, x, ids):
        h = jnp.einsum("td,tkdf->tkf", x, pick(p["up"], ids))
        return jnp.einsum("tkf,tkdf->tkd", h, pick(p["down"], ids))[:, ::-1]

    p = {"up": bench.normal(4, 40, 33), "down": bench.normal(4, 40, 33)}
    bench.function(f, p, bench.normal(3, 40), jnp.array([[0, 3], [2, 2], [1, 9]]), matmul=2)


def test_a_slice_of_gathered_experts_is_still_a_weight(bench):
    def f(w, x, ids):
        return sum(jnp.einsum("td,tdf->tf", x, w[ids][:, k]) for k in range(2))

    ids = jnp.array([[0, 3], [2, 2], [1, 0]])
    bench.function(f, bench.normal(4, 40, 33), bench.normal(3, 40), ids, matmul=1)


@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_experts_reach_the_kernel(bench, transposed):
    def f(w, x, sizes):
        return lax.ragged_dot(x, w.mT if transposed else w, sizes)

    w = bench.normal(3, 21, 40) if transposed else bench.normal(3, 40, 21)
    q = bench.function(f, w, bench.normal(9, 40), jnp.array([2, 0, 6]), matmul=1)
    assert report(q).weights[0].uses == ("experts",)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_keep_their_dtype(bench, dtype):
    w, x = bench.normal(40, 21, dtype=dtype), bench.normal(3, 40, dtype=dtype)
    bench.function(lambda w, x: x @ w, w, x, matmul=1, tolerance=0.02)
    f = lambda w, x: x @ w.astype(dtype)  # noqa: E731
    bench.function(f, bench.normal(40, 21), x, matmul=1, tolerance=0.02)


def test_widening_a_weight_does_not_round_through_its_stored_dtype(bench):
    w = pack(bench.normal(50, 40, dtype=jnp.bfloat16), "int8", axis=1)
    rows = intercept(lambda w: w.astype(jnp.float32)[jnp.arange(50)])(w)
    np.testing.assert_array_equal(rows, w.dequantize(jnp.float32))


def test_of_two_weights_multiplied_together_the_larger_is_packed(bench):
    p = {"small": bench.normal(8, 40), "large": bench.normal(40, 64)}
    q = bench.function(lambda p: p["small"] @ p["large"], p, matmul=1)
    notes = {weight.path: weight.note for weight in report(q).weights}
    assert notes == {"large": "", "small": "multiplied by another weight"}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w, x: x @ (2 * w), "used by mul"),
        (lambda w, x: x, "not used by the example call"),
        (lambda w, x: x[:, :21] @ w.reshape(21, 40), "reshaped in a way that mixes its axes"),
        (lambda w, x: x @ w.astype(jnp.int8), "cast to int8"),
        (lambda w, x: (x + 1j) @ w, "complex64"),
        (lambda w, x: jnp.vdot(w, x[0, :, None] * jnp.ones(21)), "not used as a matrix"),
    ],
)
def test_a_weight_that_no_kernel_can_use_stays_float_with_a_reason(bench, function, reason):
    model, x = functools.partial(function, bench.normal(40, 21)), bench.normal(3, 40)
    with pytest.warns(UserWarning, match="No weight was quantized"):
        q = quantize(model, "int4", x)
    assert reason in report(q).weights[0].note
    np.testing.assert_allclose(q(x), model(x), atol=1e-5)


def test_a_use_across_the_packed_axis_is_dequantized_and_reported(bench):
    f = lambda w, x: jnp.tanh(x @ w) @ w.T @ w  # noqa: E731
    q = bench.function(f, bench.normal(40, 33), bench.normal(3, 40), matmul=2, lookup=1)
    assert report(q).weights[0].note == "dequantized: a matmul runs across the packed axes"


def random_rearrangement(rng, shape):
    """A chain of slices, transposes, reversals and reshapes."""
    steps = []
    for _ in range(4):
        dim, kind = rng.integers(len(shape)), rng.integers(5)
        start = rng.integers(shape[dim] // 2 + 1)
        index = (slice(None),) * dim + (slice(start, None, rng.integers(1, 3)),)
        order = rng.permutation(len(shape))
        split = (*shape[:dim], 2, -1, *shape[dim + 1 :]) if shape[dim] % 2 == 0 else shape
        merged = (-1, *shape[2:]) if len(shape) > 2 else shape
        step = [
            functools.partial(lambda index, w: w[index], index),
            functools.partial(jnp.transpose, axes=order),
            functools.partial(jnp.flip, axis=dim),
            functools.partial(jnp.reshape, shape=split),
            functools.partial(jnp.reshape, shape=merged),
        ][kind]
        steps.append(step)
        shape = jax.eval_shape(step, jax.ShapeDtypeStruct(shape, jnp.float32)).shape
    return lambda w: functools.reduce(lambda w, step: step(w), steps, w), shape


@pytest.mark.filterwarnings("ignore:This call dequantizes")
@pytest.mark.parametrize("seed", range(24))
def test_any_rearrangement_of_any_packing_gives_the_dequantized_values(bench, seed):
    rng = np.random.default_rng(seed)
    axes = [(0,), (1,), (2,), (0, 1), (1, 2), (0, 2)][seed % 6]
    w = pack(bench.normal(6, 20, 36), "int4", axes, activations="float")
    rearrange, shape = random_rearrangement(rng, w.shape)
    inputs = [bench.normal(2, size) for size in shape]

    def f(w):
        view = rearrange(w)
        return view + 1, [jnp.tensordot(x, view, (1, dim)) for dim, x in enumerate(inputs)]

    with pytest.warns(UserWarning, match="dequantizes"):
        bench.close(intercept(f)(w), jax.jit(f)(w.dequantize()))


@pytest.mark.parametrize("first", [(64, 0), (96, 1), (64, 1)])
def test_slices_of_slices_run_in_a_batched_cond(bench, first):
    def product(w, x, i):
        size, axis = first
        window = lax.dynamic_slice_in_dim(w, 3 * i, size, axis)
        return x @ lax.dynamic_slice_in_dim(window, 8 * i, 32, 1)

    def run(w, xs, ids):
        return jax.vmap(lambda x, i: lax.cond(i > 0, lambda: product(w, x, i), lambda: x[:32]))(
            xs, ids
        )

    args = bench.normal(3, 64), jnp.arange(3)
    qmodel = quantize(
        functools.partial(run, bench.normal(64, 96)), "int4", *args, activations="float"
    )
    assert report(qmodel).weights[0].format is not None
    bench.close(qmodel(*args), bench.dequantized(qmodel)(*args))
