"""Writes a grammar in llguidance's dialect of Lark: see docs/syntax.md in its repository."""

import json
import re
from collections.abc import Iterable, Mapping

from bitfold.errors import InputError

ANY_TEXT = "/(?s:.*)/"
_MAX_CHARACTERS = 4_000_000


class Lark:
    """Collects rules. Each method returns an expression, and "" matches the empty text.

    A terminal is an expression of text alone. A mark is a string of a reply format, in which the
    spelling of a special token stands for that token.
    """

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = self._characters = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self, prefix: str = "r") -> str:
        """Returns a name to `define` later, so that a rule can refer to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> str:
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise InputError("The tools' schemas make too large a grammar. Simplify them.")
        self._lines.append(f"{name}: {body.strip() or text('')}")
        return name

    def rule(self, body: str, prefix: str = "r") -> str:
        if (key := prefix + body) not in self._names:
            self._names[key] = self.define(self.reserve(prefix), body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(option.strip() or text("") for option in options))

    def mark(self, mark: str) -> str:
        ids = self._special_ids
        return " ".join(f"<[{ids[p]}]>" if p in ids else text(p) for p in self._split(mark))

    def is_token(self, mark: str) -> bool:
        return mark in self._special_ids

    def _is_special(self, mark: str) -> bool:
        """Whether a mark starts with a special token, which no text can be mistaken for."""
        return self._split(mark)[0] in self._special_ids

    def without(self, terminal: str, mark: str) -> str:
        """Returns the texts of `terminal` that do not hold a mark."""
        if self._is_special(mark):
            return self.terminal(terminal)
        return self.terminal(f"({terminal}) & ~({ANY_TEXT} {text(mark.strip())} {ANY_TEXT})")

    def until(self, terminal: str, mark: str) -> str:
        """Returns a text of `terminal`, and then the first occurrence of a mark."""
        body = self.without(terminal, mark)
        if self._is_special(mark):
            return f"{body} {self.mark(mark)}"
        # The lexer is greedy and cannot back up, so the text and the mark must be one terminal.
        first = self._split(mark)[0]
        return f"{self.terminal(f'{body} {text(first)}')} {self.mark(mark[len(first) :])}"

    def _split(self, mark: str) -> list[str]:
        found = sorted((each for each in self._special_ids if each in mark), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, found))})", mark) if found else [mark]
        return list(filter(None, parts))


def text(string: str) -> str:
    """Returns the terminal of a string, which stays text whatever it spells."""
    return json.dumps(string)
