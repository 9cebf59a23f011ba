"""Qwen2 and Qwen3: Llama with biases, or with norms on queries and keys."""

from typing import Any, ClassVar

from bitfold.models.families.llama import Llama
from bitfold.models.families.llama_like import ATTENTION, read_windows
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


class Qwen2(Llama):
    defaults = _DEFAULTS

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        fields = super()._read_fields(settings) | {"biased": ATTENTION.inputs}
        return _with_windows(settings, fields)


class Qwen3(Llama):
    defaults: ClassVar = _DEFAULTS | {"head_dim": 128}
    bias_keys: ClassVar = {"attention_bias": ATTENTION}
    normalizes_heads = True

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        return _with_windows(settings, super()._read_fields(settings))


def _with_windows(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    slides = settings.get("use_sliding_window", bool, False)
    if not settings.has("sliding_window") or not slides:
        return fields
    first = settings.get("max_window_layers", int, 28)
    usually_slides = [index >= first for index in range(fields["layers"])]
    return fields | {"windows": read_windows(settings, usually_slides)}
