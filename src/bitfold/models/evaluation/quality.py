"""Perplexity and divergence from a reference, by the method of llama.cpp's `llama-perplexity`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.layout import ceil_div
from bitfold.meshes import to_host
from bitfold.models import network
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.protocol import DecoderFamily, EncoderDecoderFamily
from bitfold.models.generation.completions import generate_batch
from bitfold.models.generation.memory import cache_dtype, map_caches
from bitfold.models.generation.programs import program
from bitfold.models.inputs import text_files
from bitfold.models.inputs.tokenizer import Tokenizer, start_ids
from bitfold.models.language_model import AnyModel, LanguageModel, unwrap
from bitfold.ops.backends.pages import PAGE, Placement
from bitfold.ops.losses import summarize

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
_MARGIN = 1024  # Tokens. Cutting a text changes only those near the cut.
_MAX_TOKEN_LENGTH = 128  # Characters, on average over any text that is worth scoring.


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
    cache: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Scores `lm` on a text, or on token ids.

    The text is tokenized as one string, and cut into `chunks` chunks of `context` tokens, or as
    many as it has. If the model starts its texts with a token, that replaces each chunk's first.
    The predictions made in the second half of a chunk count. An encoder-decoder's source is the
    first half. With a `cache` type, such as "int4", the keys and values of `lm` are rounded as they
    would be in generation. `progress` is called with the chunks done and their total.
    """
    if chunks < 1 or context < 4:
        raise InputError(
            f"Evaluation needs at least 1 chunk of 4 tokens, not {chunks} of {context}."
        )
    models = [unwrap(model) for model in (lm, reference) if model is not None]
    cache = cache and cache_dtype(models[0], cache)
    if cache and isinstance(models[0], EncoderDecoder):
        raise InputError("An encoder-decoder is scored without a cache. Give none.")
    for model in models:
        model.check_length(context, "Each chunk")
    ids = _chunks_of(models, text, chunks, context)

    configs, scores = tuple(model.config for model in models), []
    heads = [model.params[model.config.head] for model in models]
    for done, chunk in enumerate(ids, start=1):
        hidden = [*map(_scored_states, models, (chunk, chunk), (cache, None))]
        rows = _score(configs, heads, jax.tree.map(to_host, hidden), chunk)
        scores.append(to_host(rows).astype(np.float64))
        if progress:
            progress(done, len(ids))

    table = np.concatenate(scores)
    if not np.isfinite(table).all():
        raise InputError("The model's logits are not finite on this text. Check its weights.")
    loss, *comparison = table.mean(axis=0).tolist()
    if comparison:
        reference_loss, kl, top1 = comparison
        comparison = [max(kl, 0.0), top1, float(np.exp(reference_loss))]
    return Evaluation(float(np.exp(loss)), len(table), len(ids), *comparison)


def read_text(path: Path, chunks: int = 16, context: int = 512) -> str:
    """Returns as much of a user's file as `evaluate` could need."""
    return next(text_files.read_pieces(path, _MAX_TOKEN_LENGTH * (chunks * context + _MARGIN)))


def sampled_text(original: LanguageModel) -> dict[str, Any]:
    """Returns the arguments with which `evaluate` scores seeded text that `original` wrote."""
    chunk = min(_SAMPLED_CHUNK, original.config.context)
    prompts = [_first_tokens(original.tokenizer, opening, chunk // 4) for opening in _OPENINGS]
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
        raise InputError(
            "The model and the reference have different vocabularies. "
            "Use the model's float original as the reference."
        )
    if len(ids) < context:
        raise InputError(
            f"The text is too short: it has {len(ids)} tokens, and one chunk takes {context}. "
            "Give a longer text or a smaller context."
        )
    whole = len(ids) // context * context
    rows = models[0].check_ids(ids[:whole], "The text").reshape(-1, context)
    if start := start_ids(models[0].tokenizer)[: context // 2]:
        rows[:, : len(start)] = models[0].check_ids(start, "The start of a text")
    return rows


def _first_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """Tokenizes little more than is needed."""
    enough = count + _MARGIN
    characters = 6 * enough
    while True:
        ids = tokenizer.encode(text[:characters], special=False)
        if len(ids) >= enough or characters >= len(text):
            return [*start_ids(tokenizer), *ids][:count]
        characters *= 2


def _scored_states(model: LanguageModel, ids: np.ndarray, cache: str | None) -> jax.Array:
    """Returns the states whose predictions count."""
    if cache:
        return _hidden_with_cache((model.config, cache), model.params, ids)
    if not isinstance(model, EncoderDecoder):
        return _hidden(model.config, model.params, ids)
    half, ending = len(ids) // 2, model.tokenizer.named_ids("eos_token")[:1]
    source = model.check_ids([*ids[:half], *ending], "The text")
    return _hidden_after(model.config, model.params, source, model.opening, ids[half:-1])


@program
def _hidden_after(
    config: EncoderDecoderFamily, params: Params, source: Any, opening: Any, ids: Any
) -> jax.Array:
    sources = network.whole_sources(config, params, source[None], None)
    ids = jnp.append(opening, ids)
    return network.hidden_states(config, params, ids[None], sources=sources)[0][0, len(opening) :]


@program
def _hidden(config: DecoderFamily, params: Params, ids: jax.Array) -> jax.Array:
    return network.hidden_states(config, params, ids[None])[0][0, len(ids) // 2 : -1]


@program
def _hidden_with_cache(
    settings: tuple[DecoderFamily, str], params: Params, ids: jax.Array
) -> jax.Array:
    (config, dtype), length, count = settings, len(ids), ceil_div(len(ids), PAGE)
    table, zeros = jnp.arange(count, dtype=jnp.int32)[None], jnp.zeros(length, jnp.int32)

    def whole(cache: KvCache) -> KvCache:
        pages = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), cache.pages)
        return KvCache(pages, 0, Placement(table, zeros, zeros[:1] + length))

    layers = [config.initial_state(i, count * PAGE, dtype) for i in range(config.layers)]
    hidden, _ = network.hidden_states(
        config, params, ids[None], zeros[:1], map_caches(whole, layers)
    )
    return hidden[0, length // 2 : -1]


@program
def _score(
    configs: tuple[DecoderFamily, ...], heads: list[Any], hidden: list[jax.Array], ids: jax.Array
) -> jax.Array:
    """Returns for each position the loss, then the reference's loss, the KL and the agreement."""
    logits = list(map(network.lazy_logits, configs, heads, hidden))
    model, *references = summarize(logits, ids[len(ids) // 2 + 1 :])
    columns = [model.cross_entropy()]
    for reference in references:
        agreement = (model.argmax == reference.argmax).astype(jnp.float32)
        columns += [reference.cross_entropy(), reference.divergence(model), agreement]
    return jnp.stack(columns, axis=-1)
