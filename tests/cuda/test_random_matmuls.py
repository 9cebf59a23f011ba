"""Seeded mixes of shapes, formats, spans, runs, gates and GPUs, against the definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold.ops import fused
from bitfold.ops.backends import cuda_products
from bitfold.ops.epilogue import Epilogue
from bitfold.ops.matmul import ragged_matmul, span_matmul
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Span, flat_columns

from ..ops.test_fused import whole_epilogue
from ..ops.test_matmul import assert_close, normal, with_activations
from .test_matmul import FORMATS, scaled, short

GROUPED = ["int3/g128", "int8/g256", "nl4/g160", "int5/row", "trellis3/row", "int4/row/asym"]
WITH_GAINS = ["int4/g128/scaled", "int6/asym/rotated", "trellis4/row/rotated", "int8/row/rotated"]


def draw_size(rng, most):
    """Small sizes are as likely as large ones, and a third are next to a multiple of 32."""
    size = int(most ** rng.random())
    return max(1, size // 32 * 32 + int(rng.integers(-1, 2))) if rng.random() < 1 / 3 else size


def draw_span(rng, mode, depth, entries, count):
    format = str(rng.choice([FORMATS, GROUPED, WITH_GAINS][rng.integers(3)]))
    matrices, columns = int(rng.integers(1, 4)), count + int(rng.choice([0, 5, 23]))
    w = with_activations(scaled(format, (matrices, depth, columns), 1), mode)
    if w.gains is None:  # It may cross matrices, or be out of range.
        return Span(w, rng.integers(-9, flat_columns(w) + 9, entries), count)
    within = rng.integers(columns - count + 1, size=entries)
    return Span(w, rng.integers(matrices, size=entries) * w.pitch + within, count)


def draw_batch(rng, mode, rows, depth):
    batch, siblings = int(rng.integers(2, 4)), rng.integers(1, 4)
    spans = [draw_span(rng, mode, depth, batch, draw_size(rng, 300)) for _ in range(siblings)]
    return lambda: span_matmul(short(normal(batch, rows, depth)), *spans), 2e-5


def draw_runs(rng, mode, rows, depth):
    entries = draw_size(rng, 100)
    span = draw_span(rng, mode, depth, entries, draw_size(rng, 100))
    sizes = rng.multinomial(max(0, rows + rng.integers(-3, 4)), rng.dirichlet([0.5] * entries))
    sizes[rng.integers(entries)] -= 2  # They may be negative, and have too few or too many rows.
    return lambda: [ragged_matmul(short(normal(rows, depth)), span, sizes)], 2e-5


def draw_fused(rng, mode, rows, depth):
    is_gated, dtype = bool(rng.integers(2)), rng.choice([jnp.float32, jnp.bfloat16, jnp.float16])
    counts = [draw_size(rng, 300) for _ in range(rng.integers(1, 3))]
    counts = [counts[0]] * 2 if is_gated else counts
    spans = [draw_span(rng, mode, depth, 1, count) for count in counts]
    spans = [span.replace(first=jnp.asarray(span.first, jnp.int32)) for span in spans]
    epilogues = [whole_epilogue(rows, n) if rng.integers(2) else Epilogue() for n in counts]
    scale, bias = (each.astype(dtype) if rng.integers(2) else None for each in normal(2, depth))
    norm = Norm(0.01, bool(rng.integers(2)), scale=scale, bias=bias) if rng.integers(2) else None
    x = short(normal(rows, depth)).astype(dtype)
    # After a norm, a last bit can flip the code of an activation. Many rows may not be rounded.
    tolerance = 0.04 if rows > 128 else 0.01 if norm else 2e-5
    return lambda: fused.matmul(x, spans, epilogues, is_gated=is_gated, norm=norm), tolerance


@pytest.mark.parametrize("seed", range(30))
def test_a_random_matmul_gives_the_definition(against_definition, emulator, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    processors, kibibytes = int(rng.choice([1, 3, 20, 132])), int(rng.choice([99, 163, 227]))
    if emulator:
        emulator.emulate_limits(processors, kibibytes << 10)
    monkeypatch.setattr(cuda_products, "_SMALL_WEIGHTS", rng.choice([-(2**62), 2**62]))
    jax.clear_caches()
    rows = draw_size(rng, 250)
    depth = draw_size(rng, 40 + 20_000 // rows)
    draw = [draw_fused, draw_batch, draw_runs][seed % 3]
    multiply, tolerance = draw(rng, str(rng.choice(["int8", "int8/row"])), rows, depth)
    for found, expected in zip(*against_definition(multiply), strict=True):
        assert_close(found, expected, tolerance)
    jax.clear_caches()
