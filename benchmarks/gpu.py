"""The CUDA kernels and the plain path, against XLA's bfloat16 and PyTorch's int4.

Each part prints rows for the table of `.ci/gpu`.
"""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from unittest import mock

import jax
import jax.numpy as jnp

import bitfold
from benchmarks.measure import Timer, race, timed
from bitfold.ops.backends.dispatch import kernels

FORMAT, GROUP = "int4/g128", 128
KEY = jax.random.key(0)
_CYCLED_BYTES = 500e6  # Of packed weights, which is many times any L2 cache.


@dataclasses.dataclass(frozen=True)
class Llama:
    """Llama-3-8B's shapes."""

    layers: int = 32
    width: int = 4096
    inner: int = 14336
    kv_width: int = 1024
    vocabulary: int = 128256
    head: int = 128
    tokens: int = 128


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("part", choices=("machine", "matmul", "decode", "search"))
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contender")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs, anywhere")
    args = parser.parse_args()
    if args.part == "machine":
        device = jax.devices()[0]
        runtime = " ".join(device.client.platform_version.split())
        _row(device.device_kind, f"{runtime}, JAX {jax.__version__}, bitfold {bitfold.__version__}")
    if kernels() != "cuda" and not args.tiny:
        parser.error("this needs a GPU and BITFOLD_KERNELS=cuda")
    if args.part == "matmul":
        compare_matmuls([(256, 64)] if args.tiny else [(8192, 28672), (8192, 8192)], args.rounds)
    elif args.part == "decode":
        compare_decoding(Llama(2, 128, 256, 64, 300, 32, 4) if args.tiny else Llama(), args.rounds)
    elif args.part == "search":
        compare_search(*((100, 50) if args.tiny else (262144, 8192)), args.rounds)


def compare_matmuls(shapes: list[tuple[int, int]], rounds: int) -> None:
    for shape in shapes:
        copies = min(64, int(_CYCLED_BYTES / (shape[0] * shape[1] / 2)) + 1)
        packed, floats = ([_random(shape, f) for _ in range(copies)] for f in (FORMAT, None))
        for rows in (1, 16, 256, 2048):
            # Each has its own activations, or XLA would join the products into one.
            xs = [_random((rows, shape[0]), None) for _ in range(copies)]
            # A sample lasts long enough that dispatching it does not count.
            passes = 50 if rows <= 32 and jax.default_backend() == "gpu" else 2
            products = functools.partial(_products, passes)
            timers = {
                "ours": _timer(products, xs, packed),
                "XLA bf16": _timer(products, xs, floats),
            }
            with mock.patch.dict(os.environ, BITFOLD_KERNELS="jax"):
                timers["the plain path"] = _timer(products, xs, packed)
            try:
                timers["PyTorch int4"] = _torch_int4(rows, *shape, copies, passes)
            except Exception as error:  # A peer's failure should not cost the other figures.
                print(f"PyTorch's int4 is left out: {error}")
            seconds = race(timers, rounds)
            figure = f"{1e6 * seconds['ours'] / (copies * passes):.1f} microseconds"
            _compare(f"{FORMAT}, {shape[0]} x {shape[1]}, {rows} rows", figure, seconds)


def compare_decoding(llama: Llama, rounds: int) -> None:
    """It needs 21 GB, for both models at once."""
    decode, packed = bitfold.intercept(functools.partial(_decode, llama)), _params(llama, FORMAT)
    timers = {"ours": _timer(decode, packed), "XLA bf16": _timer(decode, _params(llama, None))}
    seconds = race(timers, rounds)
    figure = f"{llama.tokens / seconds['ours']:.1f} tokens a second"
    _compare(f"{FORMAT}, decoding {llama.layers} layers of width {llama.width}", figure, seconds)


def compare_search(vectors: int, size: int, rounds: int) -> None:
    def plain(x: jax.Array, codes: jax.Array) -> jax.Array:
        return (jnp.square(codes).sum(1) - 2 * x @ codes.T).argmin(1)

    x, codes = (jax.random.normal(jax.random.key(n), (n, 128)) for n in (vectors, size))
    timers = {"ours": _timer(bitfold.vq.nearest, x, codes), "XLA": _timer(plain, x, codes)}
    seconds = race(timers, rounds)
    name = f"The nearest of {size} codes of 128, for {vectors} vectors"
    _compare(name, f"{1e3 * seconds['ours']:.2f} ms", seconds)


def _compare(name: str, figure: str, seconds: Mapping[str, float]) -> None:
    peers = (f"{time / seconds['ours']:.2f} x {n}" for n, time in seconds.items() if n != "ours")
    _row(name, f"{figure}: {', '.join(peers)}")


def _row(name: str, result: str) -> None:
    print(f"| {name} | {result} |", flush=True)


def _products(passes: int, xs: list[jax.Array], ws: list) -> list[jax.Array]:
    def multiply(_: jax.Array, state: tuple) -> tuple:
        xs, _ = jax.lax.optimization_barrier(state)  # Or XLA would multiply only once.
        return xs, list(map(bitfold.matmul, xs, ws))

    ys = [jnp.zeros((len(x), w.shape[1]), x.dtype) for x, w in zip(xs, ws, strict=True)]
    return jax.lax.fori_loop(0, passes, multiply, (xs, ys))[1]


def _timer(function: Callable[..., object], *args: object) -> Timer:
    """Traces `function` anew, and so for the kernels that are chosen now."""
    compiled = jax.jit(lambda *args: function(*args)).lower(*args).compile()
    return timed(lambda: jax.block_until_ready(compiled(*args)))


def _random(shape: tuple[int, int], format: str | None) -> jax.Array | bitfold.QArray:
    """Packed weights are drawn as codes, which is quicker than rounding any."""
    if format is None:
        return jax.random.normal(KEY, shape, jnp.bfloat16) / shape[0] ** 0.5
    like = jax.eval_shape(lambda: bitfold.pack(jnp.zeros(shape, jnp.bfloat16) + 1, format))
    scales = jnp.full(
        like.scales.shape, shape[0] ** -0.5 / 2 ** (like.format.bits - 2), jnp.float16
    )
    return dataclasses.replace(like, codes=jax.random.bits(KEY, like.codes.shape), scales=scales)


def _params(llama: Llama, format: str | None) -> dict[str, object]:
    width, inner, kv = llama.width, llama.inner, llama.kv_width
    shapes = {"q": (width, width), "k": (width, kv), "v": (width, kv), "o": (width, width)}
    shapes |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    layers = [{name: _random(s, format) for name, s in shapes.items()} for _ in range(llama.layers)]
    table, head = (_random((width, llama.vocabulary), format and "int8") for _ in range(2))
    return {"layers": layers, "table": table, "head": head}


def _decode(llama: Llama, params: dict) -> jax.Array:
    """Greedy decoding in bfloat16, as a user might write it, but for rotary positions."""

    def norm(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)

    def step(position: jax.Array, state: tuple) -> tuple:
        token, caches = state
        x, updated = params["table"].T[token], []
        for w, cache in zip(params["layers"], caches, strict=True):
            h = norm(x)
            q, *new = ((h @ w[name]).reshape(1, 1, -1, llama.head) for name in "qkv")
            k, v = (old.at[:, position].set(y[:, 0]) for old, y in zip(cache, new, strict=True))
            seen = position[None] + 1
            x += (
                jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=seen).reshape(1, -1)
                @ w["o"]
            )
            h = norm(x)
            x += (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
            updated.append((k, v))
        return (norm(x) @ params["head"]).argmax(-1), updated

    empty = jnp.zeros((1, llama.tokens, llama.kv_width // llama.head, llama.head), jnp.bfloat16)
    start = jnp.zeros(1, jnp.int32), [(empty, empty)] * llama.layers
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(llama.tokens), step, start)[0]


def _torch_int4(rows: int, depth: int, columns: int, copies: int, passes: int) -> Timer:
    """It replays a CUDA graph, so that Python's overhead does not count against it."""
    import torch

    def operands() -> tuple[object, ...]:
        x = torch.randn(rows, depth, dtype=torch.bfloat16, device="cuda")
        nibbles = torch.randint(256, (columns, depth // 2), dtype=torch.uint8, device="cuda")
        scales_and_zeros = torch.rand(depth // GROUP, columns, 2, dtype=x.dtype, device="cuda")
        return x, torch._convert_weight_to_int4pack(nibbles, 8), GROUP, scales_and_zeros

    calls, graph = [operands() for _ in range(copies)], torch.cuda.CUDAGraph()
    torch._weight_int4pack_mm(*calls[0])
    with torch.cuda.graph(graph):
        for call in calls:
            torch._weight_int4pack_mm(*call)

    def replay(_alive: object = calls) -> None:
        for _ in range(passes):
            graph.replay()
        torch.cuda.synchronize()

    return timed(replay)


if __name__ == "__main__":
    main()
