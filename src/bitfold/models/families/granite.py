"""IBM's Granite 3, dense and with experts: Llama with four constant multipliers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.capabilities import GgufHeader
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER, Experts
from bitfold.models.families.llama_like import LlamaLike
from bitfold.models.families.mixtures import LlamaLikeMixture
from bitfold.models.metadata.settings import Settings

_MULTIPLIERS = {  # By their names in config.json, with those in GGUF.
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
_STORED_NAMES = {
    "block_sparse_moe.input_linear.weight": GATE_UP,
    "block_sparse_moe.output_linear.weight": DOWN,
    "block_sparse_moe.router.layer.weight": ROUTER,
    "block_sparse_moe.router.weight": ROUTER,
    "block_sparse_moe.": "mlp.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Granite(LlamaLike):
    embedding_multiplier: float
    residual_multiplier: float
    attention_multiplier: float
    logits_scaling: float  # It divides.
    gguf_architecture = "granite"
    gguf_holds_attention_scale = True

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = super()._read_fields(settings)
        own = {key: settings.number(key, 1) for key in _MULTIPLIERS}
        scales = (own["attention_multiplier"],) * int(fields["layers"])
        return fields | own | {"attention_scales": scales}

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return super().embed(params, ids, positions) * self.embedding_multiplier

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return super().final_norm(params, x) / self.logits_scaling

    def _to_residual(self, y: jax.Array) -> jax.Array:
        return y * self.residual_multiplier

    def to_gguf(self) -> GgufHeader:
        return super().to_gguf() | {key: getattr(self, name) for name, key in _MULTIPLIERS.items()}

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        header.require("rope.scaling.finetuned", True)  # llama.cpp takes false to mean no RoPE.
        values = super().from_gguf(header, tensors)
        usual = {"attention.scale": values["head_dim"] ** -0.5}
        return values | {
            name: header.number(key, usual.get(key, 1)) for name, key in _MULTIPLIERS.items()
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteMoe(LlamaLikeMixture, Granite):
    gguf_architecture = "granitemoe"

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        return super()._read_fields(settings) | {
            "experts": Experts.read(settings, "intermediate_size")
        }

    def arrange(self, tensors: Params) -> Params:
        for stored, name in _STORED_NAMES.items():
            tensors = {key.replace(stored, name): w for key, w in tensors.items()}
        return super().arrange(tensors)
