"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it.

Files are asked for by name, since a mirror may serve them and yet list nothing. A cached snapshot
is whole once each file that its model could have is either there or known not to exist.
"""

import contextlib
import os
import re
from pathlib import Path

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.io.paths import expanded
from bitfold.models.checkpoint.exchange.linears import SECTION
from bitfold.models.checkpoint.opening import read_config
from bitfold.models.families.protocol import DecoderFamily, ImageEncoderFamily, TextEncoderFamily
from bitfold.models.families.registry import find_family, read_labels, text_model
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ABSENT = 403, 404  # Object stores answer 403 for a missing file if they may not be listed.
_SIDE_FILES = {
    DecoderFamily: files.OF_LANGUAGE_MODELS,
    TextEncoderFamily: files.OF_TEXT_ENCODERS,
    ImageEncoderFamily: (files.PREPROCESSOR,),
}


def locate(model: str | os.PathLike[str]) -> Path:
    """Returns the folder or GGUF file of `model`. A string that names neither is a hub name."""
    name = os.fspath(model)
    if not name:
        raise InputError("The model name is empty. Give a folder or a Hugging Face hub name.")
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
    import huggingface_hub as hub  # Slow to import, and folders on disk do not need it.

    config = hub.try_to_load_from_cache(name, files.CONFIG)
    folder = Path(config).parent if isinstance(config, str) else None
    unknown = _unknown_files(name, folder) if folder and _has_weights(folder) else None
    if folder and unknown == []:
        return folder
    try:  # A download would answer from the cache, and hide that the hub is out of reach.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, files.CONFIG))
    except Exception as error:
        if not folder or not unknown:
            raise _refusal(name, error) from error
        problem = (
            f"The cached copy of {name} may lack {', '.join(unknown)}, and the hub cannot be asked "
            f"({_reason(error)})."
        )
        if _may_lack_pooling(folder, unknown):
            raise OSError(
                f"{problem} Its embeddings depend on that. Load it once online, or to use it as it "
                f"is, give the folder {folder}."
            ) from error
        warn(f"{problem} Load it once online.")
        return folder
    return _download(name)


def _download(name: str) -> Path:
    if (config := _fetch(name, files.CONFIG)) is None:
        raise FileNotFoundError(f"{name} has no {files.CONFIG} on the hub. Check the name.")
    folder = config.parent

    def fetch(file: str) -> bool:
        if not (folder / file).is_file() and _fetch(name, file) not in (None, folder / file):
            raise OSError(f"{name} changed on the hub while it was downloaded. Try again.")
        return (folder / file).is_file()

    while unknown := _unknown_files(name, folder):  # Some files call for others.
        for marker in (_absence_marker(folder, file) for file in unknown if not fetch(file)):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    # What cannot run is refused before its weights.
    if isinstance(read_config(files.read_side_files(folder)), DecoderFamily) and fetch(
        files.MODULES
    ):
        for file in files.OF_SENTENCE_MODELS:  # Few decoders embed, so a cached one is not asked.
            fetch(file)
    if not files.weight_files(folder):
        any(map(fetch, (files.PACKED_WEIGHTS, files.FLOAT_WEIGHTS, files.SHARD_INDEX)))
    for file in files.weight_files(folder):
        fetch(file)
    return folder


def _fetch(name: str, file: str) -> Path | None:
    """Downloads a file into the cache. Returns None if the hub does not have it."""
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(name, file))
    except Exception as error:  # The HTTP client's errors share no base with the hub's own.
        # A mirror's bare 404 arrives as the cause of an error about the connection.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if any(r is not None and r.status_code in _ABSENT for r in responses):
            return None
        raise _refusal(name, error) from error


def _config(folder: Path) -> Settings:
    return Settings(files.parse_json(files.read_small(folder / files.CONFIG), files.CONFIG))


def _has_weights(folder: Path) -> bool:
    weights = files.weight_files(folder)
    return bool(weights) and all((folder / file).is_file() for file in weights)


def _unknown_files(name: str, folder: Path) -> list[str]:
    """Names the side files that a snapshot lacks, and that the hub may have."""
    import huggingface_hub as hub

    config = _config(folder)
    family = find_family(text_model(config).get("model_type", str))
    wanted = [file for kind, own in _SIDE_FILES.items() if issubclass(family, kind) for file in own]
    if files.MODULES in wanted and (folder / files.MODULES).is_file():
        wanted += files.OF_SENTENCE_MODELS
    if files.WORD_PIECES in wanted and (folder / files.TOKENIZER).is_file():
        wanted.remove(files.WORD_PIECES)
    if config.has(SECTION):
        wanted.append(files.QUANTIZE_CONFIG)
    unknown = [
        file
        for file in wanted
        if not _absence_marker(folder, file).exists()
        and hub.try_to_load_from_cache(name, file, revision=folder.name) is None
    ]
    if unknown:
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):  # `hf download` keeps it.
            listed = {entry.path for entry in hub.get_cached_repo_tree(name, revision=folder.name)}
            return [file for file in unknown if file in listed]
    return unknown


def _may_lack_pooling(folder: Path, unknown: list[str]) -> bool:
    if set(unknown).isdisjoint((files.MODULES, files.POOLING, files.SENTENCE_CONFIG)):
        return False
    return not read_labels(_config(folder))


def _absence_marker(folder: Path, file: str) -> Path:
    """The hub's library keeps such markers too, but not for a mirror that names no commit."""
    return folder.parents[1] / ".bitfold_absent" / folder.name / file


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _refusal(name: str, error: Exception) -> OSError:
    return OSError(
        f"{name} is not a folder, and the Hugging Face hub did not give it ({_reason(error)}). "
        "Check the name, the connection, and `hf auth login` for a gated model."
    )
