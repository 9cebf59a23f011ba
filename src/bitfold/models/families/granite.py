"""IBM's Granite 3, dense and with experts: Llama with four constant multipliers."""

import dataclasses
from typing import Any, ClassVar

import jax

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER, Experts
from bitfold.models.families.llama_like import ATTENTION, MLP, LlamaLike
from bitfold.models.families.mixtures import Mixture
from bitfold.models.metadata.settings import Settings

_MULTIPLIERS = (
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "logits_scaling",
)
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
    logits_scaling: float  # Logits are divided by this.
    bias_keys: ClassVar = {"attention_bias": ATTENTION, "mlp_bias": MLP}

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteMoe(Mixture, Granite):
    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        experts = Experts.read(settings, "intermediate_size")
        return super()._read_fields(settings) | {"experts": experts}

    def arrange(self, tensors: Params) -> Params:
        for stored, name in _STORED_NAMES.items():
            tensors = {key.replace(stored, name): w for key, w in tensors.items()}
        return super().arrange(tensors)
