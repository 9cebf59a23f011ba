"""Checkpoints as other tools write them, made from the layouts in those tools' sources."""

import json

import gguf
import numpy as np
import safetensors.numpy

from ...checkpoints import edit_json

UP = "model.layers.1.mlp.up_proj.weight"


def words(codes, bits):
    """Packs the last axis a bit at a time, lowest first."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)]).astype(np.uint8)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")


def quantize_folder(folder, method, bits=4, group=32, symmetric=False, shuffled=False, **config):
    """Puts random quantized layers into a Llama folder. Returns their values, by name."""
    rng, values = np.random.default_rng(0), {}
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(name).shape
        groups = np.arange(inputs, dtype=np.int32) // (inputs if group == -1 else group)
        groups = rng.permutation(groups) if shuffled else groups
        shape = groups.max() + 1, outputs
        codes = rng.integers(0, 2**bits, (inputs, outputs))
        zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(1, 2**bits, shape)
        scales = (rng.uniform(0.1, 0.3, shape) / 2**bits).astype(np.float16)
        values[name] = scales[groups].astype("f4") * (codes - zeros[groups]).astype("f4")
        if method == "gptq":
            stored = zeros - (config.get("checkpoint_format", "gptq") == "gptq")
            parts = {"qweight": words(codes.T, bits).T, "qzeros": words(stored, bits)}
            parts |= {"scales": scales, "g_idx": groups, "bias": np.zeros(outputs, np.float16)}
        else:
            order = np.arange(outputs).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
            parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
            parts |= {"scales": scales}
        tensors |= {name.replace("weight", k): np.ascontiguousarray(v) for k, v in parts.items()}
    (folder / "model.safetensors").unlink()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    section = {"quant_method": method, "bits": bits, "group_size": group} | config
    edit_json(folder / "config.json", quantization_config=section)
    return values


def edit_section(folder, **changes):
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=section | changes)


def rewrite_gguf(source, target, metadata=None, tensors=None):
    """Copies a file with changes. `tensors` has `(data, type)`, and None drops an entry."""
    reader = gguf.GGUFReader(source)
    fields = {name: f.contents() for name, f in reader.fields.items() if name[:5] != "GGUF."}
    fields |= metadata or {}
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture"))
    for name, value in fields.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0  # llama.cpp checks the type.
            writer.add_key_value(name, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    own = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, entry in (own | (tensors or {})).items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
