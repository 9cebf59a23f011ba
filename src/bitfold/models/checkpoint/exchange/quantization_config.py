"""The ways in which other libraries quantize a folder, and the layouts of GPTQ and AWQ."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.io.bitstreams import from_stream, stream_words
from bitfold.models.checkpoint.exchange.compressed_import import parse_compressed
from bitfold.models.checkpoint.exchange.linears import (
    SCALE_TYPES,
    SECTION,
    LinearLayout,
    LinearParts,
    LinearTensors,
    group_count,
)
from bitfold.models.checkpoint.exchange.mxfp4_import import Mxfp4Experts
from bitfold.models.metadata.settings import Settings

FolderLayout = LinearLayout | Mxfp4Experts

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Of eight neighbouring outputs, among a word's nibbles.
# These say how the weights were found, which layers have them, or which kernel should run them.
# The tensors tell the rest: `desc_act` shows in g_idx, and `sym` in the stored zero points.
_HARMLESS = """
    act_group_aware backend batch_size block_name_to_quantize cache_block_outputs damp_* dataset
    desc_act disable_exllama do_fuse exllama_config fuse_max_seq_len lm_head max_input_length meta
    model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block
    modules_* mse pad_token_id static_groups sym tokenizer true_sequential use_cuda_fp16
    use_exllama zero_point
    act_data_type act_dynamic act_group_size act_sym amp autoround_version enable_*
    gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr n_samples nsamples provider
    scale_dtype seqlen to_quant_block_names train_bs hyb_act use_marlin v2 v2_* version
"""
_NEUTRAL = {
    "act_bits": 16,
    "data_type": "int",
    "is_marlin_format": False,
    "pack_dtype": "int32",
    "packing_format": "auto_round:auto_gptq",
    "rotation": False,
}


def parse_layout(config: Settings) -> FolderLayout | None:
    """Returns how a folder's config.json says that it is quantized, or refuses that."""
    if not config.has(SECTION):
        return None
    parsers: dict[str, Callable[[Settings], FolderLayout]] = {
        "compressed-tensors": parse_compressed,
        "gptq": _gptq,
        "awq": _awq,
        "mxfp4": Mxfp4Experts.parse,
    }
    settings = Settings(config.get(SECTION, dict), f"The {SECTION}")
    return parsers[settings.choice("quant_method", parsers)](settings)


def parse_sidecar(config: dict[str, Any], sidecar: dict[str, Any]) -> FolderLayout | None:
    """As `parse_layout`, with any settings that only quantize_config.json has."""
    given = {key: value for key, value in config[SECTION].items() if value is not None}
    return parse_layout(Settings({SECTION: sidecar | given}))


def _refuse_unknown(settings: Settings) -> None:
    neutral = _NEUTRAL | {"method": settings.get("quant_method", str)}
    neutral |= {key: settings.values.get(key) for key in ("bits", "group_size")}
    # GPTQModel's settings for the layers that match a pattern. One with "-:" leaves them in float.
    for override in settings.get("dynamic", dict, {}).values():
        if isinstance(override, dict):
            Settings(override, f"dynamic in the {SECTION}").refuse_unknown(_HARMLESS, **neutral)
    settings.refuse_unknown(_HARMLESS, **neutral)


def _integer_format(settings: Settings, widths: tuple[int, ...]) -> Format:
    bits, group = settings.size("bits"), settings.get("group_size", int, 128)
    if bits not in widths:
        raise InputError(f"{settings.file} has bits = {bits}. Supported: {widths}.")
    return Format(f"int{bits}", None if group == -1 else settings.size("group_size", 128))


def _gptq(settings: Settings) -> LinearLayout:
    format = _integer_format(settings, (2, 3, 4, 8))
    layouts = "gptq", "gptq_v2"
    layout = settings.choice(
        "checkpoint_format", layouts, settings.choice("format", layouts, "gptq")
    )
    shift = layout == "gptq"  # This layout stores each zero point less 1.
    _refuse_unknown(settings)

    def read(layer: LinearTensors) -> LinearParts:
        bits, (words, columns) = format.bits, layer.shape("qweight")
        in_features = words * 32 // bits
        count = group_count(format, in_features)
        codes = layer.take("qweight", (words, columns), np.int32)
        stored = layer.take("qzeros", (count, stream_words(columns, bits)), np.int32)
        zeros = (from_stream(stored, bits, columns).T + np.uint8(shift)) & 2**bits - 1
        if shift and not zeros.all():  # Writers let 0 - 1 spill into the next zero points, or not.
            raise InputError(
                'It has a zero point of 0, which the "gptq" format cannot hold, and which tools '
                'store in different ways. Use a "gptq_v2" copy, or quantize the float model.'
            )
        return LinearParts(
            format,
            in_features,
            lambda part: from_stream(codes.T[part], bits, in_features),
            layer.take("scales", (count, columns), *SCALE_TYPES).T,
            zeros,
            layer.take_groups("g_idx", in_features),
        )

    return LinearLayout("qweight", read)


def _awq(settings: Settings) -> LinearLayout:
    format = _integer_format(settings, (4,))
    for key in ("version", "format", "checkpoint_format"):
        Settings({key: settings.get(key, str, "gemm").lower()}, settings.file).choice(key, ["gemm"])
    if settings.get("backend", str, "") == "llm-awq":
        raise InputError(f"{settings.file} has backend = 'llm-awq', whose layout is not supported.")
    _refuse_unknown(settings)

    def read(layer: LinearTensors) -> LinearParts:
        in_features, words = layer.shape("qweight")
        count = group_count(format, in_features)
        codes = layer.take("qweight", (in_features, words), np.int32)
        zeros = _from_awq(layer.take("qzeros", (count, words), np.int32))
        scales = layer.take("scales", (count, 8 * words), *SCALE_TYPES).T

        def unpack(part: slice) -> np.ndarray:
            return _from_awq(codes[:, part.start // 8 : part.stop // 8])

        return LinearParts(format, in_features, unpack, scales, zeros)

    return LinearLayout("qweight", read)


def _from_awq(words: np.ndarray) -> np.ndarray:
    """Unpacks int32 `[rows, outputs / 8]` to uint8 `[outputs, rows]`."""
    nibbles = from_stream(words, 4, 8 * words.shape[1]).reshape(*words.shape, 8)
    return nibbles[..., _AWQ_PLACES].reshape(len(words), -1).T
