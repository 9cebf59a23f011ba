"""How llama.cpp names and orders a language model's tensors."""

import re

import gguf
import numpy as np

from bitfold.models.config import Config
from bitfold.models.network import family_of

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
TABLE, HEAD, DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


def body_names(config: Config) -> dict[str, str]:
    """Returns GGUF's name for each tensor but the vocabulary's, by its own without a prefix."""
    family = family_of(config)
    first_layer = gguf.get_tensor_name_map(ARCHITECTURES[config.family], 1)

    def translate(name: str) -> str:
        layer = re.search(r"\.\d+\.", name)
        own = name.replace(layer[0], ".0.") if layer else name
        found = str(first_layer.get_name(family.PREFIX + own, try_suffixes=(".weight", ".bias")))
        return found.replace(".0.", layer[0]) if layer else found

    return {name: translate(name) for name in family.shapes(config)}


def output_order(config: Config, name: str, outputs: int) -> np.ndarray | None:
    """For each output of the file's tensor `name`, ours that it is. None if they are in order."""
    is_llama = ARCHITECTURES[config.family] == gguf.MODEL_ARCH.LLAMA
    if not is_llama or name.split(".")[-2] not in ("attn_q", "attn_k"):
        return None
    # Its RoPE turns neighbours, where transformers pairs a head's two halves.
    return np.arange(outputs).reshape(-1, 2, config.head_size // 2).mT.ravel()
