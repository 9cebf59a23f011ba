"""Exports a model for other runtimes. Nothing is rounded again, unless a warning says so."""

import dataclasses
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from bitfold import io, meshes
from bitfold.errors import InputError, UsageError
from bitfold.io.export_targets import COMPRESSED_TENSORS, GGUF, widen_k_quants
from bitfold.io.paths import expanded, resolved
from bitfold.models.base import Model
from bitfold.models.checkpoint.exchange import compressed_export
from bitfold.models.checkpoint.folders import StrPath, load
from bitfold.models.checkpoint.hub import locate
from bitfold.models.checkpoint.opening import Checkpoint
from bitfold.models.encoders import ImageEncoder
from bitfold.models.language_model import AnyModel, refuse_student, unwrap
from bitfold.ptq.progress import Progress
from bitfold.transform.hooks.hooked import refuse_hooks
from bitfold.transform.wrappers.quantized import unwrapped


def export_gguf(
    path: StrPath, model: AnyModel | StrPath, *, progress: Progress | None = None
) -> None:
    """Writes a language model, or one that `load` would find, as a GGUF file for llama.cpp.

    int4, int4/asym, int5, int8, nl4 and mxfp4 become Q4_0, Q4_1, Q5_0, Q8_0, IQ4_NL and MXFP4
    without loss, and float matrices become F16. int4/affine and int5/affine become Q4_1 and Q5_1,
    and int6/g16 becomes Q8_0 with a warning. An existing file is replaced only if it is GGUF.
    `progress` is called with the tensors done and their total.
    """
    from bitfold.models.checkpoint.exchange import (
        gguf_export,  # The gguf package is slow to import.
    )

    _write_tensors(GGUF, gguf_export, path, model, progress)


def export_compressed_tensors(
    folder: StrPath, model: AnyModel | StrPath, *, progress: Progress | None = None
) -> None:
    """Writes a quantized language model as a new folder for transformers and vLLM.

    int2 to int8 keep their codes and scales, in any groups and with whole zero points. With a
    warning, the vocabulary table and the head become float16, and K-quants become int8.
    """
    _write_tensors(COMPRESSED_TENSORS, compressed_export, folder, model, progress)


def export_stablehlo(path: StrPath, model: AnyModel | StrPath) -> None:
    """As `bitfold.export_stablehlo`, for any number of images, or of sequences of any length."""
    _write_program(io.export_stablehlo, path, model)


def export_savedmodel(folder: StrPath, model: AnyModel | StrPath) -> None:
    """As `bitfold.export_savedmodel`, for any number of images, or of sequences of any length."""
    _write_program(io.export_savedmodel, folder, model)


def _write_tensors(
    target: str,
    exporter: ModuleType,
    path: StrPath,
    model: AnyModel | StrPath,
    progress: Progress | None,
) -> None:
    if isinstance(model, str | os.PathLike):
        if (source := locate(model)).is_file() and resolved(source) == resolved(path):
            raise InputError(f"{path} is the model itself, and would be lost. Choose another path.")
        model = Checkpoint(source).model
    lm = unwrap(model)
    refuse_hooks(lm, "Export the model without them.")
    exporter.check_model(lm)
    whole = _gathered(lm)
    whole = dataclasses.replace(whole, params=widen_k_quants(target, whole.params))
    meshes.write_once(lambda: exporter.write_model(expanded(path), whole, progress), lm.params)


def _write_program(write: Callable[..., None], path: StrPath, model: AnyModel | StrPath) -> None:
    refuse_student(model)
    loaded: Any = load(model) if isinstance(model, str | os.PathLike) else model
    own = unwrapped(loaded)
    if not isinstance(own, Model):
        raise UsageError(
            f"A {type(own).__name__} needs example inputs. Use bitfold.{write.__name__}."
        )
    sizes = {}
    if not isinstance(own, ImageEncoder):
        sizes = {"shapes": "batch, tokens", "constraints": [f"tokens <= {own.config.context}"]}
    whole = _gathered(own)
    meshes.write_once(lambda: write(path, whole, *own.example, **sizes), own.params)


def _gathered(model: Any) -> Any:
    return dataclasses.replace(
        model, params={n: meshes.gathered(w) for n, w in model.params.items()}
    )
