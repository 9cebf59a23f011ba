"""Qwen2 and Qwen3: Llama with biases, or with norms on queries and keys."""

from typing import ClassVar

from bitfold.models.families.llama import Llama
from bitfold.models.families.llama_base import ATTENTION, read_biases, read_windows
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


class _Qwen(Llama):
    gguf_rope_kinds = "default", "linear"
    gguf_interleaves_heads = False

    @staticmethod
    def _read_windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
        slides = settings.get("use_sliding_window", bool, False)
        if not settings.has("sliding_window") or not slides:
            return (None,) * layers
        first = settings.get("max_window_layers", int, 28)
        return read_windows(settings, [index >= first for index in range(layers)])


class Qwen2(_Qwen):
    defaults = _DEFAULTS
    gguf_architecture = "qwen2"

    @staticmethod
    def _read_biases(settings: Settings) -> tuple[str, ...]:
        return ATTENTION.inputs

    def gguf_obstacle(self) -> str | None:
        if self.heads * self.head_size != self.hidden_size:
            return "a head_dim of its own: llama.cpp derives it from the hidden size"
        return super().gguf_obstacle()


class Qwen3(_Qwen):
    defaults: ClassVar = _DEFAULTS | {"head_dim": 128}
    normalizes_heads = True
    gguf_architecture = "qwen3"

    @staticmethod
    def _read_biases(settings: Settings) -> tuple[str, ...]:
        return read_biases(settings, "attention_bias", ATTENTION)

    def gguf_obstacle(self) -> str | None:
        if self.biased:
            return "attention_bias: llama.cpp has no output bias for it"
        return super().gguf_obstacle()
