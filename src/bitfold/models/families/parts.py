"""The parts of a decoder's layer. Each knows the shapes of its tensors, and runs on them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    layer_norm,
    linear,
    unit_rms,
    with_biases,
)
from bitfold.models.families.kv_cache import HeadNorms, KvCache, attend, empty_kv_cache
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.rope import Rope
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

ATTENTION = Sublayer(tuple(f"self_attn.{name}_proj" for name in "qkv"), "self_attn.o_proj")
MLP = Sublayer(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
SINKS = "self_attn.sinks"


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    epsilon: float
    adds_one: bool = False  # The checkpoint holds each weight less 1.

    @classmethod
    def read(cls, settings: Settings, adds_one: bool = False) -> Self:
        return cls(settings.number("rms_norm_eps", 1e-6), adds_one)

    def shapes(self, size: int, *names: str) -> Shapes:
        return {f"{name}.weight": (size,) for name in names}

    def __call__(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        unit, weight = unit_rms(x, self.epsilon), params[f"{name}.weight"]
        return unit * jnp.broadcast_to(1 + weight if self.adds_one else weight, x.shape)


class LayerNorm(RmsNorm):
    def shapes(self, size: int, *names: str) -> Shapes:
        return with_biases(dict.fromkeys(names, (size,)))

    def __call__(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        return layer_norm(params, name, x, self.epsilon)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Projections:
    """Input projections, some work on their results, and an output projection."""

    names: Sublayer  # If it names one input projection, that is all of them, joined.
    biased: tuple[str, ...] = ()  # The projections that have a bias.

    def _matrices(self, hidden: int, sizes: Sequence[int], inner: int) -> Shapes:
        sizes = [sum(sizes)] if len(self.names.inputs) == 1 else sizes
        inputs = {name: (hidden, size) for name, size in zip(self.names.inputs, sizes, strict=True)}
        shapes: Shapes = {}
        for name, shape in (inputs | {self.names.output: (inner, hidden)}).items():
            shapes[f"{name}.weight"] = shape
            if name in self.biased:
                shapes[f"{name}.bias"] = shape[1:]
        return shapes

    def _inputs(self, params: Params, h: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
        ys = [linear(params, name, h) for name in self.names.inputs]
        return ys if len(ys) > 1 else jnp.split(ys[0], list(itertools.accumulate(sizes[:-1])), -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(_Projections):
    """Causal attention with grouped queries."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None = None  # The number of keys that a query sees, if not all.
    head_norm: RmsNorm | None = None  # Of each head's query and key, before RoPE.
    has_sinks: bool = False
    is_relative: bool = False  # Whether the layer's `Positions.inputs` are relative biases.
    names: Sublayer = ATTENTION

    @classmethod
    def read(cls, settings: Settings, **given: Any) -> Self:
        """Reads the fields that are not `given` from the keys that Llama has for them."""
        heads, size = settings.size("num_attention_heads"), read_head_size(settings)
        kv_heads = settings.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise InputError(
                f"{CONFIG} has num_key_value_heads = {kv_heads}, "
                f"which must divide num_attention_heads = {heads}."
            )
        if "rope" not in given:
            given["rope"] = Rope.read(settings, size)
        usual = {"scale": size**-0.5, "biased": read_biased(settings, "attention_bias", ATTENTION)}
        return cls(heads=heads, kv_heads=kv_heads, head_size=size, **usual | given)

    def in_windows(self, windows: Sequence[int | None]) -> list[Self]:
        """Returns a copy for each layer."""
        return [dataclasses.replace(self, window=window) for window in windows]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The features of the queries, keys and values."""
        return tuple(self.head_size * n for n in (self.heads, self.kv_heads, self.kv_heads))

    def shapes(self, hidden: int) -> Shapes:
        shapes = self._matrices(hidden, self.sizes, self.heads * self.head_size)
        if self.head_norm:
            shapes |= self.head_norm.shapes(self.head_size, "self_attn.q_norm", "self_attn.k_norm")
        return shapes | ({SINKS: (self.heads,)} if self.has_sinks else {})

    def initial_state(self, capacity: int, dtype: str) -> Any:
        capacity = min(capacity, self.window or capacity)
        return empty_kv_cache(capacity, self.kv_heads, self.head_size, dtype)

    def __call__(
        self, params: Params, h: jax.Array, cache: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        y, cache = self.inner(params, h, cache, positions)
        return linear(params, self.names.output, y), cache

    def inner(
        self, params: Params, h: jax.Array, cache: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        """Returns what the output projection multiplies, and the cache."""
        q, k, v = map(self._by_head, self._inputs(params, h, self.sizes))
        return self._attend(params, q, k, v, cache, positions)

    def _by_head(self, y: jax.Array) -> jax.Array:
        return y.reshape(*y.shape[:2], -1, self.head_size)

    def _attend(
        self, params: Params, q: Any, k: Any, v: Any, cache: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        norms = None
        if norm := self.head_norm:
            of_queries = params["self_attn.q_norm.weight"]
            of_keys = params.get("self_attn.k_norm.weight")  # None if it borrows finished keys.
            norms = HeadNorms(of_queries, of_keys, norm.epsilon, float(norm.adds_one))
        return attend(
            q,
            k,
            v,
            cache,
            positions.ids,
            scale=self.scale,
            window=self.window,
            sinks=params.get(SINKS),
            rotation=positions.shared,
            norms=norms,
            relative_biases=positions.inputs if self.is_relative else None,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedMlp(_Projections):
    size: int
    activation: str
    names: Sublayer = MLP
    float_matrices: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, settings: Settings, size: str = "intermediate_size", **given: Any) -> Self:
        """`size` is that field's key."""
        return cls(size=settings.size(size), activation=read_activation(settings), **given)

    def shapes(self, hidden: int) -> Shapes:
        return self._matrices(hidden, [self.size] * 2, self.size)

    def __call__(self, params: Params, h: jax.Array) -> jax.Array:
        return linear(params, self.names.output, self.inner(params, h))

    def inner(self, params: Params, h: jax.Array) -> jax.Array:
        """Returns what the output projection multiplies."""
        gate, up = self._inputs(params, h, [self.size] * 2)
        return ACTIVATIONS[self.activation](gate) * up


class UngatedMlp(GatedMlp):
    def shapes(self, hidden: int) -> Shapes:
        return self._matrices(hidden, [self.size], self.size)

    def inner(self, params: Params, h: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.activation](linear(params, self.names.inputs[0], h))


def read_activation(settings: Settings) -> str:
    return settings.choice("hidden_act", ACTIVATIONS, "silu")


def read_head_size(settings: Settings) -> int:
    share = settings.size("hidden_size") // settings.size("num_attention_heads")
    return settings.size("head_dim", share)


def read_biased(settings: Settings, key: str, names: Sublayer) -> tuple[str, ...]:
    """Names all of a sublayer's projections if `key` is true, and else none."""
    return names.projections if settings.get(key, bool, False) else ()
