"""GPT-2."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    embed,
    layer_norm,
    linear,
    with_biases,
)
from bitfold.models.families.capabilities import GgufHeader, SupportsGguf, SupportsRefitting
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.transformer_decoder import TransformerDecoder
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_POSITIONS = "wpe.weight"
_ATTENTION, _MLP = Sublayer(("attn.c_attn",), "attn.c_proj"), Sublayer(("mlp.c_fc",), "mlp.c_proj")


class Gpt2(TransformerDecoder, SupportsRefitting, SupportsGguf):
    base_prefix, layers_name, embedding_name = "transformer.", "h", "wte.weight"
    sublayers = _ATTENTION, _MLP
    gguf_architecture = "gpt2"

    @classmethod
    def read(cls, settings: Settings) -> Self:
        hidden, heads = settings.size("n_embd"), settings.size("n_head")
        layers = settings.layer_count("n_layer")
        if hidden % heads:
            raise InputError(f"{CONFIG} has n_head = {heads}, which must divide n_embd = {hidden}.")
        scale = (hidden // heads) ** -0.5 if settings.get("scale_attn_weights", bool, True) else 1.0
        by_layer = settings.get("scale_attn_by_inverse_layer_idx", bool, False)
        return cls(
            layers=layers,
            vocabulary=settings.size("vocab_size"),
            context=settings.size("n_positions", 1024),
            hidden_size=hidden,
            intermediate_size=settings.size("n_inner", 4 * hidden),
            heads=heads,
            kv_heads=heads,
            head_size=hidden // heads,
            epsilon=settings.number("layer_norm_epsilon", 1e-5),
            activation=settings.choice("activation_function", ACTIVATIONS, "gelu_new"),
            tied=settings.get("tie_word_embeddings", bool, True),
            windows=(None,) * layers,
            attention_scales=tuple(scale / (i + 1) if by_layer else scale for i in range(layers)),
        )

    def body_shapes(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        block: Shapes = {
            "ln_1": (hidden,),
            "attn.c_attn": (hidden, 3 * hidden),
            "attn.c_proj": (hidden, hidden),
            "ln_2": (hidden,),
            "mlp.c_fc": (hidden, inner),
            "mlp.c_proj": (inner, hidden),
        }
        modules = self._for_each_layer(block) | {"ln_f": (hidden,)}
        return {_POSITIONS: (hidden, self.context)} | with_biases(modules)

    @property
    def embeddings(self) -> tuple[str, ...]:
        return self.embedding, self.prefix + _POSITIONS

    def is_transposed(self, name: str) -> bool:
        """Its Conv1D layers store their matrices as `[inputs, outputs]`."""
        return name in (*self.embeddings, self.head)

    @classmethod
    def tokenizer_class(cls, named: str) -> str:
        return named or "GPT2Tokenizer"

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        tokens = embed(params[self.embedding], ids)
        return tokens + embed(params[self.prefix + _POSITIONS], positions)

    def block(
        self, index: int, params: Params, x: jax.Array, state: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        _, mixed, state = self._attention(index, params, x, state, positions)
        x += linear(params, _ATTENTION.output, mixed)
        return x + linear(params, _MLP.output, self._mlp(params, x)[1]), state

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return layer_norm(params, self.prefix + "ln_f", x, self.epsilon)

    def sublayer_inputs(
        self, index: int, sublayer: Sublayer, params: Params, x: jax.Array, positions: Positions
    ) -> tuple[jax.Array, jax.Array]:
        if sublayer == _MLP:
            return self._mlp(params, x)
        return self._attention(index, params, x, None, positions)[:2]

    def _attention(
        self, index: int, params: Params, x: jax.Array, cache: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, jax.Array, KvCache | None]:
        h = layer_norm(params, "ln_1", x, self.epsilon)
        heads = linear(params, "attn.c_attn", h).reshape(*x.shape[:2], -1, self.head_size)
        return h, *self._attend(index, jnp.split(heads, 3, axis=2), cache, positions)

    def _mlp(self, params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = layer_norm(params, "ln_2", x, self.epsilon)
        return h, ACTIVATIONS[self.activation](linear(params, "mlp.c_fc", h))

    def gguf_obstacle(self) -> str | None:
        return self._gguf_obstacle("gelu_new", "gelu_pytorch_tanh")

    def to_gguf(self) -> GgufHeader:
        return self._gguf_sizes() | {"attention.layer_norm_epsilon": self.epsilon}

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        heads = header.size("attention.head_count")
        header.require("attention.head_count_kv", heads)
        return {
            "architectures": ["GPT2LMHeadModel"],
            "n_embd": header.size("embedding_length"),
            "n_head": heads,
            "n_layer": header.layer_count("block_count"),
            "n_inner": header.size("feed_forward_length"),
            "n_positions": header.size("context_length"),
            "layer_norm_epsilon": header.number("attention.layer_norm_epsilon"),
        }
