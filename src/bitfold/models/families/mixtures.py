"""Llama-like families whose MLPs are mixtures of experts: Mixtral and Qwen3-MoE."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import jax

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes
from bitfold.models.families.capabilities import GgufHeader
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER, Experts, stack_experts
from bitfold.models.families.llama_base import ATTENTION, LlamaBase, read_biases, read_window
from bitfold.models.families.llama_like import LlamaLike
from bitfold.models.families.protocol import Sublayer
from bitfold.models.metadata.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mixture(LlamaBase):
    experts: Experts
    dense_layers: tuple[int, ...] = ()  # Those that have a plain MLP instead.
    sublayers = ATTENTION, Sublayer((GATE_UP,), DOWN)

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return tuple(name for name in self.shapes() if name.endswith(ROUTER))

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
        return self.experts(params, h, ACTIVATIONS[self.activation])


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaLikeMixture(Mixture, LlamaLike):
    gguf_has_experts = True

    def to_gguf(self) -> GgufHeader:
        counts = {"expert_count": self.experts.count, "expert_used_count": self.experts.chosen}
        return super().to_gguf() | counts

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return super().from_gguf(header, tensors) | {
            "num_local_experts": header.size("expert_count"),
            "num_experts_per_tok": header.size("expert_used_count"),
        }


class Mixtral(LlamaLikeMixture):
    """Jiang et al., 2024."""

    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    keeps_tokenizer_file = True

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        experts = Experts.read(settings, "intermediate_size")
        return super()._read_fields(settings) | {"experts": experts, "biased": ()}

    @staticmethod
    def _read_windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
        return (read_window(settings),) * layers

    def arrange(self, tensors: Params) -> Params:
        renamed = {name.replace(".block_sparse_moe.", ".mlp."): w for name, w in tensors.items()}
        return stack_experts(renamed, ("w1", "w3", "w2"))


class Qwen3Moe(LlamaLikeMixture):
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
    }
    normalizes_heads = True
    gguf_architecture = "qwen3moe"
    gguf_rope_kinds = "default", "linear"
    gguf_interleaves_heads = False

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = super()._read_fields(settings)
        normalized = settings.get("norm_topk_prob", bool, False)
        plain = settings.get("mlp_only_layers", list, [])
        step = settings.size("decoder_sparse_step", 1)
        return fields | {
            "experts": Experts.read(settings, "moe_intermediate_size", normalized),
            "dense_layers": tuple(
                i for i in range(fields["layers"]) if i in plain or (i + 1) % step
            ),
            "biased": read_biases(settings, "attention_bias", ATTENTION),
        }

    @staticmethod
    def _read_windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
        slides = settings.has("sliding_window") and settings.get("use_sliding_window", bool, False)
        return (read_window(settings) if slides else None,) * layers

    def gguf_obstacle(self) -> str | None:
        if self.biased or self.dense_layers or not self.experts.normalized:
            return (
                "biases, dense layers or norm_topk_prob = false: llama.cpp has no setting for them"
            )
        return super().gguf_obstacle()

    def to_gguf(self) -> GgufHeader:
        return super().to_gguf() | {"expert_feed_forward_length": self.experts.size}

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        size = header.size("expert_feed_forward_length")
        return super().from_gguf(header, tensors) | {
            "moe_intermediate_size": size,
            "norm_topk_prob": True,
        }
