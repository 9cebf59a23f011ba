"""The models that are measured, and their quantized and exported forms, made once."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from bitfold import Budget, models
from bitfold.io.atomic import atomic_folder
from bitfold.models.compress.recipes import quantize_each
from bitfold.models.families import DecoderFamily
from bitfold.models.families.registry import parse_config
from bitfold.models.metadata.settings import Settings

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT = "default"
MODELS = (SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct", "random-1B")
# Random weights, too many for any cache. These are the settings that differ from transformers'
# defaults: for a Llama of 1.07 billion weights, for Gemma 3 1B, and for Qwen3.5-0.8B.
RANDOM: dict[str, dict[str, Any]] = {
    "random-1B": {
        "model_type": "llama",
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    "random-gemma3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    "random-qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
}


def short_name(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct").removesuffix("-instruct")


def source(model: str, work: Path) -> str:
    if model not in RANDOM:
        return model
    if not (work / model).exists():
        _write_random(work / model, RANDOM[model] | {"tie_word_embeddings": True})
    return str(work / model)


def quantized(model: str, recipe: str, work: Path) -> Path:
    """A recipe is `DEFAULT`, a format, or a format and a method, as in "int4 gptq"."""
    folder = _folder(model, recipe, work)
    if not folder.exists():
        format, _, method = recipe.partition(" ")
        options = {} if recipe == DEFAULT else {"format": format, "method": method or None}
        models.save(folder, models.quantize(source(model, work), **options))
    return folder


def budgeted(model: str, sizes: Sequence[float], work: Path) -> list[Path]:
    """Returns the model at so many bits a weight each, from one calibration."""
    folders = {bits: _folder(model, f"{bits} bits", work) for bits in sizes}
    if missing := [Budget(bits) for bits, folder in folders.items() if not folder.exists()]:
        lms = quantize_each(source(model, work), missing)
        for budget, lm in zip(missing, lms, strict=True):
            models.save(folders[budget.bits_per_weight], lm)
    return list(folders.values())


def exported(folder: Path) -> Path:
    gguf = folder.with_name(f"{folder.name}.gguf")
    if not gguf.exists():
        models.export_gguf(gguf, folder, allow_changes=True)
    return gguf


def for_ctranslate2(model: str, work: Path) -> str:
    """Returns the folder of the model in CTranslate2's int8."""
    import ctranslate2

    if not (folder := _folder(model, "ctranslate2", work)).exists():
        converter = ctranslate2.converters.TransformersConverter(
            model, copy_files=["tokenizer.json"]
        )
        converter.convert(str(folder), quantization="int8")
    return str(folder)


def _folder(model: str, recipe: str, work: Path) -> Path:
    return work / f"{short_name(model)} {recipe}".replace(" ", "-").replace("/", "-")


def _write_random(folder: Path, config: dict[str, Any]) -> None:
    """Writes a checkpoint with SmolLM2's tokenizer, and an embedding table that may be larger."""
    network, rng = parse_config(Settings(config)), np.random.default_rng(0)
    assert isinstance(network, DecoderFamily)
    table = {network.embedding_name: (network.hidden_size, network.vocabulary)}
    tensors = {}
    for name, shape in (network.body_shapes() | table).items():
        w = 0.02 * rng.standard_normal(shape[::-1] if len(shape) == 2 else shape, np.float32)
        tensors[network.base_prefix + name] = (w + (len(shape) == 1)).astype(jnp.bfloat16)
    with atomic_folder(folder) as draft:
        safetensors.numpy.save_file(tensors, draft / "model.safetensors")
        (draft / "config.json").write_text(json.dumps(config))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(huggingface_hub.hf_hub_download(SMALL, name), draft / name)
