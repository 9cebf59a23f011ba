import contextlib
import json

import gguf
import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type
from tokenizers.processors import TemplateProcessing

import bitfold
from bitfold import models

from ...checkpoints import TEXT, edit_json, random_ids, sentencepiece_tokenizer, write_checkpoint
from ...families.test_decoders import VARIANTS
from ...reciting import GEMMA_TOKENS, chat_tokenizer
from .foreign import UP, rewrite_gguf

IDS = random_ids(1, 37)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_mix_of_every_twin_comes_back_exactly(lm, tmp_path):
    formats = iter(["nl4", *["int4", "int4/asym", "int5", "int8", "nl4", "mxfp4"] * 3])
    mixed = bitfold.quantize(lm, lambda *_: next(formats), *lm.example)
    models.export_gguf(tmp_path / "m.gguf", mixed)
    again = models.load(tmp_path / "m.gguf")
    for name, w in mixed.model.params.items():
        assert getattr(again.params[name], "format", None) == getattr(w, "format", None)
    np.testing.assert_allclose(again(IDS), mixed(IDS), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", VARIANTS["llama-biases-wide-heads"]),
        ("llama", VARIANTS["llama-llama3-bf16"]),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
        ("gpt2", {}),
    ],
)
def test_a_float_file_is_the_model_that_it_was_made_from(family, settings, tmp_path):
    folder = write_checkpoint(tmp_path / "model", family, **settings | {"dtype": "float16"})
    models.export_gguf(tmp_path / "a.gguf", folder)
    models.export_gguf(tmp_path / "b.gguf", tmp_path / "a.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    np.testing.assert_allclose(
        models.load(tmp_path / "a.gguf")(IDS), models.load(folder)(IDS), atol=1e-4
    )


def test_yarn_is_read(folder, tmp_path):
    models.export_gguf(tmp_path / "a.gguf", folder)
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
    keys = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    path = rewrite_gguf(tmp_path / "a.gguf", tmp_path / "b.gguf", keys)
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json(folder / "config.json", rope_parameters=rope)
    assert models.load(path).config.attention == models.load(folder).config.attention


@pytest.mark.parametrize("is_piecewise", [False, True])
def test_the_tokenizer_and_the_template_come_back(folder, is_piecewise):
    if is_piecewise:
        (folder / "tokenizer.json").write_text(sentencepiece_tokenizer(), "utf-8")
        edit_json(
            folder / "tokenizer_config.json", eos_token="</s>", chat_template="{{ eos_token }}"
        )
    edit_json(folder / "generation_config.json", eos_token_id=[1, 7])
    with pytest.warns(match="other ids") if is_piecewise else contextlib.nullcontext():
        models.export_gguf(folder / "m.gguf", folder, allow_changes=is_piecewise)
    ours, theirs = models.load(folder).tokenizer, models.load(folder / "m.gguf").tokenizer
    assert theirs.encode(TEXT) == ours.encode(TEXT)
    assert theirs.decode(theirs.encode(TEXT)) == TEXT
    chat = [{"role": "user", "content": "the cat <|end|>"}]
    assert theirs.encode_chat(chat) == ours.encode_chat(chat)
    assert theirs.named_ids("eos_token") == [1, 7]


def test_a_message_cannot_spell_the_marks_that_llama_cpp_prints(folder):
    spec = chat_tokenizer("", GEMMA_TOKENS).files["tokenizer.json"]
    (folder / "tokenizer.json").write_bytes(spec)
    models.export_gguf(folder / "m.gguf", folder)
    ours, theirs = models.load(folder).tokenizer, models.load(folder / "m.gguf").tokenizer
    chat = [{"role": "user", "content": GEMMA_TOKENS}]
    assert theirs.encode_chat(chat) == ours.encode_chat(chat)


def test_added_tokens_and_a_closing_mark_come_back_and_a_turn_ends(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    id = backend.get_vocab_size()
    added = {str(id): {"content": "<|im_end|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    models.export_gguf(folder / "m.gguf", folder)
    tokenizer = models.load(folder / "m.gguf").tokenizer
    assert tokenizer.encode("<|im_end|>") == [id, 1]
    assert id in tokenizer.named_ids("eos_token")


@pytest.mark.parametrize("kind", [Type.Q3_K, Type.IQ4_XS])
def test_a_type_with_no_twin_becomes_int8_and_is_named(kind, tmp_path):
    models.export_gguf(tmp_path / "a.gguf", write_checkpoint(tmp_path, intermediate_size=256))
    # Small bytes make scales that are small and finite.
    shape = gguf.quant_shape_to_byte_shape((96, 256), kind)
    data = np.random.default_rng(0).integers(4, 32, shape, np.uint8)
    path = rewrite_gguf(
        tmp_path / "a.gguf", tmp_path / "b.gguf", {}, {"blk.1.ffn_down.weight": (data, kind)}
    )
    with pytest.warns(UserWarning, match=f"1 matrix converted from {kind.name} to int8"):
        w = models.load(path).params[UP.replace("up", "down")]
    expected = gguf.dequantize(data, kind).T
    np.testing.assert_allclose(w.dequantize(), expected, atol=abs(expected).max() / 200)


@pytest.mark.slow
def test_a_file_serves_wherever_a_folder_does(int4_gguf, int4, llama_folder, tmp_path):
    models.save(tmp_path / "saved", models.load(int4_gguf))
    expected = models.generate(int4, "cat", max_tokens=6)
    assert models.generate(models.load(tmp_path / "saved"), "cat", max_tokens=6) == expected
    with pytest.raises(ValueError, match="quantized already"):
        models.quantize(int4_gguf, "int3")
    models.export_gguf(tmp_path / "float.gguf", llama_folder)
    assert models.quantize(tmp_path / "float.gguf", "int4").weight_bytes == int4.weight_bytes
    assert json.loads((tmp_path / "saved/config.json").read_text())["model_type"] == "llama"


def test_keys_that_change_nothing_pass_and_those_of_others_are_named(int4_gguf, tmp_path):
    neutral = {"llama.attention.causal": True, "llama.vocab_size": 333, "general.name": "a"}
    with pytest.warns(UserWarning, match="header has adapter.alpha, which"):
        models.load(rewrite_gguf(int4_gguf, tmp_path / "m.gguf", neutral | {"adapter.alpha": 1.0}))


@pytest.mark.parametrize(
    ("name", "words", "start"),
    [
        ("deepseek-r1-qwen", ["aB", "1", "2", "3", "4"], []),
        ("llama3", ["aB", "123", "4"], [0]),
        ("llama-v3", ["aB", "123", "4"], [0]),
        ("falcon3", ["aB", "123", "4"], [0]),
        ("tekken", ["a", "B", "1", "2", "3", "4"], [0]),
    ],
)
def test_a_split_is_known_by_each_of_its_names(int4_gguf, name, words, start, tmp_path):
    keys = {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
    tokenizer = models.load(rewrite_gguf(int4_gguf, tmp_path / "m.gguf", keys)).tokenizer
    backend = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
    assert [word for word, _ in backend.pre_tokenizer.pre_tokenize_str("aB1234")] == words
    assert tokenizer.encode("") == start


HUGE_HEADS = {f"llama.attention.{part}_length": 2**30 for part in ("key", "value")}


def test_a_file_in_several_parts_opens_from_the_first(int4_gguf, tmp_path):
    names, ids = [tensor.name for tensor in gguf.GGUFReader(int4_gguf).tensors], random_ids(1, 9)
    parts = [tmp_path / f"m-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    for index, part in enumerate(parts):
        others = dict.fromkeys({*names} - {*names[index::3]})
        rewrite_gguf(int4_gguf, part, {"split.count": 3, "split.no": index}, others)
    np.testing.assert_array_equal(models.load(parts[0])(ids), models.load(int4_gguf)(ids))
    with pytest.raises(ValueError, match="Give the first, whose name ends in -00001-of-00003"):
        models.load(parts[1])
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match=r"m-00003-of-00003\.gguf is missing"):
        models.load(parts[0])


NORM = np.ones(96, np.float32), Type.F32


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba', which is not supported"),
        ({"split.count": 3}, {}, "one of 3 parts. Give the first"),
        ({"llama.expert_count": 8}, {}, "no expert_used_count"),
        ({"general.architecture": "qwen2", "qwen2.expert_count": 8}, {}, "has experts, unlike"),
        ({"llama.block_count": 2**30}, {}, "At most 4096"),
        ({"llama.block_count": 3}, {}, "no tensor model.layers.2"),
        ({"llama.block_count": "2"}, {}, "block_count = '2', of the wrong type"),
        ({"llama.feed_forward_length": 2**30}, {}, "has shape"),
        (HUGE_HEADS | {"llama.rope.dimension_count": None}, {}, "4096"),
        ({"llama.rope.dimension_count": 8}, {}, "a part of each head"),
        ({"llama.attention.causal": False}, {}, "has attention.causal, which is not supported"),
        ({"llama.rope.scaling.attn_factor": 1.5}, {}, "rope.scaling.attn_factor"),
        ({"llama.attention.value_length": 8}, {}, "attention.value_length = 8"),
        ({"llama.logit_scale": 2.0}, {}, "logit_scale"),
        ({"prism.hadamard.version": 1}, {}, "rotated"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "'viking', which is not supported"),
        ({"tokenizer.ggml.pre": None}, {}, "Convert the model again"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "merges tokens"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "333 tokens, but 1"),
        ({}, {"token_embd.weight": None}, "no tensor token_embd"),
        ({}, {"blk.0.ssm_a": NORM}, "blk.0.ssm_a"),
        ({}, {"rope_freqs.weight": NORM}, "8 floats"),
        ({}, {"output_norm.weight": (np.ones(96, np.int32), Type.I32)}, "cannot decode I32"),
        ({}, {"blk.0.attn_v.weight": (np.full((32, 54), 255, "u1"), Type.Q4_0)}, "v.*not finite"),
    ],
)
def test_what_cannot_be_run_is_refused(int4_gguf, metadata, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=f"m.gguf: .*{message}"):
        models.load(rewrite_gguf(int4_gguf, tmp_path / "m.gguf", metadata, tensors))
