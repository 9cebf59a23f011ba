"""The names of the files in a model folder, and the reading of the small ones."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bitfold.errors import InputError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
QUANTIZE_CONFIG = "quantize_config.json"  # GPTQ's tools keep a second copy of their settings here.
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
PREPROCESSOR = "preprocessor_config.json"
# Those of older folders.
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
WORD_PIECES = "vocab.txt"
# Those that sentence-transformers adds.
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
SENTENCE_MODEL = "config_sentence_transformers.json"
NORMALIZE = "2_Normalize/config.json"
# The names that sentence-transformers tries next, in its order.
OLD_SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

FLOAT_WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# Not `model.safetensors`, so that other libraries do not take packed codes for weights.
PACKED_WEIGHTS = "bitfold.safetensors"
WEIGHTS = PACKED_WEIGHTS, FLOAT_WEIGHTS, SHARD_INDEX
ADAPTER_CONFIG = "adapter_config.json"  # With PEFT installed, transformers applies the adapter.
ADAPTER_WEIGHTS = "adapter_model.safetensors"

OF_TOKENIZERS = TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS
OF_LANGUAGE_MODELS = GENERATION_CONFIG, CHAT_TEMPLATE, *OF_TOKENIZERS
OF_TEXT_ENCODERS = MODULES, WORD_PIECES, *OF_TOKENIZERS
OF_SENTENCE_MODELS = POOLING, NORMALIZE, SENTENCE_CONFIG, SENTENCE_MODEL
# Everything but the weights. These travel unchanged into a quantized folder.
SIDE_FILES = sorted(
    {CONFIG, PREPROCESSOR, *OF_LANGUAGE_MODELS, *OF_TEXT_ENCODERS, *OF_SENTENCE_MODELS}
)
_MAX_BYTES = 64 << 20

# What a folder that bitfold cannot read holds instead, by a file that marks it.
_PICKLES = (
    "has its weights only as PyTorch pickles (.bin), which can run code. Convert them to "
    "safetensors: load the model in transformers, and call save_pretrained(folder)."
)
_ONNX = "is an ONNX export. Give the transformers checkpoint that it was exported from."
_UNREADABLE = {
    ADAPTER_CONFIG: (
        f"holds a PEFT adapter ({ADAPTER_CONFIG}), which is not a whole model. Give its base "
        "model, from a folder without the adapter, and apply the adapter with --lora or "
        "bitfold.models.load_lora."
    ),
    "model_index.json": (
        "is a diffusers pipeline, which bitfold.models does not run. Give a JAX port of its "
        "network to bitfold.quantize."
    ),
    "pytorch_model.bin": _PICKLES,
    "pytorch_model.bin.index.json": _PICKLES,
    "model.onnx": _ONNX,
    "onnx/model.onnx": _ONNX,
}


def parse_json(data: bytes, name: str | Path, kind: type = dict, remedy: str = "Restore") -> Any:
    """Returns the JSON object, or list, in `data`, the contents of the file `name`."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). {remedy} the file.") from None
    if not isinstance(value, kind):
        noun = "object" if kind is dict else "list"
        raise InputError(f"{name} does not hold a JSON {noun}. {remedy} the file.")
    return value


def read_json(path: Path) -> Any:
    return parse_json(read_small(path), path)


def decode(side_files: Mapping[str, bytes], name: str) -> str:
    try:
        return side_files[name].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None


def refuse_unreadable(model: str | Path, has: Callable[[str], bool]) -> None:
    """Refuses the kinds of checkpoint that bitfold cannot read, given a test for their files."""
    for file in filter(has, _UNREADABLE):
        raise InputError(f"{model} {_UNREADABLE[file]}")


def read_side_files(folder: Path) -> dict[str, bytes]:
    """Returns the contents of each of `SIDE_FILES` that `folder` has."""
    paths = {name: folder / name for name in SIDE_FILES}
    spellings = (folder / name for name in (SENTENCE_CONFIG, *OLD_SENTENCE_CONFIGS))
    paths[SENTENCE_CONFIG] = next(filter(Path.is_file, spellings), folder / SENTENCE_CONFIG)
    return {name: read_small(path) for name, path in paths.items() if path.is_file()}


def write_side_files(folder: Path, side_files: Mapping[str, bytes]) -> None:
    for name, data in side_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def weight_files(folder: Path) -> list[str]:
    """Returns the names of the files that should hold the weights of `folder`."""
    for name in (PACKED_WEIGHTS, FLOAT_WEIGHTS):
        if (folder / name).is_file():
            return [name]
    index = folder / SHARD_INDEX
    if not index.is_file():
        return []
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise InputError(f"{index} needs a weight_map from tensors to files in the same folder.")
    return sorted(set(shards.values()))


def read_small(path: Path) -> bytes:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB. Restore the file.")
    return path.read_bytes()
