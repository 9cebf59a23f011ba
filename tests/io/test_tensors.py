import json
import os

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from bitfold import pack
from bitfold.io.tensors import read_tensors, write_tensors

WEIGHT = np.random.default_rng(0).normal(size=(2, 40, 21)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    write_tensors(path, {"w": pack(WEIGHT, "int4", 1), "b": WEIGHT[0, 0]}, {"a": "é", "b": "2"})
    return path


def edit_header(path, change):
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["bitfold"])
    change(header)
    arrays = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(arrays, path, {"bitfold": json.dumps(header)})


def test_packed_weights_and_metadata_come_back_exactly(path):
    tensors, metadata = read_tensors(path)
    assert (list(tensors), metadata) == (["w", "b"], {"a": "é", "b": "2"})
    np.testing.assert_array_equal(tensors["w"].dequantize(), pack(WEIGHT, "int4", 1).dequantize())


def test_arrays_keep_their_values_and_dtypes_whatever_their_strides(path):
    matrix = np.arange(6.0).reshape(2, 3)
    arrays = {
        "transposed": matrix.T,
        "strided": matrix[:, ::2],
        "empty": matrix[:0],
        "0d": np.int8(3),
    }
    for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.bool_):
        arrays[np.dtype(dtype).name] = matrix.astype(dtype).T
    write_tensors(path, arrays)
    for name, array in read_tensors(path)[0].items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


def test_equal_contents_give_equal_bytes_and_ordinary_permissions(path, tmp_path):
    write_tensors(tmp_path / "again", *read_tensors(path))
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, size):
    os.truncate(path, size % path.stat().st_size)
    with pytest.raises(ValueError, match="is truncated"):
        read_tensors(path)


def test_missing_and_foreign_files_are_refused(path, tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        read_tensors(tmp_path / "absent")
    safetensors.numpy.save_file({"w": WEIGHT}, path)
    with pytest.raises(ValueError, match="not written by bitfold"):
        read_tensors(path)


def test_a_file_that_bitfold_did_not_write_is_not_replaced(path):
    safetensors.numpy.save_file({"w": WEIGHT}, path)
    with pytest.raises(FileExistsError, match="not replaced"):
        write_tensors(path, {"b": WEIGHT[0]})
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["w"], WEIGHT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(version=99), r"version 99.*Upgrade"),
        (lambda header: header.pop("tensors"), "damaged header"),
        (lambda header: header["tensors"]["w"]["parts"].pop(), r"w in .* is damaged"),
        (lambda header: header["tensors"].update(c={"dtype": "float32"}), r"c in .* is damaged"),
    ],
)
def test_a_newer_or_damaged_header_is_refused(path, change, message):
    edit_header(path, change)
    with pytest.raises(ValueError, match=message):
        read_tensors(path)


def test_any_changed_byte_of_an_array_is_noticed(path):
    data = path.read_bytes()
    for place in range(8 + int.from_bytes(data[:8], "little"), len(data), 37):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(ValueError, match="checksum is wrong"):
            read_tensors(path)
