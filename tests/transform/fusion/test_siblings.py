"""Matmuls that share an input make one kernel call."""

import functools

import jax.numpy as jnp
from jax import lax

from bitfold import Format, quantize


def test_projections_of_one_input_are_fused_across_other_work(bench):
    def f(p, x):
        q = jnp.tanh(x @ p["q"] + 1)
        k = jnp.einsum("btd,dhk->bthk", x, p["k"]).sum(2)
        return q * k, x @ p["v"].T

    p = {"q": bench.normal(40, 21), "k": bench.normal(40, 2, 21), "v": bench.normal(33, 40)}
    bench.function(f, p, bench.normal(2, 3, 40), matmul=1)


def test_fusion_sees_through_repeated_reshapes_and_casts(bench):
    def f(ws, x):
        return [x.astype(jnp.float32).reshape(6, 40) @ w for w in ws]

    x = bench.normal(2, 3, 40, dtype=jnp.bfloat16)
    bench.function(f, [bench.normal(40, 21), bench.normal(40, 33)], x, matmul=1)


def test_parts_of_a_split_weight_are_fused(bench):
    f = lambda w, x: [x @ part for part in jnp.split(w, 3, axis=1)]  # noqa: E731
    bench.function(f, bench.normal(40, 51), bench.normal(3, 40), matmul=1)


def test_layers_chosen_by_a_traced_index_are_fused(bench):
    def f(p, x):
        return lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ p[0][i]) * (x @ p[1][i]), x)

    p = [bench.normal(3, 40, 40), bench.normal(3, 40, 40)]
    bench.function(f, p, bench.normal(2, 40), matmul=3)


def test_a_weight_chosen_by_the_first_result_is_not_fused(bench):
    f = lambda p, x: x @ p[1][jnp.argmax(x @ p[0]) % 3]  # noqa: E731
    bench.function(f, [bench.normal(40, 21), bench.normal(3, 40, 21)], bench.normal(40), matmul=2)


def test_inputs_that_differ_in_value_role_or_window_are_not_fused(bench):
    ws, x = [bench.normal(40, 21), bench.normal(40, 21)], bench.normal(40, 40)
    bench.function(lambda p, x: (x[:3] @ p[0], x[3:6] @ p[1]), ws, x, matmul=2)
    bench.function(lambda p, x: (x @ p[0], jnp.einsum("db,df->bf", x, p[1])), ws, x, matmul=2)
    bench.function(lambda p, x: (x @ p[0][:30], x @ p[1][10:]), ws, x[:, :30], matmul=2)


def test_widths_are_fused_but_ways_of_rounding_activations_are_not(bench):
    x = bench.normal(3, 64)
    formats = {"0": "int4", "1": "int8/row", "2": Format("int4", activations="float")}
    model = functools.partial(
        lambda ws, x: [x @ w for w in ws], [bench.normal(64, 21) for _ in range(3)]
    )
    q = quantize(model, lambda path, _: formats[path], x)
    bench.close(bench.counted(q, x, matmul=2), bench.dequantized(q)(x), tolerance=0.02)


def test_weights_concatenated_for_one_product_stay_packed(bench):
    ws, x = [bench.normal(40, 21), bench.normal(40, 33)], bench.normal(3, 40)
    bench.function(lambda ws, x: x @ jnp.concatenate(ws, axis=1), ws, x, matmul=1)
    bench.function(lambda ws, x: jnp.concatenate([w.T for w in ws]) @ x.T, ws, x, matmul=1)


def test_a_concatenation_with_another_purpose_stays_float(bench):
    def f(ws, x):
        kept, stacked = jnp.concatenate(ws[1:], axis=1), jnp.concatenate(ws[1:], axis=0)
        return x @ ws[0], x @ kept, kept, jnp.tile(x, 2) @ stacked

    bench.function(f, [bench.normal(40, 21) for _ in range(3)], bench.normal(3, 40), matmul=1)
