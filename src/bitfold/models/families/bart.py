"""BART (Lewis et al., 2020): post-norm stacks, with learned positions."""

import dataclasses
from typing import Self

import jax
import numpy as np

from bitfold.models.families.building_blocks import Params, Shapes, embed, positions_of
from bitfold.models.families.transformer_encoder_decoder import TransformerEncoderDecoder
from bitfold.models.metadata.settings import Settings

_SIDES = "encoder", "decoder"
_FIRST_POSITION = 2  # Its tables were made to leave room for padding.
# transformers no longer reads these.
_UNUSED = """
    add_bias_logits add_final_layer_norm extra_pos_embeddings force_bos_token_to_be_generated
    normalize_before normalize_embedding num_labels static_position_embeddings
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bart(TransformerEncoderDecoder):
    embedding_scale: float
    embedding_name, is_pre_norm = "shared.weight", False
    _default_tokenizer = "RobertaTokenizer"

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.ignore(_UNUSED)
        context = settings.size("max_position_embeddings", 1024)
        is_scaled = settings.get("scale_embedding", bool, False)
        return cls.from_bart_keys(
            settings,
            key_bias=True,
            context=context,
            source_context=context,
            embedding_scale=settings.size("d_model") ** 0.5 if is_scaled else 1.0,
        )

    def body_shapes(self) -> Shapes:
        hidden, positions = self.hidden_size, self.context + _FIRST_POSITION
        return {
            **{f"{side}.embed_positions.weight": (hidden, positions) for side in _SIDES},
            **self.norm.shapes(hidden, *(f"{side}.layernorm_embedding" for side in _SIDES)),
            **self.stack_shapes(),
        }

    def arrange(self, tensors: Params) -> Params:
        """The logits' bias is a buffer of zeros. Any other is left in, and so refused."""
        return {
            name: w
            for name, w in self.with_one_table(tensors).items()
            if not name.endswith("coder.version") and (name != "final_logits_bias" or np.any(w))
        }

    @property
    def embeddings(self) -> tuple[str, ...]:
        return self.embedding, *(f"{self.prefix}{side}.embed_positions.weight" for side in _SIDES)

    def encode(self, params: Params, source: jax.Array, mask: jax.Array | None) -> jax.Array:
        x = self._embed("encoder", params, source, positions_of(source))
        return self.encoder_stack(params, x, mask)

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return self._embed("decoder", params, ids, positions)

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return x

    def _embed(self, side: str, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        table = params[f"{self.prefix}{side}.embed_positions.weight"]
        x = self.embedding_scale * embed(params[self.embedding], ids)
        x += embed(table, positions + _FIRST_POSITION)
        return self.norm(params, f"{self.prefix}{side}.layernorm_embedding", x)
