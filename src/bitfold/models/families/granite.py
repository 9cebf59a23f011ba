"""IBM's Granite 3, dense and with experts: Llama with four constant multipliers."""

import dataclasses
from typing import Any, Self

import jax

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.experts import DOWN, EXPERTS, GATE_UP, ROUTER, Experts, stack_experts
from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import ATTENTION, MLP, Attention, GatedMlp, read_biased
from bitfold.models.families.protocol import Positions
from bitfold.models.metadata.settings import Settings

_STORED_NAMES = {
    "block_sparse_moe.input_linear.weight": GATE_UP,
    "block_sparse_moe.output_linear.weight": DOWN,
    "block_sparse_moe.router.layer.weight": ROUTER,
    "block_sparse_moe.router.weight": ROUTER,
    "block_sparse_moe.": "mlp.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Granite(Llama):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float  # Logits are divided by this.

    @classmethod
    def read(cls, settings: Settings) -> Self:
        mlp = GatedMlp.read(settings, biased=read_biased(settings, "mlp_bias", MLP))
        return cls._with_mlp(settings, mlp)

    @classmethod
    def _with_mlp(cls, settings: Settings, mlp: GatedMlp | Experts) -> Self:
        settings = settings.with_defaults({"max_position_embeddings": 2048})
        attention = Attention.read(settings, scale=settings.number("attention_multiplier", 1))
        keys = "embedding_multiplier", "residual_multiplier", "logits_scaling"
        return cls.from_parts(settings, attention, mlp, **{k: settings.number(k, 1) for k in keys})

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return super().embed(params, ids, positions) * self.embedding_multiplier

    def block(
        self, index: int, params: Params, x: jax.Array, state: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        h = self.norm(params, "input_layernorm", x)
        y, state = self.attention[index](params, h, state, positions)
        x += y * self.residual_multiplier
        h = self.norm(params, "post_attention_layernorm", x)
        return x + self.mlp[index](params, h) * self.residual_multiplier, state

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return super().final_norm(params, x) / self.logits_scaling


class GraniteMoe(Granite):
    sublayers = ATTENTION, EXPERTS

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls._with_mlp(settings, Experts.read(settings))

    def arrange(self, tensors: Params) -> Params:
        for stored, name in _STORED_NAMES.items():
            tensors = {key.replace(stored, name): w for key, w in tensors.items()}
        return stack_experts(tensors)
