"""A language model: a callable pytree of weights, with its tokenizer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.models import checks, network
from bitfold.models.base import Model
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily, EncoderDecoderFamily
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.ops.lookup import as_ids
from bitfold.ops.matmul import product_spec
from bitfold.sharding.tensor_parallel import tensor_parallel
from bitfold.transform.wrappers.quantized import Quantized, unwrapped
from bitfold.transform.wrappers.student import Student

FROM_PYTORCH = (
    "For a PyTorch model of transformers', call save_pretrained(folder) on it and on its "
    "tokenizer, and give that folder to bitfold.models.load or bitfold.models.quantize."
)


class ContextError(InputError):
    """There are more tokens than the context holds."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LanguageModel(Model):
    """Maps token ids `[B, T]` to float32 logits `[B, T, vocabulary]`.

    An id outside the vocabulary, or activations that overflow, raise a `ValueError`. Under `jit`
    they give NaN.
    """

    _keeps_plain_formats = True  # Calibration adds no channel scales, which GGUF could not hold.

    config: DecoderFamily
    tokenizer: Tokenizer

    def __call__(self, ids: Any) -> jax.Array:
        return checks.finite(_logits(self.config, self.params, self._checked_batch(ids)))

    def _checked_batch(self, ids: Any) -> jax.Array:
        ids = ids if isinstance(ids, np.ndarray | jax.Array) else as_ids(ids)
        if ids.ndim != 2 or 0 in ids.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise InputError(
                f"ids must be integers of shape [batch, tokens], with at least one of each, "
                f"not {ids.dtype}{list(ids.shape)}."
            )
        self.check_length(ids.shape[1], "The input")
        checks.check_range(ids, self.config.vocabulary, "The input")
        return as_ids(ids)

    @property
    def example(self) -> tuple[np.ndarray, ...]:
        return (np.zeros((1, min(2, self.config.context)), np.int32),)

    @property
    def side_files(self) -> Mapping[str, bytes]:
        return self.tokenizer.files

    def check_length(self, tokens: int, what: str) -> None:
        if tokens > self.config.context:
            raise ContextError(
                f"{what} needs {tokens} tokens, and the model's context holds "
                f"{self.config.context}. Shorten it."
            )

    def check_ids(self, ids: Any, what: str) -> np.ndarray:
        """Returns `ids` as int32, if they are all in the vocabulary."""
        array = np.asarray(ids)
        if array.dtype.kind not in "iu":
            raise UsageError(f"{what} must be text or integer token ids, not {array.dtype} values.")
        checks.check_range(array, self.config.vocabulary, what)
        return array.astype(np.int32)


AnyModel = Model | Quantized


def refuse_student(model: Any) -> None:
    if isinstance(model, Student):
        raise UsageError("This model is a student. Pass bitfold.quantize(student).")


def unwrap(lm: AnyModel) -> LanguageModel:
    """As `unwrap_any`, for what only a model of text can do."""
    config = (lm := unwrap_any(lm)).config
    if isinstance(config, EncoderDecoderFamily) and config.source_features:
        raise InputError(f"{config.family} is a model of speech. Run it with transcribe.")
    return lm


def unwrap_decoder(lm: AnyModel) -> LanguageModel:
    """As `unwrap`, for what only a model without an encoder can do."""
    if isinstance(config := (lm := unwrap(lm)).config, EncoderDecoderFamily):
        raise InputError(
            f"This needs a decoder alone, and {config.family} is an encoder-decoder. "
            "Run it with generate."
        )
    return lm


def unwrap_any(lm: AnyModel) -> LanguageModel:
    """Accepts what `bitfold.quantize` makes of a language model, as well as the model itself."""
    refuse_student(lm)
    if isinstance(model := unwrapped(lm), LanguageModel):
        return model
    if isinstance(model, Model):
        raise UsageError(
            f"This needs a language model, and {model.config.family} is an encoder. "
            "Run it with bitfold.models.embed, rerank, classify, tag or answer."
        )
    raise UsageError(
        f"Expected a language model, not {type(model).__name__}. Use bitfold.models.load. "
        f"{FROM_PYTORCH}"
    )


def shard(lm: AnyModel, mesh: Mesh, axis: str | None = None) -> LanguageModel:
    """Returns a language model whose matrices are each split over a mesh axis, by default the last.

    Embedding tables are split by vocabulary, output projections by their inputs, and other matrices
    by their outputs. One that does not divide that way is split the other way.
    """
    lm = unwrap_any(lm)
    outputs = tuple(each.output + end for each in lm.config.sublayers for end in ("", ".weight"))
    return tensor_parallel(lm, mesh, axis, row_parallel=outputs)


@functools.partial(jax.jit, static_argnums=0)
def _logits(config: DecoderFamily, params: Params, ids: jax.Array) -> jax.Array:
    def run(params: Params, ids: jax.Array) -> jax.Array:
        hidden, _ = network.hidden_states(config, params, ids)
        hidden = jnp.where(checks.is_outside(ids, config.vocabulary)[..., None], jnp.nan, hidden)
        return network.logits(config, params, hidden)

    return meshes.automatically(run, product_spec(ids[..., None], params[config.head]), params, ids)
