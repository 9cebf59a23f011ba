"""Runs each kind of CUDA kernel on small operands, before any of them is trusted.

Every process pays for this, so it is one program, and NumPy makes the operands and the answers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.arrays import array_specs
from bitfold.formats.format import Format
from bitfold.formats.layout import ceil_div
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray, assemble
from bitfold.ops import fused, sampling
from bitfold.ops.backends import cuda_feedback
from bitfold.ops.backends.pages import PAGE, Pages, Placement
from bitfold.ops.epilogue import Activation, Epilogue
from bitfold.ops.lookup import lookup
from bitfold.ops.matmul import matmul
from bitfold.ops.norms import Norm
from bitfold.ops.paged_attention import paged_attention
from bitfold.ops.routing import route
from bitfold.ops.spans import Span

# For each format, the columns and the numbers of rows. Together they reach the kernel for single
# rows, those for short and for tall tiles, and unpacking to int8 and to bfloat16.
_PRODUCTS = {
    "int4/g128": (2048, (1, 20, 128)),
    "trellis4/row/rotated": (336, (1, 100, 130)),
    "int6/g128/rotated": (80, (1, 130)),
    "int8": (80, (3,)),
}
_DEPTH, _COLUMNS = 1152, 80
# Of the root mean square. Rounding activations to int8 moves a result by up to half of this.
_TOLERANCE = 0.1


class _Case(NamedTuple):
    run: Callable[..., Any]
    operands: tuple[Any, ...]
    agrees: Callable[[Any], bool]  # Is given what `run` returned.


def check() -> None:
    """Raises if a kernel fails, or gives a wrong result."""
    cases = _cases(np.random.default_rng(0))

    def run(operands: list[Any]) -> list[Any]:
        return [case.run(*own) for case, own in zip(cases.values(), operands, strict=True)]

    operands = jax.device_put([case.operands for case in cases.values()], jax.local_devices()[0])
    untuned: dict[str, Any] = {"xla_gpu_autotune_level": 0}
    compiled = jax.jit(run).lower(operands).compile(untuned)
    results = zip(cases.items(), jax.device_get(compiled(operands)), strict=True)
    if wrong := [name for (name, case), result in results if not case.agrees(result)]:
        raise RuntimeError(f"wrong results from {', '.join(wrong)}")


def _cases(rng: np.random.Generator) -> dict[str, _Case]:
    products = {f"the {name} matmul": _products(rng, name, *own) for name, own in _PRODUCTS.items()}
    return products | {
        "the fused matmul": _fused(rng),
        "paged attention": _paged_attention(rng),
        "the lookup": _lookup(rng),
        "sampling": _sampling(rng),
        "routing": _routing(rng),
        "GPTQ's rounding to a grid": _feedback(rng, "int4"),
        "GPTQ's rounding to a trellis": _feedback(rng, "trellis4"),
    }


def _products(rng: np.random.Generator, format: str, columns: int, rows: tuple[int, ...]) -> _Case:
    xs = [_normal(rng, count, _DEPTH) for count in rows]

    def run(xs: list[jax.Array], w: QArray) -> Any:
        return [matmul(x, w) for x in xs], w.dequantize()

    def agrees(result: Any) -> bool:
        ys, w = result
        return all(_is_close(y, x @ w) for x, y in zip(xs, ys, strict=True))

    return _Case(run, (xs, random_weight(rng, format, _DEPTH, columns)), agrees)


def _fused(rng: np.random.Generator) -> _Case:
    """A norm, and then a gated pair of products, one of them with a bias."""
    x, gain, bias = 3 * _normal(rng, 1, _DEPTH), _normal(rng, _DEPTH), _normal(rng, _COLUMNS)

    def run(x: jax.Array, gain: jax.Array, bias: jax.Array, w: QArray) -> Any:
        spans = (Span(w, jnp.zeros(1, jnp.int32), _COLUMNS, whole=True),) * 2
        epilogues = Epilogue(activation=Activation("sigmoid")), Epilogue(bias=bias)
        norm = Norm(0.0, centers=False, scale=gain)
        return fused.matmul(x, spans, epilogues, is_gated=True, norm=norm)[0], w.dequantize()

    def agrees(result: Any) -> bool:
        y, w = result
        product = x / np.sqrt(np.square(x).mean()) * gain @ w
        return _is_close(y, (product + bias) / (1 + np.exp(-product)))

    return _Case(run, (x, gain, bias, random_weight(rng, "int4/g128", _DEPTH, _COLUMNS)), agrees)


def _lookup(rng: np.random.Generator) -> _Case:
    ids = np.array([0, 17, _COLUMNS - 1], np.int32)

    def run(ids: jax.Array, w: QArray) -> Any:
        return lookup(w, ids, vocabulary_axis=1), w.dequantize()

    operands = ids, random_weight(rng, "trellis4/row/rotated", _DEPTH, _COLUMNS)
    return _Case(run, operands, lambda result: _is_close(result[0], result[1].T[ids]))


def _paged_attention(rng: np.random.Generator) -> _Case:
    """A step of prefill and then one of decoding, whose keys are many enough to be split."""
    count, heads, size, positions = 20, 4, 128, np.arange(600, 609, dtype=np.int32)
    data = _normal(rng, count, 1, 2, PAGE, size).astype(jnp.bfloat16)
    q, k, v = (_normal(rng, len(positions), own, size) for own in (heads, 1, 1))
    q[:, :1] = k  # So that the new keys count.
    table, angles = rng.permutation(count).astype(np.int32), _normal(rng, len(q), size // 2)

    def run(pages: Pages, steps: Any) -> Any:
        ys = []
        for q, k, v, placement, positions, rotation in steps:
            y, pages = paged_attention(
                q, k, v, pages, placement, positions, scale=size**-0.5, rotation=rotation
            )
            ys.append(y)
        return ys, pages

    def rotated(x: np.ndarray) -> np.ndarray:
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles[:, None])
        return np.concatenate([pairs.real, pairs.imag], -1)

    def agrees(result: Any) -> bool:
        ys, pages = result
        expected = data.astype(np.float32)
        expected[table[positions // PAGE], 0, :, positions % PAGE] = np.hstack([rotated(k), v])
        keys, values = expected[table, 0].swapaxes(0, 1).reshape(2, -1, size)
        seen = np.arange(len(keys)) <= positions[:, None, None]
        weights = np.exp(rotated(q) @ keys.T * size**-0.5) * seen
        means = weights @ values / weights.sum(-1, keepdims=True)
        return _is_close(np.vstack(ys), means) and _is_close(pages.data.astype("f4"), expected)

    def step(own: slice) -> Any:
        placement = Placement._make([table[None], 0 * positions[own], positions[:1]])
        rotation = np.cos(angles[own]), np.sin(angles[own])
        return q[own], k[own], v[own], placement, positions[own], rotation

    return _Case(run, (Pages(data), [step(slice(-1)), step(slice(-1, None))]), agrees)


def _sampling(rng: np.random.Generator) -> _Case:
    """A greedy row, and one whose draw falls on the last of three equally likely tokens."""
    size, tied, best = 5000, [7, 2500, 4999], 1234
    logits = _normal(rng, 2, size)
    logits[0, best], logits[1, tied] = 9, 9
    zeros = np.zeros(2, np.int32)
    rows = sampling.Rows(
        np.array([sampling.Sampling.of(), sampling.Sampling.of(1, top_k=3)]),
        draws=np.full(2, 0.8, np.float32),
        sequences=zeros,
        lengths=zeros,
        prompt_lengths=zeros,
        wants_logprobs=np.zeros(2, bool),
        allowed=np.full((2, ceil_div(size, 32)), 2**32 - 1, np.uint32),
    )
    operands = logits, rows, zeros[None], sampling.Bans.of()
    run = functools.partial(sampling.pick, top=0)
    return _Case(run, operands, lambda picked: picked.tokens.tolist() == [best, tied[-1]])


def _routing(rng: np.random.Generator) -> _Case:
    """With one input feature, XLA needs no matmul of its own."""
    x, w = _normal(rng, 9, 1), _normal(rng, 1, 40)
    ids = np.argsort(-x * w)[:, :2].ravel()
    run = functools.partial(route, bias=None, chosen=2, normalized=True)
    return _Case(
        run, (x, w), lambda routes: np.array_equal(routes.expert_at[routes.places.ravel()], ids)
    )


def _feedback(rng: np.random.Generator, name: str) -> _Case:
    """Each value must be one of the levels, and near its target once earlier errors are fed."""
    level_set, shape = LEVEL_SETS[name], (8, 48)
    weights, feeds = _normal(rng, *shape).clip(-2, 2), np.tril(_normal(rng, 8, 8), -1) / 2
    scales, origins = np.ones(shape, np.float32), np.full(shape, 8, np.float32)
    operands = weights, weights, scales, origins, scales[0], feeds
    bound = 1.5 * (0.26 if level_set.is_trellis else 1 / 12)  # Levels are 1 apart.

    def agrees(result: Any) -> bool:
        levels, targets = weights - result[1], weights + feeds @ result[1]
        on_levels = np.abs(levels[..., None] - level_set.levels).min(-1).max() < 1e-3
        return bool(on_levels and np.square(levels - targets).mean() < bound)

    run = functools.partial(cuda_feedback.round_rows, level_set.is_trellis)
    return _Case(run, (cuda_feedback.grid_of(level_set), *operands), agrees)


def random_weight(rng: np.random.Generator, name: str, depth: int, columns: int) -> QArray:
    """Draws the codes, since rounding floats would take another compilation."""
    format = Format.parse(name)
    arrays = {}
    for field, spec in array_specs(format, depth).items():
        shape = (columns if spec.per_column else 1, spec.length)
        low, high = {"codes": (0, 2**32), "scales": (0.002, 0.008), "gains": (0.5, 2)}[field]
        arrays[field] = rng.uniform(low, high, shape).astype(spec.dtype)
    return assemble(arrays, format, (depth, columns), (0,), np.float32)


def _normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.abs(found - expected).max() <= _TOLERANCE * np.sqrt(np.square(expected).mean()))
