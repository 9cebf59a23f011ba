"""Mistral and Ministral, which are Llama with sliding windows, and Mixtral, which has experts."""

from typing import Self

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.experts import EXPERTS, Experts, stack_experts
from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import ATTENTION, Attention, GatedMlp
from bitfold.models.families.transformer_decoder import count_layers, read_window, read_windows
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}


class Mistral(Llama):
    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS | {"sliding_window": 4096})
        windows = read_windows(settings, [True] * count_layers(settings))
        attention = Attention.read(settings, biased=()).in_windows(windows)
        return cls.from_parts(settings, attention, GatedMlp.read(settings))

    @classmethod
    def tokenizer_class(cls, named: str) -> str:
        return ""  # transformers takes its tokenizer.json as it is.


class Mixtral(Mistral):
    sublayers = ATTENTION, EXPERTS

    @classmethod
    def read(cls, settings: Settings) -> Self:
        own = {"num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        settings = settings.with_defaults(_DEFAULTS | own)
        attention = Attention.read(settings, biased=(), window=read_window(settings))
        return cls.from_parts(settings, attention, Experts.read(settings))

    def arrange(self, tensors: Params) -> Params:
        renamed = {name.replace(".block_sparse_moe.", ".mlp."): w for name, w in tensors.items()}
        return stack_experts(renamed, ("w1", "w3", "w2"))
