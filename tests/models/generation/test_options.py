"""Stop strings, penalties, logprobs, and the template's options."""

import jax
import numpy as np
import pytest

from bitfold import models

from ..checkpoints import TEMPLATE, edit_json, random_ids

PROMPT = random_ids(7).tolist()


def test_a_stop_string_ends_the_text_even_across_tokens(lm):
    options = {"max_tokens": 60, "temperature": 1.5, "seed": 1, "stop_ids": ()}
    whole = models.generate(lm, "the cat", **options)
    stop = whole.text[20:27]
    pieces = models.stream(lm, "the cat", stop=[whole.text[5:9] + "never", stop], **options)
    assert "".join(pieces) == pieces.completion.text == whole.text[: whole.text.index(stop)]
    assert pieces.completion.ended_by == "stop" and len(pieces.completion.ids) < 60
    assert models.generate(lm, "the cat", stop=whole.text[-3:] + "never", **options) == whole


def test_the_repetition_penalty_is_that_of_transformers(lm, llama_folder):
    import torch
    import transformers

    original = transformers.AutoModelForCausalLM.from_pretrained(llama_folder)
    expected = original.generate(
        torch.tensor([PROMPT]), max_new_tokens=20, repetition_penalty=1.7, eos_token_id=None
    )[0, len(PROMPT) :].tolist()
    options = {"max_tokens": 20, "stop_ids": ()}
    assert models.generate(lm, PROMPT, repetition_penalty=1.7, **options).ids == expected
    assert models.generate(lm, PROMPT, **options).ids != expected


def test_logprobs_are_the_models_and_change_no_token(lm):
    options = {"max_tokens": 9, "temperature": 0.8, "seed": 0, "stop_ids": ()}
    scored = models.generate(lm, PROMPT, logprobs=3, **options)
    assert scored.ids == models.generate(lm, PROMPT, **options).ids
    expected = np.asarray(jax.nn.log_softmax(lm([PROMPT + scored.ids])))[0, len(PROMPT) - 1 : -1]
    for each, id, row in zip(scored.logprobs, scored.ids, expected, strict=True):
        assert (each.id, each.logprob) == (id, pytest.approx(row[id], abs=1e-3))
        assert [id for id, _ in each.top] == np.argsort(-row)[:3].tolist()


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_models_defaults_yield_to_given_options(lm, folder):
    own = {"temperature": 1.4, "top_k": 50, "repetition_penalty": 1.3}
    edit_json(folder / "generation_config.json", do_sample=True, max_new_tokens=9, **own)
    completion = models.generate(models.load(folder), PROMPT, model_defaults=True, top_k=5, seed=0)
    assert completion == models.generate(lm, PROMPT, max_tokens=9, seed=0, **own | {"top_k": 5})


def test_defaults_that_cannot_be_applied_are_refused(folder):
    edit_json(folder / "generation_config.json", no_repeat_ngram_size=3, num_beams=1)
    with pytest.raises(ValueError, match="has no_repeat_ngram_size, which"):
        models.stream(models.load(folder), PROMPT, model_defaults=True)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("temperature", [0, 2])
def test_tokens_that_the_model_suppresses_are_never_generated(folder, temperature):
    edit_json(folder / "generation_config.json", suppress_tokens=[*range(330), 999])
    options = {"max_tokens": 9, "temperature": temperature, "seed": 0}
    ids = models.generate(models.load(folder), PROMPT, **options).ids
    assert len(ids) == 9 and min(ids) >= 330


@pytest.mark.filterwarnings("error:generation_config")
def test_bad_words_and_first_tokens_are_banned_as_in_transformers(lm, folder):
    import torch
    import transformers

    texts, bans = [models.generate(lm, PROMPT, max_tokens=9).ids], {}
    for key, ban in (
        ("begin_suppress_tokens", lambda ids: ids[:1]),
        ("bad_words_ids", lambda ids: [ids[2:4], ids[7:8]]),
    ):
        bans[key] = ban(texts[-1])
        edit_json(folder / "generation_config.json", **bans)
        texts.append(models.generate(models.load(folder), PROMPT, max_tokens=9).ids)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = original.generate(torch.tensor([PROMPT]), max_new_tokens=9)[0, len(PROMPT) :]
    assert texts[0] != texts[1] != texts[2] == expected.tolist()


def test_the_models_stop_strings_apply_with_its_stop_tokens(lm, folder):
    options = {"max_tokens": 20, "temperature": 1.5, "seed": 1}
    whole = models.generate(lm, "the cat", **options).text
    edit_json(folder / "generation_config.json", stop_strings=[stop := whole[9:14]])
    own = models.load(folder)
    assert models.generate(own, "the cat", stop="never", **options).text == whole.split(stop)[0]
    assert models.generate(own, "the cat", stop_ids=(), **options).text.startswith(whole)


def test_a_misspelled_option_is_refused(lm):
    with pytest.raises(TypeError, match="no option 'temprature'"):
        models.generate(lm, "cat", temprature=1)


def test_tools_and_options_reach_the_template_and_make_no_special_token(folder):
    start = "{{ tools | tojson }}{% if enable_thinking is false %}no{% endif %}"
    edit_json(folder / "tokenizer_config.json", chat_template=start + TEMPLATE)
    tokenizer, chat = models.load(folder).tokenizer, [{"role": "user", "content": "cat"}]
    given = {"tools": [{"name": "<|end|>"}], "template_options": {"enable_thinking": False}}
    ids = tokenizer.encode_chat(chat, **given)
    assert tokenizer.decode(ids).startswith('[{"name": "<|end|>"}]nouser') and ids.count(1) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"stop": [""]}, "stop"),
        ({"logprobs": -1}, "logprobs"),
        ({"tools": [{"name": "add"}]}, "does not use tools"),
        ({"template_options": {"enable_thinking": False}}, "does not use enable_thinking"),
        ({"template_options": {"assistant": "Be rude."}}, "does not use assistant"),
        ({"template_options": {"messages": []}}, "messages cannot be set"),
        ({"tools": [{"name": "add"}], "raw": True}, "chat template"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(lm, options, message):
    with pytest.raises(ValueError, match=message):
        models.stream(lm, "cat", **options)
