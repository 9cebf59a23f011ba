"""Qwen2 and Qwen3: Llama with biases, or with norms on queries and keys, and maybe experts."""

from typing import Self

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.experts import EXPERTS, Experts, stack_experts
from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import ATTENTION, Attention, GatedMlp, RmsNorm
from bitfold.models.families.transformer_decoder import count_layers, read_window, read_windows
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


class Qwen2(Llama):
    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        attention = Attention.read(settings, biased=ATTENTION.inputs)
        return cls.from_parts(settings, _in_windows(settings, attention), GatedMlp.read(settings))


class Qwen3(Llama):
    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS | {"head_dim": 128})
        attention = Attention.read(settings, head_norm=RmsNorm.read(settings))
        return cls.from_parts(settings, _in_windows(settings, attention), GatedMlp.read(settings))


class Qwen3Moe(Llama):
    sublayers = ATTENTION, EXPERTS

    @classmethod
    def read(cls, settings: Settings) -> Self:
        own = {"num_experts_per_tok": 8, "num_key_value_heads": 4}
        settings = settings.with_defaults(_DEFAULTS | own)
        window = read_window(settings) if _slides(settings) else None
        attention = Attention.read(settings, head_norm=RmsNorm.read(settings), window=window)
        normalized = settings.get("norm_topk_prob", bool, False)
        experts = Experts.read(settings, "moe_intermediate_size", normalized=normalized)
        dense, listed = GatedMlp.read(settings), settings.get("mlp_only_layers", list, [])
        step, layers = settings.size("decoder_sparse_step", 1), range(count_layers(settings))
        mlp = [dense if index in listed or (index + 1) % step else experts for index in layers]
        return cls.from_parts(settings, attention, mlp)

    def arrange(self, tensors: Params) -> Params:
        return stack_experts(tensors)


def _slides(settings: Settings) -> bool:
    is_on = settings.get("use_sliding_window", bool, False)
    return settings.has("sliding_window") and is_on


def _in_windows(settings: Settings, attention: Attention) -> Attention | list[Attention]:
    if not _slides(settings):
        return attention
    first, layers = settings.get("max_window_layers", int, 28), range(count_layers(settings))
    return attention.in_windows(read_windows(settings, [index >= first for index in layers]))
