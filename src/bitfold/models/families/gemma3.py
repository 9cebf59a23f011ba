"""Gemma 3's text model (Gemma Team, 2025): norms around each sublayer, and mostly local layers."""

import dataclasses
from typing import Any, Self

import jax

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes
from bitfold.models.families.parts import Attention, GatedMlp, RmsNorm, read_head_size
from bitfold.models.families.protocol import Positions
from bitfold.models.families.rope import read_ropes
from bitfold.models.families.transformer_decoder import (
    TransformerDecoder,
    all_but_every,
    count_layers,
    read_tied,
    read_windows,
)
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {  # Published configs leave some of them out.
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "vocab_size": 262208,
}
BLOCK_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


class Gemma3(TransformerDecoder):
    fits_float16 = False

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        settings.require("use_bidirectional_attention", False)
        settings.require("attn_logit_softcapping", None)
        # Newer files have RoPE's parameters by layer type. Older ones have keys at the top level.
        usual: dict[str, Any] = {
            "full_attention": (
                settings.number("rope_theta", 1e6),
                settings.get("rope_scaling", dict, {}),
            ),
            "sliding_attention": (settings.number("rope_local_base_freq", 1e4), {}),
        }
        rope, local_rope = read_ropes(settings, read_head_size(settings), usual)
        norm = RmsNorm.read(settings, adds_one=True)
        scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
        full = Attention.read(settings, rope=rope, scale=scale, head_norm=norm)
        slides = all_but_every(settings.size("sliding_window_pattern", 6), count_layers(settings))
        attention = [
            dataclasses.replace(full, window=window, rope=local_rope) if window else full
            for window in read_windows(settings, slides)
        ]
        return cls.from_parts(
            settings, attention, read_mlp(settings), norm=norm, **read_head(settings)
        )

    def body_shapes(self) -> Shapes:
        layers = self.layer_shapes(self.norm.shapes(self.hidden_size, *BLOCK_NORMS))
        return layers | self.norm.shapes(self.hidden_size, "norm")

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return super().embed(params, ids, positions) * self.hidden_size**0.5

    def block(
        self, index: int, params: Params, x: jax.Array, state: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        h = self.norm(params, "input_layernorm", x)
        y, state = self.attention[index](params, h, state, positions)
        x += self.norm(params, "post_attention_layernorm", y)
        y = self.mlp[index](params, self.norm(params, "pre_feedforward_layernorm", x))
        return x + self.norm(params, "post_feedforward_layernorm", y), state

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return self.norm(params, self.prefix + "norm", x)


def read_mlp(settings: Settings) -> GatedMlp:
    activation = settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    return GatedMlp(size=settings.size("intermediate_size"), activation=activation)


def read_head(settings: Settings) -> dict[str, Any]:
    key = "final_logit_softcapping"
    soft_cap = settings.number(key) if settings.has(key) else None
    return {"tied": read_tied(settings, True), "soft_cap": soft_cap}
