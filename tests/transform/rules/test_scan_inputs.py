"""A scan's large inputs are computed inside it, with the same values and derivatives."""

import jax
import jax.numpy as jnp
import pytest

from bitfold.ops.backends.dispatch import current

BATCH, TOKENS, WIDTH, STATE = 2, 33, 64, 16


def by_einsum(dt, a, b):
    decay = jnp.exp(jnp.einsum("bld,dn->lbdn", dt, a))
    return decay, jnp.einsum("bld,bln,bld->bldn", dt, b, dt).swapaxes(0, 1)


def by_broadcast(dt, a, b):
    decay = jnp.exp(dt[..., None] * a)
    return decay.swapaxes(0, 1), ((decay - 1) / a * b[:, :, None]).swapaxes(0, 1)


def mixing_steps(dt, a, b):
    decay, added = by_broadcast(dt, a, b)
    return decay, jnp.cumsum(added, 0)


@pytest.mark.parametrize(
    ("discretize", "reverse", "is_moved"),
    [(by_einsum, False, True), (by_broadcast, True, True), (mixing_steps, False, False)],
)
def test_a_selective_scan_writes_out_no_state_for_each_token(bench, discretize, reverse, is_moved):
    def step(h, inputs):
        h = inputs[0] * h + inputs[1]
        return h, h.max(-1)

    def apply(p, x):
        dt, a = jax.nn.softplus(x @ p["dt"]), -jnp.exp(p["a"])
        inputs = discretize(dt, a, x[..., :STATE])
        return jax.lax.scan(step, jnp.zeros((BATCH, WIDTH, STATE)), inputs, reverse=reverse)[1]

    params = {"dt": bench.normal(32, WIDTH), "a": bench.normal(WIDTH, STATE)}
    qmodel = bench.function(apply, params, x := bench.normal(BATCH, TOKENS, 32), matmul=1)
    twin = bench.dequantized(qmodel)
    gradient = jax.jit(jax.grad(lambda x, m: jnp.square(m(x)).sum()))
    bench.close(gradient(x, qmodel), gradient(x, twin), 1e-3)
    program = jax.jit(lambda m, x: m(x)).lower(qmodel, x).as_text()
    is_written = f"{TOKENS}x{BATCH}x{WIDTH}x{STATE}x" in program
    assert is_written != (is_moved and current().library == "cpu")
