"""GPT-2."""

from typing import Self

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
from bitfold.models.families.capabilities import SupportsRefitting
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.transformer_decoder import TransformerDecoder
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_POSITIONS = "wpe.weight"
_ATTENTION, _MLP = Sublayer(("attn.c_attn",), "attn.c_proj"), Sublayer(("mlp.c_fc",), "mlp.c_proj")


class Gpt2(TransformerDecoder, SupportsRefitting):
    base_prefix, layers_name, embedding_name = "transformer.", "h", "wte.weight"
    sublayers = _ATTENTION, _MLP
    _default_tokenizer = "GPT2Tokenizer"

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
        modules = {f"h.{i}.{name}": block[name] for i in range(self.layers) for name in block}
        return {_POSITIONS: (hidden, self.context)} | with_biases(modules | {"ln_f": (hidden,)})

    @property
    def embeddings(self) -> tuple[str, ...]:
        return self.embedding, self.prefix + _POSITIONS

    def is_transposed(self, name: str) -> bool:
        """Its Conv1D layers store their matrices as `[inputs, outputs]`."""
        return name in (*self.embeddings, self.head)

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
