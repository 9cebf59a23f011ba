"""Loads and saves whole model folders."""

import dataclasses
import json
import os
from pathlib import Path

import jax

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.formats import QArray
from bitfold.io import atomic_folder, write_tensors
from bitfold.io.atomic import contents, is_fixed
from bitfold.io.paths import StrPath, expanded
from bitfold.models.base import Model, keeping_report
from bitfold.models.checkpoint.hub import locate
from bitfold.models.checkpoint.opening import Checkpoint, check_loadable, to_float32
from bitfold.models.encoders import ImageEncoder, TextEncoder
from bitfold.models.language_model import AnyModel, LanguageModel, refuse_student
from bitfold.models.metadata import files
from bitfold.models.network import is_packed
from bitfold.transform import Quantized
from bitfold.transform.wrappers.quantized import unwrapped


def load(model: StrPath) -> LanguageModel | TextEncoder | ImageEncoder:
    """Loads a float or quantized model from a folder or a GGUF file, or from the hub by name.

    A folder may be bitfold's, or in compressed-tensors, GPTQ or AWQ. A warning says if any weights
    had to be converted. Float weights become float32, in which XLA multiplies fastest on a CPU.
    """
    checkpoint = Checkpoint(locate(model))
    params = {}
    for name, w in checkpoint.model.params.items():
        params[name] = w if isinstance(w, QArray) else jax.device_put(to_float32(name, w))
        checkpoint.release()
    return dataclasses.replace(checkpoint.model, params=params)


def save(folder: StrPath, lm: AnyModel, *, overwrite: bool = False) -> None:
    """Writes a quantized model, with its config and tokenizer, as a folder that stands alone.

    The folder appears whole or not at all. `overwrite` replaces only a folder that bitfold wrote.
    """
    refuse_student(lm)
    if not isinstance(inner := unwrapped(lm), Model):
        raise UsageError(f"A {type(inner).__name__} has no folder. Save it with bitfold.save.")
    lm = keeping_report(lm) if isinstance(lm, Quantized) else lm
    if not is_packed(lm.params):
        raise InputError("This model has no quantized weights. Quantize it before saving it.")
    check_loadable(lm)
    folder = expanded(folder)
    recorded = {key: json.dumps(dict(getattr(lm, key))) for key in ("errors", "notes")}
    params = {name: meshes.gathered(w) for name, w in lm.params.items()}

    def write() -> None:
        check_destination(folder, overwrite)
        with atomic_folder(folder, overwrite) as draft:
            write_tensors(draft / files.PACKED_WEIGHTS, params, recorded)
            files.write_side_files(draft, lm.side_files)

    meshes.write_once(write, lm.params)


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raises what `save` would raise about `folder`, so that it can be asked before long work."""
    if not folder.exists():
        parent = next(parent for parent in folder.absolute().parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise OSError(f"Cannot make {folder}: {parent} is not a writable folder.")
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give the name of a folder to write.")
    if folder.samefile(Path.cwd()):
        raise OSError(f"Cannot replace {folder}, the working folder. Name a new one inside it.")
    if not os.access(folder, os.W_OK) and is_fixed(folder):
        raise OSError(f"Cannot write {folder}: it is not a writable folder.")
    if not (entries := contents(folder)):
        return
    # Other weights in or below it, such as the source's, could not be made again.
    foreign = (
        file
        for entry in entries
        for file in (entry, *entry.rglob("*"))
        if file != folder / files.PACKED_WEIGHTS
    )
    if not (folder / files.PACKED_WEIGHTS).is_file() or any(map(_is_weights, foreign)):
        raise FileExistsError(
            f"{folder} is not empty, and holds files that bitfold did not write, so it is never "
            "overwritten. Choose another folder."
        )
    if not overwrite:
        raise FileExistsError(f"{folder} already exists. Choose another folder, or --overwrite it.")


def _is_weights(file: Path) -> bool:
    return file.suffix in (
        ".bin",
        ".ckpt",
        ".gguf",
        ".h5",
        ".msgpack",
        ".onnx",
        ".pt",
        ".pth",
        ".safetensors",
    )
