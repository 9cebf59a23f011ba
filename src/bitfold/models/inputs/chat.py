"""Renders chat templates within limits, and keeps what messages say apart from special tokens."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bitfold.errors import InputError, UsageError
from bitfold.models.inputs.confinement import SECONDS, Confined

Message = Mapping[str, Any]

_worker = Confined(Path(__file__).with_name("template_worker.py"))


class Disguises:
    """Gives each special token a second spelling, which no text can guess.

    Messages go through the template with their quotations of special tokens disguised. Swapping
    the two spellings in the result then leaves disguised just the tokens that the template wrote.
    """

    def __init__(self, spellings: Sequence[str]) -> None:
        key = secrets.randbits(128)  # Digits come through any change of case, and through JSON.
        pairs = {spelling: f"{key}{index:06}." for index, spelling in enumerate(spellings)}
        self._seam = f"{key}."  # Keeps two texts from joining into a token, and is then dropped.
        self._swaps = pairs | {new: old for old, new in pairs.items()} | {self._seam: ""}
        self._starts = tuple({each[:cut] for each in spellings for cut in range(1, len(each))})
        self._ends = tuple({each[cut:] for each in spellings for cut in range(1, len(each))})
        longest_first = map(re.escape, sorted(spellings, key=len, reverse=True))
        self._pattern = re.compile("|".join([*longest_first, rf"{key}(?:\d{{6}})?\."]))

    def swap(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._swaps.get(found[0], found[0]), text)

    def hide(self, messages: Sequence[Message]) -> tuple[list[Message], bool]:
        """Disguises the spellings in all of the messages' texts, and says if there were any."""
        changes = []

        def hidden(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {hidden(key): hidden(each) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [hidden(each) for each in value]
            if not isinstance(value, str):
                return value
            text = self.swap(value)
            if core := text.strip():  # A template may trim the text.
                before, after = core.startswith(self._ends), core.endswith(self._starts)
                text = text.replace(core, self._seam * before + core + self._seam * after, 1)
            changes.append(text != value)
            return text

        return hidden(list(messages)), any(changes)


def template_variables(
    tools: Sequence[Message] | None, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns what a template is given beside the messages."""
    for name in options or ():
        if name in ("messages", "tools", "add_generation_prompt") or name.endswith("_token"):
            raise InputError(f"{name} cannot be set as an option of the chat template.")
    return dict(options or {}) | ({"tools": list(tools)} if tools else {})


def render_chat(
    template: str, messages: Sequence[Message], given: Mapping[str, Any], needed: Sequence[str] = ()
) -> str:
    """Returns the text of a conversation, ending where the assistant's answer starts.

    The template must read the variables `needed`.
    """
    if unused := [name for name in needed if name not in variables_of(template)]:
        raise InputError(f"This model's chat template does not use {unused[0]}. Leave it out.")
    values = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    return _ask(template, values | dict(given))


@functools.lru_cache(maxsize=8)
def variables_of(template: str) -> frozenset[str]:
    """Returns the names that a template reads from its caller."""
    return frozenset(_ask(template, None))


def _ask(template: str, values: Mapping[str, Any] | None) -> Any:
    try:
        answer = _worker.ask([template, values]) or {"error": f"it ran for over {SECONDS} seconds"}
    except TypeError as error:
        raise UsageError(f"A message may hold only what JSON can ({error}).") from None
    if "error" in answer:
        raise InputError(
            f"The chat template failed: {answer['error']}. Change the chat, or use a raw prompt."
        )
    return answer["result"]
