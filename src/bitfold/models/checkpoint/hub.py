"""Finds a model's folder or GGUF file: on disk, in the Hugging Face cache, or by downloading it.

Files are asked for by name, since a mirror may serve them and yet list nothing. A cached snapshot
is whole once each file that its model could have is either there or known not to exist.
"""

import contextlib
import functools
import itertools
import os
import re
from pathlib import Path

from bitfold.errors import InputError, UsageError
from bitfold.io.paths import StrPath, expanded
from bitfold.models.checkpoint.exchange.linears import SECTION
from bitfold.models.checkpoint.opening import check_readable, read_config
from bitfold.models.families.protocol import (
    DecoderFamily,
    EncoderDecoderFamily,
    Family,
    ImageEncoderFamily,
    TextEncoderFamily,
)
from bitfold.models.families.registry import find_family, read_labels, text_model
from bitfold.models.language_model import FROM_PYTORCH
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

_HUB_NAME = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?::(\w[\w./-]*))?", re.ASCII)
_ABSENT = 403, 404  # Object stores answer 403 for a missing file if they may not be listed.
# As in llama.cpp's `-hf`: the quantizations to try without a tag, and the files that are no models.
_DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_AUXILIARY = re.compile("mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-")
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
_SIDE_FILES = {
    DecoderFamily: (*files.OF_LANGUAGE_MODELS, files.MODULES),
    EncoderDecoderFamily: (files.PREPROCESSOR,),
    TextEncoderFamily: files.OF_TEXT_ENCODERS,
    ImageEncoderFamily: (files.PREPROCESSOR,),
}
# Few repositories have these, so offline a cached copy need not prove that it lacks none.
_RARE = files.ADAPTER_CONFIG, files.NORMALIZE, *files.OLD_SENTENCE_CONFIGS


def locate(model: StrPath) -> Path:
    """Returns the folder or GGUF file of `model`. A string that names neither is a hub name.

    `owner/name:Q4_K_M` is the repository's GGUF file of that quantization.
    """
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            f"This takes a folder or a hub name, not a {type(model).__name__}. For a JAX model "
            f"that is loaded already, use bitfold.quantize. {FROM_PYTORCH}"
        )
    name = os.fspath(model)
    if not name:
        raise InputError("The model name is empty. Give a folder or a Hugging Face hub name.")
    path = expanded(name)
    if path.is_dir() or path.is_file():
        return path
    match = _HUB_NAME.fullmatch(name) if isinstance(model, str) else None
    if match and match[2]:
        return _gguf_from_hub(match[1], [match[2]])
    if name.lower().endswith(".gguf"):
        raise FileNotFoundError(
            f"There is no file {path}. For one on the hub, give OWNER/NAME:FILE.gguf, or fetch it "
            "with `hf download`."
        )
    if not match:
        raise FileNotFoundError(f"There is no folder {path}. Give a folder or a hub name.")
    return _from_hub(name)


def locate_adapter(adapter: StrPath) -> Path:
    """Returns the folder of a PEFT adapter. A string that names no path is a hub name."""
    folder = expanded(adapter)
    if isinstance(adapter, str) and _HUB_NAME.fullmatch(adapter) and not folder.exists():
        if (config := _fetch(adapter, files.ADAPTER_CONFIG)) is None:
            raise FileNotFoundError(f"{adapter} is not a folder, or an adapter on the hub.")
        folder = config.parent
        for file in (files.ADAPTER_WEIGHTS, *files.OF_LANGUAGE_MODELS):
            if not _absence_marker(folder, file).exists() and not _fetch(adapter, file):
                _mark_absent(folder, file)
    if not (folder / files.ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} is not a folder with {files.ADAPTER_CONFIG}. Give one that save_lora or "
            "PEFT's save_pretrained wrote."
        )
    if not (folder / files.ADAPTER_WEIGHTS).is_file():
        raise FileNotFoundError(
            f"{adapter} has no {files.ADAPTER_WEIGHTS}. A pickle (adapter_model.bin) can run code, "
            "and is not read. Save the adapter again with PEFT's safe_serialization=True."
        )
    return folder


def _from_hub(name: str) -> Path:
    folder, needed = _snapshot(name), []
    if folder and _has_weights(folder):
        unknown = _unknown_files(name, folder)
        if not (needed := _needed_offline(folder, unknown)):
            with contextlib.suppress(OSError):  # The hub is out of reach, or the cache read-only.
                if unknown and _hub_has(name, files.CONFIG):
                    return _download(name)
            return folder
    # A download would answer from the cache, and hide that the hub is out of reach.
    if (error := _ask(name, files.CONFIG)) and needed:
        raise OSError(
            f"The cached copy of {name} may lack {', '.join(needed)}, and the hub cannot be asked "
            f"({_reason(error)}). The model's results may depend on those files. Load it once "
            f"online, or to use it as it is, give the folder {folder}."
        ) from error
    has = functools.partial(_hub_has, name)
    if not error and any(map(has, files.WEIGHTS)):
        return _download(name)
    if not error or _is_absent(error):
        files.refuse_unreadable(name, has)
    elif not name.lower().endswith("gguf"):
        raise _refusal(name, error) from error
    return _gguf_from_hub(name, [*_DEFAULT_TAGS, ""])


def _gguf_from_hub(name: str, tags: list[str]) -> Path:
    """Returns the GGUF file, or its first part, for the first of `tags` that has one."""
    import huggingface_hub as hub  # Slow to import, and folders on disk do not need it.

    folder = _snapshot(name)
    cached = sorted(str(f.relative_to(folder)) for f in folder.rglob("*.gguf")) if folder else []
    if folder and (parts := _gguf_parts(cached, tags[:1])) and set(parts) <= set(cached):
        return folder / parts[0]
    try:
        names = [file for file in hub.HfApi().list_repo_files(name) if file.endswith(".gguf")]
        listing = f"It has {', '.join(names)}" if names else "It has no GGUF files"
    except Exception as error:  # The hub is out of reach, or is a mirror that lists nothing.
        names, listing = cached, f"The hub did not list its files ({_reason(error)})"
        with contextlib.suppress(OSError):
            names += [file for file in _usual_names(name, tags) if _hub_has(name, file)]
    if not (parts := _gguf_parts(names, tags)):
        wanted = "safetensors or GGUF weights" if "" in tags else f"GGUF file for {tags[0]}"
        raise FileNotFoundError(
            f"{name} is not a folder, and no {wanted} could be found under that name on the "
            f"Hugging Face hub. {listing}. Check the name, the connection, and `hf auth login` for "
            f"a gated model. To name a GGUF file, give {name}:FILE.gguf."
        )
    paths = [path for part in parts if (path := _fetch(name, part))]
    if len(paths) < len(parts):
        raise FileNotFoundError(f"The hub lacks a part of {parts[0]} in {name}. Choose another.")
    return paths[0]


def _usual_names(name: str, tags: list[str]) -> list[str]:
    stem = re.sub("(?i)-gguf$", "", name.rpartition("/")[2])
    usual = [f"{stem}{mark}{tag}.gguf" for tag in filter(None, tags) for mark in "-."]
    return tags if tags[0].endswith(".gguf") else sorted({*usual, *map(str.lower, usual)})


def _gguf_parts(names: list[str], tags: list[str]) -> list[str]:
    """Returns the files of the first model whose name has a tag. The empty tag matches any."""
    for tag in tags:
        # The tag starts a word, so that F16 does not match BF16.
        pattern = re.compile(rf"(?<![^\W_]){re.escape(tag)}([.-]|$)" if tag else "", re.IGNORECASE)
        for name in filter(pattern.search, names):
            if _AUXILIARY.search(Path(name).name) and name != tag:
                continue
            if not (part := _PART.fullmatch(name)):
                return [name]
            if int(part[2]) == 1:
                return [f"{part[1]}-{n + 1:05}-of-{part[3]}.gguf" for n in range(int(part[3]))]
    return []


def _snapshot(name: str) -> Path | None:
    """Returns the cached folder of a repository's main branch, if any of it was downloaded."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    ref = repository / "refs" / "main"
    return repository / "snapshots" / ref.read_text().strip() if ref.is_file() else None


def _download(name: str) -> Path:
    if (config := _fetch(name, files.CONFIG)) is None:
        raise FileNotFoundError(f"{name} has no {files.CONFIG} on the hub. Check the name.")
    folder = config.parent

    def fetch(file: str) -> bool:
        if not (folder / file).is_file() and _fetch(name, file) not in (None, folder / file):
            raise OSError(f"{name} changed on the hub while it was downloaded. Try again.")
        return (folder / file).is_file()

    while unknown := _unknown_files(name, folder):  # Some files call for others.
        for file in itertools.filterfalse(fetch, unknown):
            _mark_absent(folder, file)
    if (folder / files.ADAPTER_CONFIG).is_file():  # What cannot run is refused before its weights.
        check_readable(folder)
    read_config(files.read_side_files(folder))
    if not files.weight_files(folder):
        any(map(fetch, files.WEIGHTS))
    for file in files.weight_files(folder):
        fetch(file)
    return folder


def _fetch(name: str, file: str) -> Path | None:
    """Downloads a file into the cache. Returns None if the hub does not have it."""
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(name, file))
    except Exception as error:  # The HTTP client's errors share no base with the hub's own.
        if _is_absent(error):
            return None
        raise _refusal(name, error) from error


def _ask(name: str, file: str) -> Exception | None:
    """Returns the reason, if the hub would not serve a file."""
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file))
    except Exception as error:
        return error
    return None


def _hub_has(name: str, file: str) -> bool:
    if (error := _ask(name, file)) and not _is_absent(error):
        raise _refusal(name, error) from error
    return error is None


def _is_absent(error: Exception) -> bool:
    # A mirror's bare 404 arrives as the cause of an error about the connection.
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(r is not None and r.status_code in _ABSENT for r in responses)


def _config(folder: Path) -> tuple[Settings, type[Family]]:
    config = text_model(Settings(files.read_json(folder / files.CONFIG)))
    return config, find_family(config.get("model_type", str))


def _has_weights(folder: Path) -> bool:
    weights = files.weight_files(folder)
    return bool(weights) and all((folder / file).is_file() for file in (files.CONFIG, *weights))


def _unknown_files(name: str, folder: Path) -> list[str]:
    """Names the side files that a snapshot lacks, and that the hub may have."""
    import huggingface_hub as hub

    config, family = _config(folder)
    wanted = [file for kind, own in _SIDE_FILES.items() if issubclass(family, kind) for file in own]
    wanted.append(files.ADAPTER_CONFIG)
    if (folder / files.MODULES).is_file():
        wanted += files.OF_SENTENCE_MODELS
        wanted += () if (folder / files.SENTENCE_CONFIG).is_file() else files.OLD_SENTENCE_CONFIGS
    if files.WORD_PIECES in wanted and (folder / files.TOKENIZER).is_file():
        wanted.remove(files.WORD_PIECES)
    if config.section(SECTION, {}).values.get("quant_method") in ("gptq", "awq"):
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


def _needed_offline(folder: Path, unknown: list[str]) -> list[str]:
    config, family = _config(folder)
    spared = set(_RARE)
    if issubclass(family, DecoderFamily):  # Few decoders are for embedding.
        spared.add(files.MODULES)
    elif read_labels(config):  # A classifier does not pool.
        spared |= {files.MODULES, *files.OF_SENTENCE_MODELS}
    return [file for file in unknown if file not in spared]


def _absence_marker(folder: Path, file: str) -> Path:
    """The hub's library keeps such markers too, but not for a mirror that names no commit."""
    return folder.parents[1] / ".bitfold_absent" / folder.name / file


def _mark_absent(folder: Path, file: str) -> None:
    (marker := _absence_marker(folder, file)).parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _refusal(name: str, error: Exception) -> OSError:
    return OSError(
        f"{name} is not a folder, and the Hugging Face hub did not give it ({_reason(error)}). "
        "Check the name, the connection, and `hf auth login` for a gated model."
    )
