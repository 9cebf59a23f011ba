"""Loads, quantizes and saves whole model folders."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import jax

from bitfold.formats import Format, QArray
from bitfold.io import atomic_folder, write_tensors
from bitfold.models import files
from bitfold.models.checkpoint import Checkpoint, to_float32
from bitfold.models.hub import locate
from bitfold.models.model import AnyModel, LanguageModel, unwrap
from bitfold.models.network import is_packed
from bitfold.models.quantization import quantize_language_model
from bitfold.ptq import Budget
from bitfold.ptq.methods import METHODS

StrPath = str | os.PathLike[str]

DEFAULT_BUDGET = Budget(4.7)


def load(model: StrPath) -> LanguageModel:
    """Loads a float or quantized model from a folder, or from the Hugging Face hub by name.

    Float weights become float32, in which XLA multiplies fastest on a CPU.
    """
    checkpoint = Checkpoint(locate(model))
    params = {}
    for name, w in checkpoint.model.params.items():
        params[name] = w if isinstance(w, QArray) else jax.device_put(to_float32(name, w))
        checkpoint.release()
    return dataclasses.replace(checkpoint.model, params=params)


def quantize(
    model: StrPath,
    format: str | Format | Budget = DEFAULT_BUDGET,
    *,
    method: str | None = None,
    calibration: StrPath | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> LanguageModel:
    """Quantizes a folder or hub model. A language model is never held whole in float.

    Args:
        format: A `Budget`, or one format for all matrices, with the vocabulary in int8.
        method: "rtn", "awq" or "gptq". By default "gptq" for a budget, and otherwise "rtn", which
            then uses no data unless it is given `calibration`.
        calibration: A UTF-8 text file. By default a language model writes its own text.
        progress: Is called with the steps done and their total.
    """
    format = format if isinstance(format, Budget) else Format.parse(format)
    if method is None:
        method = "gptq" if isinstance(format, Budget) else "rtn"
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}. Use one of {', '.join(METHODS)}.")
    checkpoint = Checkpoint(locate(model))
    if checkpoint.packed:
        raise ValueError(f"{model} is quantized already. Quantize its float original.")
    text = None if calibration is None else files.read_text(Path(calibration))
    return quantize_language_model(checkpoint, format, method, text, progress)


def save(folder: StrPath, lm: AnyModel, *, overwrite: bool = False) -> None:
    """Writes a quantized model, with its config and tokenizer, as a folder that stands alone.

    The folder appears whole or not at all. `overwrite` replaces only a folder that bitfold wrote.
    """
    lm = unwrap(lm)
    if not is_packed(lm.params):
        raise ValueError("This model has no quantized weights. Quantize it before saving it.")
    check_destination(Path(folder), overwrite)
    with atomic_folder(folder, overwrite) as draft:
        write_tensors(draft / files.PACKED_WEIGHTS, lm.params)
        for name, data in lm.tokenizer.files.items():
            (draft / name).write_bytes(data)


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raises what `save` would raise about `folder`, so that it can be asked before long work."""
    if not folder.exists():
        parent = next(parent for parent in folder.absolute().parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise OSError(f"Cannot make {folder}: {parent} is not a writable folder.")
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give the name of a folder to write.")
    if not any(folder.iterdir()):
        return
    # Float weights in or below it, such as the source's, could not be made again.
    floats = (file for file in folder.rglob("*.safetensors") if file.name != files.PACKED_WEIGHTS)
    if not (folder / files.PACKED_WEIGHTS).is_file() or any(floats):
        raise FileExistsError(
            f"{folder} is not empty, and holds files that bitfold did not write, so it is never "
            "overwritten. Choose another folder."
        )
    if not overwrite:
        raise FileExistsError(f"{folder} already exists. Choose another folder, or --overwrite it.")


def export_gguf(
    path: StrPath, model: AnyModel | StrPath, *, progress: Callable[[int, int], None] | None = None
) -> None:
    """Writes a model, folder or hub model as a GGUF file for llama.cpp, atomically.

    int4, int5, int8, nl4 and mxfp4 become Q4_0, Q5_0, Q8_0, IQ4_NL and MXFP4 without loss, and
    float matrices become F16. An existing file is replaced only if it is GGUF. `progress` is called
    with the tensors done and their total.
    """
    from bitfold.models.export import write_model  # The gguf package is slow to import.

    if isinstance(model, str | os.PathLike):
        model = Checkpoint(locate(model)).model
    write_model(path, unwrap(model), progress)
