"""Fusion omits no step of a model, for inputs and weights of any size, and costs no memory."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bitfold

# Each changes nothing, or next to nothing, for ordinary values.
EXTRA_STEPS = {
    "clip": lambda x: x.clip(-1e4, 1e4),
    "probability clip": lambda x: x.clip(1e-6, 1 - 1e-6),
    "floor": lambda x: jnp.maximum(x, -1e14),
    "ceiling": lambda x: jnp.minimum(x, 1e25),
    "epsilon": lambda x: x + 1e-8,
    "tiny epsilon": lambda x: x + 1e-25,
    "shrink": lambda x: x * (1 - 2**-20),
    "flush": lambda x: jnp.where(abs(x) < 1e-12, 0, x),
    "reject": lambda x: jnp.where(x > 1e13, -1, x),
    "avoid zero": lambda x: jnp.where(x == 0, 1, x),
    "nan_to_num": jnp.nan_to_num,
    "float16": lambda x: x.astype(jnp.float16).astype(x.dtype),
    "cubic": lambda x: x + 1e-27 * x**3,
    "root of square": lambda x: jnp.sign(x) * jnp.sqrt(x * x),
    "soft cap": lambda x: 1e20 * jnp.tanh(x / 1e20),
}


# A pattern takes `at`, which it calls on each value where a step may be put.
def affine(at, p, x):
    return at(at(at(at(x @ p["w"]) + p["a"]) / p["zeros"]) * p["b"]) + p["a"]


def sigmoid(at, p, x):
    return at(1 / at(1 + at(jnp.exp(-at(x @ p["w"] + p["a"])))))


def swish(at, p, x):
    y = at(x @ p["w"])
    return at(y * at(jax.nn.sigmoid(at(y))))


def gelu(at, p, x):
    y = x @ p["w"] + p["a"]
    return at(0.5 * y * at(1 + at(lax.erf(at(y / 2**0.5)))))


def tanh_gelu(at, p, x):
    y = x @ p["w"]
    return at(y * at(0.5 * (1 + at(jnp.tanh(at(0.7978845608 * at(y + 0.044715 * y**3)))))))


def hard_swish(at, p, x):
    y = x @ p["w"]
    return at(y * at(at(jax.nn.relu6(at(y + 3))) / 6))


def leaky_relu(at, p, x):
    y = at(x @ p["w"] * p["b"]) + x
    return at(jnp.where(y >= 0, at(y), at(0.1 * y)))


def gate(at, p, x):
    return at(at(jax.nn.silu(at(x @ p["w"]))) * at(x @ p["w2"]))


def convolution(at, p, x):
    layout = "NWC", "WIO", "NWC"
    y = lax.conv_general_dilated(x, p["taps"], [1], "SAME", dimension_numbers=layout)
    return at(jax.nn.relu6(at(at(at(at(y + p["a"]) - p["b"]) * p["zeros"]) + p["b"])))


def rms_norm(at, p, x):
    return at(x * at(lax.rsqrt(at(at(jnp.mean(at(x * x), -1, keepdims=True)) + 1e-6)))) * p["a"]


def layer_norm(at, p, x):
    x = at(x - at(x.mean(-1, keepdims=True)))
    return at(at(x / at(jnp.sqrt(at((x**2).mean(-1, keepdims=True)) + 1e-5))) * p["a"]) + p["b"]


def norm_with_products(at, p, x):
    h = at(at(x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)) * at(1 + p["a"]))
    h = at(at(h).reshape(-1, 32))
    return at(jax.nn.silu(at(h) @ p["w"])) * at(at(h) @ p["w2"])


def split_product(at, p, x):
    y = at(at(at(x @ p["w"]) + p["a"]).reshape(*x.shape[:2], 4, 8))
    first, second = jnp.split(y, [1], 2)
    return jnp.concatenate([at(at(first) * 0.22), at(at(second) * 3)], 2)


def split_gate(at, p, x):
    y = at(at(x @ p["w"]) + p["a"])
    return at(at(jax.nn.silu(at(y[..., :16]))) * at(y[..., 16:]))


def by_moments(at, p, x):
    mean, second = at(x.mean(-1, keepdims=True)), at((x**2).mean(-1, keepdims=True))
    return at((x - mean) * at(lax.rsqrt(at(jnp.maximum(0, at(second - mean**2))) + 1e-6)))


def attention(at, p, x, frame=lambda s: s):
    q, k, v = ((x @ p[name]).reshape(*x.shape[:2], 4, -1) for name in ("w", "w2", "w3"))
    scores = at(at(jnp.einsum("btnh,bsnh->bnts", q, k)) / 3)
    s = at(frame(jnp.where(np.tri(x.shape[1], dtype=bool), scores, -1e9)))
    e = at(jnp.exp(at(s - at(s.max(-1, keepdims=True)))))
    weights = at(e / at(e.sum(-1, keepdims=True))).reshape(scores.shape)
    return jnp.einsum("bnts,bsnh->btnh", weights, v)


def flat_attention(at, p, x):
    return attention(at, p, x, lambda s: s.reshape(-1, s.shape[-1]))


OVER_ROWS = {
    rms_norm: "RMS norm",
    layer_norm: "layer norm",
    by_moments: "layer norm",
    norm_with_products: "RMS norm + gated matmul + swish",
    attention: "attention + mask",
    flat_attention: "attention + mask",
}
PATTERNS = OVER_ROWS | {
    affine: "matmul + scale + bias",
    sigmoid: "matmul + bias + sigmoid",
    swish: "matmul + swish",
    gelu: "matmul + bias + gelu",
    tanh_gelu: "matmul + tanh_gelu",
    hard_swish: "matmul + hard_swish",
    leaky_relu: "matmul + scale + residual + leaky_relu",
    gate: "gated matmul + swish",
    split_product: "matmul + scale + bias + split",
    split_gate: "gated matmul + bias + split + swish",
    convolution: "convolution + scale + bias + relu6",
}
SHAPE = 2, 48, 32
# Powers of ten, for the inputs, the matrices and the vectors. Packed matrices have float16 scales.
SIZES = [(0, 0, 0), (1, 0, -30), (2, 0, 0), (0, 5, 5), (-5, 0, -5), (-15, 0, -30), (14, 0, 0)]
SIZES += [(-30, 5, 0), (30, -3, 0), (-30, -30, -30), (0, 0, 30), (30, 5, -30), (30, 0, 30)]
SIZES += [(19.3, 0, 0), (-30, 0, 30)]


@pytest.fixture(scope="module")
def operands():
    rng, found = np.random.default_rng(0), []

    def normal(power, *shape):
        return (rng.normal(size=shape) * 10.0**power).astype(np.float32)

    def pack(w):
        return bitfold.pack(w, "int8/row", axis=tuple(range(w.ndim - 1)), activations="float")

    for inputs, matrices, vectors in SIZES:
        p = {name: pack(normal(matrices, 32, 32) / 4) for name in ("w", "w2", "w3")}
        p["taps"] = pack(normal(matrices, 3, 32, 32))
        p |= {name: normal(vectors, 32) for name in ("a", "b", "zeros")}
        p["zeros"][::4] = 0
        found.append((p, normal(inputs, *SHAPE)))
    return found


def with_steps(pattern, steps):
    """Returns the pattern with steps at the places given, and each value times `noise` if any."""

    def f(p, x, noise=None):
        places = iter(range(100))

        def at(value):
            place = next(places)
            if noise is not None and value.shape[-1] > 1:
                value *= noise[place : place + value.size].reshape(value.shape)
            return EXTRA_STEPS[steps[place]](value) if place in steps else value

        return pattern(at, p, x)

    return f


def compiled(f, fuse, *args):
    return jax.jit(bitfold.intercept(f, fuse=fuse)).lower(*args).compile()


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def check(f, operands, has_sums):
    fused, unfused = (compiled(f, fuse, *operands[0]) for fuse in (True, False))
    # A kernel's operands and results are whole arrays, where XLA may have worked in place.
    assert scratch(fused) <= scratch(unfused) + 1.1 * operands[0][1].nbytes
    # Runs in which each step is a few roundings off show how far rounding alone moves a result.
    shifts = np.random.default_rng(0).uniform(-1e-6, 1e-6, (4, 2**15)).astype(np.float32)
    noises = 1 + np.concatenate([shifts, -shifts])
    noisy = compiled(f, False, *operands[0], noises[0])
    for sizes, (p, x) in zip(SIZES, operands, strict=True):
        actual, expected = (np.asarray(program(p, x), float) for program in (fused, unfused))
        with np.errstate(all="ignore"):
            others = np.array([noisy(p, x, noise) for noise in noises], float)
            is_same = (others == expected) | (np.isnan(others) & np.isnan(expected))
            spread = np.where(is_same, 0, np.nan_to_num(abs(others - expected), nan=np.inf)).max(0)
            if has_sums:  # Of terms of either sign, whose rounding a small result does not show.
                spread += 1e-7 * np.nan_to_num(abs(expected), posinf=0).max(-1, keepdims=True)
            # XLA flushes an intermediate below 1e-38, which a later factor can make visible.
            is_close = np.isclose(actual, expected, rtol=1e-4, atol=1e-32, equal_nan=True)
            is_close |= (abs(actual - expected) <= 20 * spread) | np.isinf(spread)
        assert is_close.all(), (sizes, actual[~is_close][:4], expected[~is_close][:4])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_with_no_extra_steps_a_pattern_is_fused_whole(pattern, operands):
    def f(p, x):
        return pattern(lambda value: value, p, x @ p["w3"])

    p, x = operands[0]
    floats = {name: w.dequantize() if isinstance(w, bitfold.QArray) else w for name, w in p.items()}
    fused = bitfold.report(bitfold.quantize(functools.partial(f, floats), "int8", x)).fused
    assert [name for name, _ in fused] == [PATTERNS[pattern]]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n >= len(PATTERNS)))
        for n in range(12 * len(PATTERNS))
    ],
)
def test_random_extra_steps_give_the_results_of_the_unfused_model(seed, operands):
    rng, pattern, places = random.Random(seed), list(PATTERNS)[seed % len(PATTERNS)], []
    jax.eval_shape(
        bitfold.intercept(lambda *args: pattern(lambda x: places.append(0) or x, *args)),
        *operands[0],
    )
    chosen = rng.sample(range(len(places)), rng.choice([0, 1, 1, 1, 2]))
    steps = {place: rng.choice(list(EXTRA_STEPS)) for place in chosen}
    print(pattern.__name__, steps)
    check(with_steps(pattern, steps), operands, has_sums=pattern in OVER_ROWS)


GUARDED_LOSSES = {
    "clip": (jnp.float32, lambda z: jnp.log(1 - jax.nn.sigmoid(z).clip(1e-6, 1 - 1e-6))),
    "epsilon": (jnp.float32, lambda z: jnp.log(jax.nn.sigmoid(-10 * z) + 1e-8)),
    "bfloat16": (jnp.bfloat16, lambda z: jnp.log(jax.nn.sigmoid(-10 * z) + 1e-3)),
    "shrunk": (jnp.float32, lambda z: jnp.log(1 - jax.nn.sigmoid(z) * (1 - 1e-6))),
}


@pytest.mark.parametrize("name", GUARDED_LOSSES)
def test_a_guarded_loss_stays_finite(name):
    dtype, loss = GUARDED_LOSSES[name]
    w, x = bitfold.pack(jnp.full((32, 16), 20 / 32, dtype), "int8"), jnp.ones((3, 32), dtype)
    fused, unfused = (
        np.float32(bitfold.intercept(lambda w, x: loss(x @ w), fuse=fuse)(w, x))
        for fuse in (True, False)
    )
    assert np.isfinite(fused).all()
    np.testing.assert_allclose(fused, unfused, rtol=1e-6)


FRAMES = {
    "rows": (True, lambda s: jax.nn.softmax(s.reshape(-1, 512)).reshape(s.shape)),
    "in two steps": (
        True,
        lambda s: jax.nn.softmax(s.reshape(8, 512, 512).reshape(-1, 1, 512)).reshape(s.shape),
    ),
    "transposed between": (
        True,
        lambda s: jax.nn.softmax(s.reshape(-1, 512).T, axis=0).T.reshape(s.shape),
    ),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_softmax_over_merged_axes_costs_no_scratch(name, operands):
    must_fuse, softmax = FRAMES[name]

    def f(w, q, k, v):
        return softmax(q @ k.mT) @ v

    args = operands[0][0]["w"], *[jax.ShapeDtypeStruct((2, 4, 512, 32), jnp.float32)] * 3
    fused, unfused = (scratch(compiled(f, fuse, *args)) for fuse in (True, False))
    assert fused <= unfused + args[1].size  # A quarter of the queries' bytes.
    assert ("bitfold_attention" in compiled(f, True, *args).as_text()) == must_fuse


def plain(w, q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


# The function, the shapes of q, k and v, and which of them a `vmap` around the replay maps.
FEW_QUERIES = {
    "heads before keys": (plain, [(2, 4, 1, 32), (2, 4, 2048, 32), (2, 4, 2048, 32)], None),
    "queries in another order": (
        lambda w, q, k, v: plain(w, q.swapaxes(1, 2), k, v),
        [(2, 3, 4, 32), (2, 4, 2048, 32), (2, 4, 2048, 32)],
        None,
    ),
    "transposed keys": (
        lambda w, q, k, v: plain(w, q, k.mT, v),
        [(8, 1, 32), (8, 32, 2048), (8, 2048, 32)],
        None,
    ),
    "narrow values": (plain, [(4, 128), (4096, 128), (4096, 1)], None),
    "shared values": (plain, [(16, 1, 32), (16, 2048, 32), (2048, 32)], None),
    "vmap of queries": (plain, [(16, 1, 32), (2048, 32), (2048, 32)], (None, 0, None, None)),
    "vmap of values": (plain, [(1, 32), (2048, 32), (16, 2048, 32)], (None, None, None, 0)),
}


@pytest.mark.parametrize("name", FEW_QUERIES)
def test_few_queries_cost_no_copy_of_the_keys(name, operands):
    (f, shapes, axes), rng = FEW_QUERIES[name], np.random.default_rng(0)
    args = operands[0][0]["w"], *(rng.standard_normal(shape, np.float32) / 2 for shape in shapes)
    calls = (bitfold.intercept(f, fuse=fuse) for fuse in (True, False))
    fused, unfused = (
        jax.jit(jax.vmap(call, axes) if axes else call).lower(*args).compile() for call in calls
    )
    assert scratch(fused) <= scratch(unfused) + 2**20  # Each copy in question has 2 MB or more.
    np.testing.assert_allclose(fused(*args), unfused(*args), atol=1e-5)


@pytest.mark.parametrize("low", [-1e4, np.finfo(np.float32).min])
def test_a_cast_after_a_mask_rounds_a_fully_masked_row(low, operands):
    def f(w, x):
        scores = x @ (2 * x).mT / 8 + np.float32(low) * np.tri(48, dtype=np.float32)
        return jax.nn.softmax(scores.astype(jnp.bfloat16)) @ x

    args = operands[0][0]["w"], operands[0][1]
    fused, unfused = (compiled(f, fuse, *args) for fuse in (True, False))
    assert "bitfold_attention" in fused.as_text()
    np.testing.assert_allclose(fused(*args), unfused(*args), atol=0.1)
