"""Reads a GGUF file as the side files and tensors of a Hugging Face folder."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from bitfold.io.gguf import Stored, read_gguf
from bitfold.models.checkpoint.exchange import gguf_names
from bitfold.models.checkpoint.exchange.gguf_vocabulary import read_vocabulary
from bitfold.models.checkpoint.exchange.imported import Imported
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.capabilities import SupportsGguf
from bitfold.models.families.registry import find_family, model_types, parse_config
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


class GgufModel:
    """Parses the header at once, and leaves the tensors until they are asked for."""

    def __init__(self, data: np.ndarray) -> None:
        metadata, self._stored = read_gguf(data)
        settings = Settings(metadata, _HEADER)
        if settings.get("split.count", int, 1) > 1:
            raise ValueError("It is one of several parts. Join them with llama-gguf-split --merge.")
        vocabulary_files, special_ids = read_vocabulary(settings)
        values = _config(settings, self._stored) | special_ids
        architecture = settings.get("general.architecture", str)
        if settings.has("prism.hadamard.version"):
            raise ValueError("Its weights are rotated (prism.hadamard), which is not supported.")
        settings.warn_of_unknown(f"{architecture}.* {_HARMLESS}", **_NEUTRAL)
        self._config = cast(SupportsGguf, parse_config(Settings(values)))
        self.side_files = vocabulary_files | {files.CONFIG: json.dumps(values, indent=2).encode()}
        self.is_packed = not all(tensor.is_float for tensor in self._stored.values())

    def tensors(self, imported: Imported) -> Params:
        """Returns the tensors by the folder's names, and laid out as the model uses them."""
        config, prefix = self._config, self._config.base_prefix
        shapes = config.body_shapes()
        sources = {name: source for source, name in gguf_names.body_names(config).items()}
        tables = {
            gguf_names.EMBEDDING: prefix + config.embedding_name,
            gguf_names.HEAD: config.head_name,
        }
        tensors = {}
        for name, stored in self._stored.items():
            if name in tables:
                tensors[tables[name]] = _decode(name, stored, None, imported)
            elif name in sources:
                order = config.gguf_output_order(name, shapes[sources[name]][-1])
                tensors[prefix + sources[name]] = _decode(name, stored, order, imported)
            elif name not in config.gguf_extra_tensors():
                raise ValueError(f"It has a tensor {name}, for which {config.family} has no place.")
        return tensors


def _decode(name: str, stored: Stored, order: np.ndarray | None, imported: Imported) -> Any:
    is_matrix = stored.rows.ndim == 2
    if order is not None and is_matrix and len(order) == len(stored.rows):
        stored = dataclasses.replace(stored, rows=stored.rows[np.argsort(order)])
    with imported.reading(name):
        tensor, is_exact = stored.decode()
    if not is_exact:
        imported.note(f"converted from {stored.kind.name} to int8")
    if order is not None and tensor.shape == order.shape:
        return np.asarray(tensor)[np.argsort(order)]
    return tensor


def _config(settings: Settings, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    families: dict[str, tuple[str, type[SupportsGguf]]] = {}
    for model_type in model_types():  # Of those that share an architecture, the first reads it.
        if issubclass(family := find_family(model_type), SupportsGguf):
            families.setdefault(family.gguf_architecture, (model_type, family))
    architecture = settings.choice("general.architecture", families)
    (model_type, reader), prefix = families[architecture], f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in settings.values.items() if k.startswith(prefix)}
    header = Settings(own, _HEADER)
    if gguf_names.EMBEDDING not in tensors:
        raise ValueError(f"It has no tensor {gguf_names.EMBEDDING}. Give a language model's file.")
    if header.get("expert_count", int, 0):
        raise ValueError("It is a mixture of experts. Only dense models are supported.")
    values = reader.from_gguf(header, tensors)
    header.refuse_unknown("rope.scaling.finetuned vocab_size", **_NEUTRAL_IN_ARCHITECTURE)
    return {
        "model_type": model_type,
        "vocab_size": len(tensors[gguf_names.EMBEDDING].rows),
        "tie_word_embeddings": gguf_names.HEAD not in tensors,
    } | values
