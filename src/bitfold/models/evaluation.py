"""Perplexity and divergence from a reference, by the method of llama.cpp's `llama-perplexity`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.models import network
from bitfold.models.config import Config
from bitfold.models.generation import generate_batch
from bitfold.models.layers import Params
from bitfold.models.model import AnyModel, LanguageModel, unwrap
from bitfold.models.programs import Program
from bitfold.models.tokenizer import Tokenizer

# Positions whose logits are in memory at once.
_BLOCK = 64
_OPENINGS = (
    "The history of the city begins",
    "Once upon a time,",
    "In this tutorial, we will",
    "Scientists have long wondered why",
    "To make a good soup,",
    "The committee met on Tuesday to",
    "def binary_search(items, target):",
    "Dear Ana, I am writing to",
)
_SAMPLED_CHUNK = 128


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Scores over `tokens` predictions in `chunks` chunks.

    With a reference, `kl` is the mean KL(reference || model) in nats, and `top1` the share of
    positions where both find the same token likeliest.
    """

    perplexity: float
    tokens: int
    chunks: int
    kl: float | None = None
    top1: float | None = None
    reference_perplexity: float | None = None


def evaluate(
    lm: AnyModel,
    text: str | Sequence[int],
    reference: AnyModel | None = None,
    *,
    chunks: int = 16,
    context: int = 512,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Scores `lm` on a text, or on token ids.

    The text is tokenized as one string with no special tokens, and cut into `chunks` chunks of
    `context` tokens, or as many as it has. In each, the predictions made in the second half count.
    `progress` is called with the chunks done and their total.
    """
    if chunks < 1 or context < 4:
        raise ValueError(
            f"Evaluation needs at least 1 chunk of 4 tokens, not {chunks} of {context}."
        )
    models = [unwrap(model) for model in (lm, reference) if model is not None]
    for model in models:
        model.check_length(context, "Each chunk")
    ids = _chunks_of(models, text, chunks, context)

    scores = []
    for done, chunk in enumerate(ids, start=1):
        targets = chunk[context // 2 + 1 :]
        blocks = zip(*(_log_probabilities(model, chunk) for model in models), strict=True)
        for start, block in zip(range(0, len(targets), _BLOCK), blocks, strict=True):
            wanted = targets[start : start + _BLOCK]
            rows = _score(np.pad(wanted, (0, _BLOCK - len(wanted))), *block)
            scores.append(np.asarray(rows, np.float64)[: len(wanted)])
        if progress:
            progress(done, len(ids))

    table = np.concatenate(scores)
    if not np.isfinite(table).all():
        raise ValueError("The model's logits are not finite on this text. Check its weights.")
    loss, *comparison = table.mean(axis=0).tolist()
    result = Evaluation(float(np.exp(loss)), len(table), len(ids))
    if not comparison:
        return result
    reference_loss, kl, top1 = comparison
    return dataclasses.replace(
        result, kl=max(kl, 0.0), top1=top1, reference_perplexity=float(np.exp(reference_loss))
    )


def sampled_text(original: LanguageModel) -> dict[str, Any]:
    """Returns the arguments with which `evaluate` scores seeded text that `original` wrote."""
    chunk = min(_SAMPLED_CHUNK, original.config.context)
    prompts = [original.tokenizer.encode(opening)[: chunk // 4] for opening in _OPENINGS]
    endings = generate_batch(
        original, prompts, max_tokens=chunk, temperature=0.8, seed=0, stop_ids=()
    )
    texts = [prompt + ending.ids for prompt, ending in zip(prompts, endings, strict=True)]
    ids = [id for text in texts for id in text[:chunk]]
    return {"text": ids, "chunks": len(texts), "context": chunk}


def _chunks_of(
    models: list[LanguageModel], text: str | Sequence[int], chunks: int, context: int
) -> np.ndarray:
    wanted = chunks * context
    ids, *others = [
        _first_tokens(model.tokenizer, text, wanted) if isinstance(text, str) else text[:wanted]
        for model in models
    ]
    same_size = models[0].config.vocabulary == models[-1].config.vocabulary
    if not same_size or not all(np.array_equal(ids, other) for other in others):
        raise ValueError(
            "The model and the reference have different vocabularies. "
            "Use the model's float original as the reference."
        )
    if len(ids) < context:
        raise ValueError(
            f"The text is too short: it has {len(ids)} tokens, and one chunk takes {context}. "
            "Give a longer text or a smaller context."
        )
    whole = len(ids) // context * context
    return models[0].check_ids(ids[:whole], "The text").reshape(-1, context)


def _first_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """Tokenizes little more than is needed: cutting a text changes only the tokens near the cut."""
    enough = count + 1024
    characters = 6 * enough
    while True:
        ids = tokenizer.encode(text[:characters], special=False)
        if len(ids) >= enough or characters >= len(text):
            return ids[:count]
        characters *= 2


def _log_probabilities(lm: LanguageModel, chunk: np.ndarray) -> Iterator[jax.Array]:
    """Yields `[_BLOCK, vocabulary]` for the scored positions of `chunk`; the last is padded."""
    hidden = np.asarray(_hidden(lm.config, lm.params, chunk))[len(chunk) // 2 : -1]
    hidden = np.pad(hidden, ((0, -len(hidden) % _BLOCK), (0, 0)))
    for block in hidden.reshape(-1, _BLOCK, hidden.shape[-1]):
        yield _predict(lm.config, lm.params, block)


@Program
def _hidden(config: Config, params: Params, ids: jax.Array) -> jax.Array:
    return network.hidden_states(config, params, ids[None])[0][0]


@Program
def _predict(config: Config, params: Params, hidden: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(network.logits(config, params, hidden))


@jax.jit
def _score(targets: jax.Array, model: jax.Array, reference: jax.Array | None = None) -> jax.Array:
    """Returns for each position the loss, then the reference's loss, the KL and the agreement."""
    rows = jnp.arange(len(targets))
    columns = [-model[rows, targets]]
    if reference is not None:
        columns += [
            -reference[rows, targets],
            jnp.sum(jnp.exp(reference) * (reference - model), axis=-1),
            (model.argmax(axis=-1) == reference.argmax(axis=-1)).astype(jnp.float32),
        ]
    return jnp.stack(columns, axis=-1)
