"""Qwen3.5's text model, dense and with experts: gated DeltaNet layers, and some attention."""

import dataclasses
from typing import Any, NamedTuple, Self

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
    scope,
    unit_rms,
)
from bitfold.models.families.experts import EXPERTS, Experts, stack_experts
from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import (
    ATTENTION,
    Attention,
    GatedMlp,
    RmsNorm,
    read_activation,
    read_head_size,
)
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.rope import Rope
from bitfold.models.families.transformer_decoder import all_but_every, count_layers
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings
from bitfold.ops.delta_rule import delta_rule

_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
}
LAYER_TYPES = "full_attention", "linear_attention"
DELTA, SHARED_GATE = "linear_attn.", "mlp.shared_expert_gate"
_SHARED = Sublayer(
    ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), "mlp.shared_expert.down_proj"
)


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
    rope = window = None

    @classmethod
    def read(cls, settings: Settings, epsilon: float) -> Self:
        net = cls(
            key_heads=settings.size("linear_num_key_heads", 16),
            key_size=settings.size("linear_key_head_dim", 128),
            value_heads=settings.size("linear_num_value_heads", 32),
            value_size=settings.size("linear_value_head_dim", 128),
            taps=settings.size("linear_conv_kernel_dim", 4),
            activation=read_activation(settings),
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
        shapes = {f"in_proj_{name}.weight": (hidden, size) for name, size in outputs.items()} | {
            "conv1d.weight": (self.channels, 1, self.taps),
            "dt_bias": (heads,),
            "A_log": (heads,),
            "norm.weight": (self.value_size,),
            "out_proj.weight": (values, hidden),
        }
        return {DELTA + name: shape for name, shape in shapes.items()}

    def initial_state(self, capacity: int = 0, dtype: str = "") -> DeltaState:
        shapes = (self.taps - 1, self.channels), (self.value_heads, self.key_size, self.value_size)
        return DeltaState(*(np.zeros((1, *shape), np.float32) for shape in shapes))

    def __call__(
        self, params: Params, h: jax.Array, state: DeltaState | None, positions: Positions
    ) -> tuple[jax.Array, DeltaState | None]:
        params, (batch, tokens, _), real = scope(params, DELTA), h.shape, positions.mask[..., None]
        before = state or DeltaState(
            *(jnp.zeros((batch, *x.shape[1:])) for x in self.initial_state())
        )
        qkv, gate, b, a = (linear(params, f"in_proj_{name}", h) for name in ("qkv", "z", "b", "a"))
        # Padding must be finite, even where it has no weight.
        inputs = jnp.concatenate([before.recent, jnp.where(real, qkv, 0)], axis=1)
        kernel = params["conv1d.weight"].astype(jnp.float32).transpose(2, 1, 0)[:, None]
        taps = (inputs[:, tap : tap + tokens] * kernel[tap] for tap in range(self.taps))
        qkv = ACTIVATIONS[self.activation](sum(taps, next(taps)))
        qk, v = jnp.split(qkv, [2 * self.key_heads * self.key_size], axis=-1)
        # A vector of length 1 is an RMS norm's result over the root of its size.
        qk = unit_rms(qk.reshape(batch, tokens, -1, self.key_size), 1e-6 / self.key_size)
        q, k = jnp.split(jnp.repeat(qk, self.value_heads // self.key_heads, axis=2), 2, axis=2)

        rate, bias = (params[name][None, None] for name in ("A_log", "dt_bias"))
        y, memory = delta_rule(
            before.memory,
            q / self.key_size,
            k * self.key_size**-0.5,
            v.reshape(batch, tokens, self.value_heads, -1),
            jnp.where(real, -jnp.exp(rate) * jax.nn.softplus(a + bias), 0),
            jnp.where(real, jax.nn.sigmoid(b), 0),
        )
        y = rms_norm(params, "norm", y, self.epsilon).reshape(gate.shape) * jax.nn.silu(gate)
        last = real.sum(axis=1) + jnp.arange(self.taps - 1)[None]
        after = DeltaState(jnp.take_along_axis(inputs, last[..., None], axis=1), memory)
        return linear(params, "out_proj", y), state and after


class GatedAttention(Attention):
    """Each head's query is followed by a gate for its result."""

    @property
    def sizes(self) -> tuple[int, ...]:
        queries, keys, values = super().sizes
        return 2 * queries, keys, values

    def inner(
        self, params: Params, h: jax.Array, cache: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        both, k, v = map(self._by_head, self._inputs(params, h, self.sizes))
        y, cache = self._attend(params, both[:, :, ::2], k, v, cache, positions)
        return y * jax.nn.sigmoid(both[:, :, 1::2]).reshape(y.shape), cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedExperts(Experts):
    """Beside the routed experts, every token meets a shared one, which has a gate."""

    shared: GatedMlp

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return *super().float_matrices, f"{SHARED_GATE}.weight"

    def shapes(self, hidden: int) -> Shapes:
        shared = self.shared.shapes(hidden) | {f"{SHARED_GATE}.weight": (hidden, 1)}
        return super().shapes(hidden) | shared

    def __call__(self, params: Params, h: jax.Array) -> jax.Array:
        shared = jax.nn.sigmoid(linear(params, SHARED_GATE, h)) * self.shared(params, h)
        return super().__call__(params, h) + shared


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35(Llama):
    full: GatedAttention  # Each layer has one of these two.
    recurrent: DeltaNet

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls._with_mlp(settings, GatedMlp.read(settings))

    @classmethod
    def _with_mlp(cls, settings: Settings, mlp: GatedMlp | Experts) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        settings.require("attn_output_gate", True)
        settings.require("mlp_only_layers", [])
        settings.ignore("mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings")
        norm = RmsNorm.read(settings, adds_one=True)
        # Sections for the axes of images make no difference to text.
        rope = Rope.read(settings, read_head_size(settings), True, harmless="mrope_*")
        full = GatedAttention.read(settings, rope=rope, head_norm=norm)
        recurrent = DeltaNet.read(settings, norm.epsilon)
        usual = all_but_every(settings.size("full_attention_interval", 4), count_layers(settings))
        types = settings.choices("layer_types", LAYER_TYPES, [LAYER_TYPES[x] for x in usual])
        attention = [full if each == "full_attention" else recurrent for each in types]
        return cls.from_parts(settings, attention, mlp, norm=norm, full=full, recurrent=recurrent)

    def arrange(self, tensors: Params) -> Params:
        """Also drops the layers that predict further tokens."""
        return stack_experts(
            {name: w for name, w in tensors.items() if not name.startswith("mtp.")}
        )


class Qwen35Moe(Qwen35):
    sublayers = ATTENTION, EXPERTS

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults({"num_key_value_heads": 2})
        settings.ignore("intermediate_size")
        shared = GatedMlp.read(settings, "shared_expert_intermediate_size", names=_SHARED)
        experts = SharedExperts.read(settings, "moe_intermediate_size", shared=shared)
        return cls._with_mlp(settings, experts)
