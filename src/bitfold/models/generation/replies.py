"""Tells a chat model's thinking and tool calls from its answer, while it is being written."""

import json
import re
from typing import Literal, NamedTuple

from bitfold.models.generation.jobs import Job
from bitfold.models.generation.transcripts import settled
from bitfold.models.inputs.tokenizer import Tokenizer, special_spellings, token_text

_THINK, _END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"


class Passage(NamedTuple):
    """Some text of a reply. That of a call is its arguments as JSON, for the tool `name`."""

    kind: Literal["thinking", "answer", "call"]
    text: str
    name: str = ""


class ReplyReader:
    """The passages add up to the same however the text is cut. Space around the tags is dropped."""

    def __init__(self, is_thinking: bool = False, has_tools: bool = False) -> None:
        self._has_tools, self._held = has_tools, ""
        self._space = ""  # Before a call. It is text after all if the call is malformed.
        self._place = "thinking" if is_thinking else "start"
        self._follows_tag = is_thinking

    @classmethod
    def of(cls, job: Job, tokenizer: Tokenizer, has_tools: bool) -> "ReplyReader":
        """Some templates open the thinking themselves, and some tags are special tokens."""
        tags = _THINK, _END_THINK, *(_CALL, _END_CALL) * has_tools
        assert job.transcript
        spellings = special_spellings(tokenizer).items()
        job.transcript.spelled = {id: text for id, text in spellings if text in tags}
        end = "".join(token_text(tokenizer, id) for id in job.prompt[-16:].tolist())
        return cls(end.rstrip().endswith(_THINK), has_tools)

    def read(self, text: str, is_last: bool = False) -> list[Passage]:
        self._held += text
        passages: list[Passage] = []
        while self._advance(passages, is_last):
            pass
        return [each for each in passages if each.text]

    def _advance(self, passages: list[Passage], is_last: bool) -> bool:
        """Takes what is settled from the held text, and says whether it passed a tag."""
        if self._follows_tag:
            self._held = self._held.lstrip()
            self._follows_tag = not self._held
        if self._place == "start":
            opening = self._held.lstrip()
            if opening.startswith(_THINK):
                return self._enter("thinking", opening.removeprefix(_THINK))
            if _THINK.startswith(opening) and not is_last:
                return False
            self._place = "answer"
        if self._place == "call":
            return self._advance_call(passages, is_last)
        is_thinking = self._place == "thinking"
        kind: Literal["thinking", "answer"] = "thinking" if is_thinking else "answer"
        tags = [_END_THINK] if is_thinking else [_CALL] * self._has_tools
        if tags and tags[0] in self._held:
            before, _, rest = self._held.partition(tags[0])
            passages.append(Passage(kind, before.rstrip()))
            self._space = before[len(before.rstrip()) :]
            return self._enter("answer" if is_thinking else "call", rest)
        is_open = tags and not is_last
        text = self._held[: settled(self._held, tags)].rstrip() if is_open else self._held
        passages.append(Passage(kind, text))
        self._held = self._held[len(text) :]
        return False

    def _advance_call(self, passages: list[Passage], is_last: bool) -> bool:
        """A string in the call may hold the closing tag, so each one is tried."""
        for tag in re.finditer(_END_CALL, self._held):
            if call := _call(self._held[: tag.start()]):
                passages.append(call)
                return self._enter("answer", self._held[tag.end() :])
        if not is_last:
            return False
        if call := _call(self._held):
            passages.append(call)
            return self._enter("answer", "")
        passages.append(Passage("answer", self._space + _CALL))
        self._place = "answer"
        return True

    def _enter(self, place: str, rest: str) -> bool:
        self._place, self._held, self._follows_tag = place, rest, place != "call"
        return True


def _call(body: str) -> Passage | None:
    try:
        call = json.loads(body)
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError, LookupError, TypeError):
        return None
    text = json.dumps(arguments, ensure_ascii=False)
    return Passage("call", text, name) if isinstance(name, str) else None
