import jax
import numpy as np
import pytest
import tokenizers

from bitfold import models
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.ops.sampling import Sampling

from ..checkpoints import (
    LLAMA,
    TEXT,
    VOCABULARY,
    edit_json,
    random_ids,
    reference_logits,
    sentencepiece_tokenizer,
    write_checkpoint,
)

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
GEMMA = {"head_dim": 24, "sliding_window": 5, "query_pre_attn_scalar": 40, "num_hidden_layers": 3}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.7,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
HYBRID = {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]},
}
GPT_OSS = EXPERTS | {"head_dim": 16, "sliding_window": 5, "swiglu_limit": 1.5}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": False,  # Tied and random, it would only repeat its last token.
}
LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
SHARING = LAYER_INPUTS | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
GEMMA4_EXPERTS = LAYER_INPUTS | {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
VARIANTS = {
    "llama": {},
    "llama-biases-wide-heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "llama-llama3-bf16": {"rope_parameters": LLAMA3, "dtype": "bfloat16"},
    "llama-linear-gelu": {
        "rope_parameters": {"rope_type": "linear", "factor": 3.0},
        "hidden_act": "gelu",
    },
    "llama-fixed-longrope": {"rope_parameters": LONGROPE},
    "llama-dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "llama-dynamic-stretched": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 24,
    },
    "ministral": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 16,
    },
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": 0},
    "smollm3-window": {
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": 5,
        "pad_token_id": 0,
    },
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "mixtral": EXPERTS,
    "mixtral-window-bf16": EXPERTS | {"sliding_window": 5, "dtype": "bfloat16"},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe-partly-dense": QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "phi3-window": {"sliding_window": 5, "pad_token_id": 0},
    "phi3-partial-longrope": {
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0 + i for i in range(6)],
            "long_factor": [9.0] * 6,
        },
        "original_max_position_embeddings": 64,
        "pad_token_id": 0,
    },
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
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
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text-capped-untied-bf16": GEMMA
    | {
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        },
        "final_logit_softcapping": 2.0,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    },
    "gemma4_text-sharing": GEMMA4 | SHARING,
    "gemma4_text-experts": GEMMA4 | GEMMA4_EXPERTS,
    "gemma4_unified_text-wide-biases": {
        key: value for key, value in GEMMA4.items() if "per_layer" not in key
    }
    | {"global_head_dim": 512, "attention_bias": True, "tie_word_embeddings": True},
    "gpt_oss": GPT_OSS,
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


@pytest.mark.parametrize(
    "variant",
    ["mistral-window-f16", "qwen3-layer-types-bias", "gemma3_text", "gpt2", "phi3-window"],
)
def test_cached_decoding_picks_the_tokens_of_the_full_forward_pass(variant, tmp_path):
    lm = models.load(write_checkpoint(tmp_path, variant.split("-")[0], **VARIANTS[variant]))
    prompt = random_ids(35).tolist()
    ids = models.generate(lm, prompt, max_tokens=20, stop_ids=()).ids
    assert ids == np.argmax(lm([prompt + ids])[0, 34:-1], axis=-1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma4_text-sharing", "gpt_oss"])
def test_a_ragged_batch_gives_transformers_logits_token_by_token(variant, tmp_path):
    lm = models.load(write_checkpoint(tmp_path, variant.split("-")[0], **VARIANTS[variant]))
    ids = random_ids(2, 37)
    expected = jax.nn.log_softmax(reference_logits(tmp_path, ids))
    jobs = [
        Job(row[:n].astype("i4"), 7, Sampling.of(), top=0)
        for row, n in zip(ids, (15, 3), strict=True)
    ]
    engine = Engine.for_jobs(lm, jobs)
    for job in jobs:
        engine.add(job)
    while not all(job.is_over for job in jobs):  # Prefill together, and then past the window.
        for job, row in zip(jobs, ids, strict=True):
            job.allowed = np.packbits(np.arange(352) == row[job.length], bitorder="little").view(
                "u4"
            )
        engine.step()
    for job, row, own in zip(jobs, ids, expected, strict=True):
        places = np.arange(len(job.prompt), job.length)
        found = [each.logprob for each in job.logprobs]
        np.testing.assert_allclose(found, own[places - 1, row[places]], atol=3e-4)
        assert len(found) == 7


@pytest.mark.parametrize("cache", [pytest.param("float32", marks=pytest.mark.slow), "int8"])
def test_a_sliding_layer_caches_only_its_window(cache, tmp_path, monkeypatch):
    lm = models.load(
        write_checkpoint(tmp_path, "ministral", **VARIANTS["ministral"] | {"sliding_window": 41})
    )
    sizes = [lm.config.initial_state(index, 512, cache).window for index in (0, 1)]
    assert sizes == [41, 512]
    monkeypatch.setattr("bitfold.models.generation.memory.MAX_CHUNK", 32)
    prompts = [random_ids(length, seed=length).tolist() for length in (99, 36)]
    options = {"max_tokens": 12, "stop_ids": (), "cache": cache}
    in_windows = models.generate_batch(lm, prompts, **options)

    def whole(config, index, capacity, dtype):
        own = config.attention[index]
        return models.families.empty_kv_cache(capacity, own.kv_heads, own.head_size, dtype)

    monkeypatch.setattr(type(lm.config), "initial_state", whole)
    assert in_windows == models.generate_batch(lm, prompts, **options)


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


@pytest.mark.filterwarnings("error::UserWarning")
def test_gemmas_published_spelling_of_its_config_means_the_same_as_in_transformers(tmp_path):
    write_checkpoint(tmp_path, "gemma3_text", **GEMMA)
    edit_json(
        tmp_path / "config.json",
        remove=["rope_parameters", "layer_types", "_sliding_window_pattern"],
        rope_theta=900,
        rope_local_base_freq=70,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        sliding_window_pattern=3,
        cache_implementation="hybrid",
    )
    ids = random_ids(1, 37)
    np.testing.assert_allclose(
        models.load(tmp_path)(ids), reference_logits(tmp_path, ids), atol=3e-4
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"use_bidirectional_attention": True},
        {"attn_logit_softcapping": 50.0},
        {"rope_parameters": {"rope_theta": 5.0}},
    ],
)
def test_what_gemma_cannot_run_is_refused_by_name(setting, folder):
    edit_json(folder / "config.json", ["rope_parameters"], model_type="gemma3_text", **setting)
    with pytest.raises(ValueError, match=r"bidirectional|softcapping|rope_theta"):
        models.load(folder)


@pytest.mark.slow
def test_gemma_is_quantized_scored_and_tuned_like_any_family(tmp_path):
    folder = write_checkpoint(
        tmp_path / "m", "gemma3_text", **VARIANTS["gemma3_text-capped-untied-bf16"]
    )
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    original, ids = models.load(folder), random_ids(1, 64)
    plain = models.quantize(folder, "int3")
    calibrated = models.quantize(folder, "int3", method="gptq", calibration=text)
    rounded, better = (
        models.evaluate(m, TEXT, original, chunks=2, context=64) for m in (plain, calibrated)
    )
    assert better.kl < 0.9 * rounded.kl

    log_probs = jax.nn.log_softmax(reference_logits(folder, ids))[0]
    expected = np.exp(-log_probs[np.arange(32, 63), ids[0, 33:]].mean())
    assert models.evaluate(original, ids[0], context=64).perplexity == pytest.approx(expected, 1e-3)
    with pytest.warns(UserWarning, match="gemma3_text layers cannot be refitted"):
        models.tune(plain, original, text=text, steps=1)
    with pytest.raises(ValueError, match=r"GGUF with attention_bias.*its query_pre_attn_scalar"):
        models.export_gguf(tmp_path / "m.gguf", plain)


@pytest.mark.parametrize("variant", ["mixtral", "phi3-window"])
def test_a_tokenizer_file_is_taken_as_it_is_where_transformers_does_that(variant, tmp_path):
    import transformers

    write_checkpoint(tmp_path, variant.split("-")[0], **VARIANTS[variant])
    tokenizer = tokenizers.Tokenizer.from_str(sentencepiece_tokenizer())
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit_json(
        tmp_path / "tokenizer_config.json",
        ["eos_token"],
        tokenizer_class="LlamaTokenizer",
        legacy=False,
    )
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("</s>the cat")
    assert models.load(tmp_path).tokenizer.encode("</s>the cat") == expected


VISION = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL = {
    "gemma3": (GEMMA, VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}),
    "gemma4": (
        GEMMA4 | LAYER_INPUTS | {"head_dim": 8, "global_head_dim": 16},
        VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "qwen3_5": (HYBRID, VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 96}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_language_model_of_a_multimodal_checkpoint_loads_alone(family, tmp_path):
    import torch
    import transformers

    (text, vision), ids = MULTIMODAL[family], random_ids(1, 37)
    config = transformers.AutoConfig.for_model(
        family, text_config=LLAMA | text | {"vocab_size": VOCABULARY}, vision_config=vision
    )
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    whole.save_pretrained(tmp_path)
    expected = whole(torch.tensor(ids)).logits
    np.testing.assert_allclose(models.load(tmp_path)(ids), expected, atol=1e-4)
    models.save(tmp_path / "small", small := models.quantize(tmp_path, "int8"))
    np.testing.assert_array_equal(models.load(tmp_path / "small")(ids), small(ids))
    # Gemma 4's attention has no scale, and magnifies the rounding.
    np.testing.assert_allclose(small(ids), expected, atol=0.1 if family == "gemma4" else 0.05)


def test_a_window_that_is_not_switched_on_is_ignored(tmp_path):
    write_checkpoint(tmp_path, "qwen2")
    edit_json(tmp_path / "config.json", ["layer_types"], sliding_window=4, max_window_layers=0)
    assert models.load(tmp_path).config.windows == (None, None)


@pytest.mark.parametrize("ids", [[1, 2], [[0.5]], np.zeros((1, 0), int), np.zeros((1, 2049), int)])
def test_ids_of_the_wrong_shape_or_type_are_refused(lm, ids):
    with pytest.raises(ValueError, match=r"\[batch, tokens\]|context holds 2048"):
        lm(ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_hub_models_agree_with_transformers(name):
    lm = models.load(name)
    ids = [lm.tokenizer.encode("The capital of France is Paris, and its river is the Seine.")]
    np.testing.assert_allclose(lm(ids), reference_logits(name, ids), atol=2e-3)
