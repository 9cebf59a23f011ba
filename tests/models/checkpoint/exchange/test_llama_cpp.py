"""GGUF files in llama.cpp itself, and those that its `llama-quantize` writes."""

import re
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import pre_tokenizers

import bitfold
from bitfold import models
from bitfold.models.checkpoint.exchange.gguf_vocabulary import _RULES, _SPLITS, _in_llama_cpp

from ...checkpoints import (
    TEXT,
    random_ids,
    reference_logits,
    sentencepiece_tokenizer,
    write_checkpoint,
)
from ...encoders.test_encoders import dequantized
from ...families.test_decoders import VARIANTS
from .foreign import (
    CONVERTED,
    SPECIAL_TEXTS,
    as_converted_gemma4,
    rewrite_gguf,
    write_converted,
    write_piece_tokenizer,
)

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TWINS = "int4", "int4/asym", "int5", "int8", "nl4", "mxfp4"
pytestmark = pytest.mark.slow


def open_in_llama_cpp(path, context, **options):
    import llama_cpp

    options |= {"n_ctx": context, "n_threads": 2, "logits_all": True, "verbose": False}
    return llama_cpp.Llama(str(path), **options)


def peer_logits(peer, ids):
    peer.reset()
    peer.eval(list(ids))
    return np.array(peer.scores[: len(ids)], np.float64)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", VARIANTS["llama-biases-wide-heads"]),
        ("llama", VARIANTS["llama-llama3-bf16"]),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
        ("gpt2", {}),
        *(
            (name, VARIANTS[name])
            for name in ("granite", "granitemoe", "mixtral", "qwen3_moe", "smollm3")
        ),
    ],
)
def test_llama_cpp_gives_our_logits(family, settings, tmp_path):
    models.export_gguf(tmp_path / "m.gguf", write_checkpoint(tmp_path, family, **settings))
    ids = random_ids(60)
    logits = peer_logits(open_in_llama_cpp(tmp_path / "m.gguf", 64), ids)
    np.testing.assert_allclose(logits, models.load(tmp_path)(ids[None])[0], atol=0.03)


def logits_in_float32(folder, ids, context):
    """Returns llama.cpp's for an export. With F16 weights it would round its activations."""
    models.export_gguf(path := folder / "f16.gguf", folder)
    f32 = gguf.GGMLQuantizationType.F32
    tensors = {t.name: (t.data.astype(np.float32), f32) for t in gguf.GGUFReader(path).tensors}
    path = rewrite_gguf(path, folder / "f32.gguf", {}, tensors)
    return peer_logits(open_in_llama_cpp(path, context, type_k=f32, type_v=f32), ids)


@pytest.mark.parametrize("variant", CONVERTED)
def test_llama_cpp_gives_our_logits_from_tensors_in_forms_of_its_own(variant, tmp_path):
    ids = random_ids(60)
    logits = logits_in_float32(write_converted(tmp_path, variant), ids, 64)
    np.testing.assert_allclose(logits, models.load(tmp_path)(ids[None])[0], atol=0.01)


def test_llama_cpp_takes_the_long_factors_for_a_long_context(tmp_path):
    ids = random_ids(1, 300)
    logits = logits_in_float32(write_converted(tmp_path, "phi3"), ids[0], 512)
    np.testing.assert_allclose(logits, reference_logits(tmp_path, ids)[0], atol=0.01)


def test_llama_cpp_splits_text_as_a_sentencepiece_tokenizer_does(folder):
    (folder / "tokenizer.json").write_text(sentencepiece_tokenizer(), "utf-8")
    models.export_gguf(folder / "m.gguf", folder, allow_changes=True)
    peer = open_in_llama_cpp(folder / "m.gguf", 64)
    assert peer.tokenize(TEXT.encode()) == models.load(folder).tokenizer.encode(TEXT)


@pytest.mark.parametrize("style", SPECIAL_TEXTS)
def test_llama_cpp_treats_added_tokens_as_gemma_and_phi_do(folder, style):
    write_piece_tokenizer(folder, style)
    models.export_gguf(folder / "m.gguf", folder)
    peer, text = open_in_llama_cpp(folder / "m.gguf", 64), SPECIAL_TEXTS[style] + TEXT[:200]
    assert peer.tokenize(text.encode(), special=True) == models.load(folder).tokenizer.encode(text)


def test_we_split_text_as_llama_cpp_does_for_gemma_4(tmp_path):
    path, text = as_converted_gemma4(tmp_path), SPECIAL_TEXTS["gemma"] + TEXT[:200]
    ids = open_in_llama_cpp(path, 64).tokenize(text.encode(), special=True)
    assert ids == models.load(path).tokenizer.encode(text)


@pytest.mark.parametrize("rule", ["llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_llama_cpp_splits_text_by_the_rule_that_we_name(folder, rule):
    text = (
        "It'S 1234567 o'clock!!\n\n  the (cat)  \t9.50 naïve ÉCOLE aB e\u0301t\u0301\r\n日本語 " * 3
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    split = pre_tokenizers.Split(tokenizers.Regex(_in_llama_cpp(_SPLITS[rule][0])), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes  # Merges are learned across the splits, so those show.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=310, initial_alphabet=alphabet, special_tokens=["<|start|>", "<|end|>"]
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.model.ignore_merges = rule in ("llama-bpe", "tekken")
    tokenizer.save(str(folder / "tokenizer.json"))
    models.export_gguf(folder / "m.gguf", folder)
    ids = open_in_llama_cpp(folder / "m.gguf", 64).tokenize(text.encode())
    assert (
        ids == tokenizer.encode(text).ids == models.load(folder / "m.gguf").tokenizer.encode(text)
    )
    for name in _RULES:
        keys = {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
        path = rewrite_gguf(folder / "m.gguf", folder / f"{name}.gguf", keys)
        ids = open_in_llama_cpp(path, 64).tokenize(text.encode())
        assert ids == models.load(path).tokenizer.encode(text), name


def test_llama_perplexity_agrees_on_a_model_with_a_start_token(folder):
    (folder / "tokenizer.json").write_text(sentencepiece_tokenizer(), "utf-8")
    (folder / "text").write_text(TEXT, "utf-8")
    models.export_gguf(folder / "m.gguf", folder, allow_changes=True)
    command = "llama-perplexity", "-m", folder / "m.gguf", "-f", folder / "text", "-c", "8"
    output = subprocess.check_output([*command, "--chunks", "20"], stderr=subprocess.STDOUT)
    ours = models.evaluate(models.load(folder), TEXT, chunks=20, context=8).perplexity
    assert float(re.findall(rb"PPL = ([\d.]+)", output)[0]) == pytest.approx(ours, rel=0.005)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_llama_cpp_runs_a_mix_of_every_type(family, tmp_path):
    settings = {"sliding_window": None} if family == "mistral" else {}
    lm = models.load(write_checkpoint(tmp_path, family, **settings))
    ids, formats = random_ids(60), iter(TWINS[::-1] * 3)
    mixed = bitfold.quantize(
        lm, lambda path, _: None if "wpe" in path else next(formats), ids[None]
    )
    models.export_gguf(tmp_path / "m.gguf", mixed)
    ours, theirs = mixed(ids[None])[0], peer_logits(open_in_llama_cpp(tmp_path / "m.gguf", 64), ids)
    assert np.std(theirs - ours) < 0.2 * np.std(lm(ids[None])[0] - ours)


def assert_same_perplexity(path, lm, tolerance, chunks=8):
    from pydoc_data.topics import topics  # English prose that every Python has.

    text = " ".join(" ".join(topics[topic] for topic in sorted(topics)).split())[: 3750 * chunks]
    peer = open_in_llama_cpp(path, 512)
    ids = peer.tokenize(text.encode(), add_bos=False)
    assert ids == lm.tokenizer.encode(text, special=False)
    losses = []
    for chunk in np.reshape(ids[: chunks * 512], (chunks, 512)):
        logits = peer_logits(peer, chunk)[256:-1]
        losses.append(np.logaddexp.reduce(logits, axis=-1) - logits[np.arange(255), chunk[257:]])
    ours = models.evaluate(lm, text, chunks=chunks).perplexity
    assert np.exp(np.mean(losses)) == pytest.approx(ours, rel=tolerance)


@pytest.mark.parametrize(("name", "format"), [*((SMOL, f) for f in (None, *TWINS)), (GPT2, "int4")])
def test_llama_cpp_finds_our_perplexity(name, format, tmp_path):
    lm = models.quantize(name, format) if format else models.load(name)
    models.export_gguf(tmp_path / "m.gguf", lm)
    # Each side rounds activations its own way, which on 16 chunks parts them by 0.16% or so.
    assert_same_perplexity(tmp_path / "m.gguf", lm, 0.005, chunks=16)


def load_from_llama_quantize(name, kind, path):
    models.export_gguf(path.with_name("f16.gguf"), name)
    subprocess.run(["llama-quantize", path.with_name("f16.gguf"), path, kind], check=True)
    lm = models.load(path)
    assert lm.weight_bytes < 1.15 * path.stat().st_size
    return lm


def test_we_find_the_perplexity_of_what_llama_quantize_writes(tmp_path):
    lm = load_from_llama_quantize(SMOL, "Q4_K_M", tmp_path / "m.gguf")
    assert_same_perplexity(tmp_path / "m.gguf", lm, 0.01)


def test_k_quants_mean_what_they_do_in_llama_cpp(tmp_path):
    """Neither side rounds activations here: with GPT-2's outliers, that costs llama.cpp 6%."""
    packed, decoded = tmp_path / "m.gguf", tmp_path / "f32.gguf"
    lm = load_from_llama_quantize(GPT2, "Q5_K_M", packed)
    subprocess.run(["llama-quantize", "--allow-requantize", packed, decoded, "F32"], check=True)
    assert_same_perplexity(decoded, dequantized(lm), 0.01)
