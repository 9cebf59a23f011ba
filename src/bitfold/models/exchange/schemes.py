"""The ways in which other libraries quantize a folder, and the layouts of GPTQ and AWQ."""

import numpy as np

from bitfold.formats import Format
from bitfold.io.bitstreams import from_stream, stream_words
from bitfold.models.exchange.compressed_import import parse_compressed
from bitfold.models.exchange.linears import SCALE_TYPES, SECTION, Layer, Parts, Scheme, group_count
from bitfold.models.settings import Settings

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Of eight neighbouring outputs, among a word's nibbles.
# Some writers subtract from a whole word, so that 0 - 1 borrows from the next zero point.
_WRAPPED_ZEROS = "with zero points of 0, which only gptq_v2 stores reliably"


def parse_scheme(config: Settings) -> Scheme | None:
    """Returns how a folder's config.json says that it is quantized, or refuses that."""
    if not (section := config.get(SECTION, dict, {})):
        return None
    parsers = {"compressed-tensors": parse_compressed, "gptq": _gptq, "awq": _awq}
    settings = Settings(section, f"The {SECTION}")
    return parsers[settings.choice("quant_method", parsers)](settings)


def _integer_format(settings: Settings, widths: tuple[int, ...]) -> Format:
    bits, group = settings.size("bits"), settings.get("group_size", int, 128)
    if bits not in widths:
        raise ValueError(f"{settings.file} has bits = {bits}. Supported: {widths}.")
    return Format(f"int{bits}", None if group == -1 else settings.size("group_size", 128))


def _gptq(settings: Settings) -> Scheme:
    format = _integer_format(settings, (2, 3, 4, 8))
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    shift = settings.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"  # It stores zero - 1.

    def read(layer: Layer) -> Parts:
        bits, (words, columns) = format.bits, layer.shape("qweight")
        depth = words * 32 // bits
        count = group_count(format, depth)
        codes = layer.take("qweight", (words, columns), np.int32)
        stored = layer.take("qzeros", (count, stream_words(columns, bits)), np.int32)
        zeros = (from_stream(stored, bits, columns).T + np.uint8(shift)) & 2**bits - 1
        return Parts(
            format,
            from_stream(codes.T, bits, depth),
            layer.take("scales", (count, columns), *SCALE_TYPES).T,
            zeros,
            layer.take_groups("g_idx", depth),
            change=_WRAPPED_ZEROS if shift and not zeros.all() else None,
        )

    return Scheme("qweight", read)


def _awq(settings: Settings) -> Scheme:
    format = _integer_format(settings, (4,))
    version = {"version": settings.get("version", str, "gemm").lower()}
    Settings(version, settings.file).choice("version", ("gemm",))

    def read(layer: Layer) -> Parts:
        depth, words = layer.shape("qweight")
        count = group_count(format, depth)

        def unpack(part: str, rows: int) -> np.ndarray:
            nibbles = from_stream(layer.take(part, (rows, words), np.int32), 4, 8 * words)
            return nibbles.reshape(rows, words, 8)[..., _AWQ_PLACES].reshape(rows, -1).T

        scales = layer.take("scales", (count, 8 * words), *SCALE_TYPES).T
        return Parts(format, unpack("qweight", depth), scales, unpack("qzeros", count))

    return Scheme("qweight", read)
