"""Round trips through the families' own chat templates, and with real models.

To run the former, set BITFOLD_TEMPLATES to the folder models/templates of llama.cpp's source.
"""

import json
import os
from pathlib import Path

import huggingface_hub
import pytest

from bitfold import models
from bitfold.models.generation import replies
from bitfold.models.inputs import reply_formats as formats
from bitfold.models.inputs.tokenizer import reply_format

from ..reciting import (
    GEMMA_TOKENS,
    HARMONY_TOKENS,
    MISTRAL_TOKENS,
    chat_tokenizer,
    parts,
    spelled,
    transcribe,
)

pytestmark = pytest.mark.slow

PROPERTIES = {"city": {"type": "string", "description": "Its name."}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
ARGUMENTS = {"city": 'Saint-Étienne,days:0 "b"\nc', "days": 2}
# Each template's format, its special tokens, the token that ends a turn, and whether it thinks.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": (formats.HERMES, "", "<|im_end|>", False),
    "Qwen-Qwen3-0.6B": (formats.HERMES, "", "<|im_end|>", True),
    "Qwen3-Coder": (formats.QWEN_XML, "", "<|im_end|>", False),
    "Qwen3.5-4B": (formats.QWEN_XML, "", "<|im_end|>", True),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (formats.HERMES, "", "<|im_end|>", False),
    "ibm-granite-granite-3.3-2B-Instruct": (formats.GRANITE_3, "<|tool_call|>", "<|end_of_", True),
    "ibm-granite-granite-4.0": (formats.HERMES, "", "<|end_of_text|>", False),
    "meta-llama-Llama-3.1-8B-Instruct": (formats.LLAMA_3, "", "<|eot_id|>", False),
    "meta-llama-Llama-3.2-3B-Instruct": (formats.LLAMA_3, "", "<|eot_id|>", False),
    "mistralai-Mistral-Nemo-Instruct-2407": (formats.MISTRAL_LIST, MISTRAL_TOKENS, "</s>", False),
    "Mistral-Small-3.2-24B-Instruct-2506": (formats.MISTRAL, MISTRAL_TOKENS, "</s>", False),
    "mistralai-Ministral-3-14B-Reasoning-2512": (formats.MISTRAL, MISTRAL_TOKENS, "</s>", True),
    "unsloth-mistral-Devstral-Small-2507": (formats.MISTRAL, MISTRAL_TOKENS, "</s>", False),
    "google-gemma-4-31B-it": (formats.GEMMA_4, GEMMA_TOKENS, "<|tool_response>", True),
    "openai-gpt-oss-120b": (formats.HARMONY, HARMONY_TOKENS, "<|call|>", True),
}


def tokenizer_for(name):
    if not (folder := os.environ.get("BITFOLD_TEMPLATES")):
        pytest.skip("BITFOLD_TEMPLATES is not set.")
    return chat_tokenizer(Path(folder, f"{name}.jinja").read_text("utf-8"), TEMPLATES[name][1])


def answered(turn):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}"}
        for index, call in enumerate(turn["tool_calls"])
    ]
    return [QUESTION, turn, *results]


def calling(*cities):
    functions = [{"name": "get_weather", "arguments": ARGUMENTS | city} for city in cities]
    calls = [{"id": f"id{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_that_a_template_writes_is_parsed_and_sent_back_unchanged(name):
    tokenizer, (form, _, end, thinks) = tokenizer_for(name), TEMPLATES[name]
    assert reply_format(tokenizer) == form
    options = {"enable_thinking": True} if form == formats.GEMMA_4 else None
    given, thinking = {"tools": TOOLS, "template_options": options}, "Maybe 7" * thinks
    prompt = tokenizer.encode_chat([QUESTION], **given)
    ids = tokenizer.encode_chat(answered(calling({}) | {"reasoning_content": thinking}), **given)
    assert ids[: len(prompt)] == prompt
    written = spelled(tokenizer, ids[len(prompt) :]).partition(end)[0]
    message = replies.message(transcribe(tokenizer, written, TOOLS, prompt))
    assert parts(message) == (thinking, "", [("get_weather", ARGUMENTS)])
    again = tokenizer.encode_chat(answered(message), **given)
    assert spelled(tokenizer, again[len(prompt) :]).partition(end)[0] == written


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_model_sees_each_of_several_calls_and_their_results(name):
    tokenizer = tokenizer_for(name)
    turn = calling({"city": "Oslo"}, {"city": "Lima"})
    chat = answered(turn | {"content": "I will look.", "reasoning_content": "Maybe 7"})
    text = spelled(tokenizer, tokenizer.encode_chat(chat, tools=TOOLS))
    assert [text.count(each) for each in ("Oslo", "Lima", "Result 0", "Result 1")] == [1] * 4
    chat += [{"role": "assistant", "content": "Mild.", "reasoning_content": "So."}, QUESTION]
    assert "Mild." in spelled(tokenizer, tokenizer.encode_chat(chat, tools=TOOLS))


def test_smollm3_is_shown_the_very_tokens_that_it_wrote():
    names = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
    paths = {n: huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM3-3B", n) for n in names}
    tokenizer = models.Tokenizer({name: Path(path).read_bytes() for name, path in paths.items()})
    call = json.dumps({"name": "get_weather", "arguments": {"city": "Paris"}})
    text = f"<think>\nHm.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    prompt, written = tokenizer.encode_chat([QUESTION], tools=TOOLS), tokenizer.encode(text)
    message = replies.message(transcribe(tokenizer, written, TOOLS, prompt))
    ids = tokenizer.encode_chat(answered(message), tools=TOOLS)
    assert ids[: len(prompt + written)] == prompt + written


def test_granite_calls_a_tool_and_uses_its_result():
    lm = models.quantize("ibm-granite/granite-3.1-1b-a400m-instruct", "int8")
    function = TOOLS[0]["function"] | {"description": "Gets the current weather in a city."}
    tools = [{"type": "function", "function": function}]
    first = models.generate(lm, [QUESTION], tools=tools).message
    [(name, arguments)] = parts(first)[2]
    assert (name, arguments["city"]) == ("get_weather", "Paris")
    result = {"role": "tool", "content": json.dumps({"celsius": 17})}
    assert "17" in models.generate(lm, [QUESTION, first, result], tools=tools).message["content"]
