"""Qwen3.5's text model, dense and with experts: gated DeltaNet layers, and some attention."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    linear,
    rms_norm,
    row_sums,
    scope,
)
from bitfold.models.families.experts import ROUTER, Experts
from bitfold.models.families.llama_like import ATTENTION, LlamaLike, all_but_every, gated_mlp_shapes
from bitfold.models.families.mixtures import Mixture
from bitfold.models.families.protocol import Positions
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings
from bitfold.ops.delta_rule import delta_rule

_DEFAULTS = {  # transformers' own.
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
}
LAYER_TYPES = "full_attention", "linear_attention"
DELTA, _SHARED, SHARED_GATE = "linear_attn.", "mlp.shared_expert", "mlp.shared_expert_gate"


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

    @staticmethod
    def read(settings: Settings, activation: str, epsilon: float) -> "DeltaNet":
        net = DeltaNet(
            key_heads=settings.size("linear_num_key_heads", 16),
            key_size=settings.size("linear_key_head_dim", 128),
            value_heads=settings.size("linear_num_value_heads", 32),
            value_size=settings.size("linear_value_head_dim", 128),
            taps=settings.size("linear_conv_kernel_dim", 4),
            activation=activation,
            epsilon=epsilon,
        )
        if net.value_heads % net.key_heads:
            raise InputError(
                f"In {CONFIG}, linear_num_key_heads must divide linear_num_value_heads."
            )
        return net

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
class Qwen35(LlamaLike):
    delta_net: DeltaNet
    is_recurrent: tuple[bool, ...]  # For each layer.
    normalizes_heads = norms_add_one = True
    defaults = _DEFAULTS
    rope_may_be_partial = True
    harmless_in_rope = "mrope_*"  # Sections for the axes of images make no difference to text.

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("attn_output_gate", True)
        settings.require("mlp_only_layers", [])
        settings.ignore("mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings")
        fields, period = super()._read_fields(settings), settings.size("full_attention_interval", 4)
        usual = [LAYER_TYPES[each] for each in all_but_every(period, fields["layers"])]
        types = settings.choices("layer_types", LAYER_TYPES, usual)
        return fields | {
            "delta_net": DeltaNet.read(settings, fields["activation"], fields["epsilon"]),
            "is_recurrent": tuple(each == "linear_attention" for each in types),
        }

    def arrange(self, tensors: Params) -> Params:
        """Drops the layers that predict further tokens."""
        kept = {name: w for name, w in tensors.items() if not name.startswith("mtp.")}
        return super().arrange(kept)

    def layer_kind(self, index: int) -> Hashable:
        return self.is_recurrent[index]

    def precompute(self, index: int, positions: Positions) -> Any:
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
        y, state = self.delta_net(scope(params, DELTA), h, state, positions.mask)
        x += y
        h = self._norm(params, "post_attention_layernorm", x)
        return x + self._feed_forward(params, h), state

    def _attention_shapes(self, index: int) -> Shapes:
        if not self.is_recurrent[index]:
            return super()._attention_shapes(index)
        shapes = self.delta_net.shapes(self.hidden_size)
        return {DELTA + name: shape for name, shape in shapes.items()}

    def _qkv_shapes(self) -> Shapes:
        """Each head's query is followed by a gate for its result."""
        doubled = self.hidden_size, 2 * self.heads * self.head_size
        return super()._qkv_shapes() | {ATTENTION.inputs[0]: doubled}

    def _qkv(self, params: Params, h: jax.Array) -> Sequence[jax.Array]:
        both, k, v = super()._qkv(params, h)
        halves = jnp.split(both.reshape(*h.shape[:2], self.heads, -1), 2, axis=-1)
        q, gate = (half.reshape(*h.shape[:2], -1) for half in halves)
        return q, k, v, gate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Moe(Qwen35, Mixture):
    """Beside the routed experts, every token meets a shared one of `intermediate_size`."""

    float_endings = ROUTER, f"{SHARED_GATE}.weight"
    defaults = _DEFAULTS | {"num_key_value_heads": 2}

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        shared = settings.size("shared_expert_intermediate_size")
        own = dataclasses.replace(settings, values=settings.values | {"intermediate_size": shared})
        experts = Experts.read(settings, "moe_intermediate_size")
        return super()._read_fields(own) | {"experts": experts}

    def _mlp_shapes(self, index: int) -> Shapes:
        shared = gated_mlp_shapes(_SHARED, self.hidden_size, self.intermediate_size)
        shared[SHARED_GATE] = self.hidden_size, 1
        return super()._mlp_shapes(index) | self._linear_shapes(shared)

    def _feed_forward(self, params: Params, h: jax.Array) -> jax.Array:
        shared = linear(params, f"{_SHARED}.down_proj", self._mlp(params, h, _SHARED))
        routed = super()._feed_forward(params, h)
        return routed + jax.nn.sigmoid(linear(params, SHARED_GATE, h)) * shared
