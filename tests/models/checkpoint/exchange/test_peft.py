"""Adapters pass between bitfold and PEFT, for every family, and give the same outputs."""

import jax
import numpy as np
import pytest

import bitfold
from bitfold import models, qat
from bitfold.errors import InputError

from ...checkpoints import random_ids, write_checkpoint
from ...encoder_checkpoints import write_encoder
from ...families.test_decoders import VARIANTS
from ..test_lora import trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

IDS = random_ids(2, 9) % 20
FAMILIES = {name.partition("-")[0]: name for name in reversed(VARIANTS)}
DECODERS = [*FAMILIES.values(), "gemma4_text-experts", "qwen2-yarn"]
ENCODERS = "bert", "distilbert", "roberta", "mpnet", "modernbert", "vit", "resnet"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def base_model(folder, auto="AutoModelForCausalLM"):
    import torch
    import transformers

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return getattr(transformers, auto).from_pretrained(folder, **options)


def their_logits(base, adapter, inputs=IDS):
    import peft
    import torch

    with torch.no_grad():
        model = peft.PeftModel.from_pretrained(base, adapter).eval()
        return model(torch.tensor(inputs)).logits.numpy()


def write_adapter(base, folder, **settings):
    import peft
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def assert_agree(ours, theirs, before):
    np.testing.assert_allclose(ours, theirs, atol=3e-4 * abs(theirs).max())
    assert abs(theirs - before).max() > 3e-3 * abs(theirs).max()


@pytest.mark.parametrize("variant", DECODERS)
def test_a_decoders_adapters_pass_both_ways(variant, tmp_path):
    folder = write_checkpoint(tmp_path / "base", variant.partition("-")[0], **VARIANTS[variant])
    lm = models.load(folder)
    factors = trained(lm) | trained(lm, lambda path: ".0." in path, rank=2)
    models.save_lora(tmp_path / "ours", lm, factors, 1.5)
    theirs = their_logits(base_model(folder), tmp_path / "ours")
    assert_agree(qat.with_lora(lm, factors, 1.5)(IDS), theirs, before := lm(IDS))

    stacks = STACKS if any("experts" in name for name in lm.params) else None
    settings = {"target_modules": "all-linear", "target_parameters": stacks}
    adapter = write_adapter(base_model(folder), tmp_path / "theirs", **settings)
    theirs = their_logits(base_model(folder), adapter)
    assert_agree(models.load_lora(lm, adapter)(IDS), theirs, before)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoders_adapters_pass_both_ways(family, tmp_path):
    is_image = family in ("vit", "resnet")
    auto = f"AutoModelFor{'Image' if is_image else 'Sequence'}Classification"
    write_encoder(folder := tmp_path / "base", family, auto)
    model = models.load(folder)
    x = np.random.default_rng(0).normal(size=(2, 24, 32, 3)).astype("f4") if is_image else IDS + 2
    given = x.transpose(0, 3, 1, 2) if is_image else x
    models.save_lora(tmp_path / "ours", model, factors := trained(model, size=0.1))
    theirs = their_logits(base_model(folder, auto), tmp_path / "ours", given)
    assert_agree(qat.with_lora(model, factors)(x), theirs, before := model(x))

    targets = ["convolution"] if family == "resnet" else "all-linear"
    settings = {"target_modules": targets, "modules_to_save": ["classifier"]}
    adapter = write_adapter(base_model(folder, auto), tmp_path / "theirs", **settings)
    theirs = their_logits(base_model(folder, auto), adapter, given)
    assert_agree(models.load_lora(model, adapter)(x), theirs, before)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 20}},
        {"layers_to_transform": [1], "init_lora_weights": "gaussian"},
        {"bias": "all"},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_pefts_settings_are_honoured_on_a_tied_model(settings, tmp_path):
    folder = write_checkpoint(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    adapter = write_adapter(base_model(folder), tmp_path / "adapter", **settings)
    lm, theirs = models.load(folder), their_logits(base_model(folder), adapter)
    assert_agree(models.load_lora(lm, adapter)(IDS), theirs, lm(IDS))


@pytest.mark.parametrize("parameters", [STACKS[:1], STACKS[1:], ["gate.weight"]], ids=str)
def test_single_parameters_of_a_mixture_are_adapted(parameters, tmp_path):
    folder = write_checkpoint(tmp_path / "base", "mixtral", **VARIANTS["mixtral"])
    settings = {"target_modules": [], "target_parameters": parameters}
    adapter = write_adapter(base_model(folder), tmp_path / "adapter", **settings)
    lm, theirs = models.load(folder), their_logits(base_model(folder), adapter)
    assert_agree(models.load_lora(lm, adapter)(IDS), theirs, lm(IDS))


@pytest.mark.parametrize("kind", ["gguf", "int8/rotated"])
def test_an_adapter_fits_weights_that_are_stored_in_another_basis(kind, llama_folder, tmp_path):
    adapter = write_adapter(base_model(llama_folder), tmp_path / "adapter", lora_alpha=32)
    lm = models.quantize(llama_folder, kind.replace("gguf", "int8"), activations="float")
    if kind == "gguf":  # It interleaves the halves of each head of the queries and keys.
        models.export_gguf(tmp_path / "m.gguf", lm)
        lm = models.load(tmp_path / "m.gguf")
    theirs = their_logits(base_model(llama_folder), adapter)
    error, change = (abs(m(IDS) - theirs).mean() for m in (models.load_lora(lm, adapter), lm))
    assert error < 0.1 * change


@pytest.mark.parametrize("variant", [*DECODERS, *ENCODERS])
def test_packed_weights_take_an_adapter_as_their_float_values_do(variant, tmp_path):
    folder, x = tmp_path / "base", IDS + 2
    if variant in ("vit", "resnet"):
        write_encoder(folder, variant, "AutoModelForImageClassification")
        x = np.random.default_rng(0).normal(size=(2, 24, 32, 3)).astype("f4")
    elif variant in ENCODERS:
        write_encoder(folder, variant, "AutoModelForSequenceClassification")
    else:
        write_checkpoint(folder, variant.partition("-")[0], **VARIANTS[variant])
    packed = models.quantize(folder, "int4", activations="float")
    models.save_lora(adapter := tmp_path / "adapter", packed, trained(packed, size=0.1))
    models.save(tmp_path / "whole", models.load_lora(packed, adapter))
    # `bitfold.dequantize` would round the values to the checkpoint's dtype, and the kernels do not.
    exact = jax.tree.map(
        lambda w: w.dequantize(np.float32) if isinstance(w, bitfold.QArray) else w,
        packed,
        is_leaf=lambda w: isinstance(w, bitfold.QArray),
    )
    expected = models.load_lora(exact, adapter)(x)
    assert_agree(models.load(tmp_path / "whole")(x), expected, packed(x))


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "olora"}], ids=str)
def test_variants_that_peft_wrote_are_refused(settings, llama_folder, lm, tmp_path):
    with pytest.raises(InputError, match=next(iter(settings))):
        models.load_lora(lm, write_adapter(base_model(llama_folder), tmp_path, **settings))
