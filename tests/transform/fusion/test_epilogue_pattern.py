"""The steps after a product run in its kernel call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bitfold

ACTIVATIONS = [
    ("relu", jax.nn.relu),
    ("relu", lambda x: jnp.where(x < 0, 0, x)),
    ("relu6", jax.nn.relu6),
    ("clamp", jax.nn.hard_tanh),
    ("leaky_relu", lambda x: jnp.maximum(x, 0.2 * x)),
    ("sigmoid", lambda x: 1 / (1 + jnp.exp(-x))),
    ("swish", jax.nn.silu),
    ("swish", lambda x: x * jax.nn.sigmoid(1.702 * x)),
    ("swish", lambda x: x / (1 + jnp.exp(-1.01 * x))),
    ("hard_swish", lambda x: x * jax.nn.relu6(x + 3) / 6),
    ("gelu", functools.partial(jax.nn.gelu, approximate=False)),
    ("gelu", lambda x: 0.5 * x * (1 + lax.erf(x / np.sqrt(2).item()))),
    ("tanh_gelu", jax.nn.gelu),
    ("tanh_gelu", lambda x: x * jax.nn.sigmoid(1.5957691 * (x + 0.044715 * x**3))),
    ("swish", lambda x: 0.5 * x * (1 + jnp.tanh(x / 2))),
    (None, jax.nn.elu),
    (None, jnp.nan_to_num),
    (None, lambda x: jnp.where(x > 0, x, 0)),  # It turns NaN into 0.
    (None, jax.nn.mish),
    (None, lambda x: x * jnp.tanh(1.01 * x)),
    (None, lambda x: jnp.where(x == 0.123, 1, x * (x > 0) + 0 * x)),
    (None, lambda x: jnp.where(x > 1e-3, x, 0)),
]


@pytest.mark.parametrize(("name", "activation"), ACTIVATIONS)
def test_an_activation_is_known_in_its_usual_spellings(bench, fusions, name, activation):
    p = bench.normal(40, 21) * 8, bench.normal(21)
    found = fusions(lambda p, x: activation(x @ p[0] + p[1]), p, bench.normal(7, 40))
    assert found == {"matmul + bias" + (f" + {name}" if name else ""): 1}


CHAINS = {
    "matmul + scale + bias + residual + relu": lambda y, b, r: jax.nn.relu((y - b) / (2 + b) + r),
    "matmul + scale + bias + relu": lambda y, b, r: jax.nn.relu((y + b - 1) / (2 + b) * b + 3),
    "matmul + bias + residual": lambda y, b, r: r + y + b,
    "matmul + scale + bias": lambda y, b, r: (y.reshape(6, 3, 7) + b.reshape(3, 7)).mT * 2,
    "matmul + residual": lambda y, b, r: (y.swapaxes(0, 1) + jnp.sin(r).swapaxes(0, 1)) * b,
    "matmul + bias": lambda y, b, r: (z := y + b, jax.nn.relu(z)),
    "matmul + scale": lambda y, b, r: (y * b).astype(jnp.float16).astype(jnp.float32) + r,
    None: lambda y, b, r: y * r[..., :1] + b,
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_fused_as_far_as_it_can_be(bench, fusions, name):
    p, x, r = (
        (bench.normal(40, 21), bench.normal(21)),
        bench.normal(2, 3, 40),
        bench.normal(2, 3, 21),
    )
    found = fusions(lambda p, x, r: CHAINS[name](x @ p[0], p[1], r), p, x, r)
    assert found == ({name: 1} if name else {})


@pytest.mark.parametrize("rows", [1, 3])
def test_siblings_keep_one_call_with_an_epilogue_each(bench, fusions, rows):
    def f(p, x):
        return jax.nn.silu(x @ p[0] + p[2]), x @ p[1] + p[2]

    p, x = [bench.normal(40, 21), bench.normal(40, 21), bench.normal(21)], bench.normal(rows, 40)
    assert fusions(f, p, x) == {"matmul + bias + swish": 1, "matmul + bias": 1}
    bench.function(f, p, x, matmul=1)


GATES = [
    ({"gated matmul + bias + swish": 1}, lambda a, b, c: jax.nn.silu(a + c) * (b + c)),
    ({"gated matmul + tanh_gelu": 1}, lambda a, b, c: a * jax.nn.gelu(b)),
    ({"gated matmul": 1}, lambda a, b, c: a * b),
    ({"matmul + relu": 1}, lambda a, b, c: (jax.nn.relu(a) * b, b)),
    ({"matmul + relu": 1}, lambda a, b, c: jax.nn.relu(a.mT) * b),
    ({"matmul + relu": 1}, lambda a, b, c: jax.nn.relu(a) / (1 + b * b)),
]


@pytest.mark.parametrize(("expected", "gate"), GATES)
def test_a_gate_is_applied_in_the_call_that_makes_its_values(bench, fusions, expected, gate):
    def f(p, x):
        return gate(x @ p[0], x @ p[1], p[2])

    p, x = [bench.normal(40, 21), bench.normal(40, 21), bench.normal(21)], bench.normal(2, 21, 40)
    assert fusions(f, p, x) == expected
    assert fusions(lambda p, x: jax.vmap(f, (None, 0))(p, x), p, x) == expected
    packed = [*(bitfold.pack(w, "int8", activations="float") for w in p[:2]), p[2]]

    def gradient(fuse):
        call = bitfold.intercept(f, fuse=fuse)
        return jax.grad(lambda x: jax.tree.leaves(jax.vmap(call, (None, 0))(packed, x))[0].sum())(x)

    bench.close(gradient(True), gradient(False), 1e-5)


def test_a_residual_that_is_computed_later_is_computed_first(bench, fusions):
    def f(p, x):
        shortcut = x[::-1] @ p[0]
        return jax.nn.relu(shortcut + jax.nn.relu(x @ p[1]) @ p[2])

    found = fusions(f, [bench.normal(40, 40) for _ in range(3)], bench.normal(3, 40))
    assert found == {"matmul + relu": 1, "matmul + residual + relu": 1}


def test_a_part_of_a_weight_that_starts_inside_a_tile_has_its_epilogue(bench, fusions):
    f = lambda p, x, r: jax.nn.gelu(x @ p[0][:, 5:42] * p[1] + r)  # noqa: E731
    p = bench.normal(40, 50), bench.normal(37)
    assert len(fusions(f, p, bench.normal(9, 40), bench.normal(9, 37))) == 1


def test_derivatives_are_those_of_the_model_s_own_steps(bench):
    @jax.custom_jvp
    def leaky_backwards(x):
        return jnp.maximum(x, 0)

    leaky_backwards.defjvp(lambda p, t: (leaky_backwards(*p), 3 * t[0]))
    f = lambda p, x: leaky_backwards(x @ p[0] + p[1] + x)  # noqa: E731
    x = bench.normal(2, 3, 40)
    q = bench.function(f, (bench.normal(40, 40), bench.normal(40)), x[0], matmul=1)
    assert bitfold.report(q).fused == (("matmul + bias + residual + relu", 1),)

    def gradients(model, w):
        loss = lambda b, x: jax.vmap(lambda x: model((w, b), x))(x).sum()  # noqa: E731
        return jax.grad(loss, (0, 1))(q.model.args[0][1], x)

    w = q.model.args[0][0]
    bench.close(gradients(bitfold.intercept(f), w), gradients(f, w.dequantize()))


def test_a_batch_of_models_can_be_mapped(bench):
    f = lambda p, x: jax.nn.relu(x @ p[0] + p[1])  # noqa: E731
    w = bitfold.pack(bench.normal(3, 40, 21), "int8", axis=1, activations="float")
    b, x = bench.normal(3, 21), bench.normal(5, 40)
    expected = jax.vmap(f, (0, None))((w.dequantize(), b), x)
    bench.close(jax.vmap(bitfold.intercept(f), (0, None))((w, b), x), expected)


def test_an_empty_batch_and_an_open_one_work(bench):
    f = lambda w, x: jax.nn.standardize(jax.nn.relu(x @ w + 1))  # noqa: E731
    q = bitfold.quantize(functools.partial(f, bench.normal(64, 32)), "int4", jnp.zeros(64))
    assert jax.vmap(q)(jnp.zeros((0, 64))).shape == (0, 32)
    open_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), jnp.float32)
    assert jax.eval_shape(q, open_batch).shape == (open_batch.shape[0], 32)


def test_a_result_that_only_a_derivative_reads_is_kept(bench, fusions):
    first = jax.custom_jvp(lambda a, b: a)
    first.defjvp(lambda p, t: (p[0], t[1]))
    both = jax.jit(lambda y: (jax.nn.relu(y), jax.nn.sigmoid(y)))
    fusions(lambda w, x: jnp.sin(first(*both(x @ w))), bench.normal(40, 21), bench.normal(3, 40))


def test_a_long_chain_of_steps_does_not_overflow_the_stack(bench, fusions):
    f = lambda w, x, h: x @ w * functools.reduce(lambda h, _: h * 0.99 + 0.01, range(300), h)  # noqa: E731
    fusions(f, bench.normal(40, 21), bench.normal(3, 40), bench.normal(21))


def test_bfloat16_keeps_its_type(bench, fusions):
    w, b, x = (bench.normal(*s, dtype=jnp.bfloat16) for s in [(64, 32), (32,), (3, 64)])
    found = fusions(lambda p, x: jax.nn.gelu(x @ p[0] + p[1]), (w, b), x, tolerance=0.02)
    assert found == {"matmul + bias + tanh_gelu": 1}
