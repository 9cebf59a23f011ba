"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import contextlib
import os
import re
from pathlib import Path

from bitfold.io.paths import expanded
from bitfold.models import files
from bitfold.models.checkpoint import read_config

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(model: str | os.PathLike[str]) -> Path:
    """Returns the folder or GGUF file of `model`. A string that names neither is a hub name."""
    name = os.fspath(model)
    if not name:
        raise ValueError("The model name is empty. Give a folder or a Hugging Face hub name.")
    path = expanded(name)
    if path.is_dir() or path.is_file():
        return path
    if name.lower().endswith(".gguf"):
        raise FileNotFoundError(
            f"There is no file {path}. Fetch one from the hub with `hf download`."
        )
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(f"There is no folder {path}. Give a folder or a hub name.")
    return _from_hub(name)


def _from_hub(name: str) -> Path:
    # A cached model needs no round trip. A partial download is completed below.
    with contextlib.suppress(OSError):
        folder = _snapshot(name, offline=True)
        weights = files.weight_files(folder)
        inputs = files.TOKENIZER, files.WORD_PIECES, files.PREPROCESSOR
        reads_inputs = any((folder / file).is_file() for file in inputs)
        if reads_inputs and weights and all((folder / file).is_file() for file in weights):
            return folder
    return _snapshot(name, offline=False)


def _snapshot(name: str, *, offline: bool) -> Path:
    folder = _fetch(name, [*files.SIDE_FILES, files.SHARD_INDEX], offline)
    # An unsupported model is refused before its weights are downloaded.
    read_config(files.read_side_files(folder))
    weights = files.weight_files(folder) or [files.PACKED_WEIGHTS, files.FLOAT_WEIGHTS]
    return _fetch(name, weights, offline)


def _fetch(name: str, wanted: list[str], offline: bool) -> Path:
    import huggingface_hub  # slow to import, and folders on disk do not need it

    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=wanted, local_files_only=offline
        )
    except Exception as error:  # the HTTP client's errors share no base with the hub's own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(
            f"{name} is not a folder, and the Hugging Face hub did not give it ({reason}). "
            "Check the name, the connection, and `hf auth login` for a gated model."
        ) from error
    return Path(folder)
