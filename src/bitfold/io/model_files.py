"""Saves a quantized model's arrays by path, and loads them into a model of the same structure."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bitfold._compat import nnx
from bitfold.errors import InputError
from bitfold.formats import shards
from bitfold.io.paths import StrPath
from bitfold.io.tensors import read_tensors, write_tensors
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.low_rank import LowRank
from bitfold.transform.pytrees.keras_models import keras_model_in
from bitfold.transform.pytrees.settings import restore_flags, settings, with_saved_keywords
from bitfold.transform.pytrees.trees import as_pytree, by_path, first_occurrences, flatten
from bitfold.transform.reports import Report, Weight
from bitfold.transform.wrappers import linen
from bitfold.transform.wrappers.quantized import Quantized, report, unwrapped

_CONSTANT = "<constant>"  # Prefixes the arrays that Keras layers hold outside their variables.


def save(path: StrPath, model: Any) -> None:
    """Writes a quantized model's arrays, LoRA factors and report to one file, atomically."""
    summary = report(model)
    # Formats are left out of the rows, since the packed arrays carry them.
    rows = [{**vars(weight), "format": None} for weight in summary.weights]
    model = as_pytree(linen.joined(*model)) if linen.is_pair(model) else unwrapped(model)
    names, arrays = zip(*by_path(model).items(), strict=True)
    tensors: dict[str, Any] = {}
    aliases, keys = {}, {}
    for name, array, first in zip(names, arrays, first_occurrences(arrays), strict=True):
        if names[first] != name:
            aliases[name] = names[first]
        elif jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            tensors[name], keys[name] = jax.random.key_data(array), str(jax.random.key_impl(array))
        else:
            tensors[name] = array
    if keras_model := keras_model_in(model):
        tensors |= {_CONSTANT + name: array for name, array in keras_model.constants().items()}
    contents: dict[str, Any] = {"report": rows, "aliases": aliases, "keys": keys}
    contents |= {"settings": settings(model), "fused": summary.fused, "fuse": summary.fuse}
    write_tensors(path, tensors, {"model": json.dumps(contents)})


def load(path: StrPath, like: Any) -> Any:
    """Reads a model that `save` wrote.

    The file holds no code, so `like` gives the structure. It is the float model or its quantized
    form, and may be abstract, as from `jax.eval_shape`: only its arrays' shapes are looked at,
    and their shardings, which the result takes. Flags, such as those that `eval()` sets, are
    restored from the file. If any other setting of `like` differs from the saved model's, loading
    is refused. `like` itself is not changed.

    Returns a `Quantized`, or for a Linen `(module, params)` a pair like that of `quantize_linen`.
    """
    tensors, metadata = read_tensors(path)
    if "model" not in metadata:
        raise InputError(f"{path} holds tensors, but no model that save() wrote.")
    marked = [name for name in tensors if name.startswith(_CONSTANT)]
    constants = {name.removeprefix(_CONSTANT): tensors.pop(name) for name in marked}
    try:
        contents = json.loads(metadata["model"])
        (arrays, summary), saved = _restore(tensors, contents), dict(contents.get("settings", {}))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged header ({error!r}). Save it again.") from None

    # A tuple that was quantized as one pytree, with `call=`, has paths of its own.
    pair = like if linen.is_pair(like) and by_path(like).keys() != arrays.keys() else None
    original = as_pytree(linen.joined(*pair) if pair else unwrapped(like))
    skeleton, leaves, _ = flatten(original)
    like = skeleton.build(leaves)  # A copy, which may be changed.
    nnx.expose_tracers(flatten(like).objects)
    if keras_model := keras_model_in(like):
        keras_model.adopt_paths(list(arrays))
    skeleton, expected, _ = flatten(like)
    names, advice = by_path(like), "Pass the model that was quantized as `like`."
    for name, array in names.items():
        if name not in arrays:
            raise InputError(f"{path} has no array {name}. {advice}")
        if (shape := arrays[name].shape) != array.shape:
            raise InputError(f"{name} has shape {shape} in {path}, not {array.shape}. {advice}")
    if extra := arrays.keys() - names:
        raise InputError(f"{path} has an array {min(extra)} that the model lacks. {advice}")
    loaded = [arrays[name] for name in names]
    firsts = first_occurrences(loaded)  # Tied weights stay tied.
    placed = {first: _put_like(loaded[first], expected[first]) for first in set(firsts)}
    model = skeleton.build([placed[first] for first in firsts])
    if keras_model := keras_model_in(model):
        keras_model.restore_constants(constants)
    restore_flags(model, original, saved)
    _check_settings(path, saved, settings(model))
    if pair:
        return linen.split(model, summary, pair)
    return Quantized(with_saved_keywords(model, saved), summary)


def _put_like(array: Any, like: Any) -> Any:
    like = like.weight if isinstance(like, LowRank) else like
    if isinstance(array, LowRank):
        return LowRank.of(shards.put_like(array.weight, like), *array.factors())
    return shards.put_like(array, like)


def _check_settings(path: StrPath, saved: Mapping[str, str], given: Mapping[str, str]) -> None:
    def meaning(text: str) -> str:  # A dtype may be given by its name, and 1.0 as 1.
        return re.sub(r"'|\.0\b", "", text)

    if changed := [n for n in given if n in saved and meaning(saved[n]) != meaning(given[n])]:
        shown = "; ".join(f"{n} = {saved[n]:.200}, not {given[n]:.200}" for n in changed[:4])
        others = f"; and {len(changed) - 4} more" if len(changed) > 4 else ""
        raise InputError(
            f"The model in {path} has other settings than `like`: {shown}{others}. "
            "Build `like` with the saved settings."
        )


def _restore(tensors: dict[str, Any], contents: Mapping[str, Any]) -> tuple[dict[str, Any], Report]:
    for name, tensor in tensors.items():
        if name in contents["keys"]:
            tensors[name] = jax.random.wrap_key_data(tensor, impl=contents["keys"][name])
        elif not isinstance(tensor, Packed):
            tensors[name] = jnp.asarray(tensor)
    tensors |= {alias: tensors[name] for alias, name in contents["aliases"].items()}

    def weight(row: Mapping[str, Any]) -> Weight:
        values = {field.name: row[field.name] for field in dataclasses.fields(Weight)}
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        if isinstance(array := tensors.get(row["path"]), Packed):
            values |= {"format": array.format, "bytes": array.nbytes}
        return Weight(**values)

    fused = tuple((str(name), int(count)) for name, count in contents.get("fused", ()))
    rows = tuple(map(weight, contents["report"]))
    return tensors, Report(rows, fused, bool(contents.get("fuse", True)))
