"""Loads and saves LoRA adapters, as folders in PEFT's format."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.formats import shards
from bitfold.formats.packing import pack
from bitfold.formats.qarray import QArray
from bitfold.io.atomic import atomic_folder
from bitfold.io.mapped import FLOATS, MappedFiles
from bitfold.io.paths import StrPath, expanded
from bitfold.models.base import Model, keeping_report
from bitfold.models.checkpoint.exchange import peft_adapters
from bitfold.models.checkpoint.exchange.peft_adapters import Adapter, AdapterConfig
from bitfold.models.checkpoint.hub import locate_adapter
from bitfold.models.checkpoint.opening import checked_tensor, to_float32
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.models.language_model import AnyModel, LanguageModel, refuse_student
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings
from bitfold.qat.lora import paired, with_lora
from bitfold.transform.hooks.hooked import refuse_hooks
from bitfold.transform.hooks.low_rank import check_finite
from bitfold.transform.wrappers.quantized import Quantized, unwrapped


def load_lora(model: AnyModel, adapter: StrPath) -> Any:
    """Returns a copy of a float or quantized model with a PEFT adapter applied, as by `with_lora`.

    `adapter` is a folder or a hub name. Tensors that it holds whole, such as `modules_to_save`,
    replace the model's, and are packed in int8 if those were packed. A language model also takes
    the tokenizer and chat template in the folder. Variants such as DoRA are refused.
    """
    model, folder = _checkpoint_model(model), locate_adapter(adapter)
    refuse_hooks(model, "Load an adapter into the model without them.")
    model = _with_usual_table(model) if isinstance(model, LanguageModel) else model
    values = files.read_json(folder / files.ADAPTER_CONFIG)
    config = AdapterConfig(Settings(values, files.ADAPTER_CONFIG))
    found = peft_adapters.from_peft(model, config, _read_tensors(folder / files.ADAPTER_WEIGHTS))
    if isinstance(model, LanguageModel):
        model = _with_tokenizer(_with_own_head(model, found), folder)
    params = dict(model.params)
    for name, tensor in found.replacements.items():
        old = params[name]
        new = checked_tensor(name, tensor, old.shape, model.config.is_transposed(name))
        new = pack(new, "int8", old.axes) if isinstance(old, QArray) else jax.device_put(new)
        params[name] = shards.put_like(new, old)
    pairs = found.factors.items()
    factors = {
        f"{name}.{part}": x for name, pair in pairs for part, x in zip("ab", pair, strict=True)
    }
    return with_lora(dataclasses.replace(model, params=params), factors)


def save_lora(
    folder: StrPath,
    model: AnyModel,
    factors: Mapping[str, jax.Array],
    scale: float = 1.0,
    *,
    base_model: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes what `with_lora(model, factors, scale)` adds to a model as a PEFT adapter.

    `base_model` is the hub name or folder that PEFT's `AutoPeftModel` is to load. The folder must
    be new or empty, unless `overwrite` is set, which replaces the adapter in it.
    """
    model, folder = _checkpoint_model(model), expanded(folder)
    pairs = jax.tree.map(lambda x: meshes.to_host(x).astype(np.float32), paired(model, factors))
    for name, pair in pairs.items():
        check_finite(name, pair)
    if not pairs or not 0 < scale < np.inf:
        raise InputError("An adapter needs factors, and a positive scale. Use lora_factors().")
    values, tensors = peft_adapters.to_peft(model, pairs, float(scale))
    values["base_model_name_or_path"] = base_model
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}

    def write() -> None:
        if (folder / files.CONFIG).exists():
            raise FileExistsError(f"{folder} holds a model. Give the adapter a folder of its own.")
        with atomic_folder(folder, overwrite) as draft:
            _refuse_leftovers(folder, model)
            (draft / files.ADAPTER_CONFIG).write_text(json.dumps(values, indent=2), "utf-8")
            data = safetensors.numpy.save(tensors, {"format": "pt"})
            (draft / files.ADAPTER_WEIGHTS).write_bytes(data)

    meshes.write_once(write, (model, factors))


def _refuse_leftovers(folder: Path, model: Model) -> None:
    """An earlier adapter's chat template, say, would be loaded with the new one."""
    found = files.read_side_files(folder) if folder.is_dir() else {}
    for name in files.OF_LANGUAGE_MODELS:
        if name in found and found[name] != model.side_files.get(name):
            raise FileExistsError(
                f"{folder / name} is not this model's, and would be loaded with the new adapter. "
                "Move that file away, or choose another folder."
            )


def _checkpoint_model(model: AnyModel) -> Model:
    refuse_student(model)
    if not isinstance(inner := unwrapped(model), Model):
        raise UsageError(
            f"PEFT's adapters are for models from models.load, not a {type(inner).__name__}. For "
            "your own model, use bitfold.save(path, qat.with_lora(model, factors))."
        )
    return keeping_report(model) if isinstance(model, Quantized) else model


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    tensors = MappedFiles().read_safetensors(path)
    for name, tensor in tensors.items():
        if isinstance(tensor, str) or tensor.dtype not in FLOATS.values() or not tensor.ndim:
            raise InputError(f"{name} in {path} is not an array of floats, as those of LoRA are.")
    if not tensors:
        raise InputError(f"{path} holds no tensors. Save the adapter again.")
    return {name: to_float32(name, tensor) for name, tensor in tensors.items()}


def _with_usual_table(lm: LanguageModel) -> LanguageModel:
    """Renames a tied table that its checkpoint holds under the head's name."""
    table, usual = lm.config.embedding, lm.config.prefix + lm.config.embedding_name
    if table == usual:
        return lm
    params = {usual if name == table else name: w for name, w in lm.params.items()}
    return dataclasses.replace(lm, config=lm.config.bind(params), params=params)


def _with_own_head(lm: LanguageModel, adapter: Adapter) -> LanguageModel:
    """Unties the head if the adapter treats it and the table apart, or else drops its tensors."""
    table, head = lm.config.embedding, lm.config.head_name
    if not lm.config.tied:
        return lm
    ours, theirs = (jax.tree.leaves([own.get(name) for own in adapter]) for name in (table, head))
    if len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs)):
        for own in adapter:
            own.pop(head, None)
        return lm
    config = dataclasses.replace(lm.config, head=head, tied=False)
    # The same arrays would count as tied.
    copy = jax.tree.map(lambda x: x.copy(), lm.params[table])
    return dataclasses.replace(lm, config=config, params=lm.params | {head: copy})


def _with_tokenizer(lm: LanguageModel, folder: Path) -> LanguageModel:
    """Trainers save the tokenizer beside the adapter, often with a new chat template."""
    theirs, kept = files.read_side_files(folder), dict(lm.side_files)
    if files.TOKENIZER in theirs:
        kept = {name: data for name, data in kept.items() if name not in files.OF_TOKENIZERS}
    if b'"chat_template"' in theirs.get(files.TOKENIZER_CONFIG, b""):
        kept.pop(files.CHAT_TEMPLATE, None)
    new = {name: theirs[name] for name in files.OF_LANGUAGE_MODELS if name in theirs}
    return dataclasses.replace(lm, tokenizer=Tokenizer(kept | new)) if new else lm
