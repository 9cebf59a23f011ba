"""Llama's network, for the families that vary it: RMSNorm, RoPE, grouped queries, a gated MLP."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes, linear, rms_norm
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.rope import Rope, Rotation
from bitfold.models.families.transformer_decoder import TransformerDecoder
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

ATTENTION = Sublayer(tuple(f"self_attn.{name}_proj" for name in "qkv"), "self_attn.o_proj")
MLP = Sublayer(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaBase(TransformerDecoder):
    rope: Rope
    biased: tuple[str, ...] = ()  # The projections that have a bias.
    block_norms: ClassVar[tuple[str, ...]] = ("input_layernorm", "post_attention_layernorm")
    normalizes_heads: ClassVar[bool] = False  # Queries and keys have a norm before RoPE.
    sublayers = ATTENTION, MLP

    def body_shapes(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = {
            "self_attn.q_proj": (hidden, queries),
            "self_attn.k_proj": (hidden, keys),
            "self_attn.v_proj": (hidden, keys),
            "self_attn.o_proj": (queries, hidden),
            "mlp.gate_proj": (hidden, inner),
            "mlp.up_proj": (hidden, inner),
            "mlp.down_proj": (inner, hidden),
        }
        block: Shapes = {f"{name}.weight": (hidden,) for name in self.block_norms}
        for name, shape in matrices.items():
            block[f"{name}.weight"] = shape
            if name in self.biased:
                block[f"{name}.bias"] = shape[1:]
        if self.normalizes_heads:
            block |= {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk"}
        return self._for_each_layer(block) | {"norm.weight": (hidden,)}

    def precompute(self, index: int, positions: jax.Array) -> Rotation:
        return self.rope.rotation(positions)

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return self._norm(params, self.prefix + "norm", x)

    def _norm(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        return rms_norm(params, name, x, self.epsilon)

    def _attention(
        self, index: int, params: Params, h: jax.Array, cache: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        """Takes normalized states, and stops before the output projection. So does `_mlp`."""
        projected = [linear(params, name, h) for name in ATTENTION.inputs]
        q, k, v = [y.reshape(*h.shape[:2], -1, self.head_size) for y in projected]
        if self.normalizes_heads:
            q = self._norm(params, "self_attn.q_norm", q)
            k = self._norm(params, "self_attn.k_norm", k)
        q, k = Rope.apply(q, positions.shared), Rope.apply(k, positions.shared)
        return self._attend(index, [q, k, v], cache, positions)

    def _mlp(self, params: Params, h: jax.Array) -> jax.Array:
        gate, up = (linear(params, name, h) for name in MLP.inputs)
        return ACTIVATIONS[self.activation](gate) * up


def read_sizes(settings: Settings) -> dict[str, Any]:
    """Returns the fields of `LlamaBase` that all its families read alike."""
    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(
            f"{CONFIG} has num_key_value_heads = {kv_heads}, "
            f"which must divide num_attention_heads = {heads}."
        )
    return {
        "hidden_size": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": settings.size("head_dim", hidden // heads),
        "layers": settings.layer_count("num_hidden_layers"),
        "vocabulary": settings.size("vocab_size"),
        "context": settings.size("max_position_embeddings"),
        "intermediate_size": settings.size("intermediate_size"),
        "epsilon": settings.number("rms_norm_eps", 1e-6),
    }


def read_windows(settings: Settings, usually_slides: Sequence[bool]) -> tuple[int | None, ...]:
    """Returns each layer's window, by `layer_types` or else by `usually_slides`."""
    layers = len(usually_slides)
    if not settings.has("sliding_window"):
        return (None,) * layers
    by_type = {"full_attention": None, "sliding_attention": settings.size("sliding_window")}
    usual = ["sliding_attention" if slides else "full_attention" for slides in usually_slides]
    types = settings.get("layer_types", list, usual)
    if len(types) != layers or not all(str(each) in by_type for each in types):
        raise ValueError(f"{CONFIG} needs {layers} layer_types, each {' or '.join(by_type)}.")
    return tuple(by_type[each] for each in types)


def read_biases(settings: Settings, key: str, sublayer: Sublayer) -> tuple[str, ...]:
    """Returns all of a sublayer's projections if the setting `key` is true."""
    return (*sublayer.inputs, sublayer.output) if settings.get(key, bool, False) else ()
