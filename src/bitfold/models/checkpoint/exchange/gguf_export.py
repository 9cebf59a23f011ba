"""Exports a language model as GGUF, in the names and conventions that llama.cpp expects."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bitfold.formats import QArray
from bitfold.io.gguf import Tensor, write_gguf
from bitfold.models.checkpoint.exchange import gguf_names
from bitfold.models.checkpoint.exchange.gguf_vocabulary import add_vocabulary
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.capabilities import SupportsGguf
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.language_model import LanguageModel


def write_model(
    path: str | os.PathLike[str], lm: LanguageModel, progress: Callable[[int, int], None] | None
) -> None:
    config = _exportable(lm.config)
    target = Path(path)
    if target.is_file() and target.stat().st_size:
        with target.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise FileExistsError(f"{path} exists and is not GGUF. Choose another path.")

    def describe(writer: gguf.GGUFWriter) -> None:
        adders: dict[type, Any] = {
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
        }
        for key, value in config.to_gguf().items():
            adders[type(value)](f"{config.gguf_architecture}.{key}", value)
        add_vocabulary(writer, lm.tokenizer, lm.config.vocabulary)

    write_gguf(
        path, config.gguf_architecture, describe, list(_tensors(config, lm.params)), progress
    )


def check_model(lm: LanguageModel) -> None:
    """Refuses a model that no format of its weights would make exportable."""
    _exportable(lm.config)
    add_vocabulary(gguf.GGUFWriter(None, "unused"), lm.tokenizer, lm.config.vocabulary)


def _exportable(config: DecoderFamily) -> SupportsGguf:
    if not isinstance(config, SupportsGguf):
        raise ValueError(f"A {config.family} model has no GGUF export. Choose another format.")
    if obstacle := config.gguf_obstacle():
        raise ValueError(f"This {config.family} model cannot be exported to GGUF with {obstacle}.")
    return config


def _tensors(config: SupportsGguf, params: Params) -> Iterator[Tensor]:
    names = {config.prefix + own: name for own, name in gguf_names.body_names(config).items()}
    names |= {config.head: gguf_names.HEAD} | {config.embedding: gguf_names.EMBEDDING}
    in_float32 = {*config.embeddings[1:], *config.float_matrices}
    for source, w in params.items():
        name = names[source]
        order = config.gguf_output_order(name, w.shape[-1])
        needs_float32 = w.ndim < 2 or source in in_float32
        if needs_float32 and isinstance(w, QArray):
            w = w.dequantize(np.float32)
        float_type = gguf.GGMLQuantizationType["F32" if needs_float32 else "F16"]
        if name.endswith(gguf_names.EXPERT_GATES):
            order, values = np.split(np.arange(w.shape[-1]), 2)
            other = name.replace(gguf_names.EXPERT_GATES, gguf_names.EXPERT_VALUES)
            yield Tensor(other, source, w, values, float_type)
        yield Tensor(name, source, w, order, float_type)
    for name, values in config.gguf_extra_tensors().items():
        yield Tensor(name, name, values)
