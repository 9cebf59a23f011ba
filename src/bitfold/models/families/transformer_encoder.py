"""The stack of blocks that BERT, its relatives and ViT share, under different names."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    full_attention,
    layer_norm,
    linear,
    scope,
    with_biases,
)
from bitfold.models.families.protocol import EncoderFamily
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings


class ModuleNames(NamedTuple):
    layers: str
    qkv: tuple[str, ...]
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    gains: tuple[str, ...] = ()  # The tensors, if any, that scale the results of the two sublayers.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerEncoder(EncoderFamily):
    intermediate_size: int
    heads: int
    epsilon: float
    activation: str
    qkv_bias: bool = True
    names: ClassVar[ModuleNames]
    is_pre_norm: ClassVar[bool] = False

    def _stack_shapes(self) -> Shapes:
        names, hidden, inner = self.names, self.hidden_size, self.intermediate_size
        block = with_biases(
            dict.fromkeys((*names.qkv, names.output), (hidden, hidden))
            | {names.attention_norm: (hidden,), names.up: (hidden, inner)}
            | {names.down: (inner, hidden), names.mlp_norm: (hidden,)}
        )
        block |= dict.fromkeys(names.gains, (hidden,))
        for name in () if self.qkv_bias else names.qkv:
            del block[f"{name}.bias"]
        return {layer + name: block[name] for layer in self._layer_prefixes() for name in block}

    def _stack(
        self,
        params: Params,
        x: jax.Array,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Runs the blocks on `[B, T, hidden_size]`. Only tokens whose mask is true are seen.

        `bias` `[1, heads, T, T]` is added to attention's scores.
        """
        mask = None if mask is None else mask[:, None, None]
        for prefix in self._layer_prefixes():
            x = self._block(scope(params, prefix), x, mask, bias)
        return x

    def _layer_prefixes(self) -> list[str]:
        return [f"{self.prefix}{self.names.layers}.{index}." for index in range(self.layers)]

    @functools.partial(jax.jit, static_argnums=0)  # So that it is traced once, not once a layer.
    def _block(
        self, params: Params, x: jax.Array, mask: jax.Array | None, bias: jax.Array | None
    ) -> jax.Array:
        names = self.names

        def scaled(y: jax.Array, sublayer: int) -> jax.Array:
            return y * params[names.gains[sublayer]][None, None] if names.gains else y

        def attend(x: jax.Array) -> jax.Array:
            q, k, v = (
                linear(params, n, x).reshape(*x.shape[:2], self.heads, -1) for n in names.qkv
            )
            y = full_attention(q, k, v, bias, mask)
            return scaled(linear(params, names.output, y.reshape(x.shape)), 0)

        def mlp(x: jax.Array) -> jax.Array:
            hidden = ACTIVATIONS[self.activation](linear(params, names.up, x))
            return scaled(linear(params, names.down, hidden), 1)

        for sublayer, norm in ((attend, names.attention_norm), (mlp, names.mlp_norm)):
            if self.is_pre_norm:
                x += sublayer(layer_norm(params, norm, x, self.epsilon))
            else:
                x = layer_norm(params, norm, x + sublayer(x), self.epsilon)
        return x


def read_stack(
    settings: Settings,
    layers: str = "num_hidden_layers",
    hidden: str = "hidden_size",
    inner: str = "intermediate_size",
    heads: str = "num_attention_heads",
    activation: str = "hidden_act",
) -> dict[str, Any]:
    """Returns fields of `TransformerEncoder`. The arguments are their keys in config.json."""
    if settings.size(hidden) % settings.size(heads):
        raise InputError(f"In {CONFIG}, {heads} must divide {hidden}. Correct it.")
    return {
        "layers": settings.layer_count(layers),
        "hidden_size": settings.size(hidden),
        "intermediate_size": settings.size(inner),
        "heads": settings.size(heads),
        "activation": settings.choice(activation, ACTIVATIONS, "gelu"),
    }
