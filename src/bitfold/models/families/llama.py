"""Llama, which SmolLM is too. Several other families are this network with other parts."""

from typing import Any, Self

import jax

from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.parts import MLP, Attention, GatedMlp, read_biased
from bitfold.models.families.protocol import Positions
from bitfold.models.families.transformer_decoder import TransformerDecoder
from bitfold.models.metadata.settings import Settings


class Llama(TransformerDecoder):
    block_norms = "input_layernorm", "post_attention_layernorm"

    @classmethod
    def read(cls, settings: Settings) -> Self:
        # Here and in the other families, the defaults are those of transformers.
        settings = settings.with_defaults({"max_position_embeddings": 2048})
        mlp = GatedMlp.read(settings, biased=read_biased(settings, "mlp_bias", MLP))
        return cls.from_parts(settings, Attention.read(settings), mlp)

    def body_shapes(self) -> Shapes:
        layers = self.layer_shapes(self.norm.shapes(self.hidden_size, *self.block_norms))
        return layers | self.norm.shapes(self.hidden_size, "norm")

    def block(
        self, index: int, params: Params, x: jax.Array, state: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        h = self.norm(params, "input_layernorm", x)
        y, state = self.attention[index](params, h, state, positions)
        x += y
        h = self.norm(params, "post_attention_layernorm", x)
        return x + self.mlp[index](params, h), state

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return self.norm(params, self.prefix + "norm", x)
