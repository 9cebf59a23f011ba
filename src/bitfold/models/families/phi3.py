"""Phi-3 (Abdin et al., 2024) and Phi-4: Llama with each sublayer's input projections joined."""

import dataclasses
from typing import Self

from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import ATTENTION, MLP, Attention, GatedMlp, read_head_size
from bitfold.models.families.protocol import Sublayer
from bitfold.models.families.rope import Rope
from bitfold.models.families.transformer_decoder import read_window
from bitfold.models.metadata.settings import Settings

_ATTENTION = Sublayer(("self_attn.qkv_proj",), ATTENTION.output)
_MLP = Sublayer(("mlp.gate_up_proj",), MLP.output)
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


class Phi3(Llama):
    sublayers = _ATTENTION, _MLP

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = _with_current_names(settings.with_defaults(_DEFAULTS))
        settings.require("lm_head_bias", False)
        settings.ignore("auto_map full_attn_mod interpolate_factor")
        rope = Rope.read(settings, read_head_size(settings), may_be_partial=True)
        window = read_window(settings)
        attention = Attention.read(settings, names=_ATTENTION, biased=(), rope=rope, window=window)
        return cls.from_parts(settings, attention, GatedMlp.read(settings, names=_MLP))

    @classmethod
    def tokenizer_class(cls, named: str) -> str:
        return ""  # transformers takes its tokenizer.json as it is.


def _with_current_names(settings: Settings) -> Settings:
    """The first checkpoints call LongRoPE "su" or "yarn"."""
    scaling = settings.get("rope_scaling", dict, {})
    if scaling.get("rope_type", scaling.get("type")) not in ("su", "yarn"):
        return settings
    renamed = {"rope_scaling": scaling | {"rope_type": "longrope"}}
    return dataclasses.replace(settings, values=settings.values | renamed)
