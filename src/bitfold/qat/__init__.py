"""Quantization-aware training: of unedited models, of layers written for it, and of LoRA."""

from bitfold.qat.lora import lora_factors, merge_lora, with_lora
from bitfold.qat.pruning import pruning_masks
from bitfold.qat.quantizers import LSQ, DuQ, StepRange, Uniform
from bitfold.qat.ranges import find_range
from bitfold.qat.schemes import Scheme, conv, dense
from bitfold.qat.size import constrain, penalize_size, size_penalty, sizes
from bitfold.qat.students import trainable
from bitfold.qat.surrogates import round

__all__ = [
    "LSQ",
    "DuQ",
    "Scheme",
    "StepRange",
    "Uniform",
    "constrain",
    "conv",
    "dense",
    "find_range",
    "lora_factors",
    "merge_lora",
    "penalize_size",
    "pruning_masks",
    "round",
    "size_penalty",
    "sizes",
    "trainable",
    "with_lora",
]
