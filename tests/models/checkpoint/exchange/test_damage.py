"""Damaged and hostile files give one clear error, or else a model."""

import contextlib
import json
import struct
import tracemalloc
import warnings

import numpy as np
import pytest

from bitfold import models
from bitfold.io.bitstreams import from_stream, to_stream
from bitfold.io.gguf.reading import read_gguf

from ...checkpoints import edit_tensors
from .foreign import quantize_folder, words

ODD_NUMBERS = (
    0,
    1,
    2,
    3,
    8,
    9,
    31,
    33,
    255,
    2**16,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**40,
    2**63,
    2**64 - 1,
)
ODD_VALUES = None, True, 0, -1, 3, 10**400, 0.5, float("nan"), "", "group", [], [[]], {}, {"a": 1}


def load_or_refuse(path):
    with contextlib.suppress(ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return models.load(path)


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def tensor(name, *sizes, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


HOSTILE = {
    "not GGUF": b"PK\3\4",
    "version 50331648": b"GGUF\0\0\0\3",
    "over 65536": header(keys=2**62),
    "has a wrong size": header(keys=1) + struct.pack("<Q", 2**63),
    "limit of 64 MiB": header(keys=1) + string(b"a") + struct.pack("<IIQ", 9, 0, 2**26),
    "limit of 2097152 strings": header(keys=1) + string(b"a") + struct.pack("<IIQ", 9, 8, 2**40),
    "unsupported type 9": header(keys=1) + string(b"a") + struct.pack("<IIQ", 9, 9, 1),
    "alignment": header(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 0),
    "4294967295 dimensions": header(1) + string(b"w") + struct.pack("<I", 2**32 - 1),
    "unknown type 999": header(1) + tensor(b"w", 32, kind=999),
    "whole blocks": header(1) + tensor(b"w", 33, kind=2),
    "past its end": header(1) + tensor(b"w", 2**32, 2**32),
    "overlaps": header(2) + tensor(b"v", 64) + tensor(b"w", 64, offset=32),
    "twice": header(2) + tensor(b"w", 8) + tensor(b"w", 8, offset=32),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", HOSTILE)
def test_sizes_that_lie_are_refused_in_little_memory(message, tmp_path):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(HOSTILE[message])
        file.truncate(2**30)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            models.load(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_gguf_file_that_is_cut_anywhere_is_refused(int4_gguf):
    data = np.fromfile(int4_gguf, np.uint8)
    for size in [*range(64), *np.geomspace(64, len(data) - 32, 200).astype(int)]:
        with pytest.raises(ValueError, match=r"truncated|not GGUF"):
            read_gguf(data[:size])


@pytest.mark.slow
def test_a_fuzzed_gguf_header_gives_a_model_or_an_error(int4_gguf, tmp_path):
    rng, data = np.random.default_rng(0), int4_gguf.read_bytes()
    # Most of a header is its vocabulary, so aim at what follows the names of keys and tensors.
    metadata, tensors = read_gguf(np.frombuffer(data, np.uint8))
    ends = [data.index(string(n.encode())) + 8 + len(n) for n in (*metadata, *tensors)]
    loaded = 0
    for case in range(600):
        damaged = bytearray(data)
        for _ in range(rng.integers(1, 3)):
            at = rng.choice(ends) + 4 * rng.integers(-1, 8) if case % 3 else rng.integers(max(ends))
            odd = ODD_NUMBERS[rng.integers(len(ODD_NUMBERS))].to_bytes(8, "little")
            patch = odd[: rng.choice([1, 4, 8])] if case % 2 else rng.bytes(1)
            damaged[at : at + len(patch)] = patch
        (path := tmp_path / "m.gguf").unlink(missing_ok=True)
        path.write_bytes(damaged)
        loaded += load_or_refuse(path) is not None
    assert 0 < loaded < 300


def fuzz_json(rng, value):
    """Replaces one value, at any depth."""
    if not isinstance(value, dict) or not value or rng.random() < 0.1:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    key = rng.choice(list(value))
    return value | {key: fuzz_json(rng, value[key])}


def fuzz_tensors(rng, tensors):
    name = rng.choice([name for name in tensors if "layers.0" in name and "_proj" in name])
    w = tensors.pop(name)
    huge = np.full_like(w, np.inf if w.dtype.kind == "f" else np.iinfo(w.dtype).max)
    options = w[:-1], w[:0], w.T, w[None], w[0], w.astype(np.uint8), w.astype(bool), huge, ~0 * w
    if rng.random() < 0.9:
        tensors[name] = np.array(options[rng.integers(len(options))], order="C")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*float16")
@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_a_fuzzed_folder_gives_a_model_or_an_error(folder, method, tmp_path):
    if method == "compressed-tensors":
        models.export_compressed_tensors(tmp_path / "out", models.quantize(folder, "int4/asym"))
        folder = tmp_path / "out"
    else:
        quantize_folder(folder, method)
    rng, refused = np.random.default_rng(0), 0
    config, weights = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    original = weights.read_bytes()
    for case in range(150):
        values = fuzz_json(rng, config) if case % 3 == 0 else config
        if case % 3 == 1:
            values = config | {"quantization_config": fuzz_json(rng, config["quantization_config"])}
        (folder / "config.json").write_text(json.dumps(values))
        weights.unlink()
        weights.write_bytes(original)
        if case % 3 == 2:
            edit_tensors(folder, lambda tensors: fuzz_tensors(rng, tensors))
        refused += load_or_refuse(folder) is None
    assert 50 < refused < 150


@pytest.mark.parametrize("bits", range(2, 9))
def test_bit_streams_of_any_length_are_dense_and_come_back(bits):
    rng = np.random.default_rng(bits)
    for count in (1, 7, 32, 33, 100):
        codes = rng.integers(0, 2**bits, (3, count), np.uint8)
        np.testing.assert_array_equal(to_stream(codes, bits), words(codes, bits))
        np.testing.assert_array_equal(from_stream(words(codes, bits), bits, count), codes)


def test_json_that_is_huge_or_nested_too_deeply_is_refused(folder):
    (folder / "config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="not valid JSON"):
        models.load(folder)
    with (folder / "tokenizer.json").open("r+b") as file:
        file.truncate(2**33)
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        models.load(folder)
