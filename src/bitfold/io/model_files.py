"""Saves a quantized model's arrays by path, and loads them into a model of the same structure."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats import QArray, shards
from bitfold.io.paths import StrPath
from bitfold.io.tensors import read_tensors, write_tensors
from bitfold.transform import Quantized, Report, Weight, report
from bitfold.transform.pytrees.keras_models import KerasModel
from bitfold.transform.pytrees.trees import as_pytree, first_occurrences, flatten, places, settings
from bitfold.transform.wrappers.quantized import unwrapped


def save(path: StrPath, model: Any) -> None:
    """Writes a quantized model's arrays and report to one safetensors file, atomically."""
    summary = report(model)
    # Formats are left out of the rows, since the packed arrays carry them.
    rows = [{**vars(weight), "format": None} for weight in summary.weights]
    model = unwrapped(model)
    arrays, names = flatten(model).arrays, _names(model)
    tensors, aliases, keys = {}, {}, {}
    for name, array, first in zip(names, arrays, first_occurrences(arrays), strict=True):
        if names[first] != name:
            aliases[name] = names[first]
        elif jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            tensors[name], keys[name] = jax.random.key_data(array), str(jax.random.key_impl(array))
        else:
            tensors[name] = array
    contents: dict[str, Any] = {"report": rows, "aliases": aliases, "keys": keys}
    contents |= {"settings": settings(model), "fused": summary.fused, "fuse": summary.fuse}
    write_tensors(path, tensors, {"model": json.dumps(contents)})


def load(path: StrPath, like: Any) -> Quantized:
    """Reads a model that `save` wrote.

    The file holds no code, so `like` gives the structure. It is the float model or its quantized
    form, and may be abstract, as from `jax.eval_shape`: only its arrays' shapes are looked at,
    and their shardings, which the result takes. Its flags are kept too, such as those that `eval()`
    sets. A warning names any that differ from the saved model's.
    """
    like = as_pytree(unwrapped(like))
    tensors, metadata = read_tensors(path)
    if "model" not in metadata:
        raise InputError(f"{path} holds tensors, but no model that save() wrote.")
    try:
        contents = json.loads(metadata["model"])
        (arrays, summary), saved = _restore(tensors, contents), dict(contents.get("settings", {}))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged header ({error!r}). Save it again.") from None

    like = like.named_as(list(arrays)) if isinstance(like, KerasModel) else like
    skeleton, expected, _ = flatten(like)
    names = _names(like)
    advice = "Pass the model that was quantized as `like`."
    for name, array in zip(names, expected, strict=True):
        if name not in arrays:
            raise InputError(f"{path} has no array {name}. {advice}")
        if (shape := arrays[name].shape) != array.shape:
            raise InputError(f"{name} has shape {shape} in {path}, not {array.shape}. {advice}")
    if extra := arrays.keys() - names:
        raise InputError(f"{path} has an array {min(extra)} that the model lacks. {advice}")
    _warn_of_changes(path, saved, settings(like))
    loaded = [arrays[name] for name in names]
    firsts = first_occurrences(loaded)  # Tied weights stay tied.
    placed = {first: shards.put_like(loaded[first], expected[first]) for first in set(firsts)}
    return Quantized(skeleton.build([placed[first] for first in firsts]), summary)


def _warn_of_changes(path: StrPath, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    if examples := {name.rpartition(".")[2]: name for name in changed}.values():
        shown = ", ".join(f"{n} = {saved[n]} (now {now[n]})" for n in list(examples)[:8])
        warn(
            f"{len(changed)} settings of `like` differ from those in {path}, which was saved with "
            f"{shown}. For the same results, set them again, as with model.eval()."
        )


def _names(model: Any) -> Sequence[str]:
    names = [place.path for place in places(model)]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InputError(
                f"{count} arrays have the path {name}. Rename the keys that lead there."
            )
    return names


def _restore(tensors: dict[str, Any], contents: Mapping[str, Any]) -> tuple[dict[str, Any], Report]:
    for name, tensor in tensors.items():
        if name in contents["keys"]:
            tensors[name] = jax.random.wrap_key_data(tensor, impl=contents["keys"][name])
        elif not isinstance(tensor, QArray):
            tensors[name] = jnp.asarray(tensor)
    tensors |= {alias: tensors[name] for alias, name in contents["aliases"].items()}

    def weight(row: Mapping[str, Any]) -> Weight:
        values = {field.name: row[field.name] for field in dataclasses.fields(Weight)}
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        if isinstance(array := tensors.get(row["path"]), QArray):
            values |= {"format": array.format, "bytes": array.nbytes}
        return Weight(**values)

    fused = tuple((str(name), int(count)) for name, count in contents.get("fused", ()))
    rows = tuple(map(weight, contents["report"]))
    return tensors, Report(rows, fused, bool(contents.get("fuse", True)))
