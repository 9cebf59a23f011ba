"""A language model that also reads a source: a text, or the spectrogram of speech."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.models import checks, network
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import EncoderDecoderFamily
from bitfold.models.language_model import ContextError, LanguageModel
from bitfold.models.metadata.files import CONFIG
from bitfold.ops.lookup import as_ids
from bitfold.ops.matmul import product_spec


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EncoderDecoder(LanguageModel):
    """Maps the decoder's token ids `[B, T]` and their sources to logits `[B, T, vocabulary]`.

    A text model's `source` is token ids `[B, S]`, with a `mask` that is false or 0 on padding. A
    speech model's is log-mel features `[B, frames, mels]` of a whole window.
    """

    _keeps_plain_formats = False

    config: EncoderDecoderFamily

    def __call__(self, ids: Any, source: Any = None, mask: Any = None) -> jax.Array:
        if source is None:
            raise UsageError(f"{self.config.family} reads a source too. Call model(ids, source).")
        ids, source = self._checked_batch(ids), self._checked_source(source, mask)
        if len(ids) != len(source):
            raise InputError(f"There are {len(ids)} rows of ids, and {len(source)} sources.")
        mask = None if mask is None else jnp.asarray(mask, bool)
        return checks.finite(_logits(self.config, self.params, ids, source, mask))

    @property
    def example(self) -> tuple[np.ndarray, ...]:
        (ids,), config = super().example, self.config
        return ids, np.zeros((1, *config.window), np.float32) if config.source_features else ids

    @functools.cached_property
    def opening(self) -> np.ndarray:
        """The tokens that the decoder starts from, with any that must come first."""
        start = self.tokenizer.named_ids("decoder_start_token") or self.tokenizer.named_ids(
            "pad_token"
        )
        if not start:
            raise InputError(f"The model's {CONFIG} has no decoder_start_token_id. Add it.")
        forced = self.tokenizer.named_ids("forced_bos_token")[:1]
        return self.check_ids([start[0], *forced], "The decoder's start")

    def check_source_length(self, tokens: int, what: str) -> None:
        if tokens > self.config.source_context:
            raise ContextError(
                f"{what} has {tokens} tokens, and the model's encoder reads at most "
                f"{self.config.source_context}. Shorten it."
            )

    def _checked_source(self, source: Any, mask: Any) -> jax.Array:
        config = self.config
        source = source if isinstance(source, np.ndarray | jax.Array) else np.asarray(source)
        found = f"{source.dtype}{list(source.shape)}"
        if config.source_features:
            is_float = jnp.issubdtype(source.dtype, jnp.floating)
            if source.shape[1:] != config.window or not is_float or mask is not None:
                wanted = "floats [batch, {}, {}]".format(*config.window)
                raise InputError(f"source must be {wanted} with no mask, not {found}.")
            return jnp.asarray(source, jnp.float32)
        is_aligned = mask is None or np.shape(mask) == source.shape
        if source.ndim != 2 or not source.size or source.dtype.kind not in "iu" or not is_aligned:
            raise InputError(f"source must be integers [batch, tokens] like its mask, not {found}.")
        self.check_source_length(source.shape[1], "The source")
        checks.check_range(source, config.vocabulary, "The source", True if mask is None else mask)
        return as_ids(source)


@functools.partial(jax.jit, static_argnums=0)
def _logits(
    config: EncoderDecoderFamily, params: Params, ids: jax.Array, source: jax.Array, mask: Any
) -> jax.Array:
    def run(params: Params, ids: jax.Array, source: jax.Array, mask: Any) -> jax.Array:
        is_unknown = checks.is_outside(ids, config.vocabulary)
        if not config.source_features:
            outside = checks.is_outside(source, config.vocabulary)
            is_unknown |= (outside if mask is None else outside & mask).any(axis=1, keepdims=True)
        sources = network.whole_sources(config, params, source, mask)
        hidden, _ = network.hidden_states(config, params, ids, sources=sources)
        return network.logits(config, params, jnp.where(is_unknown[..., None], jnp.nan, hidden))

    spec = product_spec(ids[..., None], params[config.head])
    return meshes.automatically(run, spec, params, ids, source, mask)


def prompt_and_source(lm: LanguageModel, ids: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns those of a `Job` that answers these tokens. Any encoder is what reads them."""
    if isinstance(lm, EncoderDecoder):
        lm.check_source_length(len(ids), "The prompt")
        return lm.opening, lm.check_ids(ids, "The prompt")
    lm.check_length(len(ids) + 1, "The prompt, with one new token,")
    return lm.check_ids(ids, "The prompt"), None
