"""AMX and i8mm, against the vector kernels that they take many rows from."""

import dataclasses
import types

import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import Format, matmul, pack
from bitfold.ops import fused
from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.epilogue import Activation, Epilogue
from bitfold.ops.matmul import ragged_matmul
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Span
from bitfold.ops.windows import Window

UNITS = [name for name in cpu.instruction_sets() if name in ("amx", "i8mm")]
FORMATS = [f"int{bits}" for bits in range(2, 9)] + ["nl4", "nf4", "mxfp4", "nvfp4"]
FORMATS += ["int2/g64/asym", "int8/asym", "bell4/g128/rotated", "int5/g96/scaled", "int8/row"]
FORMATS += ["int4/affine", "int6/g16", "trellis3", "trellis5/row/rotated"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture(params=[*UNITS, cpu.AMX_STAND_IN])
def agrees(request, monkeypatch):
    def check(f):
        results = []
        for name in (request.param, cpu.instruction_sets()[len(UNITS)]):
            monkeypatch.setenv("BITFOLD_KERNELS", name)
            results.append(np.asarray(f()))
        # The stand-in is compiled for any CPU, and so may round a product before it adds it.
        tolerance = 2e-6 * np.nanmax(abs(results[1])) * (request.param == cpu.AMX_STAND_IN)
        np.testing.assert_allclose(*results, rtol=0, atol=tolerance)

    return check


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_has_the_arithmetic_of_the_vector_kernels(agrees, format):
    # 41 rows, 37 columns and 7 blocks end inside a group, a pair of tiles, and a pair of blocks.
    w, x = pack(normal(201, 37), format), normal(41, 201)
    x[3, 5] = np.nan
    modes = [dataclasses.replace(w, format=Format.parse(format, m)) for m in ("int8", "int8/row")]
    agrees(lambda: [matmul(x, each) for each in modes])


@pytest.mark.parametrize("depth", [4200, 33000])
def test_a_long_row_may_be_one_stretch_or_many(agrees, depth):
    w = pack(normal(depth, 20), "int8/row", activations="int8/row")
    agrees(lambda: matmul(normal(17, depth), w))


def test_runs_of_any_length_share_a_call(agrees):
    w, sizes = pack(normal(5, 70, 21), "int4/rotated", 1), np.array([17, 0, 3, 50, 16])
    span = Span(w, w.pitch * jnp.arange(5), 21)
    agrees(lambda: ragged_matmul(normal(90, 70), span, sizes))


@pytest.mark.parametrize("side", [6, 23])
def test_a_convolution_has_its_epilogue(agrees, side):
    span, windows = (
        Span(pack(normal(288, 43), "int4"), jnp.array([3]), 37),
        [Window(side, 3, 1, 1, 1)] * 2,
    )
    epilogue = Epilogue(*normal(2, 37), normal(side**2, 37), Activation("clamp", 0, 6))
    x = normal(1, side, side, 32)
    agrees(lambda: fused.matmul(x, (span,), [epilogue], tuple(windows))[0])


def test_a_gate_multiplies_its_values(agrees):
    spans = [Span(pack(w, "int6"), jnp.array([0]), 53) for w in normal(2, 70, 53)]
    agrees(lambda: fused.matmul(normal(70, 70), spans, [Epilogue()] * 2, is_gated=True)[0])


def test_a_norm_comes_before_the_rows_are_arranged(agrees):
    span = Span(pack(normal(70, 53), "int4/rotated"), jnp.array([0]), 53)
    norm = Norm(0.01, centers=True, scale=normal(70))
    agrees(lambda: fused.matmul(normal(70, 70), [span], [Epilogue()], norm=norm)[0])


def test_stepping_down_is_said_once(monkeypatch):
    library = types.SimpleNamespace(bitfold_notice=lambda: b"the system refuses AMX")
    monkeypatch.setattr(cpu, "_library", lambda: library)
    monkeypatch.delenv("BITFOLD_KERNELS", raising=False)
    cpu.fastest_set.cache_clear()
    with pytest.warns(UserWarning, match="steps down to .* because the system refuses AMX") as said:
        assert kernels() == kernels() == cpu.instruction_sets()[0]
    assert len(said) == 1
