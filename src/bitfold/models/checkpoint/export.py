"""Exports a model for other runtimes.

An export replaces an existing file only with `overwrite`, and never a file that it reads.
GGUF and compressed-tensors get LoRA factors merged into their weights, as by `qat.merge_lora`.
"""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitfold import meshes
from bitfold.caller import warn
from bitfold.errors import InputError, UsageError
from bitfold.formats.qarray import QArray
from bitfold.io import program_export
from bitfold.io.export_targets import COMPRESSED_TENSORS, GGUF, as_int8, widen_k_quants
from bitfold.io.paths import expanded, resolved
from bitfold.models.base import Model
from bitfold.models.checkpoint.exchange import compressed_export
from bitfold.models.checkpoint.folders import StrPath, load
from bitfold.models.checkpoint.hub import locate
from bitfold.models.checkpoint.opening import Checkpoint
from bitfold.models.encoders.encoder import ImageEncoder
from bitfold.models.language_model import AnyModel, LanguageModel, refuse_student, unwrap_decoder
from bitfold.models.metadata import files
from bitfold.ptq.progress import Progress
from bitfold.qat.lora import merge_lora
from bitfold.transform.hooks.hooked import refuse_hooks
from bitfold.transform.hooks.low_rank import LowRank
from bitfold.transform.wrappers.quantized import unwrapped


def export_gguf(
    path: StrPath,
    model: AnyModel | StrPath,
    *,
    progress: Progress | None = None,
    overwrite: bool = False,
    allow_changes: bool = False,
) -> None:
    """Writes a language model, or one that `load` would find, as a GGUF file for llama.cpp.

    int4, int4/asym, int5, int8, nl4 and mxfp4 become Q4_0, Q4_1, Q5_0, Q8_0, IQ4_NL and MXFP4
    without loss, and float matrices become F16. int4/affine and int5/affine become Q4_1 and Q5_1,
    and int6/g16 becomes Q8_0 with a warning.

    Args:
        path: The file to write.
        model: A language model, or its folder, file or name on the hub.
        progress: Is called with the tensors done and their total.
        overwrite: Whether an existing file may be replaced.
        allow_changes: Whether to write a model that llama.cpp would run differently: with other
            token ids, or without some stop tokens, a sliding window or a RoPE setting.
    """
    # The gguf package is slow to import.
    from bitfold.models.checkpoint.exchange import gguf_export

    lm = _language_model(path, model)
    gguf_export.check_model(lm, allow_changes)
    _write_tensors(
        GGUF, lm, lambda w: gguf_export.write_model(expanded(path), w, progress, overwrite)
    )


def export_compressed_tensors(
    folder: StrPath,
    model: AnyModel | StrPath,
    *,
    progress: Progress | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a quantized language model as a folder for transformers and vLLM.

    int2 to int8 keep their codes and scales, in any groups and with whole zero points. With a
    warning, the embedding table and the head become float16, and K-quants become int8. The folder
    must be new or empty, unless `overwrite` is set, which replaces an earlier export.
    """
    lm, target = _language_model(folder, model), expanded(folder)
    compressed_export.check_model(lm)
    _write_tensors(
        COMPRESSED_TENSORS,
        lm,
        lambda w: compressed_export.write_model(target, w, progress, overwrite),
    )


def export_stablehlo(path: StrPath, model: AnyModel | StrPath, *, overwrite: bool = False) -> None:
    """As `bitfold.export_stablehlo`, for any number of images, or of sequences of any length."""
    _write_program(program_export.export_stablehlo, path, model, overwrite)


def export_savedmodel(
    folder: StrPath, model: AnyModel | StrPath, *, overwrite: bool = False
) -> None:
    """As `bitfold.export_savedmodel`, for any number of images, or of sequences of any length."""
    _write_program(program_export.export_savedmodel, folder, model, overwrite)


def locate_source(model: StrPath, destination: StrPath) -> Path:
    """Finds a model, and refuses a destination that is the model or one of its files."""
    if (source := locate(model)).is_dir():
        names = *files.SIDE_FILES, *files.weight_files(source), files.SHARD_INDEX
        names += files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS
    else:  # A GGUF file may be the first of several parts.
        stem = re.escape(re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", source.name))
        parts = (file.name for file in source.parent.glob("*-of-*.gguf"))
        names = source.name, *filter(re.compile(rf"{stem}-\d{{5}}-of-").match, parts)
    folder = source if source.is_dir() else source.parent
    if any(resolved(destination) == resolved(p) for p in (source, *(folder / n for n in names))):
        raise InputError(
            f"{destination} is the model itself, or a part of it. Choose another path."
        )
    return source


def _language_model(destination: StrPath, model: AnyModel | StrPath) -> LanguageModel:
    if isinstance(model, str | os.PathLike):
        model = Checkpoint(locate_source(model, destination)).model
    return unwrap_decoder(model)


def _write_tensors(target: str, lm: LanguageModel, write: Callable[[LanguageModel], None]) -> None:
    whole = _merged(target, _gathered(lm))
    refuse_hooks(whole, "Export the model without them.")
    whole = dataclasses.replace(whole, params=widen_k_quants(target, whole.params))
    meshes.write_once(lambda: write(whole), lm.params)


def _merged(target: str, lm: LanguageModel) -> LanguageModel:
    """Merges any LoRA factors. The matrices that vLLM joins with an adapted one take its format."""
    adapted = {name for name, w in lm.params.items() if isinstance(w, LowRank)}
    if not adapted:
        return lm
    groups = compressed_export.fused(lm.config) if target == COMPRESSED_TENSORS else []
    others = {name for group in groups if adapted.intersection(group) for name in group} - adapted
    widened = {n: as_int8(w) for n in others if isinstance(w := lm.params[n], QArray)}
    merged = merge_lora(dataclasses.replace(lm, params=lm.params | widened))
    warn(f"To keep the LoRA fine-tune, {len(adapted | widened.keys())} weights go out in int8.")
    return merged


def _write_program(
    write: Callable[..., None], path: StrPath, model: AnyModel | StrPath, overwrite: bool
) -> None:
    refuse_student(model)
    loaded: Any = (
        load(locate_source(model, path)) if isinstance(model, str | os.PathLike) else model
    )
    own = unwrapped(loaded)
    if not isinstance(own, Model):
        raise UsageError(
            f"A {type(own).__name__} needs example inputs. Use bitfold.{write.__name__}."
        )
    if isinstance(own, LanguageModel):
        unwrap_decoder(own)
    options: dict[str, Any] = {"overwrite": overwrite}
    if not isinstance(own, ImageEncoder):
        options |= {"shapes": "batch, tokens", "constraints": [f"tokens <= {own.config.context}"]}
    whole = _gathered(own)
    meshes.write_once(lambda: write(path, whole, *own.example, **options), own.params)


def _gathered(model: Any) -> Any:
    return dataclasses.replace(
        model, params={n: meshes.gathered(w) for n, w in model.params.items()}
    )
