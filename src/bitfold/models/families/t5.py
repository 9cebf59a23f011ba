"""T5 (Raffel et al., 2020), and its gated version 1.1, which Flan-T5 is too."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    embed,
    relative_bias,
)
from bitfold.models.families.parts import Attention, GatedMlp, RmsNorm, UngatedMlp
from bitfold.models.families.protocol import Sublayer
from bitfold.models.families.transformer_decoder import read_tied
from bitfold.models.families.transformer_encoder_decoder import (
    SourceAttention,
    TransformerEncoderDecoder,
)
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_SELF, _CROSS = (
    Sublayer(tuple(f"{module}.{name}" for name in "qkv"), f"{module}.o")
    for module in ("layer.0.SelfAttention", "layer.1.EncDecAttention")
)
_BIASES = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"  # All layers use them.
_SIDES = "encoder", "decoder"
# Relative positions set no limit. This is what Flan-T5 was trained on.
_SOURCE_CONTEXT = 2048


def _mlp_names(index: int, is_gated: bool) -> Sublayer:
    module, inputs = f"layer.{index}.DenseReluDense", ("wi_0", "wi_1") if is_gated else ("wi",)
    return Sublayer(tuple(f"{module}.{name}" for name in inputs), f"{module}.wo")


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5(TransformerEncoderDecoder):
    """Each head adds a learned bias to its scores, by the bucket of the distance to the key.

    The residual stream and the MLPs overflow float16. Keys and values, which follow a norm, do not.
    """

    buckets: int
    reach: int  # All greater distances share the last bucket.
    scales_output: bool
    base_prefix, layers_name, embedding_name = "", "decoder.block", "shared.weight"
    _default_tokenizer = "T5Tokenizer"
    sublayers = _SELF, _CROSS, _mlp_names(2, True), _mlp_names(1, True)
    block_norms = tuple(f"layer.{index}.layer_norm" for index in range(3))
    encoder_norms, is_pre_norm, fits_float16 = block_norms[:2], True, False

    @classmethod
    def read(cls, settings: Settings) -> Self:
        kinds = [*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS)]
        kind = settings.choice("feed_forward_proj", kinds, "relu")
        usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        activation = settings.choice("dense_act_fn", ACTIVATIONS, usual)
        is_gated = settings.get("is_gated_act", bool, kind.startswith("gated-"))
        heads, layers = settings.size("num_heads", 8), settings.layer_count("num_layers")
        has_own_count = settings.has("num_decoder_layers")
        decoder_layers = settings.layer_count("num_decoder_layers") if has_own_count else layers
        context = settings.size("n_positions", 512)
        buckets = settings.size("relative_attention_num_buckets", 32)
        reach = settings.size("relative_attention_max_distance", 128)
        if not 4 <= buckets < 2 * reach <= 2**16:
            raise InputError(
                f"{CONFIG} has {buckets} buckets for distances up to {reach}. Correct it."
            )
        sizes: dict[str, Any] = {"heads": heads, "kv_heads": heads, "scale": 1.0, "rope": None}
        sizes["head_size"] = settings.size("d_kv", 64)

        def mlp(index: int) -> GatedMlp:
            return (GatedMlp if is_gated else UngatedMlp)(
                size=settings.size("d_ff"), activation=activation, names=_mlp_names(index, is_gated)
            )

        return cls(
            layers=decoder_layers,
            hidden_size=settings.size("d_model"),
            vocabulary=settings.size("vocab_size"),
            context=context,
            source_context=max(context, _SOURCE_CONTEXT),
            tied=True,  # As in transformers, unless the checkpoint has a head of its own.
            scales_output=settings.get("scale_decoder_outputs", bool, read_tied(settings, True)),
            norm=RmsNorm(settings.number("layer_norm_epsilon", 1e-6)),
            attention=(Attention(**sizes, names=_SELF, is_relative=True),) * decoder_layers,
            cross_attention=SourceAttention(**sizes, names=_CROSS),
            mlp=(mlp(2),) * decoder_layers,
            encoder_layers=layers,
            encoder_attention=SourceAttention(**sizes, names=_SELF),
            encoder_mlp=mlp(1),
            buckets=buckets,
            reach=reach,
        )

    def body_shapes(self) -> Shapes:
        return {
            **dict.fromkeys(self.float_matrices, (self.cross_attention.heads, self.buckets)),
            **self.stack_shapes(),
            **self.norm.shapes(self.hidden_size, *(f"{side}.final_layer_norm" for side in _SIDES)),
        }

    def arrange(self, tensors: Params) -> Params:
        unused = "EncDecAttention.relative_attention_bias.weight"
        return {n: w for n, w in self.with_one_table(tensors).items() if not n.endswith(unused)}

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return tuple(map(_BIASES.format, _SIDES))

    def encode(self, params: Params, source: jax.Array, mask: jax.Array | None) -> jax.Array:
        table, length = self._biases(params, "encoder"), source.shape[1]
        bias = relative_bias(table, jnp.arange(length, dtype=jnp.int32), length, axis=1)
        x = self.encoder_stack(params, embed(params[self.embedding], source), mask, bias[None])
        return self.norm(params, "encoder.final_layer_norm", x)

    def layer_inputs(self, params: Params, ids: jax.Array, x: Any) -> list[Any]:
        return [self._biases(params, "decoder")] * self.layers

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        x = self.norm(params, "decoder.final_layer_norm", x)
        return x * self.hidden_size**-0.5 if self.scales_output else x

    def _biases(self, params: Params, side: str) -> jax.Array:
        """Returns a table for `relative_bias`. An encoder splits its buckets by direction."""
        ahead = np.arange(-self.reach, self.reach + 1)
        if side == "encoder":
            count = self.buckets // 2
            buckets = _buckets(abs(ahead), count, self.reach) + count * (ahead > 0)
        else:
            buckets = _buckets(np.maximum(-ahead, 0), self.buckets, self.reach)
        return params[_BIASES.format(side)].astype(jnp.float32)[:, buckets]


def _buckets(distances: np.ndarray, count: int, reach: int) -> np.ndarray:
    """Half of the buckets hold one distance each, and the others grow geometrically."""
    exact = count // 2
    # In float32, as in training, since some distances lie right on a boundary.
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    far = exact + (np.log(ratios) / math.log(reach / exact) * (count - exact)).astype(np.int32)
    return np.where(distances < exact, distances, np.minimum(far, count - 1)).astype(np.int32)
