"""Exports a language model as a compressed-tensors folder, for transformers and vLLM."""

import codecs
import collections
import contextlib
import errno
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.format import Format, weight_spelling
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import to_codes
from bitfold.formats.strips import split_strips, strip_slices
from bitfold.io.atomic import atomic_file, atomic_folder
from bitfold.io.bitstreams import to_stream
from bitfold.io.export_targets import COMPRESSED_TENSORS, as_rows, check_weight
from bitfold.models.checkpoint.exchange.linears import SECTION
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.language_model import LanguageModel
from bitfold.models.metadata import files

_PACKING = "pack-quantized"
_METADATA = {"format": "pt", "writer": "bitfold"}


def check_model(lm: LanguageModel) -> None:
    """Refuses a model that no format of its weights would make exportable."""
    config = lm.config
    if odd := [
        n
        for n, w in lm.params.items()
        if w.ndim > 2 or (w.ndim == 2 and not config.is_transposed(n))
    ]:
        raise InputError(
            f"compressed-tensors holds only Linear layers, not stacks or Conv1D ones such as "
            f"{odd[0]}: transformers would load them wrongly. Export this model in another format."
        )


def fused(config: DecoderFamily) -> list[tuple[str, ...]]:
    """Names the matrices that vLLM joins, and so needs in one format."""
    groups = (
        [f"{config.layer_prefix(index)}{name}.weight" for name in sublayer.inputs]
        for index in range(config.layers)
        for sublayer in config.sublayers
    )
    shapes = config.shapes()  # A layer may lack some, such as the keys that it shares.
    return [tuple(name for name in group if name in shapes) for group in groups]


def in_float(config: DecoderFamily) -> list[str]:
    """Names the matrices that go out in float, whatever their format."""
    return list(dict.fromkeys((*config.embeddings, config.head)))


def write_model(
    folder: Path, lm: LanguageModel, progress: Callable[[int, int], None] | None, overwrite: bool
) -> None:
    """Writes a model that has passed `check_model`."""
    _check_destination(folder)
    config = lm.config
    packed = {name: w for name, w in lm.params.items() if isinstance(w, QArray)}
    widened = [name for name in in_float(config) if packed.pop(name, None)]
    if not packed:
        raise InputError("This model has no quantized layers. Quantize it with --to int4 first.")
    for name, w in packed.items():
        check_weight(COMPRESSED_TENSORS, name, w)
    names = {name: config.base_prefix + name.removeprefix(config.prefix) for name in lm.params}
    names |= {config.head: config.head_name}
    names |= {config.embedding: config.base_prefix + config.embedding_name}
    formats = {
        names[name].removesuffix(".weight"): packed[name].format if name in packed else None
        for name, w in lm.params.items()
        if w.ndim == 2 and name not in in_float(config)
    }
    values = files.parse_json(lm.side_files[files.CONFIG], files.CONFIG)
    # In bfloat16, the scales would be rounded as they are loaded.
    dtype = "float16" if config.fits_float16 else "float32"
    values |= {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": config.tied}
    values[SECTION] = _describe(formats, config.head_name)

    size = sum(w.nbytes if name in packed else 2 * w.size for name, w in lm.params.items())
    with atomic_folder(folder, overwrite, size=size, stale=files.SIDE_FILES) as draft:
        tensors: dict[str, np.ndarray] = {}
        for done, (name, w) in enumerate(lm.params.items(), start=1):
            parts = _packed_parts(w) if name in packed else {"": _floats(name, w)}
            tensors |= {names[name] + suffix: part for suffix, part in parts.items()}
            if progress:
                progress(done, len(lm.params))
        with atomic_file(draft / files.FLOAT_WEIGHTS) as weights:  # It restores the permissions.
            try:
                safetensors.numpy.save_file(tensors, weights, _METADATA)
            except safetensors.SafetensorError as error:
                raise OSError(errno.EIO, str(error).rpartition(": ")[2], str(weights)) from None
        own = {files.CONFIG: json.dumps(values, indent=2).encode()}
        # transformers does not expect a byte order mark.
        kept = {name: data.removeprefix(codecs.BOM_UTF8) for name, data in lm.side_files.items()}
        files.write_side_files(draft, kept | own)

    halved = widened + [
        n for n, w in lm.params.items() if w.ndim == 2 and not isinstance(w, QArray)
    ]
    if halved:
        shown = " and ".join(halved[:2]) + f" and {len(halved) - 2} more" * (len(halved) > 2)
        warn(f"{shown} went out in float16, as transformers needs.")
    for group in fused(config):
        if len({name in packed and weight_spelling(packed[name].format) for name in group}) > 1:
            warn(
                f"{' and '.join(group)} differ in format, which transformers loads and vLLM does "
                f"not. Quantize with --target {COMPRESSED_TENSORS}."
            )
            break


def _check_destination(folder: Path) -> None:
    """Even `overwrite` replaces a model's files only if they are those of an earlier export."""
    names = *files.SIDE_FILES, files.FLOAT_WEIGHTS, files.SHARD_INDEX, files.PACKED_WEIGHTS
    if not any((folder / name).exists() for name in names):
        return
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError),
        safetensors.safe_open(folder / files.FLOAT_WEIGHTS, "np") as weights,
    ):
        if weights.metadata() == _METADATA:
            return
    raise FileExistsError(
        f"{folder} is not empty, and holds another model's files, which an export never replaces. "
        "Choose another folder."
    )


def _describe(formats: dict[str, Format | None], head: str) -> dict[str, Any]:
    modules = collections.defaultdict(list)
    for module, format in formats.items():
        if format:
            modules[format.bits, format.group, format.zero_point].append(module)
    ignored = [head.removesuffix(".weight"), *(name for name in formats if not formats[name])]
    groups = {
        f"group_{index}": {
            "targets": targets if len(modules) > 1 else ["Linear"],
            "format": _PACKING,
            "weights": {
                "type": "int",
                "num_bits": bits,
                "symmetric": not zero_point,
                "strategy": "group" if group else "channel",
                "group_size": group,
            },
        }
        for index, ((bits, group, zero_point), targets) in enumerate(modules.items())
    }
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": _PACKING,
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": groups,
    }


def _packed_parts(w: QArray) -> dict[str, np.ndarray]:
    strips = [(to_stream(c, w.format.bits), *rest) for c, *rest in map(to_codes, split_strips(w))]
    words, scales, zeros = jax.tree.map(lambda *parts: np.concatenate(parts), *strips)
    parts = {"_packed": words, "_scale": scales, "_shape": np.array(w.shape[::-1], np.int64)}
    if zeros is not None:
        parts["_zero_point"] = to_stream(zeros.T, w.format.bits).T
    return {suffix: np.ascontiguousarray(part) for suffix, part in parts.items()}


def _floats(name: str, w: Any) -> np.ndarray:
    if w.ndim != 2:
        return as_rows(name, w, np.float32)
    rows = np.empty(w.shape[::-1], np.float16)
    for part, strip in zip(strip_slices(*rows.shape), split_strips(w), strict=True):
        values = strip.dequantize(np.float32) if isinstance(strip, QArray) else strip
        rows[part] = as_rows(name, values, np.float16)
    return rows
