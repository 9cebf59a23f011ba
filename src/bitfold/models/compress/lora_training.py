"""Supervised fine-tuning of a language model's LoRA factors, on conversations or texts."""

import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.layout import next_power_of_two
from bitfold.io.paths import StrPath, expanded
from bitfold.models import network
from bitfold.models.compress.lora_examples import Example, encode_examples
from bitfold.models.families.building_blocks import Params, scope
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.inputs.text_files import read_records
from bitfold.models.language_model import AnyModel, LanguageModel, unwrap_decoder
from bitfold.ops.losses import summarize
from bitfold.progress_bars import progress_bar
from bitfold.qat.lora import lora_factors, with_lora

_MIN_WIDTH = 64  # Tokens in a row of a batch. Each width is a program to compile.


def train_lora(
    lm: AnyModel,
    examples: StrPath | Iterable[Mapping[str, Any]],
    *,
    rank: int = 8,
    epochs: int = 3,
    learning_rate: float = 1e-3,
    batch_size: int = 4,
    where: Callable[[str], bool] | None = None,
    seed: int = 0,
    on_step: Callable[[int, float], None] | None = None,
) -> dict[str, jax.Array]:
    """Returns LoRA factors that are trained on `examples`, for `qat.with_lora` and `save_lora`.

    Args:
        examples: Records, or a JSON Lines file of them. One with "messages", and perhaps "tools",
            teaches each of the assistant's turns, in the chat template. One with "text" teaches all
            of it, as does each line of a plain file and each row of a CSV table.
        learning_rate: Adam's at the first step. It falls linearly to zero.
        batch_size: The turns or texts in a step.
        where: Chooses weights by name. By default, all matrices but the embeddings and the head.
        seed: Decides the first factors, and the order of the examples.
        on_step: Is called with the steps done and the last one's loss, in nats for each token.
    """
    if not all(isinstance(n, numbers.Integral) and n > 0 for n in (epochs, batch_size)):
        raise InputError("epochs and batch_size must each be a positive integer.")
    if not 0 < learning_rate < math.inf:
        raise InputError(f"learning_rate must be positive, not {learning_rate}.")
    lm = unwrap_decoder(lm)
    if isinstance(examples, str | os.PathLike):
        examples = read_records(expanded(examples))
    data = list(encode_examples(lm, examples))
    if not data:
        raise InputError("There are no examples. Give texts, or conversations with answers.")
    tables = {*lm.config.embeddings, *lm.config.vocabulary_matrices}
    factors = lora_factors(
        jax.random.key(seed), lm, rank, where or (lambda name: name not in tables)
    )
    steps, state = epochs * math.ceil(len(data) / batch_size), _optimizer().init(factors)
    with progress_bar("Training") as progress:
        for done, batch in enumerate(_batches(data, batch_size, epochs, seed)):
            loss, gradients = jax.value_and_grad(_loss)(factors, lm, *batch)
            factors, state = _update(factors, gradients, state, learning_rate * (1 - done / steps))
            if not math.isfinite(loss):
                raise InputError(f"The loss of step {done + 1} is not finite. Lower learning_rate.")
            progress(done + 1, steps)
            if on_step:
                on_step(done + 1, float(loss))
    return factors


def _batches(
    data: list[Example], size: int, epochs: int, seed: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields ids, the places whose logits count, and the targets there, which are -1 on padding."""
    rng, most_learned = np.random.default_rng(seed), max(each.learned for each in data)
    longest, size = max(len(each.ids) for each in data) - 1, min(size, len(data))
    for order in (rng.permutation(len(data)) for _ in range(epochs)):
        for start in range(0, len(data), size):
            rows = [data[index] for index in order[start : start + size]]
            needed = max(_MIN_WIDTH, *(len(row.ids) - 1 for row in rows))
            width = min(next_power_of_two(needed), longest)
            ids = np.zeros((size, width), np.int32)
            places = np.zeros((size, min(width, most_learned)), np.int32)
            targets = np.full_like(places, -1)
            for row, (own, learned) in enumerate(rows):
                ids[row, : len(own) - 1] = own[:-1]
                places[row, :learned] = np.arange(len(own) - 1 - learned, len(own) - 1)
                targets[row, :learned] = own[len(own) - learned :]
            yield ids, places, targets


def _loss(factors: Params, lm: LanguageModel, ids: Any, places: Any, targets: Any) -> jax.Array:
    """Each layer is a program of its own, so that like layers compile once.

    In one program, XLA would also keep all layers' activations in spite of the checkpoints.
    """
    config = lm.config
    outside = [network.outside_layers(config, each) for each in (lm.params, factors)]
    x, inputs = _embed(config, *outside, ids)
    for index, first in enumerate(network.first_of_each_kind(config)):
        own = (scope(each, config.layer_prefix(index)) for each in (lm.params, factors))
        x = _layer(config, *own, first, x, inputs[index])
    return _cross_entropy(config, *outside, x, places, targets)


@jax.jit(static_argnums=0)
def _embed(config: DecoderFamily, params: Params, factors: Params, ids: jax.Array) -> Any:
    def embed(params: Params, ids: jax.Array) -> Any:
        x = network.embed_alone(config, params, ids)
        return x, config.layer_inputs(params, ids, x)

    return network.run(embed, with_lora(params, factors), ids)


@jax.jit(static_argnums=(0, 3))
@functools.partial(jax.checkpoint, static_argnums=(0, 3))
def _layer(
    config: DecoderFamily, params: Params, factors: Params, index: int, x: Any, inputs: Any
) -> Any:
    def block(params: Params, x: Any, inputs: Any) -> Any:
        positions = network.whole_sequences(config, index, x)._replace(inputs=inputs)
        return config.block(index, params, x, None, positions)[0]

    return network.run(block, with_lora(params, factors), x, inputs)


@jax.jit(static_argnums=0)
def _cross_entropy(
    config: DecoderFamily, params: Params, factors: Params, x: Any, places: Any, targets: Any
) -> jax.Array:
    params = with_lora(params, factors)
    hidden = jnp.take_along_axis(network.run(config.final_norm, params, x), places[..., None], 1)
    (summary,) = summarize([network.lazy_logits(config, params[config.head], hidden)], targets)
    return summary.cross_entropy().sum() / summary.mass.sum()


def _optimizer() -> Any:
    import optax  # Slow to import.

    return optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam()))


@jax.jit
def _update(factors: Params, gradients: Params, state: Any, rate: float) -> tuple[Params, Any]:
    directions, state = _optimizer().update(gradients, state)
    return jax.tree.map(lambda x, d: x - rate * d, factors, directions), state
