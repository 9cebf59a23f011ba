"""Describes bitfold's public surface as JSON, in the same way for any version."""

import contextlib
import importlib
import inspect
import io
import json
import pathlib
import re

from bitfold.cli import main

FILES = pathlib.Path(__file__).absolute().with_name("v1")
# Arguments for the commands that take --json. The names in braces are paths.
JSON_COMMANDS = {
    "audit": "{llama}",
    "bench": "{llama} --prompt-tokens 4 --new-tokens 2",
    "demo": "{original}",
    "eval": "{llama} --text {text} --reference {original} --chunks 1 --context 16",
    "export": "{int4} --format gguf --out {out}",
    "generate": "{llama} cat --max-tokens 2",
    "info": "",
    "inspect": "{llama}",
    "plot": "{original} --out {out}.svg --bits-per-weight 6",
    "quantize": "{original} --to int4 --out {out}",
    "tune": "{int4} --reference {original} --text {text} --steps 1 --out {out}",
}


def resolve(name):
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(module), member)


def parameters(function):
    """Returns each one's kind, then the `repr` of a plain default, or "..." for any other."""

    def shown(default):
        if default is inspect.Parameter.empty:
            return ""
        return repr(default) if isinstance(default, int | float | str | tuple | None) else "..."

    found = inspect.signature(function).parameters.values()
    return {p.name: f"{p.kind.name.lower()} {shown(p.default)}".strip() for p in found}


def describe(value):
    """Returns the parameters of a callable under "", and those of a class's members by name."""
    if not callable(value):
        return {}
    if not inspect.isclass(value):
        return {"": parameters(value)}
    members = {"": parameters(value.__new__ if issubclass(value, tuple) else value.__init__)}
    for owner in reversed(value.__mro__):
        if owner.__module__.startswith("bitfold"):
            for name in {**vars(owner), **vars(owner).get("__annotations__", {})}:
                member = getattr(value, name, None)
                is_method = inspect.isfunction(member) or inspect.ismethod(member)
                if name == "__call__" or not name.startswith(("_", "tree_")):
                    members[name] = parameters(member) if is_method else None
    return members


def printed(*args):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(args) == 0
    return out.getvalue()


def flags(command):
    """Returns the usage line, and the flags with their choices and defaults, as help shows them."""
    usage, _, rest = printed(command, "--help").partition("\n")
    entries = re.split(r"\n(?=  -)", rest.partition("Options:")[2])[1:]
    found = {"usage": usage}
    for entry in (" ".join(entry.split()) for entry in entries):
        spellings = re.search(r"--[\w-]+( / --[\w-]+)?", entry)[0].split(" / ")
        choices = re.search(r"[<\[](\S+\|\S+)[>\]]", entry)
        default = re.search(r"\[default: ([^;\]]+)", entry)
        described = {
            "choices": choices[1].split("|") if choices else [],
            "default": default and default[1],
            "required": "[required]" in entry,
        }
        found |= dict.fromkeys(spellings, described)
    return found


def json_keys(command, scratch):
    """Runs a command on the stored files, and returns the keys of its result."""
    paths = {name: FILES / name for name in ("llama", "int4", "original", "text")}
    args = [arg.format(out=scratch / command, **paths) for arg in JSON_COMMANDS[command].split()]
    return set(json.loads(printed(command, *args, "--json")))
