"""GPT-2: learned positions, layer norms, and a bias on everything."""

import dataclasses
from typing import Any, Self

import jax

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    embed,
)
from bitfold.models.families.parts import Attention, LayerNorm, UngatedMlp
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.transformer_decoder import TransformerDecoder, read_tied
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_POSITIONS = "wpe.weight"
_ATTENTION, _MLP = Sublayer(("attn.c_attn",), "attn.c_proj"), Sublayer(("mlp.c_fc",), "mlp.c_proj")


class Gpt2(TransformerDecoder):
    base_prefix, layers_name, embedding_name = "transformer.", "h", "wte.weight"
    block_norms = "ln_1", "ln_2"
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
        attention = Attention(
            heads=heads,
            kv_heads=heads,
            head_size=hidden // heads,
            scale=scale,
            rope=None,
            names=_ATTENTION,
            biased=(*_ATTENTION.inputs, _ATTENTION.output),
        )
        scales = (scale / (index + 1) if by_layer else scale for index in range(layers))
        activation = settings.choice("activation_function", ACTIVATIONS, "gelu_new")
        size = settings.size("n_inner", 4 * hidden)
        mlp = UngatedMlp(size=size, activation=activation, names=_MLP, biased=_MLP.projections)
        return cls(
            layers=layers,
            hidden_size=hidden,
            vocabulary=settings.size("vocab_size"),
            context=settings.size("n_positions", 1024),
            tied=read_tied(settings, True),
            attention=tuple(dataclasses.replace(attention, scale=each) for each in scales),
            mlp=(mlp,) * layers,
            norm=LayerNorm(settings.number("layer_norm_epsilon", 1e-5)),
        )

    def body_shapes(self) -> Shapes:
        hidden = self.hidden_size
        layers = self.layer_shapes(self.norm.shapes(hidden, *self.block_norms))
        return {_POSITIONS: (hidden, self.context)} | layers | self.norm.shapes(hidden, "ln_f")

    @property
    def heads(self) -> int:
        """Loading checks it against any `num_attention_heads`, which transformers would prefer."""
        return int(self.attention[0].heads)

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
        self, index: int, params: Params, x: jax.Array, state: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        y, state = self.attention[index](params, self.norm(params, "ln_1", x), state, positions)
        x += y
        return x + self.mlp[index](params, self.norm(params, "ln_2", x)), state

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return self.norm(params, self.prefix + "ln_f", x)
