"""The kernels that do several steps at once, against their definitions."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import Format, pack
from bitfold._compat.partitioning import on_one_device
from bitfold.ops import fused, fused_attention
from bitfold.ops.backends import cpu_products
from bitfold.ops.backends.reference import MatmulOptions
from bitfold.ops.epilogue import ACTIVATION_FUNCTIONS, Activation, Affine, Epilogue
from bitfold.ops.norms import Norm
from bitfold.ops.scores import ScoreEdit
from bitfold.ops.spans import Span
from bitfold.ops.windows import Window


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.nanmax(abs(expected)))


def whole_epilogue(rows, columns, kind="none"):
    scale, bias = normal(2, columns)
    earlier = Affine(bias=scale), Affine(scale=bias), Affine(bias, scale)
    return Epilogue(scale, bias, normal(rows, columns), Activation(kind, 0.5, 2.0), earlier)


@pytest.mark.parametrize("kind", ACTIVATION_FUNCTIONS)
def test_each_activation_agrees_from_the_tails_to_zero(against_definition, kind):
    x = np.concatenate([np.geomspace(1e-30, 1e37, 99), np.linspace(0, 9, 99), [np.inf]]).astype(
        np.float32
    )
    x = np.concatenate([x, -x, [np.nan]], dtype=np.float32).reshape(1, 1, -1)
    epilogue, ones = Epilogue(activation=Activation(kind, 0.5, 2.0)), np.ones((1, x.size), "f")
    results = against_definition(lambda: fused.depthwise(x, ones, epilogue, (Window(1, 1),)))
    np.testing.assert_allclose(*results, rtol=2e-6, atol=1e-6)


# The format, the images, and windows. Results have 37 columns, from column 3 on.
CONVOLUTIONS = {
    "matmul": ("int4", (13, 70), ()),
    "many rows": ("int8/row/activations=int8/row", (811, 40), ()),
    "pixels rounded once": (
        "int4",
        (2, 21, 20, 32),
        (Window(21, 3, 1, 1, 1), Window(20, 3, 1, 1, 1)),
    ),
    "stem": ("int8", (2, 9, 11, 3), (Window(5, 7, 2, 1, 3), Window(6, 7, 2, 1, 3))),
    "pixels read in place": (
        "int8/row/activations=int8/row",
        (2, 9, 11, 64),
        (Window(5, 3, 2, 1, 1), Window(11, 3, 1, 2, 2)),
    ),
    "pixels of three blocks": (
        "int8/row/activations=int8/row",
        (1, 7, 1, 96),
        (Window(7, 3, 1, 1, 1), Window(1, 3, 1, 1, 1)),
    ),
    "long pixels": ("int4/row/activations=int8/row", (1, 13, 512), (Window(13, 2),)),
    "skipped pixels": ("int8/row/activations=int8/row", (2, 14, 32), (Window(5, 2, 3),)),
    "float8": ("fp8/activations=int8/row", (1, 6, 64), (Window(5, 2),)),
    "patches with groups": ("int4/g64/activations=int8/row", (3, 8, 96), (Window(8, 3, 1, 1, 1),)),
    "lines of patches": ("int8", (2, 4, 50, 5), (Window(4, 3, 1, 1, 1), Window(26, 4, 2, 2, 4))),
    "dilated and cropped": ("int3/asym", (3, 12, 9), (Window(7, 3, 1, 3, -1),)),
    "rotated": ("bell4/g128/rotated", (1, 4, 5, 19), (Window(4, 3, 1, 1, 1), Window(2, 3, 2))),
    "halves": ("nvfp4", (1, 4, 5, 32), (Window(4, 3, 1, 1, 1), Window(2, 3, 2))),
    "float": ("int4/activations=float", (1, 3, 4, 5, 6), (Window(2, 2),) * 2 + (Window(5, 2),)),
}


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_agrees(against_definition, case, channels_first):
    spelling, shape, windows = CONVOLUTIONS[case]
    depth = shape[-1] * int(np.prod([window.taps for window in windows]))
    rows = shape[0] * int(np.prod([window.places for window in windows]))
    span = Span(pack(normal(depth, 43), Format.parse(spelling)), jnp.array([3]), 37)
    epilogues = [whole_epilogue(rows, 37, "swish"), Epilogue()]
    ours, theirs = against_definition(
        lambda: fused.matmul(normal(*shape), (span, span), epilogues, windows, channels_first)
    )
    # After a rotation, a last bit can flip the code of an activation.
    close(np.stack(ours), np.stack(theirs), 3e-3 if case == "rotated" else 2e-5)


@pytest.mark.parametrize(
    ("rows", "formats", "first"),
    [
        (1, ("int4", "int8"), 3),
        (23, ("int4", "int4"), 4),  # The two start at unlike places in their tiles.
        (300, ("int4/g64/scaled", "int8"), 3),
        (811, ("int4", "int4"), 19),
        (811, ("int8/scaled", "int4"), 3),
    ],
)
def test_a_gated_matmul_agrees(against_definition, rows, formats, first):
    spans = [
        Span(pack(normal(70, 130, seed=i), format), jnp.array([start]), 101)
        for i, (format, start) in enumerate(zip(formats, (3, first), strict=True))
    ]
    epilogues = [Epilogue(bias=normal(101)), whole_epilogue(rows, 101, "swish")]
    x = normal(rows, 70)
    close(*against_definition(lambda: fused.matmul(x, spans, epilogues, is_gated=True)[0]))


@pytest.mark.parametrize("spelling", ["int8/row", "int3/row", "trellis5/row", "nf4/row"])
def test_one_sum_for_a_whole_row_agrees_and_has_a_single_rows_bits(against_definition, spelling):
    """The depth takes several rounds of unpacking, and the rows more than wait between them."""
    span = Span(pack(normal(800, 80), spelling, activations="int8/row"), jnp.array([0]), 80)
    x, residual, (scale, bias) = normal(299, 800), normal(299, 80), normal(2, 80)

    def results(rows):
        epilogue = Epilogue(scale, bias, residual[rows], Activation("clamp", -20, 30))
        return fused.matmul(x[rows], (span,), [epilogue])[0]

    (ours, alone), (theirs, _) = against_definition(lambda: [results(np.s_[:]), results([290])])
    close(ours, theirs)
    np.testing.assert_array_equal(alone[0], ours[290])


@pytest.mark.parametrize("rows", [1, 5, 6, 7, 8, 9, 10, 13])
def test_a_whole_rows_gelu_does_not_depend_on_the_other_rows(path, rows):
    if path == "jax":
        pytest.skip("XLA orders a sum by the shape of its array")
    span = Span(pack(normal(800, 80), "int8/row", activations="int8/row"), jnp.array([0]), 80)
    x, epilogue = normal(21, 800) / 20, Epilogue(*normal(2, 80), None, Activation("gelu"))
    few, many = (fused.matmul(own, (span,), [epilogue])[0] for own in (x[:rows], x))
    np.testing.assert_array_equal(few, many[:rows])


def test_the_longest_whole_row_does_not_overflow(path):
    signs, ones = np.float32([1, -1] * 16), np.ones(2**15, np.float32)
    span = Span(pack(np.outer(ones, signs), "int8/row", activations="int8/row"), jnp.array([0]), 32)
    (y,) = fused.matmul(np.outer(signs, ones), (span,), [Epilogue()])
    close(y, np.outer(signs, signs) * 2**15)


NORM = Norm(0.01, True, scale_offset=1.0, scale=normal(131), bias=normal(131, seed=1))


@pytest.mark.parametrize(("rows", "dtype"), [(1, "f4"), (23, jnp.bfloat16), (500, "f4")])
def test_a_matmul_with_a_norm_and_a_wide_bias_agrees(against_definition, rows, dtype):
    w, bias = pack(normal(131, 70), "int8/scaled", activations="float"), normal(70)
    spans = [Span(w, jnp.array([start]), count) for start, count in ((0, 21), (21, 49))]
    epilogues = [Epilogue(bias=bias), Epilogue(normal(49), bias, start=21)]
    x = normal(rows, 131).astype(dtype)
    close(*against_definition(lambda: np.hstack(fused.matmul(x, spans, epilogues, norm=NORM))))


@pytest.mark.parametrize(("rows", "is_gated"), [(5, False), (1201, False), (1201, True)])
def test_a_chain_has_the_bits_of_its_two_matmuls(path, rows, is_gated):
    if path == "jax":
        pytest.skip("XLA orders a sum by the shape of its array")
    formats = ["int4", "int8/scaled"][: 1 + is_gated]
    spans = [Span(pack(normal(131, 70), format), jnp.array([3]), 53) for format in formats]
    epilogues = [whole_epilogue(rows, 53, "gelu"), Epilogue(bias=normal(53))][: len(spans)]
    last = Span(pack(normal(53, 40), "int8/row", activations="int8/row"), jnp.array([0]), 40)
    x, end = normal(rows, 131), whole_epilogue(rows, 40)
    run = functools.partial(fused.matmul, x, is_gated=is_gated, norm=NORM)
    expected = fused.matmul(run(spans, epilogues)[0], [last], [end])
    for is_alone in (True, False):
        with on_one_device(is_alone):
            actual = run(spans, epilogues, chained=[fused.Link(last, end)])
        np.testing.assert_array_equal(actual, expected)


ROW = "int8/row/activations=int8/row"
# The side of the images, and each layer's format, columns, taps and stride.
CHAINS = {
    "bottleneck": (21, [(ROW, 64, 1, 1), (ROW, 32, 3, 1), (ROW, 37, 1, 1)]),
    "strides": (41, [("int4", 32, 3, 2), (ROW, 96, 3, 1), ("int4", 32, 2, 2), (ROW, 5, 3, 1)]),
    "readers of floats": (15, [(ROW, 32, 3, 1), ("int4/scaled", 19, 3, 1), (ROW, 64, 3, 1)]),
    "few rows": (2, [(ROW, 64, 3, 1), (ROW, 32, 3, 1), (ROW, 32, 1, 1)]),
}


@pytest.mark.parametrize("case", CHAINS)
def test_a_chain_of_convolutions_has_the_bits_of_its_links(path, case):
    side, layers = CHAINS[case]
    x = expected = normal(2, side, side, 24)
    links = []
    for spelling, columns, taps, stride in layers:
        side = -(-side // stride)
        w = pack(normal(taps * taps * expected.shape[-1], columns), Format.parse(spelling))
        span, epilogue = Span(w, jnp.array([0]), columns), whole_epilogue(2 * side**2, columns)
        windows = (Window(side, taps, stride, 1, taps // 2),) * 2
        links.append(fused.Link(span, epilogue, windows))
        (y,) = fused.matmul(expected, [span], [epilogue], windows)
        expected = y.reshape(2, side, side, columns)
    (span, epilogue, windows, _), *links = links
    for is_alone in (True, False):
        with on_one_device(is_alone):
            (actual,) = fused.matmul(x, [span], [epilogue], windows, chained=links)
        close(actual, y, 1e-2 if path == "jax" else 0)  # XLA's last bits can flip a code.


def test_a_large_pixel_does_not_round_its_neighbours_away(path):
    x, w = normal(1, 2, 64), normal(128, 32)
    x[0, 0] *= 1e4
    w[:64] = 0
    span = Span(pack(w, Format.parse(ROW)), jnp.array([0]), 32)
    close(fused.matmul(x, [span], [Epilogue()], (Window(1, 2),))[0], x.reshape(1, -1) @ w, 0.03)


def test_a_bias_that_ends_before_the_columns_do_is_refused():
    span = Span(pack(normal(32, 40), "int8"), jnp.array([20]), 20)
    operands = normal(2, 32), None, (span,), Epilogue(bias=normal(39), start=20)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not fit"):
        np.asarray(cpu_products.fused_matmul("portable", MatmulOptions("int8"), *operands)[0])


EVERY_WAY = ["int4", "trellis3/g128/rotated", "int8/row/activations=float"]
RARER = [
    "int4/g32",
    "int2",
    "int3/asym",
    "int5/g64/scaled",
    "int6/g16",
    "int7",
    "int8",
    "nf4",
    "mxfp4",
]
RARER += ["nvfp4", "fp8", "int4/asym/activations=float", "bell4/g64/rotated", "int8/row/rotated"]


@pytest.mark.parametrize(
    "spelling", [*EVERY_WAY, *(pytest.param(each, marks=pytest.mark.slow) for each in RARER)]
)
def test_a_row_has_the_same_bits_among_any_number_of_rows(path, spelling):
    if path == "jax":
        pytest.skip("XLA orders a sum by the shape of its array")
    format, x, residual = Format.parse(spelling), normal(256, 131), normal(256, 53)
    spans = [Span(pack(w, format), jnp.array([0]), 53) for w in normal(2, 131, 53)]

    def results(x, norm):
        epilogues = [Epilogue(*normal(2, 53), residual[: len(x)]), whole_epilogue(1, 53, "swish")]
        epilogues[1] = dataclasses.replace(epilogues[1], residual=None)
        run = functools.partial(fused.matmul, x, spans, epilogues, norm=norm)
        return np.hstack([*run(), *run(is_gated=True)])

    expected = results(fused.normalize(x, NORM), None)
    for rows in (1, 2, 4, 8, 16, 32, 64, 128, 256) if spelling in RARER else (1, 2, 16, 256):
        np.testing.assert_array_equal(results(x[:rows], NORM), expected[:rows])


@pytest.mark.parametrize("weight", ["float", "int4", "int8/rotated", "maximum"])
@pytest.mark.parametrize("channels", [5, 51])
def test_a_depthwise_convolution_agrees(against_definition, weight, channels):
    windows, x = (Window(5, 9, 2, 1, 4), Window(7, 8, 1, 2, 6)), normal(2, 9, 8, channels) - 2
    x[0, 0, 0, 0] = np.nan
    w = None if weight == "maximum" else normal(72, channels)
    w = w if weight in ("float", "maximum") else pack(w, weight)
    epilogue = Epilogue() if w is None else whole_epilogue(70, channels)
    close(*against_definition(lambda: fused.depthwise(x, w, epilogue, windows)))


@pytest.mark.parametrize(
    "norm", [Norm(0.01, False), Norm(0.01, True, by_moments=True), Norm(0.01, True, False, True)]
)
@pytest.mark.parametrize("shape", [(4, 5), (150, 131)])
def test_a_norm_agrees(against_definition, shape, norm):
    x, (scale, bias) = normal(*shape) + 3, normal(2, shape[1])
    x[1, 0], x[2, 0] = 1e30, 3e19  # Both squares overflow, and in the first row the mean's too.
    close(*against_definition(lambda: fused.normalize(x, norm.replace(scale=scale, bias=bias))))


@pytest.mark.parametrize("low", [-np.inf, -1e9])
@pytest.mark.parametrize("queries", [1, 45])
@pytest.mark.parametrize(
    "order", ["scale tanh add mask", "mask key_bias multiply round", "padding drop"]
)
def test_edited_attention_agrees(against_definition, order, queries, low):
    q, (k, v) = normal(2, queries, 4, 16), normal(2, 2, 75, 2, 16)
    mask = (normal(2, 4, queries, 75) > 0) & (np.arange(75) < 30)
    padding = np.arange(75) < np.array([20, 0]).reshape(2, 1, 1, 1)
    mask[0, 1, 0] = False
    edits = {
        "scale": ScoreEdit("scale", 0.7),
        "tanh": ScoreEdit("tanh"),
        "round": ScoreEdit("round", 20),
        "multiply": ScoreEdit("multiply", operand=1 + normal(2, 1, queries, 75) ** 2 / 9),
        "add": ScoreEdit("add", operand=normal(1, 4, queries, 75)),
        "key_bias": ScoreEdit("add", operand=normal(2, 1, 1, 75)),
        "mask": ScoreEdit("mask", low, mask),
        "padding": ScoreEdit("mask", low, padding),
        "drop": ScoreEdit("drop", operand=normal(1, 1, queries, 75) > -1),
    }
    chosen = [edits[name] for name in order.split()]
    close(*against_definition(lambda: fused_attention.attend(q / 4, k, v, chosen)))
