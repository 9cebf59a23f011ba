"""Gemma 4's text model: two kinds of attention, shared keys, per-layer embeddings, and experts."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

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
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER, Experts, stack_experts
from bitfold.models.families.gemma3 import PERIOD, Gemma
from bitfold.models.families.kv_cache import HeadNorms, KvCache, empty_kv_cache
from bitfold.models.families.llama_like import (
    ATTENTION,
    MLP,
    all_but_every,
    gated_mlp_shapes,
    read_windows,
)
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.rope import read_ropes
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_QUERIES, _KEYS, _VALUES = ATTENTION.inputs
_TABLE = "embed_tokens_per_layer.weight"
_EXPERT_NORMS = (
    "post_feedforward_layernorm_1",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
)
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class Heads(NamedTuple):
    """The attention of either the sliding layers or the full ones."""

    size: int
    kv_heads: int
    keys_are_values: bool = False  # One projection makes both. Their norms still differ.


class Relay(NamedTuple):
    """What a layer hands on: with the hidden states, the keys and values that later ones share."""

    hidden: jax.Array
    shared: dict[bool, Any]  # By whether the layers slide: `attend`'s `k`, `v` and `cache`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma):
    """Its `head_size` and `kv_heads` are those of the sliding layers.

    Attributes:
      sharing_layers: So many at the end have the keys and values of the last earlier one of their
        kind, and no cache. Their MLPs have the inner size `sharing_intermediate_size`.
      layer_input_size: Of the embedding that a token has for each layer, or 0.
      experts: If set, each layer has them beside its MLP.
    """

    full_heads: Heads
    sharing_layers: int
    sharing_intermediate_size: int
    layer_input_size: int
    layer_input_vocabulary: int
    experts: Experts | None
    defaults: ClassVar[dict[str, Any]] = {  # transformers' own.
        "head_dim": 256,
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "rope_parameters": {"full_attention": _FULL_ROPE},
        "sliding_window": 512,
        "vocab_size": 262144,
    }
    float_endings = (ROUTER,)
    sublayers = ATTENTION, MLP, Sublayer((GATE_UP,), DOWN)
    requires_start_token = True  # The tokenizers of the instruction-tuned models do not add it.

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("use_bidirectional_attention", "vision")  # Which leaves text causal.
        fields = super()._read_fields(settings)
        given = read_windows(settings, all_but_every(PERIOD, fields["layers"]))
        windows, experts = (*given[:-1], None), None  # transformers forces the last to be full.
        if settings.get("enable_moe_block", bool, False):
            experts = Experts.read(settings, "moe_intermediate_size", chosen="top_k_experts")
        settings.ignore("expert_intermediate_size moe_intermediate_size num_experts top_k_experts")
        is_doubled = settings.get("use_double_wide_mlp", bool, False)
        return fields | {
            **_read_heads(settings, fields, windows),
            **_read_layer_inputs(settings, fields["vocabulary"]),
            "windows": windows,
            "attention_scales": (1.0,) * fields["layers"],
            "sharing_layers": _read_sharing_layers(settings, windows),
            "sharing_intermediate_size": fields["intermediate_size"] * (1 + is_doubled),
            "experts": experts,
        }

    @property
    def embeddings(self) -> tuple[str, ...]:
        return *super().embeddings, *[self.prefix + _TABLE] * bool(self.layer_input_size)

    @property
    def vocabulary_matrices(self) -> tuple[str, ...]:
        return *self.embeddings, self.head

    @property
    def block_input_size(self) -> int:
        kinds = {
            self.windows[i]: self.heads_of(i) for i in range(self.layers) if self.shares_keys(i)
        }
        shared = sum(2 * heads.kv_heads * heads.size for heads in kinds.values())
        return self.hidden_size + self.layer_input_size + shared

    def arrange(self, tensors: Params) -> Params:
        """Also drops the key and value weights that checkpoints keep for sharing layers."""
        kept = {}
        for name, w in tensors.items():
            match = re.search(r"layers\.(\d{1,9})\.self_attn\.[kv]_(proj|norm)\.", name)
            if not (match and self.shares_keys(int(match[1]))):
                name = re.sub(r"(?<=\d\.)experts\.", "mlp.experts.", name)
                kept[name.replace("router.proj.weight", ROUTER)] = w
        return stack_experts(kept)

    def body_shapes(self) -> Shapes:
        shapes, size = super().body_shapes(), self.layer_input_size
        if not size:
            return shapes
        return shapes | {
            _TABLE: (self.layers * size, self.layer_input_vocabulary),
            "per_layer_model_projection.weight": (self.hidden_size, self.layers * size),
            "per_layer_projection_norm.weight": (size,),
        }

    def initial_state(self, index: int, capacity: int, dtype: str) -> Any:
        if self.shares_keys(index):
            return None
        heads, capacity = self.heads_of(index), min(capacity, self.windows[index] or capacity)
        return empty_kv_cache(capacity, heads.kv_heads, heads.size, dtype)

    def layer_kind(self, index: int) -> Hashable:
        return self.windows[index], self.shares_keys(index), self._is_shared(index)

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> Relay:
        return Relay(super().embed(params, ids, positions), {})

    def layer_inputs(self, params: Params, ids: jax.Array, x: Relay) -> list[Any]:
        if not (size := self.layer_input_size):
            return super().layer_inputs(params, ids, x)
        by_layer = *ids.shape, self.layers, size
        own = embed(params[self.prefix + _TABLE], ids).reshape(by_layer) * size**0.5
        y = linear(params, self.prefix + "per_layer_model_projection", x.hidden).reshape(by_layer)
        y = self._norm(params, self.prefix + "per_layer_projection_norm", y / self.hidden_size**0.5)
        return list(jnp.unstack((y + own) * 0.5**0.5, axis=2))

    def block(
        self, index: int, params: Params, x: Any, state: KvCache | None, positions: Positions
    ) -> tuple[Any, KvCache | None]:
        (x, shared), window = x, self.windows[index]
        h = self._norm(params, "input_layernorm", x)
        q, key_norm = (
            self._by_head(index, params, _QUERIES, h),
            params.get("self_attn.k_norm.weight"),
        )
        norms = HeadNorms(params["self_attn.q_norm.weight"], key_norm, self.epsilon)
        if self.shares_keys(index):
            k, v, cache = shared[bool(window)]
        else:
            (k, v), cache = self._keys_and_values(index, params, h), state
        if cache is None:  # Later layers need whole sequences' keys after their norm.
            q, norms = self._norm(params, "self_attn.q_norm", q), None
            k = k if key_norm is None else self._norm(params, "self_attn.k_norm", k)
        y, cache = self._attend(index, [q, k, v], cache, positions, norms=norms)
        state = None if self.shares_keys(index) else cache
        if self._is_shared(index):
            shared = shared | {bool(window): (k, v, None) if cache is None else (None, None, cache)}
        x += self._norm(params, "post_attention_layernorm", linear(params, ATTENTION.output, y))

        y = self._feed_forward(params, self._norm(params, "pre_feedforward_layernorm", x))
        if self.experts:
            y = self._norm(params, _EXPERT_NORMS[0], y) + self._mixture(self.experts, params, x)
        x += self._norm(params, "post_feedforward_layernorm", y)

        if self.layer_input_size:
            gate = ACTIVATIONS[self.activation](linear(params, "per_layer_input_gate", x))
            y = linear(params, "per_layer_projection", gate * positions.inputs)
            x += self._norm(params, "post_per_layer_input_norm", y)
        return Relay(x * params["layer_scalar"][0], shared), state

    def final_norm(self, params: Params, x: Any) -> jax.Array:
        return super().final_norm(params, x.hidden)

    def heads_of(self, index: int) -> Heads:
        return Heads(self.head_size, self.kv_heads) if self.windows[index] else self.full_heads

    def inner_size(self, index: int) -> int:
        return self.sharing_intermediate_size if self.shares_keys(index) else self.intermediate_size

    def shares_keys(self, index: int) -> bool:
        return index >= self.layers - self.sharing_layers

    def _is_shared(self, index: int) -> bool:
        """Whether the next layer of this kind is the first to share its keys and values."""
        alike = (i for i in range(index + 1, self.layers) if self.windows[i] == self.windows[index])
        return not self.shares_keys(index) and self.shares_keys(next(alike, index))

    def _by_head(self, index: int, params: Params, name: str, h: jax.Array) -> jax.Array:
        return linear(params, name, h).reshape(*h.shape[:2], -1, self.heads_of(index).size)

    def _keys_and_values(
        self, index: int, params: Params, h: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        k = self._by_head(index, params, _KEYS, h)
        v = k if self.heads_of(index).keys_are_values else self._by_head(index, params, _VALUES, h)
        return k, unit_rms(v, self.epsilon)

    def _mixture(self, experts: Experts, params: Params, x: jax.Array) -> jax.Array:
        gains = params["router.scale"][None, None] * self.hidden_size**-0.5
        chosen, weights = experts.route(params, unit_rms(x, self.epsilon) * gains)
        weights *= params["router.per_expert_scale"][chosen]
        h = self._norm(params, _EXPERT_NORMS[1], x)
        y = experts.mix(params, h, chosen, weights, self._gating)
        return self._norm(params, _EXPERT_NORMS[2], y)

    def _attention_shapes(self, index: int) -> Shapes:
        (size, kv_heads, keys_are_values), hidden = self.heads_of(index), self.hidden_size
        queries = self.heads * size
        matrices: Shapes = {_QUERIES: (hidden, queries), ATTENTION.output: (queries, hidden)}
        norms: Shapes = {"self_attn.q_norm.weight": (size,)}
        if not self.shares_keys(index):
            own = [_KEYS] if keys_are_values else [_KEYS, _VALUES]
            matrices |= dict.fromkeys(own, (hidden, kv_heads * size))
            norms["self_attn.k_norm.weight"] = (size,)
        return self._linear_shapes(matrices) | norms

    def _mlp_shapes(self, index: int) -> Shapes:
        hidden, size = self.hidden_size, self.layer_input_size
        shapes = self._linear_shapes(gated_mlp_shapes("mlp", hidden, self.inner_size(index)))
        if self.experts:
            shapes |= self.experts.shapes(hidden)
            shapes |= {f"{name}.weight": (hidden,) for name in _EXPERT_NORMS}
            shapes |= {"router.scale": (hidden,), "router.per_expert_scale": (self.experts.count,)}
        if size:
            shapes |= {
                "per_layer_input_gate.weight": (hidden, size),
                "per_layer_projection.weight": (size, hidden),
                "post_per_layer_input_norm.weight": (hidden,),
            }
        return shapes | {"layer_scalar": (1,)}


class Gemma4Unified(Gemma4):
    """That of the models which have no encoders for images and sound."""

    defaults: ClassVar = Gemma4.defaults | {
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    }


def _read_heads(
    settings: Settings, sizes: dict[str, Any], windows: Sequence[int | None]
) -> dict[str, Any]:
    keys_are_values = settings.get("attention_k_eq_v", bool, False)
    size = settings.size("global_head_dim", 512)
    kv_heads = settings.size("num_global_key_value_heads", sizes["kv_heads"])
    kv_heads = kv_heads if keys_are_values else sizes["kv_heads"]
    if "per_layer_config" in settings.values:  # Newer files have this instead.
        changes = _changes_of_full_layers(settings.get("per_layer_config", dict, {}), windows)
        size = changes.size("head_dim", sizes["head_size"])
        kv_heads = changes.size("num_key_value_heads", sizes["kv_heads"])
        changes.refuse_unknown("")
    if sizes["heads"] % kv_heads:
        raise InputError(
            f"{CONFIG} gives full attention {kv_heads} key heads, "
            f"which must divide num_attention_heads = {sizes['heads']}."
        )
    head_sizes = {"sliding_attention": sizes["head_size"], "full_attention": size}
    usual: dict[str, Any] = {"sliding_attention": (1e4, {}), "full_attention": (1e6, {})}
    sliding, full = read_ropes(settings, head_sizes, usual)
    heads = Heads(size, kv_heads, keys_are_values)
    return {"local_rope": sliding, "rope": full, "full_heads": heads}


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


def _read_sharing_layers(settings: Settings, windows: Sequence[int | None]) -> int:
    count: int = settings.get("num_kv_shared_layers", int, 0)
    if not 0 <= count < len(windows) or set(windows[: len(windows) - count]) != set(windows):
        raise InputError(
            f"{CONFIG} has num_kv_shared_layers = {count}, but each of those layers needs an "
            "earlier one of its type with keys of its own. Correct it."
        )
    return count


def _read_layer_inputs(settings: Settings, vocabulary: int) -> dict[str, Any]:
    size_key, vocabulary_key = "hidden_size_per_layer_input", "vocab_size_per_layer_input"
    settings.ignore(vocabulary_key)
    if not settings.get(size_key, int, 0):
        return {"layer_input_size": 0, "layer_input_vocabulary": 0}
    if (entries := settings.size(vocabulary_key, 262144)) < vocabulary:
        raise InputError(f"{CONFIG} has a {vocabulary_key} below its vocab_size. Correct it.")
    return {"layer_input_size": settings.size(size_key), "layer_input_vocabulary": entries}
