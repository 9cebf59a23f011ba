"""The models that are measured, and their quantized and exported forms, made once."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from bitfold import Budget, models
from bitfold.io import atomic_folder
from bitfold.models.compress.recipes import quantize_each

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "default"
RANDOM = "random-1B"
MODELS = (SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct", RANDOM)


def short_name(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct")


def source(model: str, work: Path) -> str:
    if model != RANDOM:
        return model
    if not (work / RANDOM).exists():
        _write_random_llama(work / RANDOM)
    return str(work / RANDOM)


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
        models.export_gguf(gguf, folder)
    return gguf


def _folder(model: str, recipe: str, work: Path) -> Path:
    return work / f"{short_name(model)} {recipe}".replace(" ", "-").replace("/", "-")


def _write_random_llama(folder: Path) -> None:
    """Writes 1.07 billion random weights, too many for any cache, with SmolLM2's vocabulary."""
    width, inner, layers, key_width = 2048, 5632, 22, 256
    config = json.loads(Path(huggingface_hub.hf_hub_download(SMALL, "config.json")).read_text())
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 4}
    block = {
        **{f"self_attn.{name}_proj": (width, width) for name in "qo"},
        **{f"self_attn.{name}_proj": (key_width, width) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")},
        **{f"{name}_layernorm": (width,) for name in ("input", "post_attention")},
        "mlp.down_proj": (width, inner),
    }
    shapes = {f"layers.{i}.{name}": block[name] for i in range(layers) for name in block}
    shapes |= {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": (
            0.02 * rng.standard_normal(shape, np.float32) + (len(shape) == 1)
        ).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    with atomic_folder(folder) as draft:
        safetensors.numpy.save_file(tensors, draft / "model.safetensors")
        (draft / "config.json").write_text(json.dumps(config))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(huggingface_hub.hf_hub_download(SMALL, name), draft / name)
