"""One large matmul against the peers, and a user's own model before and after `quantize`."""

import functools
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import bitfold
from benchmarks import peers
from benchmarks.limits import Limits
from benchmarks.measure import Table, race, timed, warm
from bitfold.formats.stored import from_stored, to_stored
from bitfold.ops.backends import cpu

WIDTH = 4096
_FORMAT = "bell4/g128/rotated"  # In the groups that ONNX Runtime has too.


def compare(limits: Limits, rounds: int) -> None:
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    w, plain = (bitfold.pack(dense, format) for format in (_FORMAT, "int4/g128"))
    threads = cpu.threads()
    table = Table(
        f"A {WIDTH} x {WIDTH} matmul, milliseconds",
        *("Rows", "bitfold", "ONNX Runtime int4", "PyTorch int8", "PyTorch bf16", "JAX float32"),
        *("To the best peer", "Share of the limit"),
    )
    # With few rows, a long chain makes every weight come from memory, not from a cache. The weights
    # differ, or ONNX Runtime would keep only one.
    for copies, row_counts in ((24, (1, 4, 16)), (2, (64, 256, 2048))):
        floats = [np.roll(dense, i, axis=1) for i in range(copies)]
        chains = [
            _chain(_shifted_copies(w, copies)),
            peers.onnx_matmuls(_shifted_copies(plain, copies), threads),
            peers.torch_int8_matmuls(floats, threads),
            peers.torch_bf16_matmuls(floats, threads),
            _chain(jax.device_put(floats)),
        ]
        for rows in row_counts:
            x = rng.standard_normal((rows, WIDTH), np.float32)
            results = [run(x).ravel() for run in chains]
            assert np.corrcoef(results).min() > 0.5  # They compute the same.
            timers = {str(i): timed(functools.partial(run, x)) for i, run in enumerate(chains)}
            ours, *others = [time / copies for time in race(timers, rounds).values()]
            least = max(w.nbytes / limits.bytes_per_s, 2 * rows * w.size / limits.int8_ops_per_s)
            times = [f"{1e3 * time:.2f}" for time in (ours, *others)]
            table.add([rows, *times, f"{min(others) / ours:.2f}", f"{least / ours:.0%}"])


def compare_formats(rounds: int) -> None:
    formats = (
        "int4",
        *(f"trellis{bits}/row/rotated" for bits in range(2, 6)),
        "int4/affine",
        "int6/g16",
    )
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    weights = {format: _shifted_copies(bitfold.pack(dense, format), 24) for format in formats}
    table = Table(f"A {WIDTH} x {WIDTH} matmul, speed relative to int4", "Rows", *formats[1:])
    for rows, copies in (1, 24), (16, 24), (256, 2):
        x = rng.standard_normal((rows, WIDTH), np.float32)
        chains = {format: _chain(own[:copies]) for format, own in weights.items()}
        seconds = race({f: timed(functools.partial(run, x)) for f, run in chains.items()}, rounds)
        table.add([rows, *(f"{seconds['int4'] / seconds[format]:.2f}" for format in formats[1:])])


def compare_exports(work: Path, rounds: int) -> None:
    """Four layers as a StableHLO file, which has no kernels, against the same in float JAX."""

    def layers(ws: list, x: jax.Array) -> jax.Array:
        return functools.reduce(bitfold.matmul, ws, x)

    rng, path = np.random.default_rng(0), work / "layers.stablehlo"
    floats = [jnp.asarray(rng.standard_normal((WIDTH, WIDTH), "f") / WIDTH**0.5) for _ in range(4)]
    models = {"float": functools.partial(jax.jit(layers), floats)}
    for format in (formats := ("int4", "int8", "trellis4/row/rotated")):
        packed = functools.partial(layers, _shifted_copies(bitfold.pack(floats[0], format), 4))
        bitfold.export_stablehlo(path, packed, np.ones((2, WIDTH), np.float32), overwrite=True)
        models[format] = jax.jit(jax.export.deserialize(bytearray(path.read_bytes())).call)
    table = Table("A StableHLO export, speed relative to float JAX", "Rows", *formats)
    for rows in (1, 16, 256):
        x = jnp.asarray(rng.standard_normal((rows, WIDTH), np.float32))
        seconds = race({n: warm(functools.partial(run, x)) for n, run in models.items()}, rounds)
        table.add([rows, *(f"{seconds['float'] / seconds[format]:.2f}" for format in formats)])


def compare_own_models(rounds: int) -> None:
    x, rngs = jnp.ones(WIDTH), nnx.Rngs(0)
    layers = [f for _ in range(6) for f in (nnx.Linear(WIDTH, WIDTH, rngs=rngs), jax.nn.relu)]
    cases = {
        "Equinox": (eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 5, key=jax.random.key(0)), eqx.filter_jit),
        "Flax NNX": (nnx.Sequential(*layers), jax.jit),  # nnx.jit would copy the weights out.
    }
    title = f"An MLP of six {WIDTH}-wide layers at one row, milliseconds"
    table = Table(title, "Library", "float32, jitted", "After quantize", "Speed-up")
    for name, (model, jit) in cases.items():
        calls = {
            "float": functools.partial(jit(lambda model, x: model(x)), model),
            "int4": bitfold.quantize(model, "int4", x),
        }
        timers = {
            key: timed(lambda call=call: [call(x).block_until_ready() for _ in range(20)])
            for key, call in calls.items()
        }
        before, after = (1e3 * time / 20 for time in race(timers, rounds).values())
        table.add([name, f"{before:.2f}", f"{after:.2f}", f"{before / after:.1f}"])


def _shifted_copies(w: bitfold.QArray, count: int) -> list[bitfold.QArray]:
    """Each has its columns one further on."""
    arrays, description = to_stored(w)
    by_column = [name for name in arrays if name != "gains"]
    shifted = ({name: np.roll(arrays[name], i, 0) for name in by_column} for i in range(count))
    return [from_stored(arrays | each, description) for each in shifted]


def _chain(weights: list[bitfold.QArray] | list[jax.Array]) -> peers.Matmuls:
    run = jax.jit(lambda x, weights: functools.reduce(bitfold.matmul, weights, x))
    return lambda x: np.asarray(run(x, weights))
