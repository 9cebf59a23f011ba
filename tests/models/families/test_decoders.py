import numpy as np
import pytest

from bitfold import models

from ..checkpoints import edit_json, random_ids, reference_logits, write_checkpoint

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 1.0,
    "attention_factor": 1.1,
    "original_max_position_embeddings": 2048,
} | dict.fromkeys(["short_factor", "long_factor"], [1.0 + i for i in range(8)])  # noqa: RUF024
VARIANTS = {
    "llama": {},
    "llama-biases-wide-heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "llama-llama3-bf16": {"rope_parameters": LLAMA3, "dtype": "bfloat16"},
    "llama-linear-gelu": {
        "rope_parameters": {"rope_type": "linear", "factor": 3.0},
        "hidden_act": "gelu",
    },
    "llama-fixed-longrope": {"rope_parameters": LONGROPE},
    "mistral-window-f16": {"sliding_window": 5, "dtype": "float16"},
    "mistral-no-window": {"sliding_window": None},
    "qwen2-yarn": {"rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen2-late-window": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {},
    "qwen3-layer-types-bias": {
        "use_sliding_window": True,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_bias": True,
        "head_dim": 16,
    },
    "gpt2": {},
    "gpt2-by-depth-untied": {
        "scale_attn_by_inverse_layer_idx": True,
        "n_inner": 33,
        "tie_word_embeddings": False,
    },
    "gpt2-unscaled-relu": {"scale_attn_weights": False, "activation_function": "relu"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_agree_with_transformers(variant, tmp_path):
    write_checkpoint(tmp_path, variant.split("-")[0], **VARIANTS[variant])
    ids = random_ids(2, 37)
    np.testing.assert_allclose(
        models.load(tmp_path)(ids), reference_logits(tmp_path, ids), atol=3e-4
    )


@pytest.mark.parametrize("variant", ["mistral-window-f16", "qwen3-layer-types-bias", "gpt2"])
def test_cached_decoding_picks_the_tokens_of_the_full_forward_pass(variant, tmp_path):
    lm = models.load(write_checkpoint(tmp_path, variant.split("-")[0], **VARIANTS[variant]))
    prompt = random_ids(35).tolist()
    ids = models.generate(lm, prompt, max_tokens=20, stop_ids=()).ids
    assert ids == np.argmax(lm([prompt + ids])[0, 34:-1], axis=-1).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 500000},
        {"rope_theta": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 500000}},
        {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {
            "rope_theta": 500.0,
            "rope_scaling": {k: v for k, v in LLAMA3.items() if "theta" not in k},
        },
        {"rope_scaling": None, "head_dim": None},
    ],
)
def test_old_and_new_spellings_of_rope_mean_what_transformers_takes_them_for(folder, settings):
    edit_json(folder / "config.json", remove=["rope_parameters"], **settings)
    ids = random_ids(1, 37)
    np.testing.assert_allclose(models.load(folder)(ids), reference_logits(folder, ids), atol=3e-4)


def test_a_window_that_is_not_switched_on_is_ignored(tmp_path):
    write_checkpoint(tmp_path, "qwen2")
    edit_json(tmp_path / "config.json", ["layer_types"], sliding_window=4, max_window_layers=0)
    assert models.load(tmp_path).config.windows == (None, None)


@pytest.mark.parametrize("ids", [[1, 2], [[0.5]], np.zeros((1, 0), int), np.zeros((1, 2049), int)])
def test_ids_of_the_wrong_shape_or_type_are_refused(lm, ids):
    with pytest.raises(ValueError, match=r"\[batch, tokens\]|context holds 2048"):
        lm(ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_hub_models_agree_with_transformers(name):
    lm = models.load(name)
    ids = [lm.tokenizer.encode("The capital of France is Paris, and its river is the Seine.")]
    np.testing.assert_allclose(lm(ids), reference_logits(name, ids), atol=2e-3)
