"""An answer is learned after the very prompt that generation gives."""

import json
import os
from pathlib import Path

import pytest

from bitfold import models
from bitfold.models.compress.lora_examples import ExampleEncoder

from ..reciting import GEMMA_TOKENS, HARMONY_TOKENS, MISTRAL_TOKENS, chat_tokenizer, spelled

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who?"},
    {"role": "assistant", "content": "Me."},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because.", "reasoning_content": "Hm."},
]
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"


def prompting(end):
    return "{% if add_generation_prompt %}assistant:" + end + "{% endif %}"


def answers(tokenizer, chat=CHAT, turns=(2, 4)):
    examples = list(ExampleEncoder(tokenizer)({"messages": chat}))
    prompts = [tokenizer.encode_chat(chat[:turn]) for turn in turns]
    assert [ids[:-learned] for ids, learned in examples] == prompts
    return [spelled(tokenizer, ids[-learned:]) for ids, learned in examples]


@pytest.mark.parametrize(
    "template",
    [
        TURNS + prompting(""),
        TURNS + prompting("(no thought)"),
        TURNS.replace(":", ":{{ 'Now! ' if loop.last and m.role == 'user' }}") + prompting(""),
        TURNS.replace("</s>", "{{ '|' if add_generation_prompt else '</s>' }}") + prompting(""),
    ],
    ids=["plain", "a longer prompt", "a special last question", "a special last answer"],
)
def test_only_the_answer_is_learned_however_the_template_rewrites_its_prompt(template):
    assert answers(chat_tokenizer(template)) == ["Me.</s>", "Because.</s>"]


def test_thinking_that_only_the_prompt_opens_is_closed_before_the_answer():
    tokenizer = chat_tokenizer(TURNS + prompting("<think>\n"))
    assert answers(tokenizer) == ["\n</think>\n\nMe.</s>", "Hm.\n</think>\n\nBecause.</s>"]


def test_an_answer_of_weight_zero_is_only_context():
    chat = [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]
    assert answers(chat_tokenizer(TURNS + prompting("")), chat, [4]) == ["Because.</s>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "specials", "stop", "first"),
    [
        ("Qwen-Qwen3-0.6B", "", "<|im_end|>", "<think>\n\n</think>\n\nMe."),
        ("Qwen3.5-4B", "", "<|im_end|>", "\n</think>\n\nMe."),
        ("meta-llama-Llama-3.2-3B-Instruct", "", "<|eot_id|>", "Me."),
        ("mistralai-Mistral-Nemo-Instruct-2407", MISTRAL_TOKENS, "</s>", "Me."),
        ("google-gemma-4-31B-it", GEMMA_TOKENS, "<turn|>", "Me."),
        ("openai-gpt-oss-120b", HARMONY_TOKENS, "<|return|>", "<|channel|>final<|message|>Me."),
    ],
)
def test_the_families_own_templates_give_their_answers(name, specials, stop, first):
    if not (folder := os.environ.get("BITFOLD_TEMPLATES")):
        pytest.skip("BITFOLD_TEMPLATES is not llama.cpp's folder models/templates.")
    template = Path(folder, f"{name}.jinja").read_text("utf-8")
    tokenizer = chat_tokenizer(template, f"{specials} {stop}")
    stops = json.dumps({"eos_token_id": tokenizer.encode(stop)}).encode()
    tokenizer = models.Tokenizer(tokenizer.files | {"generation_config.json": stops})
    one, two = answers(tokenizer)
    assert one == first + stop and two.endswith(f"Because.{stop}")
