"""Exports a language model as GGUF, in the names and conventions that llama.cpp expects."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.io.export_targets import GGUF, check_weight
from bitfold.io.gguf.writing import Tensor, write_gguf
from bitfold.models.checkpoint.exchange import gguf_layouts
from bitfold.models.checkpoint.exchange.gguf_vocabulary import add_vocabulary, vocabulary_changes
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.capabilities import GgufLayout, SupportsGguf
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.language_model import LanguageModel
from bitfold.transform.hooks.hooked import refuse_hooks


def write_model(
    path: Path, lm: LanguageModel, progress: Callable[[int, int], None] | None, overwrite: bool
) -> None:
    config = _exportable(lm.config)

    def describe(writer: gguf.GGUFWriter) -> None:
        adders: dict[type, Any] = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in config.to_gguf().items():
            adders[type(value)](f"{config.gguf_architecture}.{key}", value)
        add_vocabulary(writer, lm.tokenizer, lm.config.vocabulary)

    tensors = list(_tensors(config, lm.params))
    write_gguf(path, config.gguf_architecture, describe, tensors, progress, overwrite=overwrite)


def check_model(lm: LanguageModel, allow_changes: bool = True) -> None:
    """Refuses a model that no format of its weights would make exportable.

    A model that llama.cpp would run differently is refused too, unless `allow_changes` is set.
    """
    changes = _exportable(lm.config).gguf_changes()
    changes += vocabulary_changes(lm.tokenizer, lm.config.vocabulary)
    problem = f"A GGUF export changes this model: {'; '.join(changes)}."
    if changes and not allow_changes:
        raise InputError(f"{problem} To accept that, pass --allow-changes or allow_changes=True.")
    if changes:
        warn(f"{problem} Such an export takes --allow-changes or allow_changes=True.")


def _exportable(config: DecoderFamily) -> SupportsGguf:
    if not isinstance(config, SupportsGguf):
        raise InputError(f"A {config.family} model has no GGUF export. Choose another format.")
    if obstacle := config.gguf_obstacle():
        raise InputError(f"This {config.family} model cannot be exported to GGUF with {obstacle}.")
    return config


def _tensors(config: SupportsGguf, params: Params) -> Iterator[Tensor]:
    layouts = {config.prefix + own: x for own, x in gguf_layouts.body_layouts(config).items()}
    layouts |= {config.head: GgufLayout((gguf_layouts.HEAD,))}
    layouts |= {config.embedding: GgufLayout((gguf_layouts.EMBEDDING,))}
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
                yield Tensor(name, source, rows.mT if rows.ndim > 1 else rows)
        else:
            float_type = gguf.GGMLQuantizationType["F32" if needs_float32 else "F16"]
            yield Tensor(layout.names[0], source, w, layout.outputs, float_type, layout.names[1:])
    for name, values in config.gguf_extra_tensors().items():
        yield Tensor(name, name, values)


def _with_inputs_reordered(source: str, w: Any, order: np.ndarray) -> Any:
    refuse_hooks(w, "Export the model without them.")
    if isinstance(w, QArray):
        check_weight(GGUF, source, w)
    if not gguf_layouts.can_reorder_inputs(w, len(order)):
        raise InputError(
            f"GGUF has the inputs of {source} in another order, in runs of {w.depth // len(order)} "
            "that would split its groups. Leave it in float."
        )
    return gguf_layouts.reorder_inputs(w, order)
