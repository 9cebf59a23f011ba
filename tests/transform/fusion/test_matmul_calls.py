"""A norm, the products that read it, and their parts make one kernel call."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bitfold
from bitfold._compat.partitioning import on_one_device
from bitfold.ops.backends.native import kernel_calls

WIDTH = 64


def rms(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def in_float32(x, g, b):
    return g * rms(x.astype(jnp.float32)).astype(x.dtype)


NORMS = {
    "no weights": lambda x, g, b: jax.nn.standardize(x),
    "scale": lambda x, g, b: rms(x) * g,
    "one plus scale": lambda x, g, b: rms(x) * (1 + g),
    "bias": lambda x, g, b: jax.nn.standardize(x) + b,
    "linen": lambda x, g, b: nn.LayerNorm().apply({"params": {"scale": g, "bias": b}}, x),
    "in float32": in_float32,
}


def separate(norm, p, x):
    """A dense layer, with a stand-in for attention."""
    h = norm(x, p["g"], p["b"])
    q, k, v = (h @ p[name] for name in "qkv")
    x += q @ p["o"] + p["b"]
    h = norm(x, p["g"], p["b"])
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], k, v


def joined(norm, p, x):
    """As `separate`, with joined projections and a multiplier of what each sublayer adds."""
    q, k, v = jnp.split(norm(x, p["g"], p["b"]) @ p["qkv"] + p["qkv_bias"], [64, 96], -1)
    x += q @ p["o"] * 0.22
    gate, up = jnp.split(norm(x, p["g"], p["b"]) @ p["gate_up"], 2, -1)
    return x + (jax.nn.silu(gate) * up) @ p["down"] * 0.22, k, v


COLUMNS = {"q": 64, "k": 32, "v": 32, "o": 64, "gate": 96, "up": 96, "qkv": 128, "gate_up": 192}
# As in the default recipe, siblings differ in their widths and their channel scales.
MIXED = "bell4/g64/rotated", "trellis3/g64/rotated", "int8/row/rotated"


@functools.cache
def layer(formats=("int4",), dtype=jnp.float32, activations="auto"):
    rng = np.random.default_rng(0)
    shapes = {name: (WIDTH, size) for name, size in COLUMNS.items()} | {"down": (96, WIDTH)}
    shapes |= {"g": (WIDTH,), "b": (WIDTH,), "qkv_bias": (128,)}
    p = {name: jnp.asarray(rng.normal(size=shape) / 8, dtype) for name, shape in shapes.items()}
    for index, name in enumerate([*COLUMNS, "down"]):
        p[name] = bitfold.pack(p[name], formats[index % len(formats)], activations=activations)
    return p


def rows(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(1).normal(size=(*shape, WIDTH)), dtype)


def operations(f, *args):
    """Returns the kernels and the computations of XLA's that the compiled program runs."""
    run = bitfold.intercept(f)  # Flat results leave XLA no layout to choose, and none to copy into.
    text = jax.jit(lambda *own: jax.tree.map(jnp.ravel, run(*own))).lower(*args).compile().as_text()
    entry = text[text.index("ENTRY") :]
    kernels = re.findall(r'custom_call_target="bitfold_(\w+)"', entry)
    # JAX 0.12 keeps a uniform constant as a scalar's broadcast, which reads no activation.
    return kernels + re.findall(r" (fusion|copy|slice|call)\((?!%constant[.\d]*\))", entry)


def counted(f, *args):
    before = kernel_calls()
    return jax.block_until_ready(f(*args)), dict(kernel_calls() - before)


@pytest.mark.parametrize("block", [separate, joined])
@pytest.mark.parametrize("shape", [(1, 1), (8, 1), (1, 8)])
@pytest.mark.parametrize("formats", [("int4",), MIXED])
def test_a_dense_layer_is_four_matmul_calls_and_nothing_else(block, shape, formats):
    f = functools.partial(block, NORMS["one plus scale"])
    assert operations(f, layer(formats), rows(*shape)) == ["matmul"] * 4


def mlp(p, x, also=lambda hidden: ()):
    hidden = jax.nn.gelu(x @ p["up"])
    return x + hidden @ p["down"], *also(hidden)


def reshaped_mlp(p, x):
    hidden = (x.reshape(-1, WIDTH) @ p["up"]).reshape(*x.shape[:-1], -1)
    return jax.nn.relu(hidden) @ p["down"]


def transposed_mlp(p, x):
    return jnp.einsum("hbt,hd->btd", jax.nn.relu(jnp.einsum("btd,dh->hbt", x, p["up"])), p["down"])


CHAINS = {  # With the number of calls.
    "plain": (mlp, 1),
    "gated": (functools.partial(separate, NORMS["scale"]), 3),
    "split": (functools.partial(joined, NORMS["scale"]), 3),
    "also returned": (functools.partial(mlp, also=lambda hidden: [hidden]), 2),
    "also summed": (functools.partial(mlp, also=lambda hidden: [hidden.sum()]), 2),
    "reshaped": (reshaped_mlp, 1),
    "transposed": (transposed_mlp, 2),
}


@pytest.mark.parametrize("case", CHAINS)
def test_a_large_hidden_layer_that_one_matmul_reads_stays_in_its_call(case):
    (f, expected), p, x = CHAINS[case], layer(MIXED), rows(2200, 10)
    with on_one_device(True):
        (large, calls), (small, _) = (counted(bitfold.intercept(f), p, own) for own in (x, x[-2:]))
    assert calls == {"matmul": expected}
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a[-2:], b) if a.ndim else 0, large, small
    )


def test_a_chain_has_the_gradient_of_its_steps():
    gradient = jax.grad(lambda x: bitfold.intercept(mlp)(layer(), x)[0].sum())
    x = rows(22000)
    np.testing.assert_allclose(gradient(x)[:9], gradient(x[:9]), atol=1e-5)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_in_the_call_gives_the_bits_of_its_own_kernel(name):
    def f(p, x, returns_norm):
        h = NORMS[name](x, p["g"], p["b"])
        return [h.reshape(-1, WIDTH) @ p[w] for w in "qkv"] + [h] * returns_norm

    (ours, one), (apart, two) = (
        counted(bitfold.intercept(f), layer(MIXED), rows(5, 1), returns) for returns in (0, 1)
    )
    assert (one, two) == ({"matmul": 1}, {"matmul": 1, "norm": 1})
    jax.tree.map(np.testing.assert_array_equal, ours, apart[:3])


@pytest.mark.parametrize("block", [separate, joined])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_layer_agrees_with_its_unfused_steps_in_any_type(bench, block, dtype):
    f = functools.partial(block, in_float32)
    args = layer(dtype=dtype, activations="float"), rows(3, 1, dtype=dtype)
    ours, calls = counted(bitfold.intercept(f), *args)
    assert calls == {"matmul": 4}
    bench.close(ours, bitfold.intercept(f, fuse=False)(*args), 8 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("block", [separate, joined])
def test_a_row_s_result_does_not_depend_on_the_other_rows(block):
    run, x = bitfold.intercept(functools.partial(block, NORMS["linen"])), rows(33, 1)
    for alone, among_others in zip(run(layer(), x[:1]), run(layer(), x), strict=True):
        np.testing.assert_array_equal(alone, among_others[:1])


@pytest.mark.parametrize("block", [separate, joined])
def test_derivatives_and_batches_are_those_of_the_unfused_steps(bench, block):
    p, x = layer(activations="float"), rows(2, 3, 1)
    vectors = {name: p[name] for name in ("g", "b", "qkv_bias")}

    def results(fuse):
        run = bitfold.intercept(functools.partial(block, NORMS["linen"]), fuse=fuse)

        def loss(vectors, x):
            return sum(jnp.sin(y).sum() for y in run(p | vectors, x))

        by_scale = jax.vmap(lambda g: run(p | {"g": g}, x[0]))(x[0, :, 0])
        return jax.grad(loss, (0, 1))(vectors, x), jax.vmap(run, (None, 0))(p, x), by_scale

    bench.close(results(True), results(False), 1e-5)


OTHER_READERS = {
    "a residual": lambda h, p: h + h @ p["q"],
    "a float matrix": lambda h, p: (h @ p["q"], h @ p["g"]),
    "itself": lambda h, p: (h @ p["q"], h @ h.T),
    "a product along the rows": lambda h, p: jnp.einsum("td,tf->df", h, p["q"]),
    "a rounding": lambda h, p: h.astype(jnp.bfloat16).astype(h.dtype) @ p["q"],
    "a reshape of the rows": lambda h, p: h.reshape(-1, 32) @ p["q"][:32],
    "a reversed weight": lambda h, p: h @ p["q"][::-1],
}


@pytest.mark.parametrize("name", OTHER_READERS)
def test_a_norm_with_other_readers_keeps_its_own_call(bench, name):
    def f(p, x):
        return OTHER_READERS[name](rms(x), p)

    args = layer(activations="float"), rows(WIDTH)
    ours, calls = counted(bitfold.intercept(f), *args)
    assert calls == {"norm": 1, "matmul": 1}
    bench.close(ours, bitfold.intercept(f, fuse=False)(*args), 1e-2 if "round" in name else 1e-5)


def by_head(y, *shape):
    return y.reshape(*y.shape[:-1], *shape)


SPLITS = {
    "split": lambda y: jnp.split(y, [5, 77], -1),
    "slices": lambda y: (y[..., 64:], y[..., :40]),
    "heads": lambda y: jnp.split(by_head(y, 8, 16), [4, 6], -2),
    "indexed": lambda y: [by_head(y, 2, 4, 16)[..., i, :, :] for i in range(2)],
    "unstacked": lambda y: jnp.unstack(by_head(y, 4, 32), axis=-2),
    "with steps": lambda y: (jax.nn.relu(y[..., :21] * 2 + 1), y[..., 21:] / 3),
    "gated": lambda y: y[..., 64:] * jax.nn.gelu(y[..., :64]),
    "glu": jax.nn.glu,
}
# These are right too, though XLA does some of the work.
OTHER_SPLITS = {
    "transposed": lambda y: [*by_head(y, 2, 4, 16).transpose(2, 0, 3, 1, 4)],
    "within heads": lambda y: jnp.split(by_head(y, 4, 32), 2, -1),
    "strided": lambda y: (y[..., ::2], y[..., 1::2]),
    "overlapping": lambda y: (y[..., :70], y[..., 60:]),
    "also whole": lambda y: (y[..., :70], y),
    "by row": lambda y: (y[:1, :, :64], y[..., 64:]),
    "added": lambda y: jnp.add(*jnp.split(y, 2, -1)),
    "one waits for another": lambda y: y[..., :64] + jnp.sin(y[..., 64:]),
    "gated inside a tile": lambda y: y[..., :37] * y[..., 37:74],
}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", SPLITS | OTHER_SPLITS)
def test_the_parts_of_a_product_are_written_by_its_call(bench, name, count):
    def f(p, x):
        return (SPLITS | OTHER_SPLITS)[name](x @ p["qkv"] + p["qkv_bias"])

    args = layer(activations="float"), rows(count, 1)
    ours, calls = counted(bitfold.intercept(f), *args)
    assert calls == {"matmul": 1}
    bench.close(ours, bitfold.intercept(f, fuse=False)(*args), 1e-5)
    assert name in OTHER_SPLITS or operations(f, *args) == ["matmul"]


def test_the_report_names_the_steps_of_each_product(fusions):
    def f(p, x):
        return joined(NORMS["scale"], p, x)

    p = bitfold.dequantize(layer())
    assert fusions(f, p, rows(3, 1)) == {
        "RMS norm + matmul + bias + split": 1,
        "RMS norm + gated matmul + split + swish": 1,
        "matmul + scale + residual": 2,
    }
