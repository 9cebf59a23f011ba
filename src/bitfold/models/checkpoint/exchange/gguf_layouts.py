"""Where a language model's tensors lie in GGUF: llama.cpp's names, and what each family adds."""

import dataclasses
import re
from typing import Any

import gguf
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.arrays import array_specs
from bitfold.formats.layout import BLOCK
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import from_stored, to_stored
from bitfold.models.families.capabilities import GgufLayout, SupportsGguf
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_OF_EXPERTS = {
    ROUTER: ("ffn_gate_inp.weight",),
    GATE_UP: ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    DOWN: ("ffn_down_exps.weight",),
}
_ARCHITECTURES = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}


def body_layouts(config: SupportsGguf) -> dict[str, GgufLayout]:
    """Returns the layout of each tensor of `config.body_shapes`, with its full names."""
    first_layer = gguf.get_tensor_name_map(_ARCHITECTURES[config.gguf_architecture], 1)

    def usual_name(own: str) -> str:
        found = first_layer.get_name(config.base_prefix + own, try_suffixes=(".weight", ".bias"))
        if found is None:
            raise InputError(f"The gguf package has no name for {own}. Try a newer one.")
        return found.removeprefix("blk.0.")

    layouts = {}
    for source, shape in config.body_shapes().items():
        layer = re.match(rf"{config.layers_name}\.(\d+)\.", source)
        name = source[layer.end() :] if layer else source
        layout = config.gguf_layout(name, shape)
        names = layout.names or _OF_EXPERTS.get(name)
        names = names or (usual_name(f"{config.layers_name}.0.{name}" if layer else name),)
        start = f"blk.{layer[1]}." if layer else ""
        layouts[source] = dataclasses.replace(layout, names=tuple(start + own for own in names))
    return layouts


def can_reorder_inputs(w: Any, parts: int) -> bool:
    """Whether no scale of a matrix spans two of so many equal parts of its inputs."""
    if not isinstance(w, QArray):
        return True
    specs = array_specs(w.format, w.depth).values()
    lengths = [spec.length for spec in specs if spec.runs_along_depth]
    return not w.depth % (parts * BLOCK) and not any(length % parts for length in lengths)


def reorder_inputs(w: Any, order: np.ndarray) -> Any:
    """Cuts a matrix's inputs into `len(order)` equal parts, and takes them in that order."""

    def reorder(rows: np.ndarray) -> np.ndarray:
        parts = rows.reshape(*rows.shape[:-1], len(order), -1)
        return np.take(parts, order, axis=-2).reshape(rows.shape)

    if not isinstance(w, QArray):
        return reorder(np.asarray(w).mT).mT
    (arrays, description), specs = to_stored(w), array_specs(w.format, w.depth)
    moved = {name: reorder(x) for name, x in arrays.items() if specs[name].runs_along_depth}
    return from_stored(arrays | moved, description)
