"""A model's static settings, such as its dropout mode, which are saved along with its arrays."""

import ast
import contextlib
import dataclasses
import enum
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from bitfold._compat import keras, nnx
from bitfold.transform.pytrees.keras_models import KerasModel
from bitfold.transform.pytrees.snapshots import is_configuration
from bitfold.transform.pytrees.trees import dotted, walk

_FLAGS = {"True": True, "False": False, "None": None}
_IGNORED = re.compile(r"(^|\.)_|(_init|initializer|param_dtype)$")  # Private, or only for `init`.


def settings(model: Any) -> dict[str, str]:
    """Returns a model's flags, numbers, strings, dtypes and function names as text, by path."""
    found: dict[str, str] = {}
    seen: set[int] = set()
    queue = [(_path(keys, name), x) for keys, node in walk(model) for name, x in _fields(node)]
    for path, value in queue:
        if (text := _as_text(value)) is not None:
            found[path] = text
        elif id(value) not in seen and (isinstance(value, dict) or _is_static_object(value)):
            seen.add(id(value))
            fields = value if isinstance(value, dict) else vars(value)
            queue += ((f"{path}.{name}", x) for name, x in _public(fields))
    return found


def restore_flags(model: Any, original: Any, saved: Mapping[str, str]) -> None:
    """Sets the modules of `model`, a copy of `original`, to the saved mode.

    Only flags are set, as by `eval()`. A constructor may have derived other state from a number.
    """
    shared = {id(node) for _, node in walk(original)}  # Static objects are not copied.
    for keys, node in walk(model):
        if _is_module(node) and id(node) not in shared:
            for name, value in list(_public(vars(node))):
                text = saved.get(_path(keys, name))
                if text in _FLAGS and isinstance(value, bool | None):
                    object.__setattr__(node, name, _FLAGS[text])


def with_saved_keywords(model: Any, saved: Mapping[str, str]) -> Any:
    """Binds the keywords, such as `train=False`, that the saved partial had and this one lacks."""
    if not isinstance(model, Partial):
        return model
    keywords = {}
    for path, text in saved.items():
        if found := re.fullmatch(r"1\.(\w+)", path):  # A partial's second child is its keywords.
            with contextlib.suppress(ValueError, SyntaxError):
                keywords[found[1]] = ast.literal_eval(text)
    return Partial(model.func, *model.args, **keywords | model.keywords)


def _path(keys: tuple[Any, ...], name: str) -> str:
    return f"{dotted(keys)}.{name}".strip(".")


def _fields(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, KerasModel):
        return _public(node.layer_attributes())
    if isinstance(node, functools.partial):  # A Linen module is the owner of its `apply`.
        return _public({"self": getattr(node.func, "__self__", ())})
    is_leaf = not jax.tree_util.is_tree_node(type(node)) or node is None
    return _public({"": node} if is_leaf else vars(node) if _is_module(node) else {})


def _public(fields: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in fields.items() if not _IGNORED.search(str(name)))


def _is_module(node: Any) -> bool:
    kind: Any = type(node)
    is_nnx = isinstance(node, nnx.object_types()) and not nnx.is_variable(node)
    return hasattr(node, "__dict__") and (is_nnx or is_configuration(kind))


def _is_static_object(value: Any) -> bool:
    has_fields = _is_module(value) or dataclasses.is_dataclass(type(value))
    is_static = not jax.tree_util.is_tree_node(type(value)) and not keras.is_keras_object(value)
    return has_fields and is_static and hasattr(value, "__dict__")


def _as_text(value: Any) -> str | None:
    if isinstance(value, int | float | str | enum.Enum | None):
        return repr(value)
    if isinstance(value, list | tuple):
        items: list[Any] = list(map(_as_text, value))
        return None if None in items else f"[{', '.join(items)}]"
    if type(value) is functools.partial:  # Such as an activation with an option.
        return _as_text([value.func, *value.args, *sorted(value.keywords.items())])
    if isinstance(value, np.dtype):
        return value.name
    is_function = callable(value) and not jax.tree_util.is_tree_node(type(value))
    return getattr(value, "__name__", None) if is_function else None
