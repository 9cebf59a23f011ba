"""SmolLM3 (Hugging Face, 2025): Llama with some layers that have no RoPE."""

import dataclasses
from collections.abc import Hashable
from typing import Any, ClassVar

from bitfold.errors import InputError
from bitfold.models.families.llama import Llama
from bitfold.models.families.llama_like import all_but_every, read_windows
from bitfold.models.families.protocol import Positions
from bitfold.models.families.rope import Rotation
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

NO_ROPE_PERIOD = 4  # By default, and always in llama.cpp, every fourth layer has no RoPE.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolLM3(Llama):
    has_rope: tuple[bool, ...]  # For each layer.
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = super()._read_fields(settings)
        period = settings.size("no_rope_layer_interval", NO_ROPE_PERIOD)
        usual = all_but_every(period, fields["layers"])
        # Despite its name, the list has a 1 where a layer has RoPE.
        has_rope = tuple(map(bool, settings.get("no_rope_layers", list, list(usual))))
        if len(has_rope) != len(usual):
            raise InputError(f"{CONFIG} needs {len(usual)} no_rope_layers. Correct it.")
        slides = settings.get("use_sliding_window", bool, False)
        windows = read_windows(settings, [slides and not own for own in has_rope])
        return fields | {"has_rope": has_rope, "windows": windows}

    def layer_kind(self, index: int) -> Hashable:
        return super().layer_kind(index), self.has_rope[index]

    def precompute(self, index: int, positions: Positions) -> Rotation | None:
        return super().precompute(index, positions) if self.has_rope[index] else None
