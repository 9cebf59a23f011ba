"""Whatever a grammar allows reads back as what was asked for, in each family's format."""

import json
import random
import re
import types
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
import tokenizers
from pydantic import Field

from bitfold import models
from bitfold.errors import InputError, UsageError
from bitfold.models.generation import replies
from bitfold.models.generation.constraints.grammars import Demands
from bitfold.models.generation.constraints.tools import for_template
from bitfold.models.inputs.reply_formats import HERMES
from bitfold.models.inputs.tokenizer import reply_format

from ..checkpoints import byte_level_tokenizer, sentencepiece_tokenizer
from ..reciting import chat_tokenizer, parts, spelled, transcribe
from .test_real_replies import QUESTION, TEMPLATES, answered, calling, tokenizer_for
from .test_real_replies import TOOLS as WEATHER
from .test_replies import FAMILIES

# What models write, and what a value must not be mistaken for.
PHRASES = '" ] } , < null 12 </think> <tool_call> <|"|> <tool_call|> <|end|> <channel|> [/THINK]'
PHRASES = [*PHRASES.split(), "\n</parameter>\n", "</parameter>", "</function>"]


class Node(pydantic.BaseModel, extra="forbid"):
    label: Literal["a b", "<|end|>", 'é"', 3]
    children: list["Node"] = Field([], max_length=1)


class Order(pydantic.BaseModel, extra="forbid"):
    name: str = Field(min_length=1, max_length=4)
    code: str = Field("AB1", pattern=r"^[A-C]{2}\d$")
    count: int = Field(ge=1, le=99)
    note: str | None
    tree: Node | None = None
    sizes: list[Annotated[float, Field(ge=-9, le=9)]] = Field([1], min_length=1, max_length=2)


ORDER = {"name": "a<b", "count": 7, "note": "x\ny", "tree": {"label": 3, "children": []}}


def tool(name, parameters=None, strict=True):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


TOOLS = [tool("order", Order.model_json_schema()), tool("order_nothing")]


class Reply:
    """The constraint on a reply of a family whose template mentions its thinking."""

    def __init__(self, family="hermes", prompt="Hi", **options):
        if isinstance(family, str):
            sign, specials = FAMILIES[family]
            self.form = reply_format(chat_tokenizer(sign, specials))
            family = chat_tokenizer(sign + "".join(self.form.thinking), specials)
        family = models.Tokenizer({"config.json": b"{}", **family.files})
        self.tokenizer, self._tools = family, options.get("tools")
        [self._stop], self._prompt = family.named_ids("eos_token"), family.encode(prompt)
        config = types.SimpleNamespace(vocabulary=family.size + 40)
        lm = types.SimpleNamespace(tokenizer=family, config=config)
        [self._start] = Demands.of(options).constraints(lm, [self._stop], [(self._prompt, True)])

    def takes(self, text):
        ids = [*self.tokenizer._backend.encode(text, add_special_tokens=False).ids, self._stop]
        return self._start.copy()._matcher.validate_tokens(ids) == len(ids)

    def samples(self, count):
        """Yields the thinking, the answer and the calls of random replies."""
        rng, phrases = random.Random(0), [self.tokenizer.encode(each) for each in PHRASES]
        for _ in range(count):
            constraint, ids, wish = self._start.copy(), [], []
            while self._stop not in ids[-1:]:
                mask = np.unpackbits(constraint.follow(ids).view(np.uint8), bitorder="little")
                if not wish and rng.random() < 0.7:
                    wish = [*rng.choice([*phrases, [self._stop]])]
                if not (wish and mask[wish[0]]):
                    wish = [int(rng.choice(np.flatnonzero(mask)))]
                ids.append(wish.pop(0))
            assert max(ids) < self.tokenizer.size
            pieces = transcribe(self.tokenizer, ids[:-1], self._tools, self._prompt)
            yield parts(replies.message(pieces))

    def written(self, *calls):
        return self.form.calls.write({"name": name, "arguments": each} for name, each in calls)

    def thought(self, text="Hm"):
        return text.join(self.form.thinking) + self.form.after_thinking


def check_call(name, arguments):
    if name == "order":
        Order.model_validate(arguments, strict=True)
    else:
        assert (name, arguments) == ("order_nothing", {})


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_a_required_call_must_fit_one_of_the_tools(family):
    reply = Reply(family, prompt="<think></think>", tools=TOOLS, tool_choice="required")
    assert reply.takes(reply.written(("order", ORDER)))
    assert not reply.takes(reply.written(("order", ORDER | {"count": 100})))
    assert not reply.takes(reply.written(("order", ORDER | {"other": 1})))
    assert not reply.takes(reply.written(("other", {}))) and not reply.takes("No.")


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"granite 3.2"}))
def test_random_replies_hold_only_valid_calls(family):
    names = set()
    for _, answer, calls in Reply(family, tools=TOOLS, tool_choice="required").samples(12):
        assert calls and not answer
        for name, arguments in calls:
            check_call(name, arguments)
            names.add(name)
    assert names == {"order", "order_nothing"}


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_strict_tools_leave_the_choice_and_the_thinking_free(family):
    reply = Reply(family, tools=TOOLS)
    good, bad = reply.written(("order", ORDER)), reply.written(("order", {}))
    answer = reply.form.answer + "No {call} <here>."
    assert reply.takes(answer) and reply.takes(good) and not reply.takes(bad)
    assert reply.takes(reply.thought("a { <tool_call>") + answer)
    assert reply.takes(reply.thought() + good) and not reply.takes(reply.thought() + bad)
    for arguments in ORDER, {}:  # Hermes's calls are read from every model.
        hermes = HERMES.calls.write([{"name": "order", "arguments": arguments}])
        is_allowed = bool(arguments) and family != "qwen"  # Its own calls have the same mark.
        assert reply.takes(f"{reply.form.answer}So:\n{hermes}") == is_allowed
    if family not in ("harmony", "llama"):  # These write either an answer or a call.
        assert reply.takes(f"So:\n{good}") and not reply.takes(f"So:\n{bad}")


def test_granite_may_write_its_list_after_the_mark_that_it_is_used_to():
    reply = Reply("granite", tools=TOOLS, tool_choice="required")
    for arguments in ORDER, {}:
        call = json.dumps({"name": "order", "arguments": arguments})
        assert reply.takes(f"<tool_call>[{call}]") == bool(arguments)


@pytest.mark.parametrize("family", ["hermes", "qwen", "gemma", "nemo", "mistral"])
def test_parallel_calls_can_be_forbidden_and_a_name_means_one_call(family):
    calls = ("order", ORDER), ("order_nothing", {})
    reply = Reply(family, tools=TOOLS)
    assert reply.takes(reply.written(*calls))
    loose = [tool(each["function"]["name"], {"type": "object"}, strict=False) for each in TOOLS]
    named = {"type": "function", "function": {"name": "order_nothing"}}
    for options in {"parallel_tool_calls": False}, {"tool_choice": named}:
        reply = Reply(family, tools=loose, **options)
        assert reply.takes(reply.written(("order_nothing", {"any": [1, "b"]})))
        assert not reply.takes(reply.written(calls[1], calls[1]))
    assert not reply.takes(reply.written(calls[0]))


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_a_schema_binds_the_answer_and_not_the_thinking_or_a_call(family):
    reply = Reply(family, schema=Order, tools=TOOLS)
    answer = reply.form.answer + json.dumps(ORDER)
    assert reply.takes(answer) and reply.takes(reply.thought("Not {JSON}") + answer)
    assert reply.takes(reply.written(("order_nothing", {})))
    assert not reply.takes(reply.thought()) and not reply.takes(reply.form.answer + "Hello")


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in TEMPLATES if not re.search("Nemo|2506|gpt-oss", n)])
def test_a_call_as_a_familys_own_template_writes_it_is_allowed(name):
    """The templates left out give a past call an id, or another header than a new one has."""
    tokenizer, (_, _, end, thinks) = tokenizer_for(name), TEMPLATES[name]
    options = {"enable_thinking": True} if "gemma" in name else None
    turn = calling({}) | {"reasoning_content": "Maybe 7" * thinks}
    prompt, whole = (
        spelled(tokenizer, tokenizer.encode_chat(chat, tools=WEATHER, template_options=options))
        for chat in ([QUESTION], answered(turn))
    )
    reply = Reply(tokenizer, prompt, tools=WEATHER, tool_choice="required")
    written = whole.removeprefix(prompt).partition(end)[0]
    assert reply.takes(written), written


def test_the_prompt_may_open_or_close_the_thinking():
    opened, closed = (Reply(prompt=p, schema=Node) for p in ("<think>\n", "<think>\n</think>\n\n"))
    node = '{"label": 3}'
    assert opened.takes(f"Hm\n</think>\n\n{node}") and not opened.takes(node)
    assert closed.takes(node) and not closed.takes(f"<think>Hm</think>{node}")
    assert not Reply(chat_tokenizer("plain"), schema=Node).takes(f"<think>Hm</think>{node}")
    for _, answer, _ in opened.samples(3):
        Node.model_validate_json(answer, strict=True)


def test_whitespace_cannot_go_on():
    reply = Reply(prompt="<think>", schema={"type": "object"})
    assert reply.takes('</think>{"a": [1, 2]}')
    for text in '{"a":  1}', '{\n"a": 1}', '{"a": 1} ', "\n" * 5 + "{}":
        assert not reply.takes("</think>" + text)


@pytest.mark.parametrize("kind", ["byte-level", "normalizing", "byte fallback"])
def test_any_text_can_be_forced_with_any_kind_of_tokenizer(kind):
    is_piecewise = kind == "byte fallback"
    text = sentencepiece_tokenizer() if is_piecewise else byte_level_tokenizer()
    backend = tokenizers.Tokenizer.from_str(text)
    if kind == "normalizing":
        backend.normalizer = tokenizers.normalizers.NFC()
    config = json.dumps({"eos_token": "</s>" if is_piecewise else "<|end|>"})
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": config}
    tokenizer = models.Tokenizer({name: text.encode() for name, text in files.items()})
    value = {"the cat": "<|end|></s> e\N{COMBINING ACUTE ACCENT} 日本語🙂\n\x00"}
    [(_, answer, _)] = Reply(tokenizer, schema={"const": value}).samples(1)
    assert json.loads(answer) == value
    for _, answer, _ in Reply(tokenizer, schema=Order).samples(5):
        Order.model_validate_json(answer, strict=True)


def test_a_tokenizer_without_bytes_is_refused():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "?": 1}, "?"))
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": '{"eos_token": "</s>"}'}
    with pytest.raises(InputError, match="byte-level or byte-fallback"):
        Reply(models.Tokenizer({name: text.encode() for name, text in files.items()}), schema={})


def test_a_pydantic_model_gets_only_its_own_fields():
    class Inner(pydantic.BaseModel):
        a: int

    class Outer(pydantic.BaseModel):
        inner: Inner

    extra = '{"inner": {"a": 1, "b": 2}}'
    assert Reply(schema=Outer.model_json_schema()).takes(extra)
    assert Reply(schema=Outer).takes('{"inner": {"a": 1}}') and not Reply(schema=Outer).takes(extra)


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "oneOf"),
        ({"type": "string", "format": "isbn"}, "isbn"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no end"),
        ({"type": "string", "pattern": "^a{100000000}$"}, "10,000 bytes"),
        ({"properties": []}, "properties must be an object. Simplify"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"description": "a" * 250_000}, "limit is 250,000"),
        ({"$defs": {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)}}, "limit is 1,500"),
        ({"name": "a", "schema": {"type": "integer"}}, "wrapped"),
        ({"type": "json_schema", "json_schema": {"schema": {}}}, "wrapped"),
        (nested(200), "recursion limit"),
        (nested(5000), "not valid JSON"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, words):
    with pytest.raises(InputError, match=words):
        Reply(prompt="</think>", schema=schema)


@pytest.mark.parametrize(
    ("family", "value", "words"),
    [
        ("hermes", {"uniqueItems": True}, "uniqueItems"),
        ("hermes", {"type": "any"}, "any"),
        ("qwen", {"type": "string", "format": "date"}, "format"),
        ("gemma", {"type": "array", "prefixItems": [{}]}, "prefixItems"),
        ("gemma", {"required": [f"k{i}" for i in range(300)]}, "256 properties"),
        ("gemma", {"properties": {"a:b": {}}}, "a:b"),
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(family, value, words):
    parameters = {"properties": {"x": value}}
    with pytest.raises(InputError, match=f"the tool f cannot be enforced.*{words}"):
        Reply(family, tools=[tool("f", parameters)])
    reply = Reply(family, tools=[tool("f", parameters, strict=False)], tool_choice="required")
    assert reply.takes(reply.written(("f", {"x": "a" if family == "qwen" else []})))


def test_a_schema_that_would_take_minutes_to_compile_is_refused_and_the_next_is_not():
    words = ("".join(random.Random(i).choices("abcdefghijklmnop", k=10)) for i in range(250))
    slow = {"type": "string", "allOf": [{"pattern": word} for word in words]}
    tools = [tool("f", {"properties": {"x": slow}}, strict=False)]
    with pytest.raises(InputError, match="over 2 seconds"):
        Demands.of({"tools": tools, "tool_choice": "required"})
    assert Demands.of({"schema": Order})


def test_a_template_is_shown_a_pydantic_model_as_its_schema_and_no_strict():
    shown = for_template(tool("f", Order))["function"]
    assert shown == {"name": "f", "parameters": Order.model_json_schema()}


def test_a_choice_that_cannot_be_met_is_refused():
    for error, words, options in [
        (InputError, "no tools", {"tool_choice": "required"}),
        (InputError, "'g'", {"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}),
        (UsageError, '"auto", "none"', {"tools": TOOLS, "tool_choice": "any"}),
        (InputError, "name takes", {"tools": [tool('a"b')]}),
        (UsageError, "tools is a list", {"tools": TOOLS[0]}),
        (UsageError, "tools is a list", {"tools": [print]}),
        (UsageError, "not str", {"schema": "{}"}),
    ]:
        with pytest.raises(error, match=words):
            Demands.of(options)
    assert Demands.of({"tools": [tool("f", strict=False)]}) is None
    assert Demands.of({"tools": TOOLS, "tool_choice": "none"}) is None
