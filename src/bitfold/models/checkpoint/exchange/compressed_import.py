"""Reads the linear layers of a compressed-tensors checkpoint."""

from collections.abc import Callable

import numpy as np

from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.levels import E4M3, LEVEL_SETS
from bitfold.io.bitstreams import from_stream, stream_words
from bitfold.models.checkpoint.exchange.linears import (
    SCALE_TYPES,
    LinearLayout,
    LinearParts,
    LinearTensors,
    group_count,
)
from bitfold.models.metadata.settings import Settings

_PACKINGS = [
    f"{n}-quantized" for n in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")
]
_GRIDS = {("int", bits): f"int{bits}" for bits in range(2, 9)} | {("float", 8): "fp8"}
_MAX_FORMATS = 64
_HARMLESS_IN_WEIGHTS = "actorder group_size observer observer_kwargs scale_dtype zp_dtype"
_OWN_ROUNDING = "with bitfold's rounding of activations in place of the checkpoint's"


def parse_compressed(settings: Settings) -> LinearLayout:
    settings.choice("format", [*_PACKINGS, "mixed-precision"])
    settings.choice("quantization_status", ("compressed", "frozen"), "compressed")
    for key in ("transform_config", "sparsity_config", "kv_cache_scheme"):
        if (extra := settings.get(key, dict, {})) and extra.get("format") != "dense":
            raise InputError(f"{settings.file} has a {key}, which is not supported.")
    groups = settings.section("config_groups")
    settings.refuse_unknown("global_compression_ratio ignore run_compressed version")
    rounds_inputs: dict[Format, bool] = {}
    for name in groups.values:
        group = groups.section(name)
        weights = group.section("weights")
        rounds_inputs[_declared_format(weights)] = group.has("input_activations")
        weights.refuse_unknown(_HARMLESS_IN_WEIGHTS, dynamic=False, symmetric=True)
        group.refuse_unknown("format targets")
    if not 0 < len(rounds_inputs) <= _MAX_FORMATS:
        raise InputError(f"{settings.file} needs 1 to {_MAX_FORMATS} kinds of config_groups.")

    def read(layer: LinearTensors) -> LinearParts:
        # A layer's tensors tell its group. The `targets` are patterns, which could run for ever.
        errors = []
        for format in sorted(rounds_inputs, key=lambda format: not format.zero_point):
            rest = LinearTensors(
                {part: w for part, w in layer.items() if not part.startswith("input_")}
            )
            try:
                parts = _read(rest, format)
            except ValueError as error:
                errors.append(error)
                continue
            layer.clear()
            layer.update(rest)
            return parts._replace(change=_OWN_ROUNDING) if rounds_inputs[format] else parts
        raise errors[0]

    return LinearLayout("weight_scale", read)


def _declared_format(weights: Settings) -> Format:
    kind, bits = weights.choice("type", ("int", "float"), "int"), weights.size("num_bits", 8)
    usual = "group" if weights.values.get("group_size") not in (None, -1) else "channel"
    strategy = weights.choice("strategy", ("group", "tensor_group", "channel", "tensor"), usual)
    group = weights.size("group_size") if strategy.endswith("group") else None
    if (kind, bits) == ("float", 4):
        return Format("nvfp4" if strategy == "tensor_group" else "mxfp4", group)
    if (kind, bits) not in _GRIDS:
        raise InputError(f"{weights.file} has weights of {kind}{bits}, which are not supported.")
    return Format(_GRIDS[kind, bits], group, not weights.get("symmetric", bool, True))


def _read(layer: LinearTensors, format: Format) -> LinearParts:
    if format.grid in ("nvfp4", "mxfp4"):
        return _read_float4(layer, format)
    (columns, in_features), codes = _codes(layer, format)
    if format.group and in_features > format.group and in_features % format.group:
        raise InputError(f"Groups of {format.group} do not divide its {in_features} inputs.")
    shape = columns, group_count(format, in_features)
    given = getattr(layer["weight_scale"], "shape", None)
    stored = given if format.group is None and given in ((), (1,)) else shape  # One for all.
    scales, zeros = np.broadcast_to(layer.take("weight_scale", stored, *SCALE_TYPES), shape), None
    if format.zero_point and getattr(layer.get("weight_zero_point"), "dtype", None) == np.int8:
        signed = _take_signed(layer, "weight_zero_point", stored, format.bits)
        zeros = np.broadcast_to(_unsigned(signed, format.bits), shape)
    elif format.zero_point:
        stored = stream_words(columns, format.bits), shape[1]
        words = layer.take("weight_zero_point", stored, np.int32)
        zeros = from_stream(words.T, format.bits, columns).T
    groups = layer.take_groups("weight_g_idx", in_features)
    return LinearParts(format, in_features, codes, scales, zeros, groups)


def _codes(
    layer: LinearTensors, format: Format
) -> tuple[tuple[int, int], Callable[[slice], np.ndarray]]:
    """Returns the shape of the codes, and what unpacks some of their rows."""
    bits = format.bits
    if LEVEL_SETS[format.grid].is_float8:
        floats = layer.take("weight", shape := layer.shape("weight"), E4M3)
        return shape, lambda part: _without_nan(floats[part].view(np.uint8))
    if "weight_packed" not in layer:
        signed = _take_signed(layer, "weight", shape := layer.shape("weight"), bits)
        return shape, lambda part: _unsigned(signed[part], bits)
    columns, _ = layer.shape("weight_packed")
    in_features = max(1, int(layer.take("weight_shape", (2,), np.int64, np.int32)[1]))
    words = layer.take("weight_packed", (columns, stream_words(in_features, bits)), np.int32)
    return (columns, in_features), lambda part: from_stream(words[part], bits, in_features)


def _read_float4(layer: LinearTensors, format: Format) -> LinearParts:
    level_set, (columns, size) = LEVEL_SETS[format.grid], layer.shape("weight_packed")
    shape, matrix_scale = (columns, group_count(format, 2 * size)), None
    scales = layer.take("weight_scale", shape, E4M3 if level_set.has_matrix_scale else np.uint8)
    if level_set.has_matrix_scale:
        with np.errstate(all="ignore"):
            matrix_scale = 1 / layer.take("weight_global_scale", (1,), np.float32)[None]
    pairs = layer.take("weight_packed", (columns, size), np.uint8)

    def codes(part: slice) -> np.ndarray:
        return from_stream(pairs[part], 4, 2 * size)

    return LinearParts(format, 2 * size, codes, scales.view(np.uint8), matrix_scale=matrix_scale)


def _without_nan(codes: np.ndarray) -> np.ndarray:
    if (codes & 0x7F == 0x7F).any():
        raise InputError("It is not finite: it holds NaN. Restore the file.")
    return codes


def _take_signed(layer: LinearTensors, part: str, shape: tuple[int, ...], bits: int) -> np.ndarray:
    values, middle = layer.take(part, shape, np.int8), 2 ** (bits - 1)
    if not -middle <= values.min() <= values.max() < middle:
        raise InputError(f"It has values that {bits} bits cannot hold. Restore the file.")
    return values


def _unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    return values.view(np.uint8) + np.uint8(2 ** (bits - 1))
