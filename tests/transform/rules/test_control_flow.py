"""Weights inside jit, loops, branches, remat, custom derivatives and shard_map."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from bitfold import intercept, pack, quantize, report


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def doubled_gradient(x, w):
    return layer(x, w)


doubled_gradient.defvjp(
    lambda x, w: (layer(x, w), w), lambda w, g: (2 * g @ w.T, jnp.zeros_like(w))
)


@jax.custom_jvp
def straight_through(x, w):
    return layer(x, w)


straight_through.defjvp(lambda primals, tangents: (layer(*primals), tangents[0] @ primals[1]))


def carried(w, x):
    passed_on = jax.jit(lambda i, x, w: (i + 1, layer(x, w[i]), jnp.copy(w)))
    _, x, w = lax.while_loop(lambda s: s[0] < 3, lambda s: passed_on(*s), (0, x, w))
    return x @ w[0]


def scanned_back_out(w, x):
    x, w = lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), jnp.copy(w))), x, w)
    return x @ w[1]


def through_branches(w, x):
    def branch(index):
        return lambda x, w: (layer(x, w[index]), jnp.copy(w))

    x, w = lax.switch(jnp.argmax(x) % 3, [branch(index) for index in range(3)], x, w)
    return x @ w[0]


# Functions of a stack of three weights, with their kernel calls.
CONSTRUCTS = {
    "jit": (lambda w, x: jax.jit(layer)(x, w[0]), 1),
    "view out of jit": (lambda w, x: x @ jax.jit(lambda w, i: w[i].T)(w, jnp.argmax(x) % 3), 1),
    "remat": (lambda w, x: jax.checkpoint(layer)(x, w[0]), 1),
    "scan": (lambda w, x: lax.scan(lambda x, w: (layer(x, w),) * 2, x, w)[1], 3),
    "reverse": (lambda w, x: lax.scan(lambda x, w: (layer(x, w), 0), x, w, reverse=True)[0], 3),
    "unrolled": (lambda w, x: lax.scan(lambda x, w: (layer(x, w), 0), x, w, unroll=2)[0], 3),
    "closed over": (lambda w, x: lax.map(lambda row: row @ w[2], x), 2),
    "fori": (lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x), 3),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1]), 1),
    "platform": (lambda w, x: lax.platform_dependent(cpu=lambda: x @ w[0], default=lambda: x), 1),
    "custom_vjp": (lambda w, x: doubled_gradient(x, w[0]), 1),
    "custom_jvp": (lambda w, x: straight_through(x, w[0]), 1),
    "vmap over the stack": (lambda w, x: jax.vmap(layer, (None, 0))(x, w), 1),
    "scanned back out": (scanned_back_out, 4),
    "through branches": (through_branches, 2),
}


@pytest.mark.parametrize("case", CONSTRUCTS)
def test_weights_reach_the_kernel_inside(bench, case):
    function, calls = CONSTRUCTS[case]
    x = bench.normal(2, 40)
    q = bench.function(function, bench.normal(3, 40, 40), x, matmul=calls)
    assert report(q).weights[0].note == ""

    def gradient(model, x):
        return jax.grad(lambda x: jnp.sum(model(x) ** 2))(x)

    bench.close(jax.jit(gradient)(q, x), jax.jit(gradient)(bench.dequantized(q), x))


def test_a_weight_carried_unchanged_stays_packed(bench):
    q = bench.function(carried, bench.normal(3, 40, 40), bench.normal(2, 40), matmul=4)
    assert report(q).weights[0].note == ""


def test_a_weight_that_a_loop_changes_stays_float(bench):
    def f(p, x):
        def step(state, _):
            x, fixed, moving = state
            return (layer(layer(x, fixed), moving), jnp.copy(fixed), moving.T), None

        return lax.scan(step, (x, p["fixed"], p["moving"]), length=3)[0][0]

    p = {"fixed": bench.normal(40, 40), "moving": bench.normal(40, 40)}
    q = bench.function(f, p, bench.normal(2, 40), matmul=3)
    assert [w.note for w in report(q).weights] == ["", "changed by a scan loop"]


def test_a_weight_that_branches_disagree_on_stays_float(bench):
    def f(p, x):
        return x @ p[0] @ lax.cond(x[0, 0] > 0, lambda: p[1], lambda: p[2])

    q = bench.function(f, [bench.normal(40, 40) for _ in range(3)], bench.normal(2, 40), matmul=1)
    assert [w.note for w in report(q).weights] == ["", "chosen by a cond", "chosen by a cond"]


def test_loops_and_branches_under_an_inner_vmap_keep_each_element_apart(bench):
    def one(w, x, count):
        _, x = lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, layer(s[1], w)), (0, x))
        return lax.cond(count > 1, lambda: x @ w, lambda: x)

    f = jax.vmap(one, (None, 0, 0))
    bench.function(f, bench.normal(40, 40), bench.normal(3, 40), jnp.array([1, 3, 0]), matmul=4)


@pytest.mark.parametrize("loop", ["scan", "fori"])
def test_stacked_biases_stay_float(bench, loop):
    def f(p, x):
        if loop == "scan":
            return lax.scan(lambda x, p: (x @ p["w"] + p["b"], None), x, p)[0]
        return lax.fori_loop(0, 3, lambda i, x: x @ p["w"][i] + jnp.take(p["b"], i, axis=0), x)

    p = {"b": bench.normal(3, 64), "w": bench.normal(3, 64, 64)}
    q = bench.function(f, p, bench.normal(2, 64), matmul=3)
    assert [w.format is None for w in report(q).weights] == [True, False]


def test_a_large_table_read_in_a_loop_is_packed(bench):
    f = lambda w, ids: lax.map(lambda i: w[i], ids)  # noqa: E731
    bench.function(f, bench.normal(300, 40), jnp.array([4, 299]), lookup=2)


def test_nested_scans_index_a_stack_of_two_axes(bench):
    def f(w, x):
        inner = lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, w)  # noqa: E731
        return lax.scan(inner, x, w)[0]

    bench.function(f, bench.normal(2, 3, 40, 40), bench.normal(2, 40), matmul=6)


def test_a_scan_makes_no_copy_of_a_layer(bench):
    x = bench.normal(1, 512)
    f = lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]  # noqa: E731
    q = quantize(functools.partial(f, bench.normal(4, 512, 512)), "int4", x * 0)
    memory = jax.jit(lambda q, x: q(x)).lower(q, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 512 * 512 // 8


@pytest.mark.parametrize("stacked", [False, True])
def test_layers_that_share_a_jitted_block_are_lowered_once(bench, stacked):
    block = jax.jit(layer)

    def f(ws, x):
        return functools.reduce(block, ws, x)

    w, x = bench.normal(6, 40, 40), bench.normal(2, 40)
    q = bench.function(f, w if stacked else list(w), x, matmul=6)
    assert all(weight.uses == ("matmul",) for weight in report(q).weights)
    assert jax.jit(lambda q, x: q(x)).lower(q, x).as_text().count("stablehlo.tanh") == 1


def test_vmap_over_a_quantized_model_makes_one_call(bench):
    x = bench.normal(4, 3, 40)
    q = bench.function(lambda w, x: w @ x, bench.normal(21, 40), x[0, 0], matmul=1)
    batched = bench.counted(jax.vmap(jax.vmap(q)), x, matmul=1)
    bench.close(batched, x @ q.model.args[0].dequantize().T)


def test_intercept_works_inside_an_outer_loop(bench):
    w, x = pack(bench.normal(40, 40), "int8", activations="float"), bench.normal(2, 40)

    def loop(step, w):
        return lax.fori_loop(0, 3, lambda _, x: step(x, w), x)

    actual = bench.counted(jax.jit(loop, static_argnums=0), intercept(layer), w, matmul=3)
    bench.close(actual, loop(layer, w.dequantize()))


def test_named_scopes_survive(bench):
    x = bench.normal(2, 40)
    scoped = jax.named_scope("my_block")(lambda w, x: layer(x, w))
    q = quantize(functools.partial(scoped, bench.normal(40, 40)), "int4", x)
    assert "my_block/tanh" in jax.jit(lambda q, x: q(x)).lower(q, x).as_text(debug_info=True)


@pytest.fixture
def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.devices
def test_shard_map_inside_a_model_gives_each_device_its_window(bench, mesh, check_vma):
    def f(p, x):
        def block(x, up, down):
            return lax.psum(layer(x, up) @ down, "d")

        specs = (P(), P(None, "d"), P("d", None))
        mapped = jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)
        return mapped(x, *p)

    p = [bench.normal(40, 66), bench.normal(66, 40)]
    with pytest.warns(UserWarning, match="gives every device all of"):
        q = bench.function(f, p, bench.normal(3, 40), matmul=4)
    assert [weight.note for weight in report(q).weights] == ["", ""]


@pytest.mark.devices
def test_a_quantized_model_runs_inside_shard_map(bench, mesh):
    x = bench.normal(4, 40)
    q = bench.function(CONSTRUCTS["scan"][0], bench.normal(3, 40, 40), x, matmul=3)
    mapped = jax.shard_map(
        lambda q, x: q(x), mesh=mesh, in_specs=(P(), P("d")), out_specs=P(None, "d")
    )
    bench.close(bench.counted(jax.jit(mapped), q, x, matmul=6), q(x))


@pytest.mark.devices
def test_a_sharded_packed_weight_is_intercepted_inside_shard_map(bench, mesh):
    w, x = pack(bench.normal(2, 40, 21), "int4", 1, activations="float"), bench.normal(3, 40)
    f = intercept(lambda w, x: 2 * jnp.tanh(x @ w))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    bench.close(bench.counted(jax.jit(mapped), w, x, matmul=2), 2 * jnp.tanh(x @ w.dequantize()))


@pytest.mark.devices
def test_inputs_may_be_sharded_over_an_explicit_mesh(bench):
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        x = jax.device_put(bench.normal(4, 40), P("d"))
        model = functools.partial(lambda w, x: x + layer(x, w), bench.normal(40, 40))
        q = quantize(model, "int4", x, activations="float")
        assert jax.typeof(q(x)) == jax.typeof(x)
        bench.close(q(x), bench.dequantized(q)(x))
