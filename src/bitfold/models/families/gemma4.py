"""Gemma 4's text model: two kinds of attention, shared keys, per-layer embeddings, and experts."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    embed,
    linear,
    unit_rms,
)
from bitfold.models.families.experts import EXPERTS, ROUTER, Experts, stack_experts
from bitfold.models.families.gemma3 import BLOCK_NORMS, read_head, read_mlp
from bitfold.models.families.parts import ATTENTION, MLP, Attention, RmsNorm
from bitfold.models.families.protocol import Positions
from bitfold.models.families.rope import read_ropes
from bitfold.models.families.transformer_decoder import (
    TransformerDecoder,
    all_but_every,
    count_layers,
    read_windows,
)
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_TABLE = "embed_tokens_per_layer.weight"
_EXPERT_NORMS = (
    "post_feedforward_layernorm_1",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
)
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class Relay(NamedTuple):
    """What a layer hands on: with the hidden states, the keys and values that later ones share."""

    hidden: jax.Array
    shared: dict[bool, Any]  # By whether the layers slide: `attend`'s `k`, `v` and `cache`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharingAttention(Attention):
    """Attention with a norm on its values too, which may use an earlier layer's keys and values."""

    head_norm: RmsNorm
    keys_are_values: bool = False  # One projection makes both. Their norms still differ.
    borrows: bool = False  # It has no keys, values or cache of its own.
    lends: bool = False  # The later layers with its window borrow from it.

    def shapes(self, hidden: int) -> Shapes:
        letters = "kv" if self.borrows else "v" * self.keys_are_values
        absent = tuple(f"self_attn.{letter}_" for letter in letters)
        return {
            name: x for name, x in super().shapes(hidden).items() if not name.startswith(absent)
        }

    def initial_state(self, capacity: int, dtype: str) -> Any:
        return None if self.borrows else super().initial_state(capacity, dtype)

    def with_shared(
        self,
        params: Params,
        h: jax.Array,
        state: Any,
        positions: Positions,
        shared: dict[bool, Any],
    ) -> tuple[jax.Array, Any, dict[bool, Any]]:
        """As a call, but also takes and returns `Relay.shared`."""

        def project(letter: str) -> jax.Array:
            return self._by_head(linear(params, f"self_attn.{letter}_proj", h))

        q, norm, slides = project("q"), self.head_norm, bool(self.window)
        if self.borrows:
            k, v, cache = shared[slides]
        else:
            k, cache = project("k"), state
            v = unit_rms(k if self.keys_are_values else project("v"), norm.epsilon)
        y, cache = self._attend(params, q, k, v, cache, positions)
        if self.lends and cache is None:
            shared = shared | {slides: (norm(params, "self_attn.k_norm", k), v, None)}
        elif self.lends:
            shared = shared | {slides: (None, None, cache)}
        return linear(params, self.names.output, y), None if self.borrows else cache, shared


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4(TransformerDecoder):
    experts: Experts | None  # Each layer has them beside its MLP.
    layer_input_size: int = 0  # Of the embedding that a token has for each layer.
    layer_input_vocabulary: int = 0
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "rope_parameters": {"full_attention": _FULL_ROPE},
        "sliding_window": 512,
        "vocab_size": 262144,
    }
    sublayers = ATTENTION, MLP, EXPERTS
    fits_float16 = False
    requires_start_token = True  # The tokenizers of the instruction-tuned models do not add it.

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(cls.defaults)
        settings.require("use_bidirectional_attention", "vision")  # Which leaves text causal.
        attention, usual, experts = _read_attention(settings), read_mlp(settings), None
        is_doubled = settings.get("use_double_wide_mlp", bool, False)
        wide = dataclasses.replace(usual, size=usual.size * (1 + is_doubled))
        mlp = [wide if part.borrows else usual for part in attention]
        if settings.get("enable_moe_block", bool, False):
            keys = "moe_intermediate_size", "top_k_experts"
            experts = Experts.read(settings, *keys, activation=usual.activation)
        settings.ignore("expert_intermediate_size moe_intermediate_size num_experts top_k_experts")
        others = read_head(settings) | _read_layer_inputs(settings)
        return cls.from_parts(settings, attention, mlp, experts=experts, **others)

    def body_shapes(self) -> Shapes:
        hidden, size = self.hidden_size, self.layer_input_size
        block, outer = self.norm.shapes(hidden, *BLOCK_NORMS), self.norm.shapes(hidden, "norm")
        if self.experts:
            block |= self.experts.shapes(hidden) | self.norm.shapes(hidden, *_EXPERT_NORMS)
            block |= {"router.scale": (hidden,), "router.per_expert_scale": (self.experts.count,)}
        if size:
            block["per_layer_input_gate.weight"] = hidden, size
            block["per_layer_projection.weight"] = size, hidden
            block["post_per_layer_input_norm.weight"] = (hidden,)
            outer[_TABLE] = self.layers * size, self.layer_input_vocabulary
            outer["per_layer_model_projection.weight"] = hidden, self.layers * size
            outer["per_layer_projection_norm.weight"] = (size,)
        return self.layer_shapes(block | {"layer_scalar": (1,)}) | outer

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> Relay:
        return Relay(super().embed(params, ids, positions) * self.hidden_size**0.5, {})

    def layer_inputs(self, params: Params, ids: jax.Array, x: Relay) -> list[Any]:
        if not (size := self.layer_input_size):
            return super().layer_inputs(params, ids, x)
        by_layer = *ids.shape, self.layers, size
        own = embed(params[self.prefix + _TABLE], ids).reshape(by_layer) * size**0.5
        y = linear(params, self.prefix + "per_layer_model_projection", x.hidden).reshape(by_layer)
        y = self.norm(params, self.prefix + "per_layer_projection_norm", y / self.hidden_size**0.5)
        return list(jnp.unstack((y + own) * 0.5**0.5, axis=2))

    def block(
        self, index: int, params: Params, x: Any, state: Any, positions: Positions
    ) -> tuple[Relay, Any]:
        (x, shared), mlp = x, self.mlp[index]
        h = self.norm(params, "input_layernorm", x)
        y, state, shared = self.attention[index].with_shared(params, h, state, positions, shared)
        x += self.norm(params, "post_attention_layernorm", y)

        y = mlp(params, self.norm(params, "pre_feedforward_layernorm", x))
        if self.experts:
            y = self.norm(params, _EXPERT_NORMS[0], y) + self._mixture(self.experts, params, x)
        x += self.norm(params, "post_feedforward_layernorm", y)

        if self.layer_input_size:
            gate = ACTIVATIONS[mlp.activation](linear(params, "per_layer_input_gate", x))
            y = linear(params, "per_layer_projection", gate * positions.inputs)
            x += self.norm(params, "post_per_layer_input_norm", y)
        return Relay(x * params["layer_scalar"][0], shared), state

    def _mixture(self, experts: Experts, params: Params, x: jax.Array) -> jax.Array:
        gains = params["router.scale"][None, None] * self.hidden_size**-0.5
        routes = experts.route(params, unit_rms(x, self.norm.epsilon) * gains)
        weights = routes.weights * params["router.per_expert_scale"][routes.ids]
        h = self.norm(params, _EXPERT_NORMS[1], x)
        y = experts.mix(params, h, routes._replace(weights=weights))
        return self.norm(params, _EXPERT_NORMS[2], y)

    def final_norm(self, params: Params, x: Relay) -> jax.Array:
        return self.norm(params, self.prefix + "norm", x.hidden)

    @property
    def embeddings(self) -> tuple[str, ...]:
        return *super().embeddings, *[self.prefix + _TABLE] * bool(self.layer_input_size)

    @property
    def vocabulary_matrices(self) -> tuple[str, ...]:
        return *self.embeddings, self.head

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return tuple(name for name in self.shapes() if name.endswith(ROUTER))

    @property
    def block_input_size(self) -> int:
        shared = sum(sum(part.sizes[1:]) for part in self.attention if part.lends)
        return self.hidden_size + self.layer_input_size + shared

    def arrange(self, tensors: Params) -> Params:
        """Also drops the key and value weights that checkpoints keep for layers that borrow."""
        kept, borrowers = {}, {str(i) for i, part in enumerate(self.attention) if part.borrows}
        for name, w in tensors.items():
            match = re.search(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
            if not (match and match[1] in borrowers):
                name = re.sub(r"(?<=\d\.)experts\.", "mlp.experts.", name)
                kept[name.replace("router.proj.weight", ROUTER)] = w
        return stack_experts(kept)


class Gemma4Unified(Gemma4):
    """That of the models which have no encoders for images and sound."""

    defaults: ClassVar = Gemma4.defaults | {
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    }


def _read_attention(settings: Settings) -> list[SharingAttention]:
    given = read_windows(settings, all_but_every(6, count_layers(settings)))
    windows = (*given[:-1], None)  # transformers forces the last layer to be full.
    sliding = SharingAttention.read(
        settings, rope=None, scale=1.0, head_norm=RmsNorm.read(settings)
    )
    full = _read_full(settings, sliding, windows)
    sizes = {"sliding_attention": sliding.head_size, "full_attention": full.head_size}
    usual: dict[str, Any] = {"sliding_attention": (1e4, {}), "full_attention": (1e6, {})}
    local_rope, rope = read_ropes(settings, sizes, usual)

    own = len(windows) - (count := settings.get("num_kv_shared_layers", int, 0))
    if not 0 < own <= len(windows) or set(windows[:own]) != set(windows):
        raise InputError(
            f"{CONFIG} has num_kv_shared_layers = {count}, but each of those layers needs an "
            "earlier one of its type with keys of its own. Correct it."
        )
    return [
        dataclasses.replace(
            sliding if window else full,
            window=window,
            rope=local_rope if window else rope,
            borrows=index >= own,
            lends=index < own
            and window not in windows[index + 1 : own]
            and window in windows[own:],
        )
        for index, window in enumerate(windows)
    ]


def _read_full(
    settings: Settings, sliding: SharingAttention, windows: Sequence[int | None]
) -> SharingAttention:
    """Returns the attention of the layers without a window, which have heads of their own."""
    is_joint = settings.get("attention_k_eq_v", bool, False)
    size = settings.size("global_head_dim", 512)
    kv_heads = settings.size("num_global_key_value_heads", sliding.kv_heads)
    kv_heads = kv_heads if is_joint else sliding.kv_heads
    if "per_layer_config" in settings.values:  # Newer files have this instead.
        changes = _changes_of_full_layers(settings.get("per_layer_config", dict, {}), windows)
        size = changes.size("head_dim", sliding.head_size)
        kv_heads = changes.size("num_key_value_heads", sliding.kv_heads)
        changes.refuse_unknown("")
    if sliding.heads % kv_heads:
        raise InputError(
            f"{CONFIG} gives full attention {kv_heads} key heads, "
            f"which must divide num_attention_heads = {sliding.heads}."
        )
    return dataclasses.replace(sliding, head_size=size, kv_heads=kv_heads, keys_are_values=is_joint)


def _changes_of_full_layers(by_layer: dict[str, Any], windows: Sequence[int | None]) -> Settings:
    given = {key.lstrip("0") or "0": changes for key, changes in by_layer.items() if changes}
    last = given.get(str(len(windows) - 1), {})
    alike = {str(index): last for index, window in enumerate(windows) if last and not window}
    if given != alike or not isinstance(last, dict):
        raise InputError(
            f"{CONFIG} has a per_layer_config that is not supported. It may change the layers of "
            "full attention, all in the same way."
        )
    return Settings(last, f"per_layer_config in {CONFIG}")


def _read_layer_inputs(settings: Settings) -> dict[str, Any]:
    size_key, vocabulary_key = "hidden_size_per_layer_input", "vocab_size_per_layer_input"
    settings.ignore(vocabulary_key)
    if not settings.get(size_key, int, 0):
        return {}
    if (entries := settings.size(vocabulary_key, 262144)) < settings.size("vocab_size"):
        raise InputError(f"{CONFIG} has a {vocabulary_key} below its vocab_size. Correct it.")
    return {"layer_input_size": settings.size(size_key), "layer_input_vocabulary": entries}
