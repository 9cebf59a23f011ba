"""What a response says of replies in special tokens, and of tokens within a character."""

import pytest

from bitfold import models

from ..models.checkpoints import (
    TEMPLATE,
    byte_level_tokenizer,
    edit_json,
    sentencepiece_tokenizer,
)
from ..models.reciting import chat_tokenizer, recite
from .servers import running

MESSAGES = [{"role": "user", "content": "cat"}]


def test_thinking_in_special_tokens_is_kept_from_the_answer_and_its_stop(folder, monkeypatch):
    tokenizer = chat_tokenizer(TEMPLATE, "<|channel> <channel|>")
    (folder / "tokenizer.json").write_bytes(tokenizer.files["tokenizer.json"])
    recite(monkeypatch, [*tokenizer.encode("<|channel>thought\nMaybe\n7<channel|>42\nmore"), 1])
    with running(models.load(folder)) as server:
        asked = {"model": "tiny", "messages": MESSAGES, "stop": "\n"}
        [whole] = server.client.chat.completions.create(**asked).choices
        with server.client.chat.completions.stream(**asked) as stream:
            [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        assert (choice.message.reasoning_content, choice.message.content) == ("Maybe\n7", "42")


@pytest.mark.parametrize("spec", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_logprobs_have_each_tokens_own_bytes(folder, spec):
    (folder / "tokenizer.json").write_text(spec(), "utf-8")
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    lm = models.load(folder)
    with running(lm) as server:
        [choice] = server.client.chat.completions.create(
            model="tiny", messages=MESSAGES, max_tokens=30, logprobs=True, top_logprobs=5
        ).choices
        body = {"prompt": "🦩", "max_tokens": 0, "echo": True, "logprobs": 0}
        [echoed] = server.ask("/v1/completions", body)[1]["choices"]
    tokens = [each for chosen in choice.logprobs.content for each in (chosen, *chosen.top_logprobs)]
    partial = [each for each in tokens if len(each.bytes) == 1 and each.bytes[0] >= 0x80]
    assert partial and all(each.token == f"\\x{each.bytes[0]:x}" for each in partial)
    assert echoed["logprobs"]["tokens"][-4:] == [f"bytes:\\x{byte:x}" for byte in "🦩".encode()]


@pytest.mark.parametrize("spec", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_a_character_that_the_prompts_ids_begin_comes_whole(folder, spec, monkeypatch):
    (folder / "tokenizer.json").write_text(spec(), "utf-8")
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    lm = models.load(folder)
    ids, cut = lm.tokenizer.encode("the 🦩 cat"), len(lm.tokenizer.encode("the 🦩")) - 2
    recite(monkeypatch, ids[cut:])
    assert models.generate(lm, ids[:cut], max_tokens=len(ids) - cut).text == "🦩 cat"
    assert models.generate(lm, ids[:cut], max_tokens=1).text == "\ufffd"
    with running(lm) as server:
        body = {"prompt": ids[:cut], "max_tokens": len(ids) - cut, "echo": True}
        assert server.ask("/v1/completions", body)[1]["choices"][0]["text"] == "the 🦩 cat"
