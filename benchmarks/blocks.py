"""The fused cross-entropy, attention and Bernoulli masks, against the usual ways to write them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import bitfold
from benchmarks.measure import Table, race, timed

POSITIONS, VOCABULARY, WIDTH, HEADS, HEAD_SIZE = 4096, 49152, 576, 9, 64


def compare_losses(rounds: int) -> None:
    add, key = _table("Losses against Optax", rounds), jax.random.key(0)
    x, rows = (jax.random.normal(key, (n, WIDTH)) / 5 for n in (POSITIONS, VOCABULARY))
    ids = jax.random.randint(key, (POSITIONS,), 0, VOCABULARY)
    means = [
        functools.partial(bitfold.cross_entropy, reduction="mean"),
        lambda *args: _optax_loss(*args).mean(),
    ]
    add("The mean loss", [jax.value_and_grad(mean, (0, 1)) for mean in means], x, rows, ids)
    losses = [_with_gradients(loss, 2) for loss in (bitfold.cross_entropy, _optax_loss)]
    add("Each position's loss", losses, x, rows, ids)


def compare(rounds: int) -> None:
    add, key = _table("Blocks against JAX", rounds), jax.random.key(0)
    for dtype, causal in (("float32", False), ("bfloat16", False), ("bfloat16", True)):
        qkv = list(jax.random.normal(key, (3, 1, POSITIONS, HEADS, HEAD_SIZE), dtype))
        label = f"{'Causal attention' if causal else 'Attention'} in {dtype}"
        pair = [
            functools.partial(bitfold.attention, causal=causal),
            functools.partial(jax.nn.dot_product_attention, is_causal=causal),
        ]
        add(label, pair, *qkv)
        add(f"{label}, with gradients", [_with_gradients(attend, 3) for attend in pair], *qkv)
    draws = bitfold.bernoulli, jax.random.bernoulli
    add("Bernoulli mask", [functools.partial(f, p=0.9, shape=(2048, 2048)) for f in draws], key)


def _table(title: str, rounds: int) -> Callable[..., None]:
    """Returns a function that adds a row, given our function, the peer's, and their arguments."""
    columns = "Job", "bitfold, ms", "Peer, ms", "Speed-up", "Scratch, MB", "Peer's scratch, MB"
    table = Table(title, *columns)

    def add(label: str, pair: list[Callable[..., Any]], *args: Any) -> None:
        programs = [jax.jit(function).lower(*args).compile() for function in pair]
        timers = {str(i): timed(functools.partial(_run, p, args)) for i, p in enumerate(programs)}
        ours, theirs = (1e3 * seconds for seconds in race(timers, rounds).values())
        scratch = (f"{p.memory_analysis().temp_size_in_bytes / 1e6:.0f}" for p in programs)
        table.add([label, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}", *scratch])

    return add


def _optax_loss(x: jax.Array, table: jax.Array, ids: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(x @ table.T, ids)


def _with_gradients(function: Callable[..., jax.Array], count: int) -> Callable[..., Any]:
    def objective(*args: Any) -> jax.Array:
        return jnp.square(function(*args).astype(jnp.float32)).mean()

    return jax.value_and_grad(objective, range(count))


def _run(program: Any, args: tuple[Any, ...]) -> None:
    jax.block_until_ready(program(*args))
