"""The names of the files in a model folder, and the reading of its small ones."""

import json
from pathlib import Path
from typing import Any

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
WORD_PIECES = "vocab.txt"  # Older BERT folders have it in place of a tokenizer.json.
PREPROCESSOR = "preprocessor_config.json"
# Those that sentence-transformers adds.
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
FLOAT_WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# Not `model.safetensors`, so that other libraries do not take packed codes for weights.
PACKED_WEIGHTS = "bitfold.safetensors"

# Everything but the weights. These travel unchanged into a quantized folder.
SIDE_FILES = (
    CONFIG,
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WORD_PIECES,
    PREPROCESSOR,
    MODULES,
    POOLING,
    SENTENCE_CONFIG,
)


def parse_json(data: bytes, name: str | Path, kind: type = dict) -> Any:
    """Returns the JSON object, or list, in `data`, the contents of the file `name`."""
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON ({error}). Restore the file.") from None
    if not isinstance(value, kind):
        noun = "object" if kind is dict else "list"
        raise ValueError(f"{name} does not hold a JSON {noun}. Restore the file.")
    return value


def read_text(path: Path) -> str:
    """Returns the contents of a user's UTF-8 file, which must hold some text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with text in it.")
    return text


def read_side_files(folder: Path) -> dict[str, bytes]:
    """Returns the contents of each of `SIDE_FILES` that `folder` has."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}. Give a Hugging Face model folder.")
    return {name: (folder / name).read_bytes() for name in SIDE_FILES if (folder / name).is_file()}


def weight_files(folder: Path) -> list[str]:
    """Returns the names of the files that should hold the weights of `folder`."""
    for name in (PACKED_WEIGHTS, FLOAT_WEIGHTS):
        if (folder / name).is_file():
            return [name]
    index = folder / SHARD_INDEX
    if not index.is_file():
        return []
    shards = parse_json(index.read_bytes(), index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise ValueError(f"{index} needs a weight_map from tensors to files in the same folder.")
    return sorted(set(shards.values()))
