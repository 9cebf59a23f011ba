"""Tells a chat model's thinking and tool calls from its answer, while it is being written."""

import functools
import re
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from bitfold.models.generation.tool_calls import SPECIAL, Fields, parse_calls
from bitfold.models.inputs.history import function_of
from bitfold.models.inputs.reply_formats import HERMES, Calls, ReplyFormat
from bitfold.models.inputs.tokenizer import (
    Tokenizer,
    opened_thinking,
    reply_format,
    special_spellings,
)

Kind = Literal["thinking", "answer", "calls", "markup"]
# A step of the reader yields when it needs more text, and returns the mark that it passed, if any.
_Step = Generator[None, None, str]

_TAG, _SPACE = re.compile(r"<[^<>]+>|\[[^\[\]]+\]"), re.compile(r"\s*")


class Piece(NamedTuple):
    """Some text of a reply, as it was written. Markup is marks, and the whitespace around them."""

    kind: Kind
    text: str
    calls: Sequence[Fields] = ()


def joined(pieces: Iterable[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def delta(pieces: Sequence[Piece]) -> Fields:
    """Returns the fields of an assistant's message to which `pieces` add something."""
    fields = {
        "reasoning_content": joined(piece for piece in pieces if piece.kind == "thinking"),
        "content": joined(piece for piece in pieces if piece.kind == "answer"),
        "tool_calls": [call for piece in pieces for call in piece.calls],
    }
    return {key: value for key, value in fields.items() if value}


def message(pieces: Sequence[Piece]) -> Fields:
    return {"role": "assistant", "content": ""} | delta(pieces)


def settled(text: str, marks: Collection[str], start: int = 0) -> int:
    """Returns the length of `text` without an end that more text could make into a mark."""
    places = range(max(start, len(text) - max(map(len, marks), default=0)), len(text))
    ends = ((place, text[place:]) for place in places)
    unfinished = (i for i, end in ends if any(m != end and m.startswith(end) for m in marks))
    return next(unfinished, len(text))


class ReplyReader:
    """Splits a reply into pieces, in one pass. They add up to the same however the text is cut.

    Besides `form`, it reads Hermes's marks, which fine-tunes of every family write.

    Attributes:
      spelled: The text to pass to `read` for each special token that should show, by id.
    """

    def __init__(
        self,
        form: ReplyFormat,
        tools: Sequence[Mapping[str, Any]] | None,
        specials: Mapping[int, str],
        opened: tuple[str, str] | None = None,
    ) -> None:
        """`opened` has the marks of any thinking that the prompt has begun."""
        self.spelled = {id: SPECIAL + spelling for id, spelling in specials.items()}
        self._form, self._specials = form, set(specials.values())
        functions = map(function_of, tools or ())
        self._schemas = {f.get("name", ""): f.get("parameters") for f in functions}
        self._thoughts = {
            self._mark(opening.rstrip()): self._mark(closing)
            for opening, closing in (HERMES.thinking, form.thinking)
        }
        forms = [HERMES.calls, form.calls] if tools else []
        self._calls = {self._mark(mark): each for each in forms for mark in each.marks}
        self._call_marks = [m for m, each in self._calls.items() if m not in each.only_first]
        self._text, self._at, self._is_last = "", 0, False
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # What follows it decides which kind it is of.
        self._follows_mark, self._has_answer = opened is not None, False
        self._steps = self._reply(self._mark(opened[1]) if opened else "")

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, prompt: Iterable[int], tools: Sequence[Mapping[str, Any]] | None
    ) -> Self:
        """Special tokens show in the text, so that an unknown format's parts stay apart."""
        silent = {tokenizer.named_tokens.get(f"{name}_token") for name in ("bos", "eos", "pad")}
        specials = {id: s for id, s in special_spellings(tokenizer).items() if s not in silent}
        return cls(reply_format(tokenizer), tools, specials, opened_thinking(tokenizer, prompt))

    def read(self, text: str, is_last: bool = False) -> list[Piece]:
        self._text, self._at, self._is_last = self._text[self._at :] + text, 0, is_last
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _mark(self, mark: str) -> str:
        """Returns a mark as it comes to `read`, where only a special token can spell itself."""
        return _TAG.sub(lambda tag: SPECIAL * (tag[0] in self._specials) + tag[0], mark)

    def _reply(self, end_of_thinking: str) -> Generator[None, None, None]:
        """Each turn of the loop reads what one mark opens."""
        form, has_thought = self._form, bool(end_of_thinking)
        answers = [self._mark(mark) for mark in (form.answer, *form.other_answers) if mark]
        between = [self._mark(form.after_thinking)] if form.after_thinking.strip() else []
        mark = (yield from self._prose("thinking", [end_of_thinking])) if has_thought else ""
        while mark or not self._is_last or self._at < len(self._text):
            if mark in self._calls:
                mark = yield from self._call(mark)
                continue
            self._pass(mark)
            if mark in self._thoughts:
                has_thought = True
                mark = yield from self._prose("thinking", [self._thoughts[mark]])
            elif mark in answers:
                mark = yield from self._answer(self._mark(form.answer_end))
            else:
                # A mark that an answer can do without is taken for text, unless thinking preceded.
                openers = answers if form.answer or has_thought else []
                marks = [*self._thoughts, *self._calls, *between, *openers]
                mark = (yield from self._opening(marks)) or (yield from self._answer())
        self._put("markup" if self._follows_mark else "answer")

    def _opening(self, marks: Collection[str]) -> _Step:
        """Passes whitespace, and then one of `marks` if it comes next."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._space.append(space[0])
            self._at = space.end()
            ahead = self._text[self._at : self._at + max(map(len, marks))]
            if mark := next(filter(ahead.startswith, marks), ""):
                self._at += len(mark)
                return mark
            if not any(mark.startswith(ahead) for mark in marks):
                return ""
            if self._is_last:
                if ahead.startswith(SPECIAL):  # The reply was cut within a mark.
                    self._pass(ahead)
                    self._at += len(ahead)
                return ""
            yield

    def _answer(self, end: str = "") -> _Step:
        """Within an answer, only a special token opens thinking."""
        marks = [mark for mark in self._thoughts if mark.startswith(SPECIAL)] + self._call_marks
        return self._prose("answer", [*marks, end] if end else marks)

    def _prose(self, kind: Kind, marks: Collection[str]) -> _Step:
        def say(text: str) -> None:
            self._say(kind, text)
            # Only before calls does an answer's whitespace wait, since it may be a stop string.
            if kind == "answer" and not (self._calls or self._follows_mark):
                self._put(kind)

        mark = yield from self._until(marks, say)
        if not (mark or self._follows_mark):
            self._put(kind)
        return mark

    def _call(self, mark: str) -> _Step:
        """Reads up to the end of the calls that `mark` opens. Malformed ones stay in the answer."""
        form, parts = self._calls[mark], list[str]()
        ends, quotes = list(map(self._mark, form.ends)), self._quotes(form)
        marks = [*ends, *self._call_marks, *quotes]
        while (end := (yield from self._until(marks, parts.append))) in quotes:
            parts.append(end)
            yield from self._string(quotes[end], parts.append)
        body, closing = "".join(parts), end if end in ends else ""
        quote = self._mark(form.pairs.quote) if form.pairs else ""
        calls, rest = parse_calls(body, mark, form, self._schemas, quote)
        # Other text may follow calls only where no mark ends them. Quotes would be lost from it.
        if not calls or (rest.strip() and (closing or quote)):
            self._say("answer", mark + body + closing)
            return (yield from self._answer()) if closing else end
        written, rest = (mark + body + closing).replace(SPECIAL, ""), "" if closing else rest
        self._put("calls", written.removesuffix(rest), calls)
        self._follows_mark = True
        self._say("answer", rest)
        return "" if closing else end

    def _quotes(self, form: Calls) -> dict[str, str]:
        """Returns the marks that open a call's strings, each with the one that closes it."""
        if not (pairs := form.pairs):
            return {'"': '"'}
        if pairs.quote:
            return {self._mark(pairs.quote): self._mark(pairs.quote)}
        return {self._mark(pairs.open): self._mark(pairs.close.strip())}

    def _string(self, closing: str, take: Callable[[str], None]) -> Generator[None, None, None]:
        """Reads to the end of a string, in which no other mark counts."""
        escapes = ["\\\\", '\\"'] if closing == '"' else []
        while True:
            take(mark := (yield from self._until([closing, *escapes], take)))
            if mark not in escapes:
                return

    def _until(self, marks: Collection[str], take: Callable[[str], None]) -> _Step:
        """Hands to `take` the text before the first of `marks`, or else the rest of the reply."""
        pattern = _any_of(tuple(marks))
        while True:
            end = len(self._text) if self._is_last else settled(self._text, marks, self._at)
            found = pattern.search(self._text, self._at)
            if found and found.start() < end:
                take(self._text[self._at : found.start()])
                self._at = found.end()
                return found[0]
            take(self._text[self._at : end])
            self._at = end
            if self._is_last:
                return ""
            yield

    def _say(self, kind: Kind, text: str) -> None:
        """Adds prose, but for whitespace that follows a mark or may yet precede one.

        Where an answer goes on after a mark, the whitespace keeps its words apart.
        """
        if self._follows_mark and (rest := text.lstrip()):
            is_resumed = kind == "answer" and self._has_answer
            self._put(kind if is_resumed else "markup", text.removesuffix(rest))
            self._follows_mark, text = False, rest
        if core := text.rstrip():
            self._put(kind, core)
        self._space.append(text[len(core) :])

    def _pass(self, mark: str) -> None:
        if mark:
            self._put("markup", mark)
            self._follows_mark = True

    def _put(self, kind: Kind, text: str = "", calls: Sequence[Fields] = ()) -> None:
        if text := ("".join(self._space) + text).replace(SPECIAL, ""):
            self._pieces.append(Piece(kind, text, calls))
            self._has_answer |= kind == "answer"
        self._space.clear()


@functools.lru_cache(maxsize=64)
def _any_of(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, marks)) or "(?!)")
