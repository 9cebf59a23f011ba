"""One large matmul against the peers, and a user's own model before and after `quantize`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import bitfold
from benchmarks import peers
from benchmarks.limits import Limits
from benchmarks.measure import Table, race, timed
from bitfold.formats import from_stored, to_stored

WIDTH = 4096


def compare(limits: Limits, rounds: int) -> None:
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    w, threads = bitfold.pack(dense, "int4"), bitfold.ops.threads()
    table = Table(
        f"A {WIDTH} x {WIDTH} matmul, milliseconds",
        *("Rows", "bitfold int4", "ONNX Runtime int4", "PyTorch int8", "JAX float32"),
        *("To ONNX Runtime", "To the best peer", "Share of the limit"),
    )
    # With few rows, a long chain makes every weight come from memory, not from a cache. The weights
    # differ, or ONNX Runtime would keep only one.
    for copies, row_counts in ((24, (1, 4, 16)), (2, (64, 256, 2048))):
        packed = [_shift_columns(w, i) for i in range(copies)]
        floats = [np.roll(dense, i, axis=1) for i in range(copies)]
        chains = {
            "bitfold": _chain(packed),
            "onnx": peers.onnx_matmuls(packed, threads),
            "torch": peers.torch_matmuls(floats, threads),
            "float32": _chain(jax.device_put(floats)),
        }
        for rows in row_counts:
            x = rng.standard_normal((rows, WIDTH), np.float32)
            np.testing.assert_allclose(chains["bitfold"](x), chains["onnx"](x), atol=0.5)
            timers = {name: timed(functools.partial(run, x)) for name, run in chains.items()}
            ours, onnx, *others = [time / copies for time in race(timers, rounds).values()]
            least = max(w.nbytes / limits.bytes_per_s, 2 * rows * w.size / limits.int8_ops_per_s)
            times = [f"{1e3 * time:.2f}" for time in (ours, onnx, *others)]
            ratios = f"{onnx / ours:.2f}", f"{min(onnx, *others) / ours:.2f}"
            table.add([rows, *times, *ratios, f"{least / ours:.0%}"])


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


def _shift_columns(w: bitfold.QArray, shift: int) -> bitfold.QArray:
    arrays, description = to_stored(w)
    return from_stored({name: np.roll(a, shift, 0) for name, a in arrays.items()}, description)


def _chain(weights: list[bitfold.QArray] | list[jax.Array]) -> peers.Matmuls:
    run = jax.jit(lambda x, weights: functools.reduce(bitfold.matmul, weights, x))
    return lambda x: np.asarray(run(x, weights))
