"""The families whose tensors and tokenizers GGUF holds in forms of its own."""

import dataclasses

import gguf
import jax
import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type

import bitfold
from bitfold import models
from bitfold.models.inputs.tokenizer import special_spellings

from ...checkpoints import TEXT, edit_json
from ...families.test_decoders import YARN
from .foreign import (
    CONVERTED,
    SPECIAL_TEXTS,
    as_converted_gemma4,
    rewrite_gguf,
    write_converted,
    write_piece_tokenizer,
)
from .test_gguf_export import export_with_changes, read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OUT = "model.layers.0.linear_attn.out_proj.weight"


def assert_same_weights(a, b):
    assert a.params.keys() == b.params.keys()
    for name, w in a.params.items():
        if isinstance(w, bitfold.QArray):
            assert b.params[name].format == w.format
            np.testing.assert_equal(
                *(jax.tree.leaves(jax.device_get(x)) for x in (w, b.params[name]))
            )
        else:
            np.testing.assert_allclose(b.params[name], w, atol=3e-7, err_msg=name)


def described(lm):
    """Returns the config, with its numbers as the header holds them."""
    fields = dataclasses.asdict(lm.config)
    return jax.tree.map(lambda x: np.float32(x) if isinstance(x, float) else x, fields)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """The path of a float Qwen3.5 with experts, whose folder is the path's parent."""
    folder = write_converted(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text")
    models.export_gguf(folder / "m.gguf", folder)
    return folder / "m.gguf"


@pytest.mark.parametrize("variant", CONVERTED)
def test_a_float_model_comes_back(variant, tmp_path):
    lm = models.load(write_converted(tmp_path, variant))
    models.export_gguf(tmp_path / "m.gguf", lm)
    again = models.load(tmp_path / "m.gguf")
    assert_same_weights(lm, again)
    assert described(again) == described(lm)


@pytest.mark.parametrize("kind", ["linear_attention", "full_attention"])
def test_a_hybrid_with_one_kind_of_layer_comes_back(kind, tmp_path):
    lm = models.load(write_converted(tmp_path, "qwen3_5_text", layer_types=[kind] * 2))
    models.export_gguf(tmp_path / "m.gguf", lm)
    again = models.load(tmp_path / "m.gguf")
    assert_same_weights(lm, again)
    assert described(again) == described(lm)


@pytest.mark.slow
@pytest.mark.parametrize("variant", CONVERTED)
def test_a_packed_model_comes_back_exactly(variant, tmp_path):
    lm = models.quantize(write_converted(tmp_path, variant), "int4/asym")
    models.export_gguf(tmp_path / "m.gguf", lm)
    assert_same_weights(lm, models.load(tmp_path / "m.gguf"))


def test_a_delta_net_lies_as_llama_cpp_reads_it(hybrid):
    lm, (_, types, values) = models.load(hybrid.parent), read(hybrid)
    own = {name.removeprefix("model.layers.0."): w for name, w in lm.params.items()}
    heads = [0, 3, 1, 4, 2, 5]
    channels = np.concatenate([np.arange(128), *(128 + 32 * h + np.arange(32) for h in heads)])
    expected = {
        "attn_norm.weight": own["input_layernorm.weight"] + 1,
        "ssm_norm.weight": own["linear_attn.norm.weight"],
        "ssm_a": -np.exp(own["linear_attn.A_log"])[heads],
        "ssm_dt.bias": np.asarray(own["linear_attn.dt_bias"])[heads],
        "ssm_conv1d.weight": own["linear_attn.conv1d.weight"][channels, 0],
        "attn_qkv.weight": own["linear_attn.in_proj_qkv.weight"].T[channels],
        "ssm_out.weight": own["linear_attn.out_proj.weight"][channels[128:] - 128].T,
        "ffn_gate_inp_shexp.weight": own["mlp.shared_expert_gate.weight"][:, 0],
    }
    for name, w in expected.items():
        np.testing.assert_allclose(values[f"blk.0.{name}"], w, rtol=1e-6, err_msg=name)
    assert types["blk.0.ssm_conv1d.weight"] == "F32"


def test_joined_tensors_and_a_block_for_further_tokens_open(hybrid, tmp_path):
    values, tensors = read(hybrid)[2], {"blk.2.nextn.enorm.weight": (np.ones(96, "f4"), Type.F32)}
    for joined, parts in {
        "0.attn_qkv_gate": "0.attn_qkv 0.attn_gate",
        "0.ssm_beta_alpha": "0.ssm_beta 0.ssm_alpha",
        "0.ffn_gate_up_exps": "0.ffn_gate_exps 0.ffn_up_exps",
        "1.attn_qkv": "1.attn_q 1.attn_k 1.attn_v",
    }.items():
        names = [f"blk.{part}.weight" for part in parts.split()]
        rows = np.concatenate([values[name] for name in names], -2)
        tensors |= dict.fromkeys(names) | {f"blk.{joined}.weight": (rows, Type.F32)}
    keys = {"block_count": 3, "nextn_predict_layers": 1, "feed_forward_length": None}
    keys = {f"qwen35moe.{key}": value for key, value in keys.items()}
    theirs = rewrite_gguf(hybrid, tmp_path / "m.gguf", keys, tensors)
    assert_same_weights(models.load(hybrid), models.load(theirs))


def test_packed_heads_move_with_their_scales(hybrid, tmp_path):
    rows = gguf.quantize(read(hybrid)[2]["blk.0.ssm_out.weight"], Type.Q4_0)
    path = rewrite_gguf(
        hybrid, tmp_path / "a.gguf", {}, {"blk.0.ssm_out.weight": (rows, Type.Q4_0)}
    )
    w = models.load(path).params[OUT]
    np.testing.assert_allclose(w.dequantize(), models.load(hybrid).params[OUT], atol=0.07)
    models.export_gguf(tmp_path / "b.gguf", path)
    exported = read(tmp_path / "b.gguf")[2]["blk.0.ssm_out.weight"]
    np.testing.assert_array_equal(exported, gguf.dequantize(rows, Type.Q4_0))


@pytest.mark.slow
def test_heads_that_share_scales_open_in_int8_and_are_not_exported(tmp_path):
    folder = write_converted(
        tmp_path, "qwen3_5_text", linear_key_head_dim=16, linear_value_head_dim=16
    )
    models.export_gguf(a := tmp_path / "a.gguf", folder)
    rows = gguf.quantize(read(a)[2]["blk.0.ssm_out.weight"], Type.Q8_0)
    path = rewrite_gguf(a, tmp_path / "b.gguf", {}, {"blk.0.ssm_out.weight": (rows, Type.Q8_0)})
    with pytest.warns(UserWarning, match="to int8 to reorder the inputs"):
        lm = models.load(path)
    np.testing.assert_allclose(lm.params[OUT].dequantize(), models.load(a).params[OUT], atol=0.005)
    with pytest.raises(ValueError, match=r"out_proj\.weight in another order, in runs of 16"):
        models.export_gguf(tmp_path / "c.gguf", lm)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"ssm.inner_size": 100}, {}, "ssm.inner_size = 100"),
        (
            {"ssm.group_count": 2**28, "ssm.time_step_rank": 2**28, "ssm.inner_size": None},
            {},
            "more than the file",
        ),
        ({"expert_weights_scale": 2.0}, {}, "has expert_weights_scale"),
        ({}, {"blk.0.ssm_a": (np.ones(6, "f4"), Type.F32)}, "A_log is not finite"),
        ({}, {"blk.0.ssm_a": (np.ones(7, "f4"), Type.F32)}, "ssm_a has shape"),
        ({}, {"blk.0.ffn_up_exps.weight": None}, "needs .*ffn_up_exps"),
        ({}, {"blk.2.attn_norm.weight": (np.ones(96, "f4"), Type.F32)}, "blk.2.attn_norm"),
    ],
)
def test_a_hybrid_that_cannot_be_run_is_refused(hybrid, keys, tensors, message, tmp_path):
    keys = {f"qwen35moe.{key}": value for key, value in keys.items()}
    with pytest.raises(ValueError, match=message):
        models.load(rewrite_gguf(hybrid, tmp_path / "m.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 40}, "query_pre_attn_scalar"),
        ("gemma3_text", {"attention_bias": True}, "attention_bias"),
        ("gemma4_text-sharing", {"num_kv_shared_layers": 2}, "layer_types"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("gpt_oss", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "betas"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
    ],
)
def test_what_llama_cpp_has_no_setting_for_is_refused(variant, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.export_gguf(tmp_path / "m.gguf", write_converted(tmp_path, variant, **changes))


def test_gemma_4_opens_as_llama_cpp_converts_it(tmp_path):
    path = as_converted_gemma4(tmp_path)
    ours, theirs = models.load(tmp_path), models.load(path)
    assert_same_weights(ours, theirs)
    assert described(theirs) == described(ours)
    text = SPECIAL_TEXTS["gemma"] + TEXT[:200]
    assert theirs.tokenizer.encode(text) == ours.tokenizer.encode(text)


def test_gemma_4_has_the_start_stops_and_token_types_of_llama_cpp(tmp_path):
    folder = write_converted(tmp_path, "gemma4_text-sharing")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(added := ["<eos>", "<turn|>", "<|tool_response>", '<|"|>'])
    backend.add_tokens(["</s>"])
    backend.save(str(folder / "tokenizer.json"))
    eos, turn, response, quote = map(backend.token_to_id, added)
    edit_json(folder / "generation_config.json", eos_token_id=[1, eos, turn, response, 7, 8])
    models.export_gguf(folder / "a.gguf", folder)
    fields = read(folder / "a.gguf")[0]
    kinds = fields["tokenizer.ggml.token_type"]
    assert fields["tokenizer.ggml.add_bos_token"]
    assert kinds[quote] == kinds[response] == gguf.TokenType.USER_DEFINED

    kinds[eos] = gguf.TokenType.NORMAL.value
    keys = {"tokenizer.ggml.token_type": kinds, "tokenizer.ggml.add_bos_token": False}
    tokenizer = models.load(rewrite_gguf(folder / "a.gguf", folder / "b.gguf", keys)).tokenizer
    assert {*tokenizer.named_ids("eos_token")} == {1, 7, 8, eos, turn, response}
    assert tokenizer.encode("<eos>") == [0, eos]
    assert {eos, quote, response} <= special_spellings(tokenizer).keys()
    assert quote not in tokenizer.encode('<|"|>', special=False)


def test_a_code_model_stops_where_its_file_ends(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<|fim_prefix|>", *(ends := ["<|fim_pad|>", "<|file_sep|>"])])
    backend.save(str(folder / "tokenizer.json"))
    models.export_gguf(folder / "a.gguf", folder)
    path = rewrite_gguf(
        folder / "a.gguf", folder / "b.gguf", {"tokenizer.ggml.fim_rep_token_id": 9}
    )
    assert models.load(path).tokenizer.named_ids("eos_token") == [
        1,
        9,
        *map(backend.token_to_id, ends),
    ]


def test_gpt_oss_does_not_stop_at_the_end_of_a_message(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(ends := ["<|return|>", "<|call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    models.export_gguf(folder / "a.gguf", folder)
    ids = list(map(tokenizer.token_to_id, ends))
    path = rewrite_gguf(
        folder / "a.gguf", folder / "b.gguf", {"tokenizer.ggml.eos_token_id": ids[0]}
    )
    assert models.load(path).tokenizer.named_ids("eos_token") == ids


def test_a_yarn_that_llama_cpp_truncates_must_be_allowed(tmp_path):
    lm = models.load(write_converted(tmp_path, "gpt_oss", rope_parameters=None))
    export_with_changes(tmp_path / "a.gguf", lm, "truncate = false")
    older = {"gpt-oss.rope.scaling.yarn_truncate": None}
    for path in (
        tmp_path / "a.gguf",
        rewrite_gguf(tmp_path / "a.gguf", tmp_path / "b.gguf", older),
    ):
        assert models.load(path).config.attention == lm.config.attention


def test_a_window_that_llama_cpp_ignores_must_be_allowed(tmp_path):
    folder = write_converted(tmp_path, "phi3", sliding_window=5)
    export_with_changes(tmp_path / "m.gguf", folder, "differs past 5 tokens")
    assert models.load(tmp_path / "m.gguf").config.windows == (5, 5)


@pytest.mark.parametrize("style", SPECIAL_TEXTS)
def test_the_tokenizers_of_gemma_and_phi_come_back(folder, style):
    write_piece_tokenizer(folder, style)
    models.export_gguf(folder / "m.gguf", folder)
    ours, theirs = models.load(folder).tokenizer, models.load(folder / "m.gguf").tokenizer
    text = SPECIAL_TEXTS[style] + TEXT[:200]
    assert theirs.encode(text) == ours.encode(text)
    assert theirs.decode(theirs.encode(text)) == ours.decode(ours.encode(text))
