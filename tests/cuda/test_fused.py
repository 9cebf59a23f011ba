import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import pack
from bitfold.ops import fused
from bitfold.ops.epilogue import ACTIVATION_FUNCTIONS, Activation, Epilogue
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Span

from ..ops.test_fused import close, normal, whole_epilogue
from .test_matmul import either  # noqa: F401

pytestmark = pytest.mark.usefixtures("either")


def span_of(w, format, first=0, count=None):
    packed = pack(w, format if "activations" in format else f"{format}/activations=int8")
    return Span(packed, jnp.array([first]), count or packed.columns)


@pytest.mark.parametrize("kind", ACTIVATION_FUNCTIONS)
def test_each_activation_agrees_from_the_tails_to_zero(against_definition, kind):
    x = np.concatenate([np.geomspace(1e-30, 1e37, 99), np.linspace(0, 9, 99), [np.inf]])
    x = np.concatenate([x, -x, [np.nan]], dtype=np.float32)
    span, epilogue = (
        span_of(normal(8, len(x)), "int4"),
        Epilogue(None, x, None, Activation(kind, 0.5, 2.0)),
    )
    results = against_definition(lambda: fused.matmul(np.zeros((1, 8), "f"), [span], [epilogue]))
    np.testing.assert_allclose(*results, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "depth", "formats", "first"),
    [
        (1, 4500, ("int4", "trellis3/g128"), 3),
        (5, 70, ("int4", "int4"), 4),  # The two start at unlike places in their tiles.
        (2, 600, ("int4/g64/scaled", "int8/asym"), 19),
        (130, 70, ("int8/row/activations=int8/row", "trellis4/row/activations=int8/row"), 4),
    ],
)
def test_a_gate_agrees(against_definition, emulator, rows, depth, formats, first):
    if emulator:
        emulator.emulate_limits(1, 99 << 10)
    spans = [
        span_of(normal(depth, 130, seed=start), format, start, 101)
        for format, start in zip(formats, (3, first), strict=True)
    ]
    epilogues = [Epilogue(bias=normal(101)), whole_epilogue(rows, 101, "swish")]
    x = normal(rows, depth)
    close(*against_definition(lambda: fused.matmul(x, spans, epilogues, is_gated=True)[0]))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("rows", "depth"), [(1, 4403), (7, 131), (130, 300)])
@pytest.mark.parametrize("format", ["int8/scaled", "trellis4/row/rotated/activations=int8/row"])
def test_a_norm_a_wide_bias_and_a_residual_agree(against_definition, format, rows, depth, dtype):
    scale, shift = normal(2, depth).astype(dtype)
    norm = Norm(0.01, True, scale_offset=1.0, scale=scale, bias=shift)
    w, bias = normal(depth, 70) / depth**0.5, normal(70).astype(dtype)
    spans = [
        span_of(w, format, *each).replace(dtype=np.dtype(dtype)) for each in ((0, 21), (21, 49))
    ]
    epilogues = [
        Epilogue(bias=bias, residual=normal(rows, 21).astype(dtype)),
        Epilogue(normal(49).astype(dtype), bias, start=21),
    ]
    x = (normal(rows, depth) + 3).astype(dtype)
    found, expected = against_definition(
        lambda: np.hstack(fused.matmul(x, spans, epilogues, norm=norm))
    )
    assert found.dtype == dtype
    # After a norm, a last bit can flip the code of an activation. Many rows meet in 16 bits.
    close(np.float32(found), np.float32(expected), 2e-3 if dtype == "f4" and rows < 128 else 0.015)


@pytest.mark.parametrize(
    "norm", [Norm(0.01, False), Norm(0.01, True, by_moments=True), Norm(0.01, True, False, True)]
)
def test_a_norm_overflows_as_its_definition_does(against_definition, norm):
    x, spans = normal(4, 131) + 3, [span_of(normal(131, 20), "int8")]
    x[1, 0], x[2, 0] = 1e30, 3e19  # Both squares overflow, and in the first row the mean's too.
    close(*against_definition(lambda: fused.matmul(x, spans, [Epilogue()], norm=norm)[0]), 2e-3)
