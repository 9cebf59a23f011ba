"""Short sums are respelled for XLA's CPU compiler, with the same values and derivatives."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from bitfold._compat.partitioning import may_split
from bitfold.ops.backends.dispatch import current


def in_loop(function, x):
    return jax.lax.map(function, jnp.stack([x, 2 * x]))


@pytest.mark.parametrize("run", [lambda function, x: function(x), in_loop])
@pytest.mark.parametrize(
    ("shape", "axes", "is_short"),
    [
        ((2500, 2), 0, True),
        ((700, 3, 4), (1, 2), True),
        ((2, 40), 1, False),
        ((70, 99), 0, True),
        ((300, 99), 0, False),
    ],
)
def test_a_sum_keeps_its_value_and_its_gradient(bench, run, shape, axes, is_short):
    def apply(p, x):
        return run(lambda y: (y * terms[..., None]).sum(axes), x @ p["w"])

    x, terms = bench.normal(32), bench.normal(*shape)
    qmodel = bench.function(apply, {"w": bench.normal(32, 5)}, x, matmul=1)
    twin = bench.dequantized(qmodel)
    bench.close(*(jax.grad(lambda x, m=m: jnp.sin(m(x)).sum())(x) for m in (qmodel, twin)), 1e-3)
    is_respelled = "reduce_sum" not in str(jax.make_jaxpr(lambda x: qmodel(x))(x))
    assert is_respelled == (is_short and current().library == "cpu" and not may_split())


@pytest.mark.devices
def test_xla_may_split_a_sum_whose_type_shows_no_sharding(bench):
    x, params = bench.normal(128, 64), {"w": bench.normal(64, 5)}
    qmodel = bench.function(lambda p, x: x.sum(0) @ p["w"], params, x, matmul=1)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    split = jax.jit(lambda x: qmodel(x), in_shardings=NamedSharding(mesh, PartitionSpec("data")))
    bench.close(split(x), qmodel(x), 1e-3)


def test_a_sum_whose_terms_others_read_is_left_to_xla(bench):
    def apply(p, x):
        y = jnp.sin(terms * (x @ p["w"])[0]) + 2
        return y / y.sum(0, keepdims=True)

    x, terms = bench.normal(32), bench.normal(70, 99)
    qmodel = bench.function(apply, {"w": bench.normal(32, 5)}, x, matmul=1)
    assert "reduce_sum" in str(jax.make_jaxpr(lambda x: qmodel(x))(x))
