"""Reads a GGUF file as the side files and tensors of a Hugging Face folder."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from bitfold.io.gguf import Stored, read_gguf
from bitfold.io.joined import JoinedArray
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

    def __init__(self, path: Path, read_bytes: Callable[[Path], np.ndarray]) -> None:
        metadata, self._stored = read_gguf(read_bytes(path))
        settings = Settings(metadata, _HEADER)
        for part in _later_parts(path, settings):
            self._stored = _with_part(self._stored, part, read_bytes)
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
        gates, values = gguf_names.EXPERT_GATES, gguf_names.EXPERT_VALUES
        for name, stored in self._stored.items():
            if name.endswith(values) and name.replace(values, gates) in sources:
                continue  # It is read with its gates.
            if name.endswith(gates) and name in sources:
                other = self._stored.get(name.replace(gates, values))
                tensors[prefix + sources[name]] = _joined_experts(name, stored, other, imported)
            elif name in tables:
                tensors[tables[name]] = _decode(name, stored, None, imported)
            elif name in sources:
                order = config.gguf_output_order(name, shapes[sources[name]][-1])
                tensors[prefix + sources[name]] = _decode(name, stored, order, imported)
            elif name not in config.gguf_extra_tensors():
                raise ValueError(f"It has a tensor {name}, for which {config.family} has no place.")
        return tensors


def _later_parts(first: Path, settings: Settings) -> Iterator[Path]:
    """Yields the other files of a model, as llama-gguf-split names them."""
    if (count := settings.get("split.count", int, 1)) <= 1:
        return
    stem = first.name.removesuffix(ending := f"-00001-of-{count:05}.gguf")
    if settings.get("split.no", int, 0) or stem == first.name:
        raise ValueError(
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
        raise ValueError(f"Its part {part.name} cannot be read. {error}") from None
    if repeated := own.keys() & tensors.keys():
        raise ValueError(f"Its part {part.name} repeats {min(repeated)}. Download it again.")
    return tensors | own


def _joined_experts(name: str, gates: Stored, values: Stored | None, imported: Imported) -> Any:
    if values is None or gates.rows.ndim != 3 or values.shape != gates.shape:
        raise ValueError(f"Its {name} needs a {gguf_names.EXPERT_VALUES} of the same 3 dimensions.")
    if gates.kind != values.kind:
        imported.note(f"converted from {gates.kind.name} and {values.kind.name} to int8")
        gates, values = gates.as_int8(), values.as_int8()
    elif gates.is_float:
        halves = (np.asarray(half.decode()[0]).mT for half in (gates, values))
        return JoinedArray(list(zip(*halves, strict=True)))
    both = Stored(gates.kind, np.concatenate([gates.rows, values.rows], axis=1))
    return _decode(name, both, None, imported)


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
    families: dict[str, dict[bool, tuple[str, type[SupportsGguf]]]] = {}
    for model_type in model_types():  # Of those that llama.cpp cannot tell apart, the first reads.
        if issubclass(family := find_family(model_type), SupportsGguf):
            kinds = families.setdefault(family.gguf_architecture, {})
            kinds.setdefault(family.gguf_has_experts, (model_type, family))
    architecture = settings.choice("general.architecture", families)
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in settings.values.items() if k.startswith(prefix)}
    header = Settings(own, _HEADER)
    if gguf_names.EMBEDDING not in tensors:
        raise ValueError(f"It has no tensor {gguf_names.EMBEDDING}. Give a language model's file.")
    if (has_experts := header.get("expert_count", int, 0) > 0) not in families[architecture]:
        raise ValueError(
            f"It has {'' if has_experts else 'no '}experts, unlike any {architecture} model."
        )
    model_type, reader = families[architecture][has_experts]
    values = reader.from_gguf(header, tensors)
    header.refuse_unknown("rope.scaling.finetuned vocab_size", **_NEUTRAL_IN_ARCHITECTURE)
    return {
        "model_type": model_type,
        "vocab_size": len(tensors[gguf_names.EMBEDDING].rows),
        "tie_word_embeddings": gguf_names.HEAD not in tensors,
    } | values
