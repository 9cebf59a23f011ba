"""A model's tensors: mapped from disk, checked against the config, and laid out for the model."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.io.joined import JoinedArray
from bitfold.io.mapped import DTYPES, FLOATS, MappedFiles
from bitfold.io.tensors import read_metadata, read_tensors
from bitfold.models.base import Model
from bitfold.models.checkpoint.exchange.imported import Imported
from bitfold.models.checkpoint.exchange.linears import SECTION, LinearLayout
from bitfold.models.checkpoint.exchange.quantization_config import parse_layout, parse_sidecar
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.encoders.decoder_states import DecoderStates
from bitfold.models.encoders.encoder import ImageEncoder, TextEncoder
from bitfold.models.encoders.pooling import with_pooling
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import (
    DecoderFamily,
    EncoderDecoderFamily,
    Family,
    ImageEncoderFamily,
    TextEncoderFamily,
)
from bitfold.models.families.registry import find_family, parse_config, text_model, text_tensors
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.models.language_model import LanguageModel
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

Loaded = LanguageModel | TextEncoder | ImageEncoder

# By rank. PyTorch's matrices and kernels are `[outputs, inputs, *space]`.
_FROM_TORCH = {2: (1, 0), 4: (2, 3, 1, 0)}
_QUANTIZED = "is quantized already. Quantize its float original."
# Version 0.1, which kept no record of a folder's files, stored models without applying these keys.
_UNAPPLIED_IN_OLD_FOLDERS = """
    add_cross_attention attention_chunk_size is_encoder_decoder layer_types num_attention_heads
    num_hidden_layers per_layer_config sliding_window
"""
_WEIGHTS_ALONE = (
    "A safetensors file holds weights alone: if bitfold.save wrote it, open it in Python with "
    "bitfold.load(path, like=model)."
)


class Checkpoint:
    """Opens a folder or a GGUF file as `model`, whose float tensors are views, in their own dtype.

    With `float_only`, a quantized one is refused before its weights are read. A folder in which
    only the experts are packed is not, since the rest of it is still to be quantized.
    """

    def __init__(self, path: Path, *, float_only: bool = False) -> None:
        self._path, self._float_only = path, float_only
        self._files = MappedFiles()
        self.release = self._files.release
        self._imported = Imported(self.release)
        self.model = self._open_folder() if path.is_dir() else self._open_gguf()
        self._imported.announce(path)
        self.release()

    def _open_folder(self) -> Loaded:
        folder = self._path
        check_readable(folder)
        side_files = files.read_side_files(folder)
        if (packed := folder / files.PACKED_WEIGHTS).is_file():
            if self._float_only and "float" not in (read_metadata(packed) or {}):
                raise InputError(f"{folder} {_QUANTIZED}")
            return _open_own(packed, side_files)
        config, whole = read_config(side_files), Settings.parse(side_files, files.CONFIG)
        values = text_model(whole).values
        layout = parse_layout(Settings(values))
        if layout and (sidecar := folder / files.QUANTIZE_CONFIG).is_file():
            layout = parse_sidecar(values, files.read_json(sidecar))
        if self._float_only and isinstance(layout, LinearLayout):
            raise InputError(f"{folder} {_QUANTIZED}")
        tensors: Params = {}
        for name in files.weight_files(folder):
            if not (folder / name).is_file():
                raise FileNotFoundError(
                    f"{folder} lacks {name}, which its index lists. Restore it."
                )
            tensors |= self._files.read_safetensors(folder / name)
        if is_part := values["model_type"] != whole.values["model_type"]:
            tensors = text_tensors(tensors)
        if layout:
            tensors = layout.convert(tensors, self._imported)
            del values[SECTION]
        if layout or is_part:  # A folder that this model is saved to holds only what is read here.
            side_files[files.CONFIG] = json.dumps(values, indent=2).encode()
        return _assemble(config, config.arrange(tensors), side_files, as_used=False)

    def _open_gguf(self) -> Loaded:
        # The gguf package is slow to import.
        from bitfold.models.checkpoint.exchange.gguf_import import GgufModel

        try:
            source = GgufModel(self._path, self._files.read_bytes)
            if self._float_only and source.is_packed:
                raise InputError(f"It {_QUANTIZED}")
            config, tensors = read_config(source.side_files), source.tensors(self._imported)
            return _assemble(config, tensors, source.side_files, as_used=True)
        except ValueError as error:
            advice = "" if self._path.suffix == ".gguf" else f" {_WEIGHTS_ALONE}"
            raise InputError(f"{self._path}: {error}{advice}") from None


def check_readable(folder: Path) -> None:
    """Refuses a folder that lacks a config or safetensors weights, or that holds an adapter."""

    def has(name: str) -> bool:
        return (folder / name).is_file()

    if has(files.CONFIG) and any(map(has, files.WEIGHTS)) and not has(files.ADAPTER_CONFIG):
        return
    files.refuse_unreadable(folder, has)
    raise FileNotFoundError(
        f"{folder} has no {files.FLOAT_WEIGHTS if has(files.CONFIG) else files.CONFIG}. Give a "
        "folder that transformers' save_pretrained wrote. For GGUF, name the file."
    )


def read_config(side_files: Mapping[str, bytes], ignored: str = "") -> Family:
    """Returns the description of a folder's network, or refuses what cannot be run."""
    settings = text_model(Settings.parse(side_files, files.CONFIG))
    settings.ignore(ignored)
    find_family(settings.get("model_type", str))
    parse_layout(settings)
    config = parse_config(settings)
    return with_pooling(config, side_files) if isinstance(config, TextEncoderFamily) else config


def check_loadable(model: Model) -> None:
    """Refuses a model whose folder would not load, or would load as another model."""
    config = read_config(model.side_files)
    try:
        again = _assemble(config, model.params, model.side_files, as_used=True)
    except ValueError as error:
        raise InputError(f"This model would not load again, so it is not saved. {error}") from None
    if again.config != model.config or again.params.keys() != model.params.keys():
        raise InputError(
            f"This model's config or tensors are no longer those that its {files.CONFIG} "
            "describes, so it would load differently. Edit the float folder, and quantize that."
        )


def to_float32(name: str, tensor: np.ndarray | JoinedArray) -> np.ndarray:
    """Returns a contiguous float32 copy of a tensor whose values must all be finite."""
    tensor, result = np.asarray(tensor), np.empty(tensor.shape, np.float32)
    # In strips, so that transposing stays within the cache and checking takes little memory.
    for start in range(0, tensor.shape[-1], 256):
        with np.errstate(over="ignore"):
            strip = tensor[..., start : start + 256].astype(np.float32)
        if not np.isfinite(strip).all():
            raise InputError(f"{name} is not finite: it holds NaN or infinity. Restore the file.")
        result[..., start : start + 256] = strip
    return result


def _open_own(weights: Path, side_files: Mapping[str, bytes]) -> Loaded:
    tensors, metadata = read_tensors(weights)

    def recorded(key: str, kind: type) -> tuple[Any, ...]:
        values = files.parse_json(str(metadata.get(key, {})).encode(), weights)
        return tuple((name, value) for name, value in values.items() if isinstance(value, kind))

    config = read_config(side_files, "" if "files" in metadata else _UNAPPLIED_IN_OLD_FOLDERS)
    model = _assemble(config, tensors, side_files, as_used=True)
    return dataclasses.replace(
        model, errors=recorded("errors", float), notes=recorded("notes", str)
    )


def _assemble(
    config: Family, tensors: Params, side_files: Mapping[str, bytes], as_used: bool
) -> Loaded:
    """With `as_used`, float tensors have the model's layout already. Packed ones always do."""
    tensors = {config.tensor_name(name): tensor for name, tensor in tensors.items()}
    config, params = config.bind(tensors), {}
    is_for_embedding = files.MODULES in side_files
    if isinstance(config, DecoderFamily) and is_for_embedding and config.head not in tensors:
        config = with_pooling(DecoderStates.of(config), side_files)  # It cannot generate.
    for name, shape in config.shapes().items():
        tensor = tensors.get(name)
        is_flipped = config.is_transposed(name) and not as_used and not isinstance(tensor, QArray)
        params[name] = checked_tensor(name, tensor, shape, is_flipped)
    if isinstance(config, DecoderFamily):  # An encoder may come with a head for pretraining.
        _check_unused(tensors, params, config.head_name)
        if isinstance(config, EncoderDecoderFamily):
            return EncoderDecoder(config, params, Tokenizer(side_files))
        return LanguageModel(config, params, Tokenizer(side_files))
    if isinstance(config, TextEncoderFamily):
        return TextEncoder(config, params, Tokenizer(side_files))
    assert isinstance(config, ImageEncoderFamily)
    return ImageEncoder(config, params, tuple(side_files.items()))


def checked_tensor(name: str, tensor: Any, shape: tuple[int, ...], is_flipped: bool) -> Any:
    """Returns `tensor` in the model's layout, if it then has `shape`."""
    axes = _FROM_TORCH.get(len(shape)) if is_flipped else None
    if tensor is None:
        raise _mismatch(f"The checkpoint has no tensor {name}, which its config calls for")
    if isinstance(tensor, str) or tensor.dtype not in FLOATS.values():
        kind = next((k for k in DTYPES if DTYPES[k] == getattr(tensor, "dtype", None)), tensor)
        raise InputError(f"{name} is stored as {kind}. Use a {'/'.join(FLOATS)} checkpoint.")
    expected = tuple(shape[axis] for axis in np.argsort(axes)) if axes else shape
    if tensor.shape != expected:
        raise _mismatch(f"{name} has shape {tensor.shape}, where the config calls for {expected}")
    return tensor.transpose(axes) if axes else tensor


def _check_unused(tensors: Params, params: Params, head: str) -> None:
    buffers = ("rotary_emb.inv_freq", "attn.bias", "attn.masked_bias", head)
    for name, tensor in tensors.items():
        # AutoGPTQ gave every layer a bias.
        is_idle = name.endswith(".bias") and isinstance(tensor, np.ndarray) and not tensor.any()
        if name not in params and not name.endswith(buffers) and not is_idle:
            raise _mismatch(
                f"The checkpoint has a tensor {name}, which its config has no place for"
            )


def _mismatch(problem: str) -> InputError:
    return InputError(f"{problem}. Check that the two belong together.")
