"""Exports a language model as GGUF, in the names and conventions that llama.cpp expects."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from gguf import GGUFValueType

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.io.export_targets import GGUF, check_weight
from bitfold.io.gguf.writing import Tensor, write_gguf
from bitfold.models.checkpoint.exchange import gguf_architectures, gguf_headers, gguf_layouts
from bitfold.models.checkpoint.exchange.gguf_layouts import EMBEDDING, HEAD, Layout
from bitfold.models.checkpoint.exchange.gguf_vocabulary import add_vocabulary, vocabulary_changes
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.transformer_decoder import TransformerDecoder
from bitfold.models.language_model import LanguageModel


def write_model(
    path: Path, lm: LanguageModel, progress: Callable[[int, int], None] | None, overwrite: bool
) -> None:
    """Writes a model that has passed `check_model`."""
    config = cast(TransformerDecoder, lm.config)
    name = gguf_architectures.architecture_of(config).name
    writer = gguf.GGUFWriter(None, name)
    for key, value in gguf_headers.write_header(config).items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{name}.{key}", value, kind)
    add_vocabulary(writer, lm.tokenizer, config.vocabulary)
    write_gguf(path, writer, list(_tensors(config, lm.params)), progress, overwrite=overwrite)


def check_model(lm: LanguageModel, allow_changes: bool = True) -> None:
    """Refuses a model that no format of its weights would make exportable.

    A model that llama.cpp would run differently is refused too, unless `allow_changes` is set.
    """
    gguf_architectures.architecture_of(lm.config)  # Refuses other families.
    config = cast(TransformerDecoder, lm.config)
    if settings := "; ".join(gguf_architectures.unsupported_settings(config)):
        raise InputError(
            f"This {config.family} model cannot be exported to GGUF with {settings}. "
            "Choose another format."
        )
    changes = list(gguf_architectures.network_changes(config))
    changes += vocabulary_changes(lm.tokenizer, config.vocabulary)
    problem = f"A GGUF export changes this model: {'; '.join(changes)}."
    if changes and not allow_changes:
        raise InputError(f"{problem} To accept that, pass --allow-changes or allow_changes=True.")
    if changes:
        warn(f"{problem} Such an export takes --allow-changes or allow_changes=True.")


def _tensors(config: TransformerDecoder, params: Params) -> Iterator[Tensor]:
    layouts = {config.prefix + own: x for own, x in gguf_layouts.body_layouts(config).items()}
    layouts |= {config.head: Layout((HEAD,)), config.embedding: Layout((EMBEDDING,))}
    in_float32 = {*config.embeddings, *config.float_matrices} - {*config.vocabulary_matrices}
    for source, w in params.items():
        layout = layouts[source]
        needs_float32 = w.ndim < 2 or source in in_float32 or layout.conversions
        if needs_float32 and isinstance(w, QArray):
            w = w.dequantize(np.float32)
        if layout.inputs is not None:
            w = _with_inputs_reordered(source, w, layout.inputs)
        if layout.conversions:
            w = np.asarray(w, np.float32)
            w = w if layout.outputs is None else w[..., layout.outputs]
            for name, part in zip(layout.names, np.split(w, len(layout.names), -1), strict=True):
                rows = layout.conversions[0](part)
                yield Tensor((name,), source, rows.mT if rows.ndim > 1 else rows)
        else:
            float_type = gguf.GGMLQuantizationType["F32" if needs_float32 else "F16"]
            yield Tensor(layout.names, source, w, layout.outputs, float_type)
    for name, values in gguf_headers.rope_tensors(config).items():
        yield Tensor((name,), name, values)


def _with_inputs_reordered(source: str, w: Any, order: np.ndarray) -> Any:
    if isinstance(w, QArray):
        check_weight(GGUF, source, w)
    if not gguf_layouts.can_reorder_inputs(w, len(order)):
        raise InputError(
            f"GGUF has the inputs of {source} in another order, in runs of {w.depth // len(order)} "
            "that would split its groups. Leave it in float."
        )
    return gguf_layouts.reorder_inputs(w, order)
