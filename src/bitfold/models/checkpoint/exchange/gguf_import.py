"""Reads a GGUF file as the side files and tensors of a Hugging Face folder."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from bitfold.errors import InputError
from bitfold.formats.packing import pack
from bitfold.io.gguf.block_types import Stored
from bitfold.io.gguf.reading import read_gguf
from bitfold.io.joined import JoinedArray
from bitfold.models.checkpoint.exchange import gguf_headers, gguf_layouts
from bitfold.models.checkpoint.exchange.gguf_architectures import ARCHITECTURES
from bitfold.models.checkpoint.exchange.gguf_layouts import EMBEDDING, HEAD, Layout
from bitfold.models.checkpoint.exchange.gguf_vocabulary import read_vocabulary
from bitfold.models.checkpoint.exchange.imported import Imported
from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.experts import EXPERTS
from bitfold.models.families.gemma4 import Gemma4
from bitfold.models.families.registry import parse_config
from bitfold.models.families.transformer_decoder import TransformerDecoder
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

_HEADER = "The header"
# Outside the architecture's own keys: descriptions, and parts of a tokenizer that go unused.
_HARMLESS = """
    general.* quantize.* split.* tokenizer.chat_template* tokenizer.huggingface.json
    tokenizer.ggml.*_token_id tokenizer.ggml.clean_spaces tokenizer.ggml.merges tokenizer.ggml.pre
    tokenizer.ggml.scores tokenizer.ggml.token_type_count *.convert_* *.quantize_* *.quantized_*
"""
_NEUTRAL = {
    f"tokenizer.ggml.{key}": False
    for key in ("add_sep_token", "add_space_prefix", "remove_extra_whitespaces")
}
# With these values, an architecture's keys ask for what bitfold does anyway.
_NEUTRAL_IN_ARCHITECTURE = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
}
# llama.cpp's converter may join the outputs of these.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class GgufModel:
    """Parses the header at once, and leaves the tensors until they are asked for."""

    def __init__(self, path: Path, read_bytes: Callable[[Path], np.ndarray]) -> None:
        metadata, self._stored = read_gguf(read_bytes(path))
        settings = Settings(metadata, _HEADER)
        for part in _later_parts(path, settings):
            self._stored = _with_part(self._stored, part, read_bytes)
        vocabulary_files, special_ids = read_vocabulary(settings)
        values = _config(settings, self._stored) | special_ids
        architecture = settings.get("general.architecture", str)
        self._blocks = settings.get(f"{architecture}.block_count", int)
        if settings.has("prism.hadamard.version"):
            raise InputError("Its weights are rotated (prism.hadamard), which is not supported.")
        settings.warn_of_unknown(f"{architecture}.* {_HARMLESS}", **_NEUTRAL)
        self._config = cast(TransformerDecoder, parse_config(Settings(values)))
        self.side_files = vocabulary_files | {files.CONFIG: json.dumps(values, indent=2).encode()}
        self.is_packed = not all(tensor.is_float for tensor in self._stored.values())

    def tensors(self, imported: Imported) -> Params:
        """Returns the tensors by the folder's names, and laid out as the model uses them."""
        config, prefix = self._config, self._config.base_prefix
        shapes = config.body_shapes()
        _check_sizes(shapes, self._stored)
        layouts = gguf_layouts.body_layouts(config)
        outputs = {
            name: shapes[source][-1] // len(layout.names)
            for source, layout in layouts.items()
            for name in layout.names
        }
        stored, tensors = _taken_apart(self._stored, outputs), {}
        for source, layout in layouts.items():
            if parts := [stored.pop(name) for name in layout.names if name in stored]:
                tensors[prefix + source] = _read(layout, parts, shapes[source], imported)
        tables = {EMBEDDING: prefix + config.embedding_name, HEAD: config.head_name}
        for name, tensor in stored.items():
            if name in tables:
                tensors[tables[name]] = _decode(name, tensor, imported)
            elif not _is_unused(config, name, self._blocks):
                raise InputError(f"It has a tensor {name}, for which {config.family} has no place.")
        return tensors


def _is_unused(config: TransformerDecoder, name: str, blocks: int) -> bool:
    """Whether a file with so many `blocks` may have this tensor beside the weights."""
    if not (match := re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)):
        return name in gguf_headers.rope_tensors(config)
    if (index := int(match[1])) >= config.layers:  # Such blocks predict further tokens.
        return index < blocks
    makes_keys = match[2] in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    return makes_keys and isinstance(config, Gemma4) and config.attention[index].borrows


def _later_parts(first: Path, settings: Settings) -> Iterator[Path]:
    """Yields the other files of a model, as llama-gguf-split names them."""
    if (count := settings.get("split.count", int, 1)) <= 1:
        return
    stem = first.name.removesuffix(ending := f"-00001-of-{count:05}.gguf")
    if settings.get("split.no", int, 0) or stem == first.name:
        raise InputError(
            f"It is one of {count} parts. Give the first, whose name ends in {ending}."
        )
    yield from (first.with_name(f"{stem}-{n:05}-of-{count:05}.gguf") for n in range(2, count + 1))


def _with_part(
    tensors: dict[str, Stored], part: Path, read_bytes: Callable[[Path], np.ndarray]
) -> dict[str, Stored]:
    if not part.is_file():
        raise FileNotFoundError(f"{part} is missing. Put all parts of the model in one folder.")
    try:
        _, own = read_gguf(read_bytes(part))
    except ValueError as error:
        raise InputError(f"Its part {part.name} cannot be read. {error}") from None
    if repeated := own.keys() & tensors.keys():
        raise InputError(f"Its part {part.name} repeats {min(repeated)}. Download it again.")
    return tensors | own


def _check_sizes(shapes: Shapes, tensors: Mapping[str, Stored]) -> None:
    """Layouts take memory in proportion to the sizes that the header claims."""
    total = sum(math.prod(tensor.shape) for tensor in tensors.values())
    for name, shape in shapes.items():
        if math.prod(shape) > total:
            raise InputError(f"By its header, {name} has shape {shape}: more than the file holds.")


def _taken_apart(tensors: Mapping[str, Stored], outputs: Mapping[str, int]) -> dict[str, Stored]:
    """Cuts joined tensors into those that the model has, which have so many `outputs`."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        kind = name.split(".")[-2] if "." in name else ""
        parts = [name.replace(kind, part) for part in _JOINED.get(kind, ())]
        if parts and all(part in outputs and part not in tensors for part in parts):
            axis, sizes = max(tensor.rows.ndim - 2, 0), [outputs[part] for part in parts]
            # A vector's one axis counts bytes.
            ends = np.cumsum(sizes[:-1]) * tensor.rows.shape[axis] // tensor.shape[axis]
            for part, rows in zip(parts, np.split(result.pop(name).rows, ends, axis), strict=True):
                result[part] = dataclasses.replace(tensor, rows=rows)
    return result


def _read(layout: Layout, parts: list[Stored], shape: tuple[int, ...], imported: Imported) -> Any:
    """Returns the tensor of this `shape` that lies in `parts`."""
    name, count = " with ".join(layout.names), len(layout.names)
    if len(parts) != count or len({part.shape for part in parts}) > 1:
        raise InputError(f"It needs {name}, all of one shape.")
    if layout.conversions:
        expected = layout.conversions[0](np.zeros((*shape[:-1], shape[-1] // count))).shape
    else:
        expected = (*shape[:-2], shape[-1] // count, *shape[-2:-1])
    if [n for n in parts[0].shape if n != 1] != [n for n in expected if n != 1]:
        raise InputError(
            f"Its {name} has shape {parts[0].shape}, where the header calls for {expected}."
        )
    order = None if layout.outputs is None else np.argsort(layout.outputs)
    w: Any
    if layout.conversions or len(shape) == 1:
        restore = layout.conversions[1] if layout.conversions else np.asarray
        with imported.reading(name), np.errstate(all="ignore"):  # Loading refuses NaN.
            w = np.concatenate([restore(_floats(part).reshape(expected)) for part in parts], -1)
        w = w if order is None else w[..., order]
    else:
        w = _matrices(name, parts, order, imported)
    if layout.inputs is None:
        return w
    if gguf_layouts.can_reorder_inputs(w, len(layout.inputs)):
        return gguf_layouts.reorder_inputs(w, np.argsort(layout.inputs))
    imported.note(f"converted from {parts[0].kind.name} to int8 to reorder the inputs")
    return pack(gguf_layouts.reorder_inputs(w.dequantize(), np.argsort(layout.inputs)), "int8", -2)


def _floats(stored: Stored) -> np.ndarray:
    """Returns a small tensor's values in the file's order."""
    flat = dataclasses.replace(stored, rows=stored.rows.ravel())
    return np.asarray(flat.decode(), np.float32)


def _matrices(name: str, parts: list[Stored], order: np.ndarray | None, imported: Imported) -> Any:
    """Joins the outputs of matrices or stacks, and takes them in `order`."""
    if len(kinds := dict.fromkeys(part.kind.name for part in parts)) > 1:
        imported.note(f"converted from {' and '.join(kinds)} to int8")
        parts = [part.as_int8() for part in parts]
    first = parts[0]
    if len(parts) > 1 and first.is_float and first.rows.ndim == 3 and order is None:
        stacks = (np.asarray(part.decode()).mT for part in parts)
        return JoinedArray(list(zip(*stacks, strict=True)))
    rows = np.concatenate([part.rows for part in parts], -2) if len(parts) > 1 else first.rows
    rows = rows if order is None else np.take(rows, order, -2)
    return _decode(name, dataclasses.replace(first, rows=rows), imported)


def _decode(name: str, stored: Stored, imported: Imported) -> Any:
    if stored.becomes_int8:
        imported.note(f"converted from {stored.kind.name} to int8")
    with imported.reading(name):
        return stored.decode(imported.release)


def _config(settings: Settings, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    names = dict.fromkeys(each.name for each in ARCHITECTURES.values())
    architecture = settings.choice("general.architecture", names)
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in settings.values.items() if k.startswith(prefix)}
    header = Settings(own, _HEADER)
    if EMBEDDING not in tensors:
        raise InputError(f"It has no tensor {EMBEDDING}. Give a language model's file.")
    family = _family(architecture, has_experts=header.get("expert_count", int, 0) > 0)
    values = gguf_headers.read_header(family, header, tensors)
    header.refuse_unknown("rope.scaling.finetuned vocab_size", **_NEUTRAL_IN_ARCHITECTURE)
    return {
        "model_type": ARCHITECTURES[family].model_type,
        "vocab_size": len(tensors[EMBEDDING].rows),
        "tie_word_embeddings": HEAD not in tensors,
    } | values


def _family(architecture: str, has_experts: bool) -> type[TransformerDecoder]:
    for family in (each for each in ARCHITECTURES if ARCHITECTURES[each].name == architecture):
        if family is Gemma4 or (EXPERTS in family.sublayers) == has_experts:
            return family
    raise InputError(f"It has {'no ' * (not has_experts)}experts, unlike any {architecture} model.")
