"""Where a language model's tensors lie in GGUF: llama.cpp's names, orders and forms."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.arrays import array_specs
from bitfold.formats.layout import BLOCK
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import from_stored, to_stored
from bitfold.models.checkpoint.exchange.gguf_architectures import architecture_of, attention_of
from bitfold.models.families.experts import BIAS, DOWN, GATE_UP, ROUTER, ROUTER_BIAS
from bitfold.models.families.gpt_oss import GptOss
from bitfold.models.families.parts import ATTENTION, SINKS
from bitfold.models.families.qwen3_5 import DELTA, SHARED_GATE, DeltaNet, Qwen35
from bitfold.models.families.transformer_decoder import TransformerDecoder

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_NAMES = {  # Those that the gguf package does not translate.
    ROUTER: "ffn_gate_inp.weight",
    ROUTER_BIAS: "ffn_gate_inp.bias",
    GATE_UP: "ffn_gate_exps.weight ffn_up_exps.weight",
    GATE_UP + BIAS: "ffn_gate_exps.bias ffn_up_exps.bias",
    DOWN: "ffn_down_exps.weight",
    DOWN + BIAS: "ffn_down_exps.bias",
    SINKS: "attn_sinks.weight",
    DELTA + "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_ARCHITECTURES = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}

Conversion = Callable[[np.ndarray], np.ndarray]


class Layout(NamedTuple):
    """How a tensor lies in GGUF. By default it has a row for each output.

    Attributes:
      names: Those of its tensors in the file, which share its outputs equally, in turn.
      outputs: Which of its outputs each one in the file is.
      inputs: The same for the equal parts of its inputs, such as heads.
      conversions: For a small tensor that the file holds in another form, in float32. The first
        makes each of the file's arrays, in the file's shape, and the second undoes that.
    """

    names: tuple[str, ...] = ()
    outputs: np.ndarray | None = None
    inputs: np.ndarray | None = None
    conversions: tuple[Conversion, Conversion] | None = None


def body_layouts(config: TransformerDecoder) -> dict[str, Layout]:
    """Returns the layout of each tensor of `config.body_shapes`."""
    first_layer = gguf.get_tensor_name_map(_ARCHITECTURES[architecture_of(config).name], 1)

    def usual_name(own: str) -> str:
        found = first_layer.get_name(config.base_prefix + own, try_suffixes=(".weight", ".bias"))
        if found is None:
            raise InputError(f"The gguf package has no name for {own}. Try a newer one.")
        return found.removeprefix("blk.0.")

    layouts = {}
    for source, shape in config.body_shapes().items():
        layer = re.match(rf"{config.layers_name}\.(\d+)\.", source)
        name = source[layer.end() :] if layer else source
        first = f"{config.layers_name}.0.{name}" if layer else name
        start = f"blk.{layer[1]}." if layer else ""
        names = tuple(start + own for own in (_NAMES.get(name) or usual_name(first)).split())
        layouts[source] = _layout(config, name, shape[-1])._replace(names=names)
    return layouts


def _layout(config: TransformerDecoder, name: str, outputs: int) -> Layout:
    """Takes the name that a tensor has within its block."""
    if isinstance(config, Qwen35) and name.startswith(DELTA):
        return _delta_net_layouts(config.recurrent).get(name.removeprefix(DELTA), Layout())
    if name == f"{SHARED_GATE}.weight":
        return Layout(conversions=(np.ravel, lambda w: w[:, None]))
    if isinstance(config, GptOss):
        gates_first = np.arange(outputs).reshape(-1, 2).T.ravel() if GATE_UP in name else None
        untransposed = (np.asarray, np.asarray) if name.endswith(BIAS) else None
        return Layout(outputs=gates_first, conversions=untransposed)
    if config.norm.adds_one and name.endswith("norm.weight"):
        return Layout(conversions=(lambda w: w + 1, lambda w: w - 1))
    if architecture_of(config).interleaves_heads and name.startswith(ATTENTION.inputs[:2]):
        halves = np.arange(outputs).reshape(-1, 2, attention_of(config).head_size // 2)
        return Layout(outputs=halves.mT.ravel())
    return Layout()


def _delta_net_layouts(net: DeltaNet) -> dict[str, Layout]:
    """llama.cpp lists each key head's first value head, then each one's second, and so on."""
    heads = np.arange(net.value_heads).reshape(net.key_heads, -1).T.ravel()
    values = np.arange(net.value_heads * net.value_size).reshape(len(heads), -1)[heads].ravel()
    start = net.channels - len(values)
    channels = np.concatenate([np.arange(start), start + values])
    taps = (lambda w: w[channels, 0]), (lambda w: w[np.argsort(channels), None])
    return {
        "in_proj_qkv.weight": Layout(outputs=channels),
        "in_proj_z.weight": Layout(outputs=values),
        **dict.fromkeys(("in_proj_b.weight", "in_proj_a.weight", "dt_bias"), Layout(outputs=heads)),
        "conv1d.weight": Layout(conversions=taps),
        "A_log": Layout(outputs=heads, conversions=(lambda w: -np.exp(w), lambda w: np.log(-w))),
        "out_proj.weight": Layout(inputs=heads if 1 < net.key_heads < net.value_heads else None),
    }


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
