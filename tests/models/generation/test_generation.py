import concurrent.futures
import shutil

import jax
import numpy as np
import pytest

from bitfold import models

from ..checkpoints import edit_json, edit_tensors, random_ids, write_checkpoint

PROMPTS = [random_ids(length, seed=length).tolist() for length in (1, 33, 300, 7)]


def regret(lm, prompt, ids):
    """How far below the best logit of the full forward pass each chosen token is."""
    logits = np.asarray(lm([prompt + ids]))[0, len(prompt) - 1 : -1]
    return logits.max(axis=-1) - logits[np.arange(len(ids)), ids]


@pytest.mark.parametrize("length", [1, 32, 33, 193, 257, 511])
def test_greedy_tokens_are_the_best_at_every_prompt_length(lm, length):
    prompt = random_ids(length).tolist()
    ids = models.generate(lm, prompt, max_tokens=520 - length, stop_ids=()).ids
    assert len(ids) == 520 - length
    assert regret(lm, prompt, ids).max() < 1e-3


def test_a_text_goes_on_until_the_context_is_full(lm):
    prompt = random_ids(1000).tolist()
    completion = models.generate(lm, prompt[:1], max_tokens=10**12, stop_ids=())
    assert (len(completion.ids), completion.ended_by) == (2047, "context")
    assert regret(lm, prompt[:1], completion.ids).max() < 1e-3


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("cache", "bound"), [("float16", 0.02), ("int8", 0.2)])
def test_narrow_caches_stay_close(lm, cache, bound):
    prompts = PROMPTS[1:3]
    for prompt, completion in zip(
        prompts,
        models.generate_batch(lm, prompts, max_tokens=40, stop_ids=(), cache=cache),
        strict=True,
    ):
        assert regret(lm, prompt, completion.ids).max() < bound


def test_evaluate_scores_a_model_through_each_cache(lm):
    def divergence(cache):
        return models.evaluate(lm, random_ids(200).tolist(), lm, context=100, cache=cache).kl

    exact, wide, narrow = map(divergence, ("float32", "int8", "int4"))
    assert exact < 1e-6 < wide < narrow / 50 < 0.002


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("part", ["k_proj.bias", "v_proj.bias"])
def test_an_int8_cache_survives_an_outlier(part, tmp_path):
    name = f"model.layers.1.self_attn.{part}"
    edit_tensors(write_checkpoint(tmp_path, "qwen2"), lambda t: t[name][3::16].fill(400))
    lm = models.load(tmp_path)
    ids = models.generate(lm, PROMPTS[1], max_tokens=200, stop_ids=(), cache="int8").ids
    assert np.mean(regret(lm, PROMPTS[1], ids) == 0) >= 0.9


@pytest.mark.parametrize("read", [models.load, lambda folder: models.quantize(folder, "int4")])
@pytest.mark.parametrize("gain", [1e12, 1e30])
def test_activations_that_overflow_are_an_error(folder, read, gain):
    edit_tensors(folder, lambda t: t["model.layers.0.post_attention_layernorm.weight"].fill(gain))
    lm = read(folder)
    for run in (lambda: lm([[5, 6]]), lambda: models.generate(lm, [5, 6])):
        with pytest.raises(ValueError, match="not finite"):
            run()


@pytest.mark.parametrize("model", ["lm", "int4"])
def test_an_id_outside_the_vocabulary_is_an_error_and_under_jit_nan(model, request):
    lm = request.getfixturevalue(model)
    for ids in ([[5, 333]], np.array([[5, 2**32 + 5]]), jax.numpy.array([[5, -1]])):
        with pytest.raises(ValueError, match="outside the model's vocabulary"):
            lm(ids)
    logits = jax.jit(lambda lm, ids: lm(ids))(lm, np.array([[5, 333]]))
    assert np.isnan(logits[0]).all(axis=1).tolist() == [False, True]


def test_each_row_of_a_batch_has_its_own_room(gpt2_folder):
    lm = models.load(gpt2_folder)
    prompts = [random_ids(length).tolist() for length in (79, 70, 3)]
    batch = models.generate_batch(lm, prompts, max_tokens=20, stop_ids=())
    assert [(len(c.ids), c.ended_by) for c in batch] == [
        (1, "context"),
        (10, "context"),
        (20, "max_tokens"),
    ]


def test_threads_can_share_a_model(int4):
    def run(seed):
        return models.generate(int4, f"the cat {seed}", max_tokens=40, temperature=1, seed=seed)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(12))) == list(map(run, range(12)))


def test_streaming_gives_the_text_of_generate(lm):
    options = {"max_tokens": 90, "temperature": 1.5, "seed": 1, "stop_ids": ()}
    pieces = models.stream(lm, "the cat", **options)
    text = list(pieces)
    assert pieces.completion == models.generate(lm, "the cat", **options)
    assert "".join(text) == lm.tokenizer.decode(pieces.completion.ids)
    assert len(text) > 10


@pytest.mark.parametrize("place", [0, 5])
def test_a_stop_token_ends_the_text_and_is_left_out(lm, folder, place):
    ids = models.generate(lm, "cat", max_tokens=8, temperature=2, seed=0).ids
    edit_json(folder / "generation_config.json", eos_token_id=[1, ids[place]])
    completion = models.generate(models.load(folder), "cat", temperature=2, seed=0)
    assert (completion.ids, completion.ended_by) == (ids[:place], "stop")


def test_text_goes_through_the_chat_template_unless_raw(lm):
    def ids(prompt, **options):
        return models.generate(lm, prompt, max_tokens=8, **options).ids

    templated = "<|start|>user\ncat<|end|><|start|>assistant\n"
    assert ids("cat") == ids([{"role": "user", "content": "cat"}]) == ids(templated, raw=True)
    assert ids("cat", raw=True) == ids(lm.tokenizer.encode("cat")) != ids("cat")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, 333], {}, "token id 333"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "integer"),
        (["one", "two"], {}, "generate_batch"),
        ([{"role": "user"}], {}, "content"),
        ([5] * 2048, {}, "context holds 2048"),
        ("caf\udce9", {}, "UTF-8"),
        ("cat", {"max_tokens": 0}, "max_tokens"),
        ("cat", {"temperature": float("nan")}, "temperature"),
        ("cat", {"top_p": 0}, "top_p"),
        ("cat", {"top_k": 0}, "top_k"),
        ("cat", {"seed": -1}, "seed"),
        ("cat", {"cache": "int3"}, "cache"),
    ],
)
def test_a_bad_request_is_refused_before_streaming_starts(lm, prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        models.stream(lm, prompt, **options)


def test_a_model_without_a_tokenizer_runs_on_ids_and_says_what_text_needs(llama_folder, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*")
    lm = models.load(shutil.copytree(llama_folder, tmp_path / "bare", ignore=ignore))
    assert min(vars(models.bench(lm, 5, 3, repeats=1)).values()) > 0
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        models.generate(lm, "cat")


def test_counts_may_be_numpy_integers(lm):
    plain = models.generate(lm, [5], max_tokens=3, logprobs=1)
    assert models.generate(lm, [5], max_tokens=np.int64(3), logprobs=np.int32(1)) == plain
