"""How llama.cpp names a language model's tensors."""

import re

import gguf

from bitfold.models.families.capabilities import SupportsGguf
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# llama.cpp keeps apart the two halves of the experts' first matrices.
EXPERT_GATES, EXPERT_VALUES = "ffn_gate_exps.weight", "ffn_up_exps.weight"
_OF_EXPERTS = {ROUTER: "ffn_gate_inp.weight", GATE_UP: EXPERT_GATES, DOWN: "ffn_down_exps.weight"}
_ARCHITECTURES = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}


def body_names(config: SupportsGguf) -> dict[str, str]:
    """Returns GGUF's name for each tensor of `config.body_shapes`."""
    first_layer = gguf.get_tensor_name_map(_ARCHITECTURES[config.gguf_architecture], 1)

    def translate(name: str) -> str:
        layer = re.search(r"\.\d+\.", name)
        if layer and name[layer.end() :] in _OF_EXPERTS:
            return f"blk{layer[0]}{_OF_EXPERTS[name[layer.end() :]]}"
        own = config.base_prefix + (name.replace(layer[0], ".0.") if layer else name)
        found = str(first_layer.get_name(own, try_suffixes=(".weight", ".bias")))
        return found.replace(".0.", layer[0]) if layer else found

    return {name: translate(name) for name in config.body_shapes()}
