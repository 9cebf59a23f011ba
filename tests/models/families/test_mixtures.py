"""Mixtures of experts, and recurrent layers, beyond their float logits."""

import collections
import functools
import re

import jax
import numpy as np
import pytest

import bitfold
from bitfold import models
from bitfold.models import network
from bitfold.models.families.building_blocks import scope
from bitfold.models.families.experts import DOWN, GATE_UP, ROUTER
from bitfold.ops.backends.dispatch import kernels

from ..checkpoint.exchange.foreign import rewrite_gguf
from ..checkpoints import TEXT, edit_tensors, random_ids, write_checkpoint
from ..encoders.test_encoders import dequantized
from .test_decoders import VARIANTS

LAYER = "model.layers.1."
needs_kernels = pytest.mark.skipif(kernels() == "jax", reason="plain JAX is in use")


def write(folder, variant):
    return write_checkpoint(folder, variant.split("-")[0], **VARIANTS[variant])


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return write(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.mark.parametrize(
    "variant",
    [
        "qwen3_5_moe_text",
        pytest.param("gemma4_text-experts", marks=pytest.mark.slow),
        pytest.param("gpt_oss", marks=pytest.mark.slow),
    ],
)
def test_a_ragged_batch_picks_the_tokens_of_full_forward_passes(variant, tmp_path):
    lm = models.load(write(tmp_path, variant))
    prompts = [random_ids(length, seed=length).tolist() for length in (70, 2)]
    endings = models.generate_batch(lm, prompts, max_tokens=9, stop_ids=())
    whole = [prompt + ending.ids for prompt, ending in zip(prompts, endings, strict=True)]
    best = np.argmax(lm([np.resize(ids, 79) for ids in whole]), axis=-1)
    for row, prompt, ending in zip(best, prompts, endings, strict=True):
        assert ending.ids == row[len(prompt) - 1 :][:9].tolist()


@pytest.mark.parametrize("tokens", [1, 37])
def test_every_expert_is_packed_and_read_by_the_kernels(mixtral, tokens):
    lm, ids = models.quantize(mixtral, "int4", activations="float"), random_ids(1, tokens)
    assert all(lm.params[LAYER + name].stack == (5,) for name in (GATE_UP, DOWN))
    assert not isinstance(lm.params[LAYER + ROUTER], bitfold.QArray)
    assert not any("dequantized" in weight.note for weight in bitfold.report(lm).weights)
    np.testing.assert_allclose(lm(ids), dequantized(lm)(ids), atol=1e-3)


@needs_kernels
@pytest.mark.parametrize("variant", ["mixtral", "gpt_oss"])
def test_experts_take_the_same_few_calls_and_give_the_same_bits_in_any_batch(variant, tmp_path):
    lm = models.quantize(write(tmp_path, variant), "int4")
    layer, own = jax.jit(functools.partial(network.run, lm.config.mlp[1])), scope(lm.params, LAYER)
    h, results = np.random.default_rng(0).normal(size=(700, 1, 96)).astype("f4"), []
    for tokens in (1, 3, 700):
        program = layer.lower(own, h[:tokens]).compile()
        results.append(program(own, h[:tokens]))
        text = program.as_text()
        calls = collections.Counter(re.findall(r'custom_call_target="bitfold_(\w+)"', text))
        assert calls == {"route": 1, "matmul": 2, "sum_rows": 4 if variant == "gpt_oss" else 2}
        assert not re.search(r" (sort|while|gather|dot|reduce)\(|TopK", text)
    for few in results[:2]:
        np.testing.assert_array_equal(few, results[2][: len(few)])


@needs_kernels
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_router_that_a_rule_packs_is_read_by_the_kernels(mixtral):
    def rule(name, w):
        return "int8/activations=float" if name.endswith(ROUTER) else None

    lm, ids = models.quantize(mixtral, rule), random_ids(1, 9)
    assert isinstance(lm.params[LAYER + ROUTER], bitfold.QArray)
    np.testing.assert_allclose(lm(ids), dequantized(lm)(ids), atol=1e-4)


def test_gradients_pass_through_packed_experts_to_the_router(mixtral):
    lm = models.quantize(mixtral, "int4", activations="float")
    h = np.random.default_rng(0).normal(size=(2, 7, 96)).astype("f4")

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradients(h, router, own):
        return (network.run(lm.config.mlp[1], own | {ROUTER: router}, h) ** 2).sum()

    packed, floats = (scope(each.params, LAYER) for each in (lm, dequantized(lm)))
    found, expected = (gradients(h, own[ROUTER], own) for own in (packed, floats))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())


@pytest.mark.slow
def test_a_mixture_is_tuned(mixtral, tmp_path):
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    original, int3 = models.load(mixtral), models.quantize(mixtral, "int3")
    with pytest.warns(UserWarning, match="Only scales"):
        tuned = models.tune(int3, original, text=text, steps=8)
    before, after = (
        models.evaluate(lm, TEXT, original, chunks=1, context=256).kl for lm in (int3, tuned)
    )
    assert after < before


def budgeted_to_beat_int4(variant, tmp_path):
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    folder = write(tmp_path / "float", variant)
    models.save(tmp_path / "small", models.quantize(folder, bitfold.Budget(5), calibration=text))
    original, small = models.load(folder), models.load(tmp_path / "small")
    plain, better = (
        models.evaluate(lm, TEXT, original, chunks=2, context=64)
        for lm in (models.quantize(folder, "int4"), small)
    )
    assert small.bits_per_weight <= 5 and better.kl < plain.kl
    return small


@pytest.mark.parametrize("variant", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_budget_calibrates_experts(variant, tmp_path):
    small = budgeted_to_beat_int4(variant, tmp_path)
    assert not isinstance(small.params[LAYER + ROUTER], bitfold.QArray)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["granitemoe", "mixtral", "qwen3_moe", "granite", "smollm3"])
def test_gguf_holds_the_model_exactly(variant, tmp_path):
    lm = models.quantize(write(tmp_path, variant), "int4")
    models.export_gguf(tmp_path / "m.gguf", lm)
    again = models.load(tmp_path / "m.gguf")
    assert again.config.family == variant
    np.testing.assert_allclose(again(random_ids(1, 9)), lm(random_ids(1, 9)), atol=1e-5)


def test_a_float_mixture_goes_to_gguf_and_to_stablehlo(mixtral, tmp_path):
    expected = models.load(mixtral)(ids := random_ids(1, 9))
    models.export_gguf(tmp_path / "m.gguf", mixtral)
    np.testing.assert_allclose(models.load(tmp_path / "m.gguf")(ids), expected, atol=0.02)
    models.export_stablehlo(tmp_path / "m.hlo", mixtral)
    program = jax.export.deserialize(bytearray((tmp_path / "m.hlo").read_bytes()))
    np.testing.assert_allclose(program.call(ids), expected, atol=1e-4)


def test_smollm3_opens_as_llama_cpp_converts_it(tmp_path):
    models.export_gguf(tmp_path / "m.gguf", write(tmp_path, "smollm3"))
    keys = {"smollm3.attention.rope_pattern": [True, False] * 2, "tokenizer.ggml.pre": "smaug-bpe"}
    lm = models.load(rewrite_gguf(tmp_path / "m.gguf", tmp_path / "theirs.gguf", keys))
    assert [bool(part.rope) for part in lm.config.attention] == [True, False, True, False]


def test_what_an_export_cannot_hold_is_refused_by_name(mixtral, tmp_path):
    with pytest.raises(ValueError, match=r"not stacks .*gate_up_proj"):
        models.quantize(mixtral, "int4", target="compressed-tensors")
    with pytest.raises(ValueError, match="dense layers"):
        models.export_gguf(tmp_path / "m.gguf", write(tmp_path, "qwen3_moe-partly-dense"))


def test_a_missing_expert_is_named(tmp_path):
    name = LAYER + "block_sparse_moe.experts.3.w2.weight"
    edit_tensors(write(tmp_path, "mixtral"), lambda tensors: tensors.pop(name))
    with pytest.raises(
        ValueError, match=r"Each expert of model\.layers\.1 needs float matrices w2"
    ):
        models.load(tmp_path)
