"""A report tells the whole truth about a model."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import bitfold


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_matrix_that_is_closed_over_is_counted_and_warned_of(bench, wrap):
    large, x = bench.normal(64, 512), jnp.zeros((2, 32))
    model = functools.partial(wrap(lambda w, x: x @ w @ large.T.T), bench.normal(32, 64))
    with pytest.warns(UserWarning, match=r"closes over 0.131 MB.*\(64, 512\)"):
        report = bitfold.report(bitfold.quantize(model, "int4", x))
    assert "1 of 2 weights packed" in repr(report) and report.bits_per_weight > 30


def unused_square(w, x):
    return jax.jit(lambda w: (x @ w, w * w))(w)[0]


def lstm():
    net = nn.RNN(nn.OptimizedLSTMCell(64))
    return functools.partial(net.apply, net.init(jax.random.key(0), jnp.ones((2, 3, 64))))


@pytest.mark.parametrize(
    ("make", "unpacks"),
    [
        (lstm, False),
        (lambda: functools.partial(unused_square, jnp.ones((64, 64))), False),
        (lambda: functools.partial(lambda w, x: x @ w + (w * w).sum(), jnp.ones((64, 64))), True),
    ],
)
def test_the_report_and_the_audit_agree_on_what_is_unpacked(bench, make, unpacks):
    qmodel = bitfold.quantize(make(), "int4", x := jnp.ones((2, 3, 64)))
    assert any("dequantized" in row.note for row in bitfold.report(qmodel).weights) == unpacks
    assert any(f.kind == "unpacked" for f in bitfold.audit(qmodel, x).findings) == unpacks


@pytest.mark.parametrize("shape", [(8, 32, 64), (8, 64, 32)])
@pytest.mark.parametrize("spelling", ["tkf,tkfd,tk->td", "tkf,tkfd,tk->d", "tkf,tkfd,tk->dt"])
def test_a_sum_over_gathered_experts_runs_on_the_kernel(bench, shape, spelling):
    def f(w, h, ids, gates):
        return jnp.einsum(spelling, h, w[ids], gates)

    ids = jnp.array([[0, 7], [3, 3], [5, 1]])
    inputs = bench.normal(3, 2, shape[1]), ids, bench.normal(3, 2)
    (row,) = bitfold.report(bench.function(f, bench.normal(*shape), *inputs, matmul=1)).weights
    assert row.format and not row.note
