"""Llama-like families whose MLPs are mixtures of experts: Mixtral and Qwen3-MoE."""

import dataclasses
from collections.abc import Hashable
from typing import Any, ClassVar

import jax

from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER, Experts, stack_experts
from bitfold.models.families.llama_like import ATTENTION, LlamaLike, read_window
from bitfold.models.families.protocol import Sublayer
from bitfold.models.metadata.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mixture(LlamaLike):
    experts: Experts
    dense_layers: tuple[int, ...] = ()  # Those that have a plain MLP instead.
    float_endings: ClassVar[tuple[str, ...]] = (ROUTER,)
    sublayers = ATTENTION, Sublayer((GATE_UP,), DOWN)

    def arrange(self, tensors: Params) -> Params:
        return stack_experts(super().arrange(tensors))

    def layer_kind(self, index: int) -> Hashable:
        return super().layer_kind(index), index in self.dense_layers

    def _mlp_shapes(self, index: int) -> Shapes:
        if index in self.dense_layers:
            return super()._mlp_shapes(index)
        return self.experts.shapes(self.hidden_size)

    def _feed_forward(self, params: Params, h: jax.Array) -> jax.Array:
        if ROUTER not in params:
            return super()._feed_forward(params, h)
        return self.experts.mix(params, h, *self.experts.route(params, h), self._gating)


class Mixtral(Mixture):
    """Jiang et al., 2024."""

    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    keeps_tokenizer_file = True
    bias_keys: ClassVar = {}

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = super()._read_fields(settings)
        experts = Experts.read(settings, "intermediate_size")
        return fields | {"experts": experts, "windows": (read_window(settings),) * fields["layers"]}

    def arrange(self, tensors: Params) -> Params:
        renamed = {name.replace(".block_sparse_moe.", ".mlp."): w for name, w in tensors.items()}
        return stack_experts(renamed, ("w1", "w3", "w2"))


class Qwen3Moe(Mixture):
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
    }
    normalizes_heads = True

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = super()._read_fields(settings)
        normalized = settings.get("norm_topk_prob", bool, False)
        plain = settings.get("mlp_only_layers", list, [])
        step = settings.size("decoder_sparse_step", 1)
        slides = settings.has("sliding_window") and settings.get("use_sliding_window", bool, False)
        layers = fields["layers"]
        return fields | {
            "experts": Experts.read(settings, "moe_intermediate_size", normalized),
            "dense_layers": tuple(i for i in range(layers) if i in plain or (i + 1) % step),
            "windows": (read_window(settings) if slides else None,) * layers,
        }
