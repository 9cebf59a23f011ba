"""Checkpoints as other tools write them, made from the layouts in those tools' sources."""

import json

import gguf
import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import AddedToken, normalizers

from bitfold import models

from ...checkpoints import VOCABULARY, edit_json, sentencepiece_tokenizer, write_checkpoint
from ...families.test_decoders import VARIANTS, YARN

UP = "model.layers.1.mlp.up_proj.weight"
_SQUARE = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_GEMMA = {"query_pre_attn_scalar": 32, "head_dim": 32, "attention_bias": False}
_LATE_SHARING = {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "final_logit_softcapping": None,
}
# Networks that llama.cpp can run, of the families whose tensors it holds in forms of its own.
CONVERTED = {
    "gemma3_text": VARIANTS["gemma3_text"] | _GEMMA,
    "gemma3_text-capped": VARIANTS["gemma3_text-capped-untied-bf16"] | _GEMMA,
    "gemma4_text-sharing": VARIANTS["gemma4_text-sharing"] | {"tie_word_embeddings": True},
    "gemma4_text-experts": VARIANTS["gemma4_text-experts"] | _LATE_SHARING,
    "gpt_oss": VARIANTS["gpt_oss"] | {"swiglu_limit": 7.0, "rope_parameters": YARN},
    "phi3": VARIANTS["phi3-partial-longrope"] | {"original_max_position_embeddings": 256},
    "qwen3_5_text": VARIANTS["qwen3_5_text"] | _SQUARE | {"head_dim": 32},
    "qwen3_5_moe_text": VARIANTS["qwen3_5_moe_text"]
    | _SQUARE
    | {"head_dim": 32, "shared_expert_intermediate_size": 64},
}
SPECIAL_TEXTS = {
    "gemma": "the  cat\n\n<b> sat<end_of_turn>\n",
    "phi": "<|user|>\n the cat<|end|> \n<|endoftext|> at</s> ",
}


def write_piece_tokenizer(folder, style):
    """Writes SentencePiece with the settings and the kinds of added tokens of Gemma or Phi-3."""
    spec = json.loads(sentencepiece_tokenizer())
    if style == "gemma":
        spec["model"]["vocab"]["▁▁"] = len(spec["model"]["vocab"])
        spec["model"]["merges"].insert(0, ["▁", "▁"])
        spec["decoder"]["decoders"].pop()
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    prefix = [normalizers.Prepend("▁")] * (style == "phi")
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    if style == "gemma":
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n\n", "<b>")])
        tokenizer.add_special_tokens(["<end_of_turn>"])
    else:
        stripping = [AddedToken(text, rstrip=True) for text in ("</s>", "<|user|>", "<|end|>")]
        tokenizer.add_special_tokens([*stripping, "<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")


def write_converted(folder, variant, **changes):
    settings = CONVERTED[variant] | {"dtype": "float16"} | changes
    return write_checkpoint(folder, variant.split("-")[0], **settings)


def as_converted_gemma4(folder):
    """Writes a folder, and returns a file that differs from our export as the converter's do."""
    write_piece_tokenizer(write_converted(folder, "gemma4_text-sharing"), "gemma")
    models.export_gguf(folder / "ours.gguf", folder)
    merges = json.loads((folder / "tokenizer.json").read_bytes())["model"]["merges"]
    tokens = gguf.GGUFReader(folder / "ours.gguf").fields["tokenizer.ggml.tokens"].contents()
    keys = {
        "gemma4.attention.head_count_kv": 2,
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.scores": [-1000.0] * VOCABULARY,
        "tokenizer.ggml.tokens": [token.replace(" ", "▁") for token in tokens],
        "tokenizer.ggml.pre": None,
    }
    unused = {"blk.5.attn_k_norm.weight": (np.ones(32, "f4"), gguf.GGMLQuantizationType.F32)}
    return rewrite_gguf(folder / "ours.gguf", folder / "theirs.gguf", keys, unused)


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
