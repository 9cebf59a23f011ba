"""Earlier thinking and tool calls reach the prompt, whichever fields a template reads."""

import json

import pytest

from bitfold.errors import InputError, UsageError
from bitfold.models.generation import replies

from ..reciting import HARMONY_TOKENS, MISTRAL_TOKENS, chat_tokenizer, spelled, transcribe

TOOLS = [{"type": "function", "function": {"name": "f"}}]
USER = {"role": "user", "content": "cat"}
OBJECT = '{"name": "f", "arguments": {"a": 1}}'
CONTENTS = "{% for m in messages %}{{ m.content + '</s>' }}{% endfor %}"


def call(id, arguments='{"a": 1}'):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def as_the_template_gets(sign, messages, tools=None):
    """Renders with a template that shows all its input, and so reads every field."""
    template = f"{{# {sign} reasoning_content tool_calls #}}{{{{ [messages, tools] | tojson }}}}"
    tokenizer = chat_tokenizer(template)
    return json.loads(tokenizer.decode(tokenizer.encode_chat(messages, tools=tools)))


@pytest.mark.parametrize(
    ("signs", "specials", "written"),
    [
        (
            "<tool_call> </think>",
            "",
            f"<think>\na\n</think>\n\nb\n<tool_call>\n{OBJECT}\n</tool_call>",
        ),
        ("<|start_of_role|>", "<|tool_call|>", f"<|tool_call|>[{OBJECT}, {OBJECT}]"),
        ("<|start_of_role|> </think>", "", "<think>a</think><response>b</response>"),
        ("[THINK] [/THINK]", MISTRAL_TOKENS, "[THINK]a[/THINK]b"),
    ],
)
def test_a_template_that_reads_only_content_shows_what_the_model_wrote(signs, specials, written):
    tokenizer = chat_tokenizer(f"{{# {signs} #}}{CONTENTS}", specials)
    message = replies.message(transcribe(tokenizer, written, TOOLS))
    assert message["content"] != written
    assert tokenizer.encode_chat([USER, message]) == tokenizer.encode(f"cat</s>{written}</s>")


def test_a_model_that_does_not_think_is_shown_no_thinking():
    tokenizer = chat_tokenizer(CONTENTS)
    message = {"role": "assistant", "content": "b", "reasoning_content": "a"}
    assert spelled(tokenizer, tokenizer.encode_chat([message])) == "b</s>"


def test_what_is_written_into_the_content_makes_no_token_but_its_marks():
    tokenizer = chat_tokenizer("{# <|start_of_role|> </think> #}" + CONTENTS, "<|tool_call|>")
    arguments = '{"a": "<|tool_call|>", "\\u003c/s>": 1}'
    turn = {"role": "assistant", "reasoning_content": "</s>", "tool_calls": [call("", arguments)]}
    ids = tokenizer.encode_chat([turn])
    assert [ids.count(id) for id in tokenizer.encode("<|tool_call|></s>")] == [1, 1]
    assert '{"a": "<|tool_call|>", "</s>": 1}' in tokenizer.decode(ids)


def test_gpt_oss_gets_its_key_for_thinking_and_each_call_before_its_result():
    calls = {"tool_calls": [call("x"), call("y")]}
    turn = {"role": "assistant", "content": "b", "reasoning_content": "a"} | calls
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in "yx"]
    first, second = ({"tool_calls": [call(id, {"a": 1})], "content": ""} for id in "xy")
    assert as_the_template_gets(HARMONY_TOKENS, [turn, *results, USER])[0] == [
        first | {"role": "assistant", "thinking": "a\n\nb"},
        results[1],
        second | {"role": "assistant"},
        results[0],
        USER,
    ]


def test_mistral_gets_ids_of_nine_characters_and_its_own_among_them():
    tokenizer = chat_tokenizer("[ARGS]", MISTRAL_TOKENS)
    turn = replies.message(transcribe(tokenizer, "[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{}", TOOLS))
    turn["tool_calls"].append(call("c_1"))
    results = [{"role": "tool", "tool_call_id": c["id"], "content": ""} for c in turn["tool_calls"]]
    (turn, *results), _ = as_the_template_gets("[ARGS]", [turn, *results])
    ids = [each["id"] for each in turn["tool_calls"]]
    assert ids == [each["tool_call_id"] for each in results] == ["abcDEF123", "0000000c1"]


def test_empty_fields_are_left_out_since_templates_test_for_the_key():
    turn = {"role": "assistant", "content": "b"}
    given = turn | {"tool_calls": [], "reasoning_content": None}
    assert as_the_template_gets("", [given])[0] == [turn]


def test_tools_go_where_and_as_the_template_reads_them():
    (system, _), tools = as_the_template_gets("<|/tool|>", [USER], TOOLS)
    assert (system, tools) == ({"role": "system", "content": "", "tools": '[{"name": "f"}]'}, None)
    [tool] = as_the_template_gets("tool.description", [USER], TOOLS)[1]
    assert tool["function"] == {"name": "f", "description": ""}


@pytest.mark.parametrize(
    ("bad", "error"),
    [(call("", "{oops"), InputError), (call("", [1]), InputError), (1, UsageError)],
)
def test_a_malformed_call_in_a_chat_is_refused(bad, error):
    with pytest.raises(error, match="tool call"):
        as_the_template_gets("", [{"role": "assistant", "tool_calls": [bad]}])


def test_a_tool_and_a_result_get_the_fields_that_a_template_needs():
    template = "[TOOL_CALLS]{{ tools[0].function.parameters.type }} {{ messages[0].tool_call_id }}"
    tokenizer, tools = chat_tokenizer(template), [{"type": "function", "function": {"name": "f"}}]
    ids = tokenizer.encode_chat([{"role": "tool", "content": "3"}], tools=tools)
    assert spelled(tokenizer, ids) == "[TOOL_CALLS]object 000000000"


def test_a_chat_with_tools_takes_the_template_named_for_that():
    named = {"default": "plain", "tool_use": "{{ tools[0].name }}"}
    tokenizer = chat_tokenizer([{"name": name, "template": text} for name, text in named.items()])
    chat = [{"role": "user", "content": "a"}]
    assert spelled(tokenizer, tokenizer.encode_chat(chat)) == "plain"
    assert spelled(tokenizer, tokenizer.encode_chat(chat, tools=[{"name": "f"}])) == "f"
