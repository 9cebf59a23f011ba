"""A folder's tensors: mapped from disk, checked against the config, and laid out for the model."""

import dataclasses
import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from bitfold.formats import QArray
from bitfold.io import read_tensors
from bitfold.models import files, gpt2
from bitfold.models.config import FAMILIES, Config, parse_config
from bitfold.models.encoders.config import ENCODER_FAMILIES, EncoderConfig, parse_encoder
from bitfold.models.encoders.model import ImageEncoder, TextEncoder, assemble, network_of
from bitfold.models.layers import Params, Shapes
from bitfold.models.model import LanguageModel
from bitfold.models.network import family_of
from bitfold.models.settings import Settings
from bitfold.models.tokenizer import Tokenizer

_HEAD = "lm_head.weight"
_FLOATS = {"F16": np.float16, "BF16": jnp.bfloat16, "F32": np.float32, "F64": np.float64}
# By rank. PyTorch's matrices and kernels are `[outputs, inputs, *space]`.
_FROM_TORCH = {2: (1, 0), 4: (2, 3, 1, 0)}


class Checkpoint:
    """Opens a folder as `model`, whose float tensors are views of the files, in their own dtype."""

    def __init__(self, folder: Path) -> None:
        side_files = files.read_side_files(folder)
        config = read_config(side_files)
        names = files.weight_files(folder)
        if not names:
            raise FileNotFoundError(
                f"{folder} has no {files.FLOAT_WEIGHTS} or {files.SHARD_INDEX}. "
                "Weights must be safetensors; transformers' save_pretrained writes them."
            )
        self._maps: list[mmap.mmap] = []
        self.packed = names == [files.PACKED_WEIGHTS]
        tensors: Params = {}
        metadata: dict[str, str] = {}
        if self.packed:
            tensors, metadata = read_tensors(folder / files.PACKED_WEIGHTS)
        for name in () if self.packed else names:
            tensors |= self._map(folder / name)
        self.model: LanguageModel | TextEncoder | ImageEncoder
        if isinstance(config, Config):
            config = _bind(config, tensors)
            # GPT-2's Conv1D layers are the only ones to be stored as they are used.
            flipped = tables(config) if config.family == "gpt2" else None
            params = self._select(tensors, _shapes(config), flipped)
            _check_unused(tensors, params)
            self.model = LanguageModel(config, params, Tokenizer(side_files))
        else:
            tensors = {_modern_name(name): tensor for name, tensor in tensors.items()}
            if any(name.startswith(f"{config.family}.") for name in tensors):
                config = dataclasses.replace(config, prefix=f"{config.family}.")
            params = self._select(tensors, network_of(config).shapes(config))
            self.model = assemble(config, params, side_files)
        errors = files.parse_json(metadata.get("errors", "{}").encode(), folder / names[0])
        known = [(name, error) for name, error in errors.items() if isinstance(error, float)]
        self.model = dataclasses.replace(self.model, errors=tuple(known))
        self.release()

    def release(self) -> None:
        """Lets go of the pages read so far, which would otherwise add up to the whole files."""
        for mapping in self._maps:
            mapping.madvise(mmap.MADV_DONTNEED)

    def _map(self, path: Path) -> Params:
        """Returns a file's float tensors, and for any other the name of its dtype."""
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing, though the index lists it. Restore it.")
        try:
            with safetensors.safe_open(path, "np"):
                pass  # It checks the header against the file, but would copy every tensor.
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path} is truncated or is not a safetensors file ({error}). Download it again."
            ) from None
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, mapping = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._maps.append(mapping)
        header.pop("__metadata__", None)

        def view(entry: dict[str, Any]) -> np.ndarray | str:
            if entry["dtype"] not in _FLOATS:
                return str(entry["dtype"])
            count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
            flat = np.frombuffer(mapping, _FLOATS[entry["dtype"]], count, offset)
            return flat.reshape(entry["shape"])

        return {name: view(entry) for name, entry in header.items()}

    def _select(self, tensors: Params, shapes: Shapes, flipped: list[str] | None = None) -> Params:
        """Returns the tensors of `shapes`. Those `flipped`, by default all, lie as in PyTorch."""
        params = {}
        for name, shape in shapes.items():
            is_flipped = not self.packed and (flipped is None or name in flipped)
            axes = _FROM_TORCH.get(len(shape)) if is_flipped else None
            params[name] = _checked(name, tensors.get(name), shape, axes)
        return params


def read_config(side_files: Mapping[str, bytes]) -> Config | EncoderConfig:
    """Returns the description of a folder's network, or refuses what cannot be run."""
    settings = Settings(files.parse_json(side_files[files.CONFIG], files.CONFIG))
    family = settings.choice("model_type", (*FAMILIES, *ENCODER_FAMILIES))
    if settings.values.get("quantization_config"):
        raise ValueError(
            f"{files.CONFIG} has a quantization_config: another library has quantized this "
            "checkpoint. Use the float original."
        )
    return parse_config(settings) if family in FAMILIES else parse_encoder(settings, side_files)


def tables(config: Config) -> list[str]:
    """Names the matrices that have a column for each token or position."""
    positions = [config.prefix + gpt2.POSITIONS] if config.family == "gpt2" else []
    return [config.table, config.head, *positions]


def to_float32(name: str, tensor: np.ndarray) -> np.ndarray:
    """Returns a contiguous float32 copy of a tensor whose values must all be finite."""
    result = np.empty(tensor.shape, np.float32)
    # In strips, so that transposing stays within the cache and checking takes little memory.
    for start in range(0, tensor.shape[-1], 256):
        with np.errstate(over="ignore"):
            strip = tensor[..., start : start + 256].astype(np.float32)
        if not np.isfinite(strip).all():
            raise ValueError(f"{name} is not finite: it holds NaN or infinity. Restore the file.")
        result[..., start : start + 256] = strip
    return result


def _checked(name: str, tensor: Any, shape: tuple[int, ...], axes: tuple[int, ...] | None) -> Any:
    """Returns `tensor`, transposed by any `axes`, if it then has `shape`."""
    if tensor is None:
        raise ValueError(
            f"The checkpoint has no tensor {name}, which {files.CONFIG} calls for. "
            "Check that the two belong together."
        )
    if isinstance(tensor, str):
        raise ValueError(f"{name} is stored as {tensor}. Use a {'/'.join(_FLOATS)} checkpoint.")
    expected = tuple(shape[axis] for axis in np.argsort(axes)) if axes else shape
    if tensor.shape != expected:
        raise ValueError(
            f"{name} has shape {tensor.shape}, where {files.CONFIG} calls for {expected}. "
            "Check that the two belong together."
        )
    return tensor.transpose(axes) if axes else tensor


def _check_unused(tensors: Params, params: Params) -> None:
    buffers = ("rotary_emb.inv_freq", "attn.bias", "attn.masked_bias", _HEAD)
    for name in tensors:
        if name not in params and not name.endswith(buffers):
            raise ValueError(
                f"The checkpoint has a tensor {name}, which {files.CONFIG} has no place for. "
                "Check that the two belong together."
            )


def _modern_name(name: str) -> str:
    """The first BERT checkpoints have TensorFlow's names for a norm's weights."""
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _bind(config: Config, tensors: Params) -> Config:
    """Fills in the names that this checkpoint gives its tensors, tying as transformers does."""
    family = family_of(config)
    prefix = family.PREFIX if any(name.startswith(family.PREFIX) for name in tensors) else ""
    table, head = prefix + family.TABLE, _HEAD
    if config.tied and (head not in tensors or _same(tensors.get(table), tensors[head])):
        head = table
    elif config.tied and table not in tensors:
        table = head
    return dataclasses.replace(config, prefix=prefix, table=table, head=head, tied=table == head)


def _same(a: np.ndarray | QArray | None, b: np.ndarray | QArray) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
        return False
    return a.ndim == 2 and all(map(np.array_equal, a, b))  # By rows, to take little memory.


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    body = {config.prefix + name: shape for name, shape in family_of(config).shapes(config).items()}
    table = (config.width, config.vocabulary)
    return {config.table: table} | body | {config.head: table}
