"""The grammar of a reply: any thinking, and then an answer that fits a schema, or tool calls."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from bitfold.errors import InputError
from bitfold.models.generation.constraints import schemas
from bitfold.models.generation.constraints.arguments import Arguments
from bitfold.models.generation.constraints.lark import ANY_TEXT, Lark, text
from bitfold.models.generation.constraints.masks import Constraint
from bitfold.models.generation.constraints.schemas import Schema
from bitfold.models.generation.constraints.tools import Tool, chosen, offered
from bitfold.models.generation.constraints.vocabularies import vocabulary
from bitfold.models.inputs.history import function_of
from bitfold.models.inputs.reply_formats import HERMES, Calls, ReplyFormat
from bitfold.models.inputs.tokenizer import (
    Tokenizer,
    opened_thinking,
    reply_format,
    special_spellings,
    token_bytes,
)
from bitfold.models.language_model import LanguageModel

_GAP = r"/[ \n]{1,4}/?"  # After the thinking. It is short, so that a model cannot loop on it.


class Opening(NamedTuple):
    """Where a prompt leaves off."""

    is_chat: bool
    thinking: tuple[str, str] | None  # The marks still to come. The first is "" if it is open.

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: Sequence[int], is_chat: bool) -> Self:
        if opened := opened_thinking(tokenizer, prompt):
            return cls(is_chat, ("", opened[1]))
        if not is_chat:
            return cls(False, None)
        marks = reply_format(tokenizer).thinking
        # A template turns the thinking off by closing it.
        end = b"".join(token_bytes(tokenizer, int(id)) for id in prompt[-16:]).rstrip()
        is_closed = end.endswith(marks[1].encode())
        may_think = marks[1] in (tokenizer.chat_template or "") and not is_closed
        return cls(True, marks if may_think else None)


@dataclasses.dataclass(frozen=True)
class Demands:
    """What a reply must be. Without a `schema`, an answer is any text."""

    schema: Schema | None
    tools: list[Tool]  # Those that it may call.
    must_call: bool
    is_parallel: bool

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self | None:
        """Reads the options of `generate`. Returns None if they leave the reply free."""
        schema, choice = options.get("schema"), options.get("tool_choice", "auto")
        given = offered(options)
        must_call, is_parallel = choice not in ("auto", "none"), options.get("parallel_tool_calls")
        binds = must_call or any(function_of(each).get("strict") for each in given)
        if schema is None and not binds and not (given and is_parallel is False):
            return None
        schema = None if schema is None else schemas.read_schema(schema)
        tools = chosen(list(map(Tool.of, given)), choice)
        schemas.check_size([schema or {}, *(tool.parameters for tool in tools)])
        if schema is not None:
            schemas.check("The schema", schema)
        return cls(schema, tools, must_call, is_parallel is not False and isinstance(choice, str))

    def constraints(
        self, lm: LanguageModel, stops: Iterable[int], prompts: Iterable[tuple[Any, bool]]
    ) -> list[Constraint]:
        """Returns one for each prompt, given its ids and whether it is in the chat template."""
        tokens = vocabulary(lm.tokenizer, lm.config.vocabulary, frozenset(stops))
        openings = [Opening.of(lm.tokenizer, *prompt) for prompt in prompts]
        first = {o: Constraint(tokens, self._grammar(lm.tokenizer, o)) for o in set(openings)}
        return [first[opening].copy() for opening in openings]

    def _grammar(self, tokenizer: Tokenizer, opening: Opening) -> str:
        lark = Lark({spelling: id for id, spelling in special_spellings(tokenizer).items()})
        format = reply_format(tokenizer)
        if opening.is_chat:
            body = lark.either(self._bodies(lark, format, opening))
        else:
            body = lark.rule(schemas.json_rule(self.schema or {}))
        if not opening.thinking:
            return lark.finish(body)
        start, end = opening.thinking
        thinking = f"{lark.mark(start)} {lark.until(ANY_TEXT, end)}"
        thinking += f" {lark.mark(format.after_thinking) or _GAP}"
        return lark.finish(f"({thinking}){'?' if start else ''} {body}")

    def _bodies(self, lark: Lark, format: ReplyFormat, opening: Opening) -> list[str]:
        """Returns the forms that a reply may take after its thinking."""
        # The reader of replies takes Hermes's calls from any model, so those are constrained too.
        forms = {each.marks[0]: each for each in (HERMES.calls, format.calls) if self.tools}
        after = {mark: self._calls(lark, calls) for mark, calls in forms.items()}
        if self.tools and (habit := format.habit):
            after[habit.marks[0]] = lark.either([after[habit.marks[0]], self._calls(lark, habit)])
        # A model may be used to writing another of its marks first, as Llama 3 is.
        bodies = [
            f"{lark.mark(lead + mark)} {after[mark]}"
            for mark, calls in forms.items()
            for lead in ["", *filter(lark.is_token, calls.marks[1:])]
        ]
        if self.must_call:
            return bodies
        answer = lark.mark(format.answer)
        if self.schema is not None:
            return [*bodies, f"{answer} {lark.rule(schemas.json_rule(self.schema))}"]
        only_first = format.calls.only_first
        starts = filter(None, [*only_first, *(opening.thinking or ())[:1]])
        prose = " & ".join([ANY_TEXT, *(rf"~(/\s*/ {text(each)} {ANY_TEXT})" for each in starts)])
        marks = [mark for mark in forms if mark not in only_first]
        prose = functools.reduce(lark.without, marks, prose)
        endings = [prose, *(f"{lark.until(prose, mark)} {after[mark]}" for mark in marks)]
        return [*bodies, f"{answer} {lark.either(endings)}"]

    def _calls(self, lark: Lark, calls: Calls) -> str:
        """Returns the calls of a reply, from the end of their first mark."""

        def mark(string: str) -> str:
            """Cut as JSON is, lest the greedy lexer take an answer that starts alike for a call."""
            return " ".join(map(lark.mark, re.split(r'("\w[^"]*")', string)))

        opening = calls.open.removesuffix('"')
        heads = (calls.open[len(opening) :] + tool.name + calls.after_name for tool in self.tools)
        named = (
            f"{mark(head)} {_arguments(lark, calls, tool)}"
            for head, tool in zip(heads, self.tools, strict=True)
        )
        call, more = f"{lark.either(named)} {lark.mark(calls.close)}", ""
        if self.is_parallel and calls.separator is not None:
            more = f"({mark(calls.separator + opening)} {call})*"
        rest = mark((calls.before + opening).removeprefix(calls.marks[0]))
        return lark.rule(f"{rest} {call} {more} {lark.mark(calls.after)}")


def _arguments(lark: Lark, calls: Calls, tool: Tool) -> str:
    """A tool that is not strict is held to as much of its schema as can be enforced."""
    subject = f"The schema of the tool {tool.name}"

    def rule(schema: Schema) -> str:
        schemas.check(subject, schema, tool.is_strict)
        if calls.pairs:
            return Arguments(lark, calls.pairs, subject, schema, tool.is_strict).rule()
        return lark.rule(schemas.json_rule(schema, tool.is_strict))

    if tool.is_strict:
        return rule(tool.parameters)
    with contextlib.suppress(InputError):
        return rule(tool.parameters)
    return rule({"type": "object"})
