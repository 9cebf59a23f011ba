"""The step: one program for prefill, decoding and the verification of drafts."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.models import network
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.protocol import DecoderFamily, EncoderDecoderFamily, Positions
from bitfold.models.generation.memory import Arrays, map_caches
from bitfold.models.generation.sources import Sources
from bitfold.ops.backends.callbacks import call_back
from bitfold.ops.backends.pages import Placement
from bitfold.ops.sampling import Bans, Biases, Picked, Rows, pick

_SKIP_PADDING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def program(function: Callable[..., Any]) -> jax.stages.Wrapped:
    """Jits a function of a static config, weights and other arrays, and donates any `memory`.

    On explicit mesh axes the results are replicated, but the memory keeps its sharding.
    """

    @functools.wraps(function)
    def run(config: Any, params: Any, *args: Any) -> Any:
        def specs(results: Any) -> Any:
            known = {x.shape: meshes.axes_of(x) for x in jax.tree.leaves(args)}
            return jax.tree.map(lambda y: PartitionSpec(*known.get(y.shape, ())), results)

        return meshes.automatically(functools.partial(function, config), specs, params, *args)

    donated = {"memory"} & set(function.__annotations__)
    return jax.jit(run, static_argnums=0, donate_argnames=donated)


class Batch(NamedTuple):
    """The tokens of a step, in rows of consecutive tokens of one sequence.

    If there is a row for each slot and the model has recurrent layers, row `i` is for slot `i`.
    """

    tokens: Any  # [rows, width]
    slots: Any  # [rows, width]: of each token's sequence, or -1 on padding.
    starts: Any  # [rows]: the position of the first token.
    lengths: Any  # [rows]: as in `Positions`.
    tables: dict[int, Any]  # By window, [slots, pages].
    prefill_lengths: Any  # [slots]


class Outputs(NamedTuple):
    """The tokens of a batch whose successors are picked."""

    places: Any  # [outputs]: in the flattened batch. With an output for each token, all in order.
    rows: Rows  # Its `draws` are [steps, outputs].
    steps: Any  # [outputs]: how many tokens each may pick in a run of decoding steps.
    biases: Biases | None = None
    masker: Any = None  # The key of a `constraints.Masker`; see `call_back`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """What holds for all sequences of an engine."""

    stops: Any  # bool [vocabulary]
    bans: Bans
    top: int = dataclasses.field(metadata={"static": True})  # Of the logprobs.
    # A callable pytree that returns the rows' masks, given the logits, the rows and the history.
    narrow: Any = None


@program
def step(
    config: DecoderFamily,
    params: Params,
    memory: Arrays,
    batch: Batch,
    outputs: Outputs,
    rules: Rules,
) -> tuple[Arrays, Picked]:
    """Adds the batch to the memory, and returns the picked tokens `[steps, outputs]`.

    If each row is one token and has an output, the picked tokens are the next step's batch. That
    goes on until every row has taken its steps, or met a stop token. A masker is called between
    the steps, with the tokens of the rows that go on and -1 for the others. It changes their masks,
    and a row whose mask it empties stops too.
    """

    def predict(params: Params, own: Arrays, batch: Batch, places: Any) -> tuple[Arrays, jax.Array]:
        own, hidden = _forward(config, params, own, batch)
        hidden = hidden.reshape(-1, hidden.shape[-1])
        hidden = hidden if len(hidden) == len(places) else hidden[places]
        return own, network.logits(config, params, hidden).astype(jnp.float32)

    def once(own: Arrays, batch: Batch, rows: Rows) -> tuple[Arrays, Picked]:
        own, logits = network.run(predict, params, own, batch, outputs.places)
        if rules.narrow is not None:
            rows = rows._replace(allowed=rules.narrow(logits, rows, own.history))
        return own, pick(logits, rows, own.history, rules.bans, rules.top, outputs.biases)

    own, draws, count = _take_rows(memory, batch), outputs.rows.draws, len(outputs.places)
    if batch.tokens.shape != (count, 1):
        own, picked = once(own, batch, outputs.rows._replace(draws=draws[0]))
        return _put_rows(memory, batch, own), jax.tree.map(lambda x: x[None], picked)

    def advance(loop: Any) -> Any:
        index, own, tokens, is_live, allowed, results = loop
        now = batch._replace(
            tokens=tokens[:, None],
            slots=jnp.where(is_live[:, None], batch.slots, -1),
            starts=batch.starts + index,
            lengths=batch.lengths + index,
        )
        rows = outputs.rows._replace(
            draws=draws[index],
            sequences=jnp.where(is_live, outputs.rows.sequences, -1),
            lengths=outputs.rows.lengths + index,
            allowed=allowed,
        )
        own, picked = once(own, now, rows)
        tokens = jnp.maximum(picked.tokens, 0)
        is_live &= (index + 1 < outputs.steps) & (picked.tokens >= 0) & ~rules.stops[tokens]
        if outputs.masker is not None:
            allowed = call_back(outputs.masker, jnp.where(is_live, tokens, -1), allowed)
            is_live &= allowed.any(axis=1)
        # A scatter would take another launch on a GPU, to check the index.
        record = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        results = jax.tree.map(record, results, picked)
        return index + 1, own, tokens, is_live, allowed, results

    results = Picked(
        jnp.zeros(draws.shape, jnp.int32),
        jnp.zeros((*draws.shape, rules.top), jnp.int32),
        jnp.zeros((*draws.shape, 1 + rules.top), jnp.float32),
    )
    is_live = jnp.ones(count, bool)
    start = jnp.int32(0), own, batch.tokens[:, 0], is_live, outputs.rows.allowed, results
    _, own, *_, results = jax.lax.while_loop(lambda loop: loop[3].any(), advance, start)
    return _put_rows(memory, batch, own), results


def _forward(
    config: DecoderFamily, params: Params, memory: Arrays, batch: Batch
) -> tuple[Arrays, jax.Array]:
    """Returns the memory and the hidden states. Recurrent states have the rows of the batch."""

    def placed(cache: KvCache) -> KvCache:
        own = Placement(batch.tables[cache.window], batch.slots.ravel(), batch.prefill_lengths)
        return dataclasses.replace(cache, placement=own)

    before, mask = map_caches(placed, memory.layers), batch.slots >= 0
    sources = memory.sources and memory.sources.as_read_by(batch.slots)
    hidden, after = network.hidden_states(
        config, params, batch.tokens, batch.starts, before, mask, batch.lengths, sources
    )
    positions = batch.starts[:, None] + jnp.arange(mask.shape[1], dtype=jnp.int32)[None]
    history = memory.history.at[batch.slots, positions].set(batch.tokens, **_SKIP_PADDING)
    layers = map_caches(functools.partial(dataclasses.replace, placement=None), after)
    return Arrays(layers, history, memory.sources), hidden


forward = program(_forward)


@program
def encode(config: EncoderDecoderFamily, params: Params, memory: Sources, *source: Any) -> Sources:
    """Takes the other arguments of `Sources.with_source`."""
    return memory.with_source(config, params, *source)


def _take_rows(memory: Arrays, batch: Batch) -> Arrays:
    """Picks from the slots of recurrent states those of the batch's rows."""
    if len(batch.slots) == len(memory.history):
        return memory
    return memory.with_states([x[jnp.maximum(batch.slots[:, 0], 0)] for x in memory.states])


def _put_rows(memory: Arrays, batch: Batch, own: Arrays) -> Arrays:
    def put(old: jax.Array, new: jax.Array) -> jax.Array:
        if len(new) != len(old):
            new = old.at[batch.slots[:, 0]].set(new, **_SKIP_PADDING)
        # On a mesh it stays replicated. If XLA split it, the next step would be compiled again.
        sharding = meshes.sharding_of(old)
        return meshes.put(new, sharding) if sharding else new

    return own.with_states(list(map(put, memory.states, own.states)))


def rope_variant(config: DecoderFamily, length: int) -> Hashable:
    """Returns a key that two sequence lengths share only if RoPE rotates alike at both."""
    angles = jax.tree.leaves(_shared_at(config, np.int32(length)))
    passed = sum(length > switch for switch in config.rereads_after)
    return passed, *(np.asarray(each).tobytes() for each in angles)


@functools.partial(jax.jit, static_argnums=0)
def _shared_at(config: DecoderFamily, length: jax.Array) -> list[object]:
    second = Positions(jnp.ones((1, 1), jnp.int32), jnp.ones((1, 1), bool), length[None])
    kinds = dict.fromkeys(network.first_of_each_kind(config))
    return [config.precompute(index, second) for index in kinds]
