"""RoBERTa (Liu et al., 2019), which XLM-R is too, and MPNet (Song et al., 2020)."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.bert import Bert, read_text_sizes
from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.transformer_encoder import read_stack
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

# MPNet's buckets of distance: half for each direction. These are the least distance in each.
_DISTANCES = np.array([*range(8), 8, 12, 16, 23, 32, 46, 64, 91])
_BUCKETS = 2 * len(_DISTANCES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roberta(Bert):
    """Positions count from `padding_id + 1`, and skip padding."""

    padding_id: int
    base_prefix, _default_tokenizer = "roberta.", "RobertaTokenizer"
    _pooler, _classifier = "classifier.dense", "classifier.out_proj"

    @classmethod
    def read(cls, settings: Settings) -> Self:
        fields = _read_fields(settings, settings.get("pad_token_id", int, 1))
        return cls(**fields, segments=settings.size("type_vocab_size", 2))

    def _positions(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        counts = mask & (ids != self.padding_id)
        return self.padding_id + jnp.cumsum(counts, axis=1, dtype=jnp.int32) * counts

    @property
    def _position_count(self) -> int:
        return self.context + self.padding_id + 1


class XlmRoberta(Roberta):
    _default_tokenizer = "XLMRobertaTokenizer"


class MpNet(Roberta):
    """Each head adds a learned bias to its scores, by the distance from query to key."""

    base_prefix, _default_tokenizer = "mpnet.", "MPNetTokenizer"
    names = Bert.names._replace(
        qkv=tuple(f"attention.attn.{name}" for name in "qkv"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require("relative_attention_num_buckets", _BUCKETS)
        return cls(**_read_fields(settings, padding_id=1))

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return (f"{self.prefix}encoder.relative_attention_bias.weight",)

    def shapes(self) -> Shapes:
        return super().shapes() | dict.fromkeys(self.float_matrices, (self.heads, _BUCKETS))

    def hidden_states(
        self, params: Params, ids: jax.Array, mask: jax.Array, segments: jax.Array
    ) -> jax.Array:
        places = jnp.arange(ids.shape[1])
        ahead = places[None] - places[:, None]
        buckets = jnp.searchsorted(_DISTANCES, abs(ahead), "right", method="compare_all") - 1
        table = params[self.float_matrices[0]].astype(jnp.float32)
        bias = table[:, buckets + len(_DISTANCES) * (ahead > 0)]
        return self._stack(params, self._embed(params, ids, mask, segments), mask, bias[None])


def _read_fields(settings: Settings, padding_id: int) -> dict[str, Any]:
    fields = read_text_sizes(settings) | read_stack(settings)
    if not 0 <= padding_id < fields["context"] - 1:
        raise InputError(f"{CONFIG} has a pad_token_id that leaves no positions. Correct it.")
    return fields | {
        "context": fields["context"] - padding_id - 1,
        "epsilon": settings.number("layer_norm_eps", 1e-12),
        "padding_id": padding_id,
    }
