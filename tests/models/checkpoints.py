"""Tiny random checkpoints, written by transformers, and ways to disturb them."""

import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from bitfold import models

WORDS = "the a cat dog sat ran on under mat tree and then 12 345 café naïve 日本語 it's ."
TEXT = " ".join(np.random.default_rng(0).choice(WORDS.split(), 1500))
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY = 333  # More than the tokenizer has, as in checkpoints with a padded table.
LLAMA = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
GPT2 = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 80}


@functools.cache
def byte_level_tokenizer():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [TEXT.replace("日本語", "")],
        300,
        show_progress=False,
        special_tokens=["<|start|>", "<|end|>"],
    )
    return tokenizer.to_str()


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's: a start token, spaces as "▁", and bytes for the unknown."""
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acehst"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at")]
    vocabulary = {piece: id for id, piece in enumerate(pieces + ["".join(m) for m in merges])}
    bpe = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(bpe), tokenizers.decoders
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer.to_str()


def write_checkpoint(folder, family="llama", dtype="float32", **settings):
    import torch
    import transformers

    shape = GPT2 if family == "gpt2" else LLAMA
    common = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **(shape | common | settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():  # Biases start at 0 and norms at 1.
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(float(is_gain), 0.12)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(byte_level_tokenizer(), "utf-8")
    chat = {} if family == "gpt2" else {"chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"} | chat))
    return folder


def reference_logits(folder, ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(2, 290, shape, dtype=np.int32)


def edit_json(path, remove=(), **changes):
    values = json.loads(path.read_bytes())
    path.write_text(json.dumps({k: v for k, v in values.items() if k not in remove} | changes))


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    (folder / "model.safetensors").unlink()  # A model may still have the old file mapped.
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="session")
def int4_folder(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    models.save(folder, models.quantize(llama_folder, "int4"))
    return folder


@pytest.fixture
def folder(llama_folder, tmp_path):
    """A copy of the Llama checkpoint that a test may change."""
    return shutil.copytree(llama_folder, tmp_path / "model")
