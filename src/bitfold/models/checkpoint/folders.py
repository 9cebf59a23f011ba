"""Loads and saves whole model folders."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path

import jax

from bitfold import meshes
from bitfold.errors import UsageError
from bitfold.io.atomic import atomic_folder, contents
from bitfold.io.paths import StrPath, expanded
from bitfold.io.tensors import read_metadata, write_tensors
from bitfold.models.base import Model, keeping_report
from bitfold.models.checkpoint.hub import locate
from bitfold.models.checkpoint.opening import Checkpoint, check_loadable, to_float32
from bitfold.models.encoders.encoder import ImageEncoder, TextEncoder
from bitfold.models.language_model import FROM_PYTORCH, AnyModel, LanguageModel, refuse_student
from bitfold.models.metadata import files
from bitfold.models.network import is_packed
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.wrappers.quantized import Quantized, unwrapped


def load(model: StrPath) -> LanguageModel | TextEncoder | ImageEncoder:
    """Loads a float or quantized model from a folder or a GGUF file, or from the hub by name.

    A folder may be bitfold's, or in compressed-tensors, GPTQ or AWQ. A warning says if any weights
    had to be converted. Float weights become float32, in which XLA multiplies fastest on a CPU.
    """
    checkpoint = Checkpoint(locate(model))
    params = {}
    for name, w in checkpoint.model.params.items():
        params[name] = w if isinstance(w, Packed) else jax.device_put(to_float32(name, w))
        checkpoint.release()
    return dataclasses.replace(checkpoint.model, params=params)


def save(folder: StrPath, lm: AnyModel, *, overwrite: bool = False) -> None:
    """Writes a model, with its config, tokenizer and LoRA factors, as a folder that stands alone.

    The model appears whole or not at all. `overwrite` replaces a model that bitfold saved there,
    and leaves the folder's other files alone.
    """
    refuse_student(lm)
    if not isinstance(inner := unwrapped(lm), Model):
        raise UsageError(
            f"A {type(inner).__name__} has no folder. Save a JAX model with bitfold.save. "
            f"{FROM_PYTORCH}"
        )
    lm = keeping_report(lm) if isinstance(lm, Quantized) else lm
    check_loadable(lm)
    folder = expanded(folder)
    recorded = {key: json.dumps(dict(getattr(lm, key))) for key in ("errors", "notes")}
    recorded["files"] = " ".join(sorted(lm.side_files))
    recorded |= {} if is_packed(lm.params) else {"float": ""}  # It can still be quantized.
    params = {name: meshes.gathered(w) for name, w in lm.params.items()}

    def write() -> None:
        check_destination(folder, overwrite, lm.side_files)
        with atomic_folder(folder, overwrite, stale=files.SIDE_FILES) as draft:
            write_tensors(draft / files.PACKED_WEIGHTS, params, recorded)
            files.write_side_files(draft, lm.side_files)

    meshes.write_once(write, lm.params)


def check_destination(folder: Path, overwrite: bool, new: Iterable[str] = files.SIDE_FILES) -> None:
    """Raises what `save` would raise about `folder`, for a model with the side files `new`."""
    nearest = next(filter(Path.exists, (folder, *folder.absolute().parents)))
    if nearest == folder and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give the name of a folder to write.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OSError(f"Cannot write {folder}: {nearest} is not a writable folder.")
    if nearest != folder or not contents(folder):
        return
    weights = folder / files.PACKED_WEIGHTS
    if not weights.is_file() or any(folder.rglob("model*.safetensors")):
        raise FileExistsError(
            f"{folder} holds float weights, or no model that bitfold wrote, so it is never "
            "overwritten. Choose another folder."
        )
    if not overwrite:
        raise FileExistsError(
            f"{folder} already exists. Choose another folder, or replace its model with "
            "`overwrite=True` (`--overwrite` on the command line)."
        )
    # Without a record, a file that the new model has too is taken for the old model's.
    written = (read_metadata(weights) or {}).get("files", " ".join(new)).split()
    for name in files.SIDE_FILES:
        if name not in written and (folder / name).exists():
            raise FileExistsError(
                f"bitfold has no record of writing {folder / name}, which the new model would "
                "replace or read. Move that file away, or choose another folder."
            )
