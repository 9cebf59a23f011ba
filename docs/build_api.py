"""Writes api.md from the docstrings. Run it after changing one: `python docs/build_api.py`."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = ("", ".models", ".qat", ".vq", ".layers", ".nn", ".sharding", ".testing", ".audit")
PAGE = Path(__file__).with_name("api.md")


def render() -> str:
    names = [f"bitfold{suffix}" for suffix in MODULES]
    links = ", ".join(f"[{name}](#{name.replace('.', '')})" for name in names)
    parts = ["# API reference", f"Built from the docstrings by `docs/build_api.py`.\n\n{links}"]
    first_names: dict[int, str] = {}
    for name in names:
        module = importlib.import_module(name)
        parts += [f"## {name}", _text(module)]
        for member in module.__all__:
            value = getattr(module, member)
            if not callable(value):
                continue
            parts.append(f"### `{member}`")
            first = first_names.setdefault(id(value), f"{name}.{member}")
            parts += (
                _describe(member, value)
                if first == f"{name}.{member}"
                else [f"The same as `{first}`."]
            )
    return "\n\n".join(filter(None, parts)) + "\n"


def _describe(name: str, value: Any) -> Iterator[str]:
    if not inspect.isclass(value):
        yield from (_signature(name, value), _text(value))
        return
    yield _signature(name, value.__new__ if issubclass(value, tuple) else value.__init__)
    yield _text(value)
    described, others = [], []
    for member in sorted(dir(value)):
        owner = next(base for base in value.__mro__ if member in vars(base))
        is_public = member == "__call__" or not member.startswith(("_", "tree_"))
        part = vars(owner)[member]
        function = (
            getattr(part, "fget", None)
            or getattr(part, "func", None)
            or getattr(part, "__func__", part)
        )
        if is_public and owner.__module__.startswith("bitfold") and inspect.isfunction(function):
            is_method = function is part or hasattr(part, "__func__")
            call = f"{member}({', '.join(_parameters(function))})" if is_method else member
            if summary := textwrap.indent(_text(function), "  ").strip():
                described.append(f"- `{call}`: {summary}")
            else:
                others.append(f"`{call}`")
    yield "\n".join(described)
    yield f"Also {', '.join(others)}." if others else ""


def _signature(name: str, function: Any) -> str:
    line = f"{name}({', '.join(_parameters(function))})"
    return f"```text\n{textwrap.fill(line, 100, subsequent_indent='    ')}\n```"


def _parameters(function: Any) -> list[str]:
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty, default=_Shown.of(parameter.default))
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls", "_cls")
    ]
    return str(inspect.Signature(bare))[1:-1].split(", ")


class _Shown(str):
    """A default, as it should be printed."""

    __repr__ = str.__str__

    @staticmethod
    def of(default: Any) -> Any:
        if inspect.isclass(default):
            return default if default is inspect.Parameter.empty else _Shown(default.__name__)
        return _Shown("...") if default is ... or callable(default) else default


def _text(value: Any) -> str:
    """Turns the entries under "Args:" or "Attributes:" into a list."""

    def as_list(section: re.Match[str]) -> str:
        entries = re.split(r"\n(?=\S)", textwrap.dedent(section[1]).strip())
        pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
        return "\n".join(f"- `{names}`: {meaning}" for names, meaning in pairs) + "\n"

    text = inspect.cleandoc(value.__doc__ or "")
    if text.startswith(f"{value.__name__}("):  # What a dataclass or a named tuple makes up.
        return ""
    return re.sub(r"^(?:Args|Attributes):\n((?: +.*\n?)+)", as_list, text, flags=re.M).strip()


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
