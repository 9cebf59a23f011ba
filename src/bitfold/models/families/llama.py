"""Llama, which SmolLM is too, Mistral and Ministral."""

from typing import Any, ClassVar

import jax

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.capabilities import SupportsRefitting
from bitfold.models.families.llama_like import ATTENTION, MLP, LlamaLike, read_windows
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.metadata.settings import Settings


class Llama(LlamaLike, SupportsRefitting):
    bias_keys: ClassVar = {"attention_bias": ATTENTION, "mlp_bias": MLP}

    def sublayer_inputs(
        self, index: int, sublayer: Sublayer, params: Params, x: jax.Array, positions: Positions
    ) -> tuple[jax.Array, jax.Array]:
        if sublayer == MLP:
            h = self._norm(params, "post_attention_layernorm", x)
            return h, self._mlp(params, h)
        h = self._norm(params, "input_layernorm", x)
        return h, self._attention(index, params, h, None, positions)[0]


class Mistral(Llama):
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    keeps_tokenizer_file = True
    bias_keys: ClassVar = {}

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = super()._read_fields(settings)
        return fields | {"windows": read_windows(settings, [True] * fields["layers"])}
