"""Llama's network, for the families that vary it: RMSNorm, RoPE, grouped queries, a gated MLP."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes, linear, rms_norm
from bitfold.models.families.kv_cache import HeadNorms, KvCache
from bitfold.models.families.protocol import Positions, Sublayer
from bitfold.models.families.rope import Rope, Rotation
from bitfold.models.families.transformer_decoder import TransformerDecoder
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

ATTENTION = Sublayer(tuple(f"self_attn.{name}_proj" for name in "qkv"), "self_attn.o_proj")
MLP = Sublayer(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
SINKS = "self_attn.sinks"  # Attention applies them in a family that has them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaLike(TransformerDecoder):
    rope: Rope
    biased: tuple[str, ...] = ()  # The projections that have a bias.
    block_norms: ClassVar[tuple[str, ...]] = ("input_layernorm", "post_attention_layernorm")
    normalizes_heads: ClassVar[bool] = False  # Queries and keys have a norm before RoPE.
    norms_add_one: ClassVar[bool] = False  # The checkpoint holds each norm's weight less 1.
    keeps_tokenizer_file: ClassVar[bool] = False  # transformers takes its tokenizer.json as it is.
    float_endings: ClassVar[tuple[str, ...]] = ()  # Of the names of its `float_matrices`.
    sublayers: ClassVar[tuple[Sublayer, ...]] = ATTENTION, MLP
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}  # transformers' own.
    # The keys of config.json that give all of a sublayer's projections a bias.
    bias_keys: ClassVar[dict[str, Sublayer]] = {"attention_bias": ATTENTION}
    rope_may_be_partial: ClassVar[bool] = False
    harmless_in_rope: ClassVar[str] = ""

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls(**cls._read_fields(settings.with_defaults(cls.defaults)))

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = cls._read_sizes(settings)
        layers, head_size = fields["layers"], fields["head_size"]
        return fields | {
            "activation": settings.choice("hidden_act", ACTIVATIONS, "silu"),
            "tied": settings.get("tie_word_embeddings", bool, False),
            "windows": (None,) * layers,
            "rope": Rope.read(settings, head_size, cls.rope_may_be_partial, cls.harmless_in_rope),
            "attention_scales": (head_size**-0.5,) * layers,
        }

    @classmethod
    def _read_sizes(cls, settings: Settings) -> dict[str, Any]:
        """Returns the fields that all these families read alike."""
        hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        kv_heads = settings.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise InputError(
                f"{CONFIG} has num_key_value_heads = {kv_heads}, "
                f"which must divide num_attention_heads = {heads}."
            )
        biased = (each for key, each in cls.bias_keys.items() if settings.get(key, bool, False))
        return {
            "hidden_size": hidden,
            "heads": heads,
            "kv_heads": kv_heads,
            "head_size": settings.size("head_dim", hidden // heads),
            "layers": settings.layer_count("num_hidden_layers"),
            "vocabulary": settings.size("vocab_size"),
            "context": settings.size("max_position_embeddings"),
            "intermediate_size": settings.size("intermediate_size"),
            "epsilon": settings.number("rms_norm_eps", 1e-6),
            "biased": tuple(name for each in biased for name in (*each.inputs, each.output)),
        }

    def __post_init__(self) -> None:
        if self.rope.context and self.rope.growth:
            stretched = int(self.rope.context * self.rope.growth)
            object.__setattr__(self, "context", max(self.context, stretched))

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return tuple(name for name in self.shapes() if name.endswith(self.float_endings))

    @property
    def rereads_after(self) -> tuple[int, ...]:
        ropes = (each for each in vars(self).values() if isinstance(each, Rope))
        return tuple(rope.context for rope in ropes if rope.context and rope.long_divisors)

    @classmethod
    def tokenizer_class(cls, named: str) -> str:
        return "" if cls.keeps_tokenizer_file else named

    def body_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for index in range(self.layers):
            block: Shapes = {f"{name}.weight": (self.hidden_size,) for name in self.block_norms}
            block |= self._attention_shapes(index) | self._mlp_shapes(index)
            shapes |= {f"{self.layers_name}.{index}.{name}": block[name] for name in block}
        return shapes | {"norm.weight": (self.hidden_size,)}

    def block(
        self, index: int, params: Params, x: jax.Array, state: Any, positions: Positions
    ) -> tuple[jax.Array, Any]:
        h = self._norm(params, "input_layernorm", x)
        mixed, state = self._attention(index, params, h, state, positions)
        x += self._to_residual(linear(params, ATTENTION.output, mixed))
        h = self._norm(params, "post_attention_layernorm", x)
        return x + self._to_residual(self._feed_forward(params, h)), state

    def precompute(self, index: int, positions: Positions) -> Rotation | None:
        return self.rope.rotation(positions)

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return self._norm(params, self.prefix + "norm", x)

    def _norm(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        if self.norms_add_one:
            params = {f"{name}.weight": 1 + params[f"{name}.weight"]}
        return rms_norm(params, name, x, self.epsilon)

    def _to_residual(self, y: jax.Array) -> jax.Array:
        return y

    def _linear_shapes(self, matrices: Shapes) -> Shapes:
        shapes: Shapes = {}
        for name, shape in matrices.items():
            shapes[f"{name}.weight"] = shape
            if name in self.biased:
                shapes[f"{name}.bias"] = shape[1:]
        return shapes

    def _attention_shapes(self, index: int) -> Shapes:
        hidden, queries = self.hidden_size, self.heads * self.head_size
        shapes = self._linear_shapes(self._qkv_shapes() | {ATTENTION.output: (queries, hidden)})
        norms = "qk" if self.normalizes_heads else ""
        return shapes | {f"self_attn.{name}_norm.weight": (self.head_size,) for name in norms}

    def _qkv_shapes(self) -> Shapes:
        heads = zip(ATTENTION.inputs, (self.heads, self.kv_heads, self.kv_heads), strict=True)
        return {name: (self.hidden_size, count * self.head_size) for name, count in heads}

    def _mlp_shapes(self, index: int) -> Shapes:
        return self._linear_shapes(
            gated_mlp_shapes("mlp", self.hidden_size, self.intermediate_size)
        )

    def _qkv(self, params: Params, h: jax.Array) -> Sequence[jax.Array]:
        """Returns queries, keys, values, and any gates for the results, all `[B, T, features]`."""
        return [linear(params, name, h) for name in ATTENTION.inputs]

    def _attention(
        self, index: int, params: Params, h: jax.Array, cache: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        """Takes normalized states, and stops before the output projection. So does `_mlp`."""
        q, k, v, *gates = self._qkv(params, h)
        q, k, v = (y.reshape(*y.shape[:2], -1, self.head_size) for y in (q, k, v))
        norms = None
        if self.normalizes_heads:
            weights = (params[f"self_attn.{name}_norm.weight"] for name in "qk")
            norms = HeadNorms(*(1 + w if self.norms_add_one else w for w in weights), self.epsilon)
        y, cache = self._attend(index, [q, k, v], cache, positions, params.get(SINKS), norms)
        return y * jax.nn.sigmoid(gates[0]) if gates else y, cache

    def _mlp(self, params: Params, h: jax.Array, name: str = "mlp") -> jax.Array:
        gate, up = (linear(params, f"{name}.{part}_proj", h) for part in ("gate", "up"))
        return ACTIVATIONS[self.activation](gate) * up

    def _gating(self, y: jax.Array) -> jax.Array:
        """Is `_mlp`'s last step, for the outputs of a joined gate and up projection."""
        gate, up = jnp.split(y, 2, axis=-1)
        return ACTIVATIONS[self.activation](gate) * up

    def _feed_forward(self, params: Params, h: jax.Array) -> jax.Array:
        return linear(params, MLP.output, self._mlp(params, h))


def gated_mlp_shapes(name: str, hidden: int, inner: int) -> Shapes:
    inputs: Shapes = {f"{name}.{part}_proj": (hidden, inner) for part in ("gate", "up")}
    return inputs | {f"{name}.down_proj": (inner, hidden)}


def read_window(settings: Settings) -> int | None:
    return settings.size("sliding_window") if settings.has("sliding_window") else None


def read_windows(settings: Settings, usually_slides: Sequence[bool]) -> tuple[int | None, ...]:
    """Returns each layer's window, by `layer_types` or else by `usually_slides`."""
    layers = len(usually_slides)
    if (window := read_window(settings)) is None:
        return (None,) * layers
    by_type = {"full_attention": None, "sliding_attention": window}
    usual = ["sliding_attention" if slides else "full_attention" for slides in usually_slides]
    return tuple(by_type[each] for each in settings.choices("layer_types", list(by_type), usual))


def all_but_every(period: int, layers: int) -> tuple[bool, ...]:
    """Marks all layers but the last of each `period`."""
    return tuple((index + 1) % period > 0 for index in range(layers))
