"""ModernBERT (Warner et al., 2024): RoPE, a gated MLP, and mostly local attention."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    embed,
    layer_norm,
    linear,
    positions_of,
    scope,
)
from bitfold.models.families.protocol import Positions, TextEncoderFamily
from bitfold.models.families.rope import Rope, Rotation, read_ropes
from bitfold.models.families.transformer_encoder import read_stack
from bitfold.models.metadata.settings import Settings
from bitfold.ops.attention import attention

_LAYER_TYPES = "full_attention", "sliding_attention"
_BIASES = {  # The modules that each key gives a bias.
    "attention_bias": ("attn.Wqkv", "attn.Wo"),
    "mlp_bias": ("mlp.Wi", "mlp.Wo"),
    "norm_bias": ("norm",),
    "classifier_bias": ("head.dense",),
}
# These concern pretraining and transformers' own kernels, or are left over and never read.
_UNUSED = """
    decoder_bias deterministic_flash_attn layer_norm_eps position_embedding_type reference_compile
    repad_logits_with_grad sparse_pred_ignore_index sparse_prediction
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModernBert(TextEncoderFamily):
    intermediate_size: int
    heads: int
    epsilon: float
    activation: str
    biased: tuple[str, ...]  # The endings of the modules that have a bias.
    is_local: tuple[bool, ...]  # For each layer.
    reach: int  # How far a local layer sees, each way.
    ropes: tuple[Rope, ...]  # For global layers, and for local ones.
    head_activation: str
    head_pooling: str

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults({"max_position_embeddings": 8192})
        settings.ignore(_UNUSED)
        stack = read_stack(settings, activation="hidden_activation")
        layers, period = stack["layers"], settings.size("global_attn_every_n_layers", 3)
        usual_types = [_LAYER_TYPES[index % period > 0] for index in range(layers)]
        types = settings.choices("layer_types", _LAYER_TYPES, usual_types)
        scaling = settings.get("rope_scaling", dict, {})
        usual = {
            "full_attention": (settings.number("global_rope_theta", 160000), scaling),
            "sliding_attention": (settings.number("local_rope_theta", 10000), scaling),
        }
        biases = (names for key, names in _BIASES.items() if settings.get(key, bool, False))
        return cls(
            **stack,
            vocabulary=settings.size("vocab_size"),
            context=settings.size("max_position_embeddings"),
            epsilon=settings.number("norm_eps", 1e-5),
            biased=sum(biases, ("classifier",)),
            is_local=tuple(each == "sliding_attention" for each in types),
            reach=settings.size("local_attention", 128) // 2,
            ropes=tuple(read_ropes(settings, stack["hidden_size"] // stack["heads"], usual)),
            head_activation=settings.choice("classifier_activation", ACTIVATIONS, "gelu"),
            head_pooling=settings.choice("classifier_pooling", ("cls", "mean"), "cls"),
        )

    @property
    def embeddings(self) -> tuple[str, ...]:
        return (f"{self.prefix}embeddings.tok_embeddings.weight",)

    def shapes(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        modules: Shapes = {
            "embeddings.tok_embeddings": (hidden, self.vocabulary),
            "embeddings.norm": (hidden,),
        }
        block: Shapes = {
            "attn_norm": (hidden,),
            "attn.Wqkv": (hidden, 3 * hidden),
            "attn.Wo": (hidden, hidden),
        }
        block |= {"mlp_norm": (hidden,), "mlp.Wi": (hidden, 2 * inner), "mlp.Wo": (inner, hidden)}
        modules |= {f"layers.{i}.{name}": block[name] for i in range(self.layers) for name in block}
        del modules["layers.0.attn_norm"]  # The embeddings have just been normalized.
        modules = {
            self.prefix + name: shape
            for name, shape in (modules | {"final_norm": (hidden,)}).items()
        }
        if self.labels:
            modules |= {"head.dense": (hidden, hidden), "head.norm": (hidden,)}
            modules |= {"classifier": (hidden, len(self.labels))}
        biases = {
            f"{name}.bias": modules[name][-1:] for name in modules if name.endswith(self.biased)
        }
        return {f"{name}.weight": shape for name, shape in modules.items()} | biases

    def hidden_states(
        self, params: Params, ids: jax.Array, mask: jax.Array, segments: jax.Array
    ) -> jax.Array:
        x, body = embed(params[self.embeddings[0]], ids), scope(params, self.prefix)
        x = layer_norm(body, "embeddings.norm", x, self.epsilon)
        rotations = [rope.rotation(Positions.of(ids[:1])) for rope in self.ropes]
        for index, is_local in enumerate(self.is_local):
            x = self._block(is_local, scope(body, f"layers.{index}."), x, mask, rotations[is_local])
        return layer_norm(body, "final_norm", x, self.epsilon)

    def classify(self, params: Params, states: jax.Array) -> jax.Array:
        pooled = states[:, :1]
        if self.head_pooling == "mean":  # Padding's states are 0.
            count = states.any(axis=2, keepdims=True).sum(axis=1, keepdims=True)
            pooled = states.sum(axis=1, keepdims=True) / jnp.maximum(count, 1)
        return self.classify_tokens(params, pooled)[:, 0]

    def classify_tokens(self, params: Params, states: jax.Array) -> jax.Array:
        x = ACTIVATIONS[self.head_activation](linear(params, "head.dense", states))
        return linear(params, "classifier", layer_norm(params, "head.norm", x, self.epsilon))

    @functools.partial(jax.jit, static_argnums=(0, 1))  # So that a kind of layer is traced once.
    def _block(
        self, is_local: bool, params: Params, x: jax.Array, mask: jax.Array, rotation: Rotation
    ) -> jax.Array:
        h = layer_norm(params, "attn_norm", x, self.epsilon) if "attn_norm.weight" in params else x
        qkv = linear(params, "attn.Wqkv", h).reshape(*x.shape[:2], 3, self.heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        places = positions_of(x)
        near = jnp.stack([places - self.reach, places + self.reach + 1], -1) if is_local else None
        q, k = Rope.apply(q, rotation), Rope.apply(k, rotation)
        y = attention(q, k, v, mask[:, None, None], key_range=near)
        x += linear(params, "attn.Wo", y.reshape(x.shape))
        h = layer_norm(params, "mlp_norm", x, self.epsilon)
        gate, up = jnp.split(linear(params, "mlp.Wi", h), 2, axis=-1)
        return x + linear(params, "mlp.Wo", ACTIVATIONS[self.activation](gate) * up)
