"""Times a GPU, against XLA's bfloat16 and PyTorch's int4, and beside the targets for an H100.

Each part prints rows for the table of `.ci/gpu`. Weights are random, so nothing is downloaded.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import bitfold
from benchmarks.compiling import LLAMA_3_8B
from benchmarks.measure import Timer, race, timed
from bitfold.io.tensors import write_tensors
from bitfold.models.families.llama import Llama
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.cuda_check import random_weight
from tests.models.checkpoints import LLAMA, VOCABULARY, byte_level_tokenizer, write_checkpoint

INT4, GROUP = "int4/g128", 128
TRELLIS = "trellis4/row/rotated"
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "max_position_embeddings": 8192,
    "num_attention_heads": 9,
    "num_hidden_layers": 30,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}
TINY = LLAMA | {"num_hidden_layers": 1, "vocab_size": VOCABULARY}
_CYCLED_BYTES = 500e6  # Of packed weights, which is many times any L2 cache.
_ROUNDS = 5


def main() -> None:
    parts = machine, matmul, search, encoder, bench, generate, recipe
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("part", choices=by_name)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs, anywhere")
    args = parser.parse_args()
    if not args.tiny:
        os.environ["BITFOLD_KERNELS"] = "cuda"  # It is refused if the kernels are unusable.
    by_name[args.part](args.tiny)


def machine(_: bool) -> None:
    device = jax.devices()[0]
    runtime = " ".join(device.client.platform_version.split())
    _row(device.device_kind, f"{runtime}, JAX {jax.__version__}, bitfold {bitfold.__version__}")
    _row("The check on first use", f"{timed(kernels)():.1f} s")


def matmul(tiny: bool) -> None:
    rng = np.random.default_rng(0)
    for shape, target in ((8192, 28672), 3), ((8192, 8192), 2.5):
        shape = (256, shape[1] // 256) if tiny else shape
        copies = 2 if tiny else int(_CYCLED_BYTES / (shape[0] * shape[1] / 2)) + 1
        # For each number of rows, the formats and their targets. The last are the default recipe's.
        targets: dict[int, dict[str, float | None]] = {
            1: {INT4: target, TRELLIS: None},
            16: {INT4: target, TRELLIS: None},
            64: {INT4: 1.8, TRELLIS: None},
            256: {INT4: None, TRELLIS: None},
            2048: {INT4: None, TRELLIS: 1, "trellis5/row/rotated": 1, "int6/g128/rotated": 1},
        }
        weights = {name: random_weight(rng, name, *shape) for name in targets[2048]}
        weights["bf16"] = _normal(*shape)
        cycles = {name: jax.tree.map(jnp.copy, [w] * copies) for name, w in weights.items()}
        for rows, own in targets.items():
            _time_products(rows, cycles, own, passes=1 if tiny else 50 if rows <= 256 else 20)


def _time_products(
    rows: int, cycles: Mapping[str, list[Any]], targets: Mapping[str, float | None], passes: int
) -> None:
    """A sample makes so many `passes` through a cycle of weights that dispatch does not count."""
    (depth, columns), copies = cycles["bf16"][0].shape, len(cycles["bf16"])
    # Each has its own activations, or XLA would join the products into one.
    xs = [_normal(rows, depth) for _ in range(copies)]
    products = functools.partial(_products, passes)
    timers = {name: _timer(products, xs, cycles[name]) for name in ("bf16", *targets)}
    if rows <= 16:
        with mock.patch.dict(os.environ, BITFOLD_KERNELS="jax"):
            timers[f"{INT4} in plain JAX"] = _timer(products, xs, cycles[INT4])
        try:
            timers["PyTorch's int4"] = _torch_int4(rows, depth, columns, copies, passes)
        except Exception as error:  # A peer's failure should not cost the other figures.
            print(f"PyTorch's int4 is left out: {error}")
    seconds = race(timers, _ROUNDS)
    for name in list(seconds)[1:]:
        figure = f"{1e6 * seconds[name] / (copies * passes):.1f} microseconds"
        ratio = _against(seconds["bf16"] / seconds[name], "x bf16", targets.get(name))
        _row(f"{name}, {depth} x {columns}, {rows} rows", f"{figure}, {ratio}")


def _products(passes: int, xs: list[jax.Array], ws: list[Any]) -> list[jax.Array]:
    def multiply(_: jax.Array, state: tuple) -> tuple:
        xs, _ = jax.lax.optimization_barrier(state)  # Or XLA would multiply only once.
        return xs, list(map(bitfold.matmul, xs, ws))

    ys = [jnp.zeros((len(x), w.shape[1]), x.dtype) for x, w in zip(xs, ws, strict=True)]
    return jax.lax.fori_loop(0, passes, multiply, (xs, ys))[1]


def search(tiny: bool) -> None:
    """The sizes lie on both sides of those from which the kernel is used."""

    def inexact(x: jax.Array, codes: jax.Array) -> jax.Array:
        return (jnp.square(codes).sum(1) - 2 * x @ codes.T).argmin(1)

    for vectors, size in [(100, 50)] if tiny else [(262144, 8192), (2048, 8192), (512, 8192)]:
        x, codes = (jax.random.normal(jax.random.key(n), (n, 128)) for n in (vectors, size))
        timers = {
            "ours": _timer(bitfold.vq.nearest, x, codes),
            "inexact": _timer(inexact, x, codes),
        }
        with mock.patch.dict(os.environ, BITFOLD_KERNELS="jax"):
            timers["plain"] = _timer(bitfold.vq.nearest, x, codes)
        ours, inexactly, plainly = (1e3 * each for each in race(timers, _ROUNDS).values())
        _row(
            f"The nearest of {size} codes of 128, for {vectors} vectors",
            f"{ours:.2f} ms; {plainly:.2f} in plain JAX, {inexactly:.2f} by XLA's inexact matmul",
        )


class Encoder(nn.Module):
    """A transformer in bfloat16, written with no thought of bitfold."""

    layers: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, types = x.shape[-1], {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(width // 64, **types)(nn.LayerNorm(**types)(x))
            inner = nn.gelu(nn.Dense(4 * width, **types)(nn.LayerNorm(**types)(x)))
            x += nn.Dense(width, **types)(inner)
        return x


def encoder(tiny: bool) -> None:
    net, width, calls = (Encoder(1), 128, 1) if tiny else (Encoder(6), 1024, 30)
    example = _normal(1, 8, width)
    variables = jax.jit(net.init)(jax.random.key(0), example)
    quantized = bitfold.quantize(functools.partial(net.apply, variables), INT4, example)
    for batch, tokens in (1, 64), (2, 128) if tiny else (16, 1024):
        x = _normal(batch, tokens, width)
        timers = {
            "ours": _timer(lambda model, x: model(x), quantized, x, calls=calls),
            "bf16": _timer(net.apply, variables, x, calls=calls),
        }
        ours, bf16 = race(timers, _ROUNDS).values()
        figures = f"{1e3 * ours / calls:.2f} ms, {_against(bf16 / ours, 'x bf16', 1.2)}"
        _row(f"An unedited encoder, {INT4}, {batch} x {tokens} tokens", figures)


def bench(tiny: bool) -> None:
    prompt, new = (32, 4) if tiny else (2048, 128)
    for format, target in (INT4, 450), (TRELLIS, 380):
        with tempfile.TemporaryDirectory() as work:
            model = _write_packed(Path(work, "model"), TINY if tiny else LLAMA_3_8B, format)
            options = "--prompt-tokens", prompt, "--new-tokens", new, "--json"
            speed = json.loads(_command(work, "bench", model, *options))
        name, unit = f"Llama-3-8B's shapes, {format}", "tokens a second"
        _row(f"{name}, decoding {new}", _against(speed["decode_tokens_per_s"], unit, target))
        _row(f"{name}, prefill of {prompt}", _against(speed["prefill_tokens_per_s"], unit, 22000))


def generate(tiny: bool) -> None:
    with tempfile.TemporaryDirectory() as work:
        model = _write_packed(Path(work, "model"), TINY if tiny else SMOLLM2_135M, INT4)
        _time_generate(work, model, INT4)


def recipe(tiny: bool) -> None:
    with tempfile.TemporaryDirectory() as work:
        source = write_checkpoint(Path(work, "float"), **(TINY if tiny else SMOLLM2_135M))
        model = Path(work, "model")
        seconds = timed(lambda: _command(work, "quantize", source, "--out", model))()
        _row("135M, the default recipe", _against(seconds, "s", 60, is_limit=True))
        _time_generate(f"{work}/empty", model, "the default recipe")


def _time_generate(cache: str, model: Path, name: str) -> None:
    timer = timed(lambda: _command(cache, "generate", model, "the", "--raw", "--max-tokens", 64))
    _row(f"135M, {name}, a first `generate`", _against(timer(), "s", 20, is_limit=True))
    _row(f"135M, {name}, a second", _against(timer(), "s", None))


def _command(cache: str, *arguments: object) -> str:
    """Runs `bitfold`, which keeps its compiled programs in `cache`."""
    command = [sys.executable, "-m", "bitfold.cli", *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache}, text=True)


def _write_packed(folder: Path, settings: dict[str, Any], format: str) -> Path:
    """Writes a Llama as `quantize --to` would, with its vocabulary in int8."""
    config, rng = Llama.read(Settings(settings)), np.random.default_rng(0)

    @functools.cache  # The file holds a copy for each layer.
    def weight(shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        return random_weight(rng, "int8" if config.vocabulary in shape else format, *shape)

    table = config.hidden_size, config.vocabulary
    shapes = config.body_shapes() | {config.embedding_name: table}
    shapes = {config.base_prefix + name: shape for name, shape in shapes.items()}
    shapes |= {} if settings.get("tie_word_embeddings") else {config.head_name: table}
    folder.mkdir()
    write_tensors(folder / files.PACKED_WEIGHTS, {n: weight(s) for n, s in shapes.items()}, {})
    (folder / files.CONFIG).write_text(json.dumps(settings | {"model_type": "llama"}))
    (folder / files.TOKENIZER).write_text(byte_level_tokenizer(), "utf-8")
    return folder


def _against(figure: float, unit: str, target: float | None, is_limit: bool = False) -> str:
    text = f"{figure:,.{2 if figure < 10 else 0}f} {unit}"
    if target is None:
        return text
    is_met = figure < target if is_limit else figure >= target
    return f"{text} (target {target:,}: {'met' if is_met else 'MISSED'})"


def _row(name: str, result: str) -> None:
    print(f"| {name} | {result} |", flush=True)


def _timer(function: Callable[..., object], *args: object, calls: int = 1) -> Timer:
    """Traces `function` anew, and so for the kernels that are chosen now."""
    compiled = jax.jit(lambda *args: function(*args)).lower(*args).compile()
    return timed(lambda: jax.block_until_ready([compiled(*args) for _ in range(calls)]))


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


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
