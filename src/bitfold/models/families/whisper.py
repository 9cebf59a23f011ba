"""Whisper (Radford et al., 2022): two convolutions over a spectrogram, and pre-norm stacks."""

from typing import Self

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    embed,
    positions_of,
    scope,
    with_biases,
)
from bitfold.models.families.transformer_encoder_decoder import TransformerEncoderDecoder
from bitfold.models.metadata.settings import Settings

_POSITIONS = "encoder.embed_positions.weight", "decoder.embed_positions.weight"
_KERNELS = "encoder.conv1.weight", "encoder.conv2.weight"
# These concern training, word timings and an audio classifier. transformers scales no embedding.
_UNUSED = """
    apply_spec_augment classifier_proj_size mask_feature_length mask_feature_min_masks
    mask_feature_prob mask_time_length mask_time_min_masks mask_time_prob median_filter_width
    scale_embedding use_weighted_layer_sum
"""


class Whisper(TransformerEncoderDecoder):
    embedding_name, head_name = "decoder.embed_tokens.weight", "proj_out.weight"
    is_pre_norm, source_stride = True, 2

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.ignore(_UNUSED)
        return cls.from_bart_keys(
            settings,
            key_bias=False,
            context=settings.size("max_target_positions", 448),
            source_context=settings.size("max_source_positions", 1500),
            source_features=settings.size("num_mel_bins", 80),
        )

    def body_shapes(self) -> Shapes:
        hidden = self.hidden_size
        kernels = {"conv1": (3, self.source_features, hidden), "conv2": (3, hidden, hidden)}
        return {
            **with_biases({f"encoder.{name}": shape for name, shape in kernels.items()}),
            _POSITIONS[0]: (hidden, self.source_context),
            _POSITIONS[1]: (hidden, self.context),
            **self.stack_shapes(),
            **self.norm.shapes(hidden, "encoder.layer_norm", "decoder.layer_norm"),
        }

    def arrange(self, tensors: Params) -> Params:
        """PyTorch's kernels are `[outputs, inputs, taps]`."""
        return {name: w.T if name.endswith(_KERNELS) else w for name, w in tensors.items()}

    @property
    def embeddings(self) -> tuple[str, ...]:
        return self.embedding, *(self.prefix + name for name in _POSITIONS)

    def encode(self, params: Params, source: jax.Array, mask: jax.Array | None) -> jax.Array:
        own, x = scope(params, f"{self.prefix}encoder."), source
        for name, stride in ("conv1", 1), ("conv2", self.source_stride):
            kernel, layout = own[f"{name}.weight"].astype(jnp.float32), ("NWC", "WIO", "NWC")
            x = jax.lax.conv_general_dilated(x, kernel, [stride], [(1, 1)], None, None, layout)
            x = ACTIVATIONS["gelu"](x + own[f"{name}.bias"][None, None])
        x += embed(own["embed_positions.weight"], positions_of(x))
        return self.norm(own, "layer_norm", self.encoder_stack(params, x, None))

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        tokens = embed(params[self.embedding], ids)
        return tokens + embed(params[self.prefix + _POSITIONS[1]], positions)

    def final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return self.norm(params, f"{self.prefix}decoder.layer_norm", x)
