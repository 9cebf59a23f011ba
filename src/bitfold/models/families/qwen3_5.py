"""Qwen3.5's text model, dense and with experts: gated DeltaNet layers, and some attention."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    linear,
    rms_norm,
    row_sums,
    scope,
)
from bitfold.models.families.delta_rule import delta_rule
from bitfold.models.families.experts import Experts
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.llama_base import (
    ATTENTION,
    LlamaBase,
    gated_mlp_shapes,
    read_biases,
    read_sizes,
)
from bitfold.models.families.mixtures import Mixture
from bitfold.models.families.protocol import Positions
from bitfold.models.families.rope import Rope
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {  # transformers' own.
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
}
_LAYER_TYPES = "full_attention", "linear_attention"
_DELTA, _SHARED, _SHARED_GATE = "linear_attn.", "mlp.shared_expert", "mlp.shared_expert_gate"


class DeltaState(NamedTuple):
    recent: Any  # [B, taps - 1, channels]: the last inputs of the convolution.
    memory: Any  # [B, value heads, key size, value size]


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """A short causal convolution of queries, keys and values, the delta rule, and a gated norm."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int
    activation: str
    epsilon: float

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def shapes(self, hidden: int) -> Shapes:
        heads, values = self.value_heads, self.value_heads * self.value_size
        outputs = {"qkv": self.channels, "z": values, "b": heads, "a": heads}
        return {f"in_proj_{name}.weight": (hidden, size) for name, size in outputs.items()} | {
            "conv1d.weight": (self.channels, 1, self.taps),
            "dt_bias": (heads,),
            "A_log": (heads,),
            "norm.weight": (self.value_size,),
            "out_proj.weight": (values, hidden),
        }

    def initial_state(self) -> DeltaState:
        shapes = (self.taps - 1, self.channels), (self.value_heads, self.key_size, self.value_size)
        return DeltaState(*(np.zeros((1, *shape), np.float32) for shape in shapes))

    def __call__(
        self, params: Params, h: jax.Array, state: DeltaState | None, mask: jax.Array
    ) -> tuple[jax.Array, DeltaState | None]:
        (batch, tokens, _), real = h.shape, mask[..., None]
        before = state or DeltaState(
            *(jnp.zeros((batch, *x.shape[1:])) for x in self.initial_state())
        )
        qkv, gate, b, a = (linear(params, f"in_proj_{name}", h) for name in ("qkv", "z", "b", "a"))
        # Padding must be finite, even where it has no weight.
        inputs = jnp.concatenate([before.recent, jnp.where(real, qkv, 0)], axis=1)
        kernel = params["conv1d.weight"].astype(jnp.float32).transpose(2, 1, 0)[:, None]
        taps = (inputs[:, tap : tap + tokens] * kernel[tap] for tap in range(self.taps))
        qkv = ACTIVATIONS[self.activation](sum(taps, next(taps)))
        keys = self.key_heads * self.key_size
        q, k, v = jnp.split(qkv, [keys, 2 * keys], axis=-1)

        rate, bias = (params[name][None, None] for name in ("A_log", "dt_bias"))
        y, memory = delta_rule(
            before.memory,
            self._unit_heads(q) * self.key_size**-0.5,
            self._unit_heads(k),
            v.reshape(batch, tokens, self.value_heads, -1),
            jnp.where(real, -jnp.exp(rate) * jax.nn.softplus(a + bias), 0),
            jnp.where(real, jax.nn.sigmoid(b), 0),
        )
        y = rms_norm(params, "norm", y, self.epsilon).reshape(gate.shape) * jax.nn.silu(gate)
        last = mask.sum(axis=1, keepdims=True) + jnp.arange(self.taps - 1)[None]
        after = DeltaState(jnp.take_along_axis(inputs, last[..., None], axis=1), memory)
        return linear(params, "out_proj", y), state and after

    def _unit_heads(self, x: jax.Array) -> jax.Array:
        """Returns vectors of length 1, one for each value head."""
        x = x.reshape(*x.shape[:2], self.key_heads, -1)
        x *= jax.lax.rsqrt(row_sums(x * x) + 1e-6)
        return jnp.repeat(x, self.value_heads // self.key_heads, axis=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35(LlamaBase):
    delta_net: DeltaNet
    is_recurrent: tuple[bool, ...]  # For each layer.
    normalizes_heads = norms_add_one = True

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls(**_read_fields(settings))

    def arrange(self, tensors: Params) -> Params:
        """Drops the layers that predict further tokens."""
        return super().arrange(
            {name: w for name, w in tensors.items() if not name.startswith("mtp.")}
        )

    def layer_kind(self, index: int) -> Hashable:
        return self.is_recurrent[index]

    def precompute(self, index: int, positions: jax.Array) -> Any:
        return None if self.is_recurrent[index] else super().precompute(index, positions)

    def initial_state(self, index: int, capacity: int, dtype: str) -> Any:
        if self.is_recurrent[index]:
            return self.delta_net.initial_state()
        return super().initial_state(index, capacity, dtype)

    def block(
        self, index: int, params: Params, x: jax.Array, state: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        if not self.is_recurrent[index]:
            return super().block(index, params, x, state, positions)
        h = self._norm(params, "input_layernorm", x)
        y, state = self.delta_net(scope(params, _DELTA), h, state, positions.mask)
        x += y
        return x + self._feed_forward(
            params, self._norm(params, "post_attention_layernorm", x)
        ), state

    def _attention_shapes(self, index: int) -> Shapes:
        if not self.is_recurrent[index]:
            return super()._attention_shapes(index)
        return {
            _DELTA + name: shape for name, shape in self.delta_net.shapes(self.hidden_size).items()
        }

    def _qkv_shapes(self) -> Shapes:
        """Each head's query is followed by a gate for its result."""
        doubled = self.hidden_size, 2 * self.heads * self.head_size
        return super()._qkv_shapes() | {ATTENTION.inputs[0]: doubled}

    def _attention(
        self, index: int, params: Params, h: jax.Array, cache: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        both, k, v = self._qkv(params, h)
        halves = jnp.split(both.reshape(*h.shape[:2], self.heads, -1), 2, axis=-1)
        q, gate = (half.reshape(*h.shape[:2], -1) for half in halves)
        y, cache = self._attend_heads(index, params, [q, k, v], cache, positions)
        return y * jax.nn.sigmoid(gate), cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Moe(Qwen35, Mixture):
    """Beside the routed experts, every token meets a shared one of `intermediate_size`."""

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults({"num_key_value_heads": 2})
        shared = settings.size("shared_expert_intermediate_size")
        own = dataclasses.replace(settings, values=settings.values | {"intermediate_size": shared})
        return cls(**_read_fields(own), experts=Experts.read(settings, "moe_intermediate_size"))

    @property
    def float_matrices(self) -> tuple[str, ...]:
        gates = (name for name in self.shapes() if name.endswith(f"{_SHARED_GATE}.weight"))
        return *super().float_matrices, *gates

    def _mlp_shapes(self, index: int) -> Shapes:
        shared = gated_mlp_shapes(_SHARED, self.hidden_size, self.intermediate_size)
        return super()._mlp_shapes(index) | self._linear_shapes(
            shared | {_SHARED_GATE: (self.hidden_size, 1)}
        )

    def _feed_forward(self, params: Params, h: jax.Array) -> jax.Array:
        shared = linear(params, f"{_SHARED}.down_proj", self._mlp(params, h, _SHARED))
        return (
            super()._feed_forward(params, h)
            + jax.nn.sigmoid(linear(params, _SHARED_GATE, h)) * shared
        )


def _read_fields(settings: Settings) -> dict[str, Any]:
    settings = settings.with_defaults(_DEFAULTS)
    settings.require("attn_output_gate", True)
    settings.require("mlp_only_layers", [])
    settings.ignore("mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings")
    sizes, activation = read_sizes(settings), settings.choice("hidden_act", ACTIVATIONS, "silu")
    layers, period = sizes["layers"], settings.size("full_attention_interval", 4)
    usual = [_LAYER_TYPES[(index + 1) % period > 0] for index in range(layers)]
    types = settings.choices("layer_types", _LAYER_TYPES, usual)
    delta_net = DeltaNet(
        key_heads=settings.size("linear_num_key_heads", 16),
        key_size=settings.size("linear_key_head_dim", 128),
        value_heads=settings.size("linear_num_value_heads", 32),
        value_size=settings.size("linear_value_head_dim", 128),
        taps=settings.size("linear_conv_kernel_dim", 4),
        activation=activation,
        epsilon=sizes["epsilon"],
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise ValueError(f"In {CONFIG}, linear_num_key_heads must divide linear_num_value_heads.")
    return sizes | {
        "activation": activation,
        "tied": settings.get("tie_word_embeddings", bool, False),
        "windows": (None,) * layers,
        # Sections for the axes of images make no difference to text.
        "rope": Rope.read(settings, sizes["head_size"], may_be_partial=True, harmless="mrope_*"),
        "attention_scales": (sizes["head_size"] ** -0.5,) * layers,
        "biased": read_biases(settings, "attention_bias", ATTENTION),
        "delta_net": delta_net,
        "is_recurrent": tuple(each == "linear_attention" for each in types),
    }
