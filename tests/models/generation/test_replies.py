"""Telling thinking, answers and tool calls apart, in each family's format."""

import json
import random
import sys

import pytest

from bitfold import models
from bitfold.models.generation import replies
from bitfold.models.inputs import reply_formats
from bitfold.models.inputs.tokenizer import reply_format

from ..checkpoints import TEMPLATE, edit_json
from ..reciting import (
    GEMMA_TOKENS,
    HARMONY_TOKENS,
    MISTRAL_TOKENS,
    chat_tokenizer,
    parts,
    recite,
    transcribe,
)

# A template needs only its format's sign here.
FAMILIES = {
    "hermes": ("<tool_call>", ""),
    "qwen": ("<tool_call><parameter=", ""),
    "harmony": ("<|channel|>", HARMONY_TOKENS),
    "gemma": ("<|tool_call>", GEMMA_TOKENS),
    "mistral": ("[TOOL_CALLS][ARGS]", MISTRAL_TOKENS),
    "nemo": ("[TOOL_CALLS]", MISTRAL_TOKENS),
    "phi": ("<|/tool|>", ""),
    "granite": ("<|start_of_role|>", "<|tool_call|>"),
    "granite 3.2": ("<|start_of_role|>Here is my thought process:", "<|tool_call|>"),
    "llama": ("ipython", "<|python_tag|>"),
    "unknown": ("other", "<|muse|> <|say|>"),
}
PARAMETERS = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
        "code": {"enum": ["1", "2"]},
    },
    "$defs": {"text": {"allOf": [{"type": "string"}, {"$ref": "#/$defs/text"}]}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
OBJECT, F = '{"name": "f", "arguments": {"n": 1}}', ("f", {"n": 1})
CALL = f"<tool_call>\n{OBJECT}\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Maybe 7<|end|><|start|>assistant"


def xml(**values):
    pairs = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>"


def read(family, text, tools=TOOLS, **given):
    return transcribe(chat_tokenizer(*FAMILIES[family]), text, tools, **given)


REPLIES = [
    ("hermes", "\n<think>\nHm.\n</think>\n\nYes", "Hm.", "Yes", []),
    ("hermes", "<think>Cut </thi", "Cut </thi", "", []),
    ("hermes", f"<think>{CALL}</think> Yes", CALL, "Yes", []),
    ("hermes", f"So\n{CALL}\n{CALL}\nDone.", "", "So\nDone.", [F, F]),
    ("hermes", f"<tool_call>{OBJECT}<tool_call>{OBJECT}", "", "", [F, F]),
    ("hermes", f"<tool_call>x</tool_call> {CALL}", "", "<tool_call>x</tool_call>", [F]),
    ("hermes", CALL.replace("1", "[NaN, -Infinity]"), "", "", [("f", {"n": [None] * 2})]),
    ("hermes", CALL.replace("1", "-1e999"), "", "", [("f", {"n": -sys.float_info.max})]),
    ("hermes", CALL.replace("1", '"a\nb"'), "", "", [("f", {"n": "a\nb"})]),
    ("hermes", '<tool_call>{"arguments": "{\\"n\\": 1}", "name": "f"}</tool_call>', "", "", [F]),
    ("qwen", f"<think>a</think>\n\nSo\n\n{xml(n=1)}\n{xml()}", "a", "So", [F, ("f", {})]),
    ("qwen", "<tool_call><function=f><parameter=n>1</parameter></function>", "", "", [F]),
    ("qwen", CALL, "", "", [F]),
    ("qwen", xml(s=12, code=1, maybe=3), "", "", [("f", {"s": "12", "code": "1", "maybe": "3"})]),
    ("qwen", xml(maybe=None, x=True, n="a"), "", "", [("f", {"maybe": None, "x": True, "n": "a"})]),
    ("qwen", xml(s="NaN", n="NaN"), "", "", [("f", {"s": "NaN", "n": None})]),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>42", "Maybe 7", "42", []),
    ("harmony", "<|channel|>final<|message|>to=functions.f{}", "", "to=functions.f{}", []),
    ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
    ("harmony", f"{ANALYSIS}<|channel|>fin", "Maybe 7", "", []),
    (
        "harmony",
        f'{ANALYSIS} to=functions.f<|channel|>commentary json<|message|>{{"n": 1}}<|call|>',
        *("Maybe 7", "", [F]),
    ),
    (
        "harmony",
        "<|channel|>commentary<|message|>So<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}',
        *("", "So", [F]),
    ),
    ("gemma", "<|channel>thought\nMaybe 7<channel|>42", "Maybe 7", "42", []),
    ("gemma", "So<|channel>thought\nMaybe 7<channel|>", "Maybe 7", "So", []),
    ("gemma", "So<|channel>thought\nMaybe 7<channel|> no", "Maybe 7", "So no", []),
    (
        "gemma",
        '<|tool_call>call:f{s:<|"|>milk,pin:0<|"|>, a b:{c:[None,true]}}<tool_call|>',
        *("", "", [("f", {"s": "milk,pin:0", "a b": {"c": [None, True]}})]),
    ),
    ("mistral", '[THINK]a[/THINK]So[TOOL_CALLS]f[ARGS]{"n": 1}', "a", "So", [F]),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{"n": 1}' * 2, "", "", [F, F]),
    ("nemo", f"[TOOL_CALLS] [{OBJECT}, {OBJECT}]\n\nDone.", "", "Done.", [F, F]),
    ("phi", f"<|tool_call|>[{OBJECT}]<|/tool_call|>", "", "", [F]),
    ("granite", f"<|tool_call|>[{OBJECT}]", "", "", [F]),
    ("granite", f"<tool_call>[{OBJECT}]", "", "", [F]),
    ("granite", "<think>a</think><response>b</response>", "a", "b", []),
    ("granite 3.2", "Here is my thought process:\na\n\nHere is my response:\nb", "a", "b", []),
    ("llama", '{"name": "f", "parameters": {"n": 1}}', "", "", [F]),
    ("llama", f"<think>a</think><|python_tag|>{OBJECT}", "a", "", [F]),
]


@pytest.mark.parametrize(("family", "text", "thinking", "answer", "calls"), REPLIES)
def test_a_reply_is_split_into_its_parts_and_loses_no_text(family, text, thinking, answer, calls):
    pieces = read(family, text)
    assert parts(replies.message(pieces)) == (thinking, answer, calls)
    assert replies.joined(pieces) == text


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", " a <b> <think> <tool "),
        ("hermes", "Use <tool_call>a</tool_call> or <tool_call>{oops}</tool_call> \n"),
        ("hermes", '<tool_call>{"name": "f", "arguments": "one"}</tool_call>'),
        ("hermes", CALL.replace("1", '"\\ud800"')),
        ("hermes", CALL.replace("}}", "}}}")),
        ("hermes", CALL[:20]),
        ("hermes", "<tool_call>" + "[" * 3000),
        ("qwen", xml(s="cut")[:-30]),
        ("gemma", '<|tool_call>call:f{s:<|"|>cut'),
        ("nemo", "[TOOL_CALLS][]"),
        ("granite", "<response>a</response>"),
        ("llama", '{"name": "Ann", "age": 3}'),
        ("llama", f"Write {OBJECT}"),
        ("unknown", "<|muse|>Maybe 7<|say|>42"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_malformed_or_of_an_unknown_format_stays_in_the_answer(family, text):
    assert parts(replies.message(read(family, text))) == ("", text, [])


def test_calls_are_text_if_no_tools_were_given():
    assert replies.message(read("hermes", CALL, tools=None))["content"] == CALL


@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_comes_back_as_the_format_writes_it(family):
    awkward = ' \n</tool_call> <tool_call>"\\" \\\\ }], a:1 </function> é😀 True\n'
    arguments = {
        "s": awkward,
        "maybe": "",
        "n": -3,
        "x": {"a": [1.5, None, False, awkward], "é": {}},
    }
    form = reply_format(chat_tokenizer(*FAMILIES[family])).calls
    calls = [{"name": "f", "arguments": arguments}] * (1 if form.separator is None else 2)
    message = replies.message(read(family, form.write(calls)))
    assert parts(message) == ("", "", [("f", arguments)] * len(calls))
    assert len({call["id"] for call in message["tool_calls"]}) == len(calls)


def test_these_tests_cover_every_format():
    found = {reply_format(chat_tokenizer(*each)) for each in FAMILIES.values()}
    assert found == set(reply_formats.FORMATS)


def test_the_vocabulary_shows_a_format_only_if_the_template_does_not():
    assert reply_format(chat_tokenizer("a", HARMONY_TOKENS)) == reply_formats.HARMONY
    assert reply_format(chat_tokenizer("<tool_call>", MISTRAL_TOKENS)) == reply_formats.HERMES


def test_a_special_token_that_is_spelled_with_ordinary_ones_is_text():
    tokenizer, quoted = chat_tokenizer(*FAMILIES["gemma"]), '<|"|>,n:1}<tool_call|><channel|>'
    ids, quote = tokenizer.encode(quoted, special=False), tokenizer.encode('<|"|>')
    call = [
        *tokenizer.encode("<|tool_call>call:f{s:"),
        *quote,
        *ids,
        *quote,
        *tokenizer.encode("}"),
    ]
    reply = [*tokenizer.encode("<|channel>thought"), *ids, *tokenizer.encode("<channel|>"), *call]
    message = replies.message(transcribe(tokenizer, reply, TOOLS))
    assert parts(message) == (quoted, "", [("f", {"s": quoted})])


@pytest.mark.parametrize("family", FAMILIES)
def test_damaged_replies_read_the_same_however_they_are_cut(family):
    form, draw = reply_format(chat_tokenizer(*FAMILIES[family])), random.Random(0)
    texts = [text for each, text, *_ in REPLIES if each in (family, "hermes")]

    def reading(chunks):
        reader = replies.ReplyReader(form, TOOLS, {})
        pieces = [piece for chunk in chunks for piece in reader.read(chunk)]
        pieces += reader.read("", is_last=True)
        json.dumps(replies.message(pieces), allow_nan=False)
        return replies.joined(pieces), parts(replies.message(pieces))

    for _ in range(60):
        first, second = draw.choices(texts, k=2)
        text = first[: draw.randint(0, 2 * len(first))] + second[max(0, draw.randint(-20, 20)) :]
        cut = draw.randint(0, len(text))
        assert reading([text]) == reading(text) == reading([text[:cut], text[cut:]])
        assert reading([text])[0] == text


@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [("hermes", "<think>\n", "</think>"), ("gemma", "<|channel>thought\n", "<channel|>")],
)
def test_the_prompt_may_open_the_thinking_or_close_it_too(family, opening, closing):
    encode = chat_tokenizer(*FAMILIES[family]).encode
    opened = read(family, f"a{closing}b", prompt=encode(opening))
    assert parts(replies.message(opened)) == ("a", "b", [])
    assert parts(replies.message(read(family, "b", prompt=encode(opening + closing))))[1] == "b"


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", "<think>a\n\nb</think>\n\nc\nd\n\ne", ("a\n\nb", "c\nd", [])),
        ("harmony", f"{ANALYSIS}\n\n<|channel|>final<|message|>c\n\ne", ("Maybe 7", "c", [])),
        ("qwen", "So\n\n" + xml(s="a\n\nb"), ("", "So", [("f", {"s": "a\n\nb"})])),
    ],
)
def test_stop_strings_apply_only_to_the_answer(family, text, expected):
    pieces = read(family, text, stops=["\n\n"])
    assert parts(replies.message(pieces)) == expected
    assert replies.joined(pieces) == text.removesuffix("\n\ne")


def test_a_completion_and_a_stream_have_the_text_and_its_parts(folder, monkeypatch):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ tools }}" + TEMPLATE)
    lm, text = models.load(folder), f"<think>\na\n\nb\n</think>\n\nSo\n{CALL}"
    recite(monkeypatch, [*lm.tokenizer.encode(text), 1])
    whole = models.generate(lm, "cat", tools=TOOLS, stop="\n\n")
    assert (whole.text, parts(whole.message)) == (text, ("a\n\nb", "So", [F]))
    assert "".join(models.stream(lm, "cat", tools=TOOLS)) == text
    *prose, last = (stream := models.stream(lm, "cat", tools=TOOLS)).deltas()
    assert "".join(each.get("reasoning_content", "") for each in prose) == "a\n\nb"
    assert "".join(each.get("content", "") for each in prose) == "So"
    assert last == {"tool_calls": stream.completion.message["tool_calls"]}
    assert models.generate(lm, "cat", raw=True, stop="\n\n").message["content"] == "<think>\na"


def test_an_unfinished_character_stays_before_the_mark_that_follows_it():
    tokenizer = chat_tokenizer(*FAMILIES["gemma"])
    ids = [*tokenizer.encode("<|channel>thought\n🦩")[:-1], *tokenizer.encode("<channel|>🦩")]
    assert parts(replies.message(transcribe(tokenizer, ids)))[:2] == ("\ufffd", "🦩")
