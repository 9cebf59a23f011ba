"""SmolLM3 (Hugging Face, 2025): Llama with some layers that have no RoPE."""

import dataclasses
from typing import Self

from bitfold.errors import InputError
from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import MLP, Attention, GatedMlp, read_biased
from bitfold.models.families.transformer_decoder import all_but_every, count_layers, read_windows
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class SmolLM3(Llama):
    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        usual = all_but_every(settings.size("no_rope_layer_interval", 4), count_layers(settings))
        # Despite its name, the list has a 1 where a layer has RoPE.
        has_rope = settings.get("no_rope_layers", list, list(usual))
        if len(has_rope) != len(usual):
            raise InputError(f"{CONFIG} needs {len(usual)} no_rope_layers. Correct it.")
        slides = settings.get("use_sliding_window", bool, False)
        windows = read_windows(settings, [slides and not own for own in has_rope])
        parts = zip(Attention.read(settings).in_windows(windows), has_rope, strict=True)
        attention = [part if own else dataclasses.replace(part, rope=None) for part, own in parts]
        mlp = GatedMlp.read(settings, biased=read_biased(settings, "mlp_bias", MLP))
        return cls.from_parts(settings, attention, mlp)
