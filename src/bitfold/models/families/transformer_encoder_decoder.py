"""An encoder-decoder whose layers are made of parts, by default under BART's names."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes, linear, scope
from bitfold.models.families.parts import Attention, LayerNorm, UngatedMlp
from bitfold.models.families.protocol import EncoderDecoderFamily, Positions, Sublayer, are_equal
from bitfold.models.families.sources import Source, WholeSource
from bitfold.models.families.transformer_decoder import TransformerDecoder, read_tied
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_SELF, _CROSS = (
    Sublayer(tuple(f"{module}.{name}_proj" for name in "qkv"), f"{module}.out_proj")
    for module in ("self_attn", "encoder_attn")
)
_MLP = Sublayer(("fc1",), "fc2")
_NORMS = "self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"


class SourceAttention(Attention):
    """Attention to all of a source: an encoder's own, or a decoder's cross-attention."""

    def keys_of(self, params: Params, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys, values = (self._by_head(linear(params, n, states)) for n in self.names.inputs[1:])
        return keys, values

    def to_source(self, params: Params, h: jax.Array, source: Source) -> jax.Array:
        q = self._by_head(linear(params, self.names.inputs[0], h))
        return linear(params, self.names.output, source.attend(q, self.scale))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerEncoderDecoder(TransformerDecoder, EncoderDecoderFamily):
    """A family adds `read`, `body_shapes`, `embed`, `encode` and `final_norm`.

    Attributes:
      block_norms: The norms of self-attention, of cross-attention and of the MLP.
      encoder_norms: Those of an encoder's block.
      is_pre_norm: Whether a norm comes before its sublayer, and not after the residual.
    """

    cross_attention: SourceAttention
    encoder_layers: int
    encoder_attention: SourceAttention
    encoder_mlp: Any
    layers_name = "decoder.layers"
    sublayers: ClassVar[tuple[Sublayer, ...]] = _SELF, _CROSS, _MLP
    block_norms: ClassVar[tuple[str, ...]] = _NORMS
    encoder_norms: ClassVar[tuple[str, ...]] = _NORMS[::2]
    is_pre_norm: ClassVar[bool]

    @classmethod
    def from_bart_keys(cls, settings: Settings, *, key_bias: bool, **given: Any) -> Self:
        """Reads the keys that BART and its relatives share."""
        hidden, layers = settings.size("d_model"), settings.layer_count("decoder_layers")
        activation = settings.choice("activation_function", ACTIVATIONS, "gelu")

        def attention(kind: Any, side: str, names: Sublayer) -> Any:
            if hidden % (heads := settings.size(key := f"{side}_attention_heads")):
                raise InputError(f"In {CONFIG}, {key} must divide d_model. Correct it.")
            query, keys, values = names.inputs
            return kind(
                heads=heads,
                kv_heads=heads,
                head_size=hidden // heads,
                scale=(hidden // heads) ** -0.5,
                rope=None,
                names=names,
                biased=(query, *[keys] * key_bias, values, names.output),
            )

        def mlp(side: str) -> UngatedMlp:
            size = settings.size(f"{side}_ffn_dim")
            return UngatedMlp(size=size, activation=activation, names=_MLP, biased=_MLP.projections)

        settings.ignore("init_std num_hidden_layers")  # The second repeats encoder_layers.
        return cls(
            layers=layers,
            hidden_size=hidden,
            vocabulary=settings.size("vocab_size"),
            tied=read_tied(settings, True),
            norm=LayerNorm(1e-5),
            attention=(attention(Attention, "decoder", _SELF),) * layers,
            cross_attention=attention(SourceAttention, "decoder", _CROSS),
            mlp=(mlp("decoder"),) * layers,
            encoder_layers=settings.layer_count("encoder_layers"),
            encoder_attention=attention(SourceAttention, "encoder", _SELF),
            encoder_mlp=mlp("encoder"),
            **given,
        )

    def stack_shapes(self) -> Shapes:
        """Returns the shapes of the encoder's layers and the decoder's."""
        hidden = self.hidden_size
        own = self.norm.shapes(hidden, *self.encoder_norms)
        own |= self.encoder_attention.shapes(hidden) | self.encoder_mlp.shapes(hidden)
        encoder = {layer + name: own[name] for layer in self._encoder_prefixes() for name in own}
        norms = self.norm.shapes(hidden, *self.block_norms)
        return encoder | self.layer_shapes(norms | self.cross_attention.shapes(hidden))

    def encoder_stack(
        self, params: Params, x: jax.Array, mask: jax.Array | None, bias: jax.Array | None = None
    ) -> jax.Array:
        """`mask` and `bias` are those of a `WholeSource`."""
        for layer in self._encoder_prefixes():
            x = self._encoder_block(scope(params, self.prefix + layer), x, mask, bias)
        return x

    def _encoder_prefixes(self) -> list[str]:
        name = self.layers_name.replace("decoder", "encoder")
        return [f"{name}.{index}." for index in range(self.encoder_layers)]

    @functools.partial(jax.jit, static_argnums=0)  # So that it is traced once, not once a layer.
    def _encoder_block(self, params: Params, x: jax.Array, *of_scores: Any) -> jax.Array:
        def attend(h: jax.Array) -> jax.Array:
            part = self.encoder_attention
            return part.to_source(params, h, WholeSource(*part.keys_of(params, h), *of_scores))

        first, second = self.encoder_norms
        x = self._residual(params, first, attend, x)
        return self._residual(params, second, lambda h: self.encoder_mlp(params, h), x)

    def with_one_table(self, tensors: Params) -> Params:
        """Drops the stacks' own names for a shared embedding table, which older files repeat."""
        result = dict(tensors)
        for name in tensors:
            if found := re.fullmatch(r"(.*)(en|de)coder\.embed_tokens\.weight", name):
                shared = result.setdefault(found[1] + self.embedding_name, tensors[name])
                if shared is tensors[name] or are_equal(shared, tensors[name]):
                    del result[name]
        return result

    @property
    def source_heads(self) -> tuple[int, int]:
        return self.cross_attention.kv_heads, self.cross_attention.head_size

    def source_keys(self, params: Params, encoded: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.cross_attention.keys_of(params, encoded)

    def block(
        self, index: int, params: Params, x: jax.Array, state: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        def to_self(h: jax.Array) -> jax.Array:
            nonlocal state
            y, state = self.attention[index](params, h, state, positions)
            return y

        def to_source(h: jax.Array) -> jax.Array:
            return self.cross_attention.to_source(params, h, positions.source)

        def mlp(h: jax.Array) -> jax.Array:
            return self.mlp[index](params, h)

        for norm, sublayer in zip(self.block_norms, (to_self, to_source, mlp), strict=True):
            x = self._residual(params, norm, sublayer, x)
        return x, state

    def _residual(
        self, params: Params, norm: str, sublayer: Callable[..., jax.Array], x: jax.Array
    ) -> jax.Array:
        if self.is_pre_norm:
            return x + sublayer(self.norm(params, norm, x))
        return self.norm(params, norm, x + sublayer(x))
