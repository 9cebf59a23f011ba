"""Encoders: callable pytrees of weights, with their ways of preparing inputs."""

import abc
import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat.partitioning import may_split
from bitfold._compat.runtime import SERIAL, is_outermost
from bitfold._compat.tracers import eagerly, is_traced
from bitfold.errors import InputError
from bitfold.io.paths import StrPath, expanded
from bitfold.models import checks
from bitfold.models.base import Model
from bitfold.models.encoders.pooling import pool
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import ImageEncoderFamily, TextEncoderFamily
from bitfold.models.inputs.images import ImagePreprocessor
from bitfold.models.inputs.texts import TextPreprocessor
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.models.network import is_packed, run
from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import current
from bitfold.ops.lookup import narrowed

Arguments = tuple[np.ndarray, ...]
_SLICE_TOKENS, _SLICE_PIXELS = 512, 2**17  # For each thread.
_MOST_SERIAL_STATES = 2**17


class Encoder(Model):
    """A model that maps each text or image of a batch to logits or features, in float32."""

    @property
    @abc.abstractmethod
    def preprocess(self) -> TextPreprocessor | ImagePreprocessor:
        """A function from a list of texts or images to what the model is called on."""

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each logit. Without a classification head there are none."""
        return self.config.labels

    @property
    def gives_logits(self) -> bool:
        return bool(self.labels) and self.config.task != "answer"  # Its softmax is over tokens.

    @property
    def tables(self) -> tuple[str, ...]:
        """Names the embedding tables. The vocabulary's comes first."""
        return self.config.embeddings

    def calibration_batches(self, path: StrPath | None = None) -> Iterator[Arguments]:
        """Yields arguments for calls, all of one shape, drawn evenly from the inputs at `path`.

        That is a file of texts, which gives up to 32 batches of 512 tokens, or a folder, which
        gives up to 64 images. Without it the inputs are synthetic, from a fixed seed.
        """
        yield from self.preprocess.calibration_batches(None if path is None else expanded(path))

    def _flat_params(self) -> tuple[Any, ...]:
        """Returns the structure of the folded `params`, and then its leaves.

        That work would take a tenth of a call, so only an edit repeats it.
        """
        entries = [*self.params, *self.params.values()]
        known, flat = vars(self).get("_flattened", ((), ()))
        if len(known) != len(entries) or not all(map(operator.is_, known, entries)):
            is_known = not any(map(is_traced, jax.tree.leaves(entries)))
            is_known &= jax.sharding.get_abstract_mesh().empty  # Results would stay on that mesh.
            with eagerly() if is_known else contextlib.nullcontext():
                leaves, structure = jax.tree.flatten(self.config.folded(self.params))
            if not is_known:
                return structure, *leaves
            vars(self)["_flattened"] = _, flat = entries, (structure, *leaves)
        return flat


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TextEncoder(Encoder):
    """An encoder of texts, such as BERT."""

    config: TextEncoderFamily
    tokenizer: Tokenizer

    def __call__(self, ids: Any, mask: Any = None, segments: Any = None) -> jax.Array:
        """Returns logits `[B, labels]`, embeddings `[B, features]`, or states `[B, T, features]`.

        The first needs a classification head, and the second a sentence-transformers folder. A head
        that tags or answers gives `[B, T, labels]`. The arguments are `[B, T]`, with `mask` false
        or 0 on padding, whose results are 0. Without `segments`, a model with a head finds a pair's
        second text by its separator tokens.
        """
        ids = _as_input(ids)
        mask = np.ones(ids.shape, bool) if mask is None else _as_input(mask)
        are_given = segments is not None
        segments = _as_input(segments) if are_given else np.zeros(ids.shape, np.int32)
        is_integer = ids.dtype.kind in "iu" and segments.dtype.kind in "iu"
        is_aligned = ids.shape == mask.shape == segments.shape
        if ids.ndim != 2 or 0 in ids.shape or not is_integer or not is_aligned:
            found = ", ".join(f"{part.dtype}{list(part.shape)}" for part in (ids, mask, segments))
            raise InputError(
                f"ids, mask and segments need integers of one shape [batch, tokens], not {found}."
            )
        if ids.shape[1] > self.config.context:
            raise InputError(
                f"The input has {ids.shape[1]} tokens, and the model's context holds "
                f"{self.config.context}. Shorten it."
            )
        checks.check_range(ids, self.config.vocabulary, "The input", mask)
        if not are_given and (separator := self._separator) is not None:
            segments = _second_texts((ids == separator) & mask.astype(bool))
        if self.config.segments:
            checks.check_range(segments, self.config.segments, "The input", mask, kind="segment")
        inputs, forward = (ids, mask, segments), _forward_for(self, ids.shape)
        return checks.finite(forward(_encode_texts, self.config, inputs, *self._flat_params()))

    @functools.cached_property
    def preprocess(self) -> TextPreprocessor:
        return TextPreprocessor.read(self.tokenizer, self.config.context)

    @property
    def _separator(self) -> int | None:
        """Only a head reads pairs. Some embedders take one text that has a separator inside."""
        if self.labels and self.config.segments > 1:
            with contextlib.suppress(FileNotFoundError):  # A folder need not have a tokenizer.
                return self.preprocess.separator
        return None

    @property
    def example(self) -> Arguments:
        return np.zeros((2, 2), np.int32), np.ones((2, 2), bool), np.zeros((2, 2), np.int32)

    @property
    def side_files(self) -> Mapping[str, bytes]:
        return self.tokenizer.files


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ImageEncoder(Encoder):
    """An encoder of images, such as ViT or ResNet."""

    config: ImageEncoderFamily
    files: tuple[tuple[str, bytes], ...]

    def __call__(self, pixels: Any) -> jax.Array:
        """Maps floats `[B, height, width, channels]` to logits `[B, labels]`.

        Without a head the result is `[B, features]`: the class token's, or ResNet's mean ones.
        """
        pixels = pixels if isinstance(pixels, np.ndarray) else jnp.asarray(pixels)
        sides = self.config.image
        expected = (*(sides or pixels.shape[1:3]), self.config.channels)
        is_float = jnp.issubdtype(pixels.dtype, jnp.floating)
        if pixels.ndim != 4 or pixels.shape[1:] != expected or 0 in pixels.shape or not is_float:
            height, width = sides or ("height", "width")
            raise InputError(
                f"pixels must be floats of shape [batch, {height}, {width}, {expected[-1]}], not "
                f"{pixels.dtype}{list(pixels.shape)}. The model's preprocess makes them."
            )
        network, pixels = type(self.config).forward, pixels.astype(jnp.float32, copy=False)
        return checks.finite(_forward(network, self.config, (pixels,), *self._flat_params()))

    @functools.cached_property
    def preprocess(self) -> ImagePreprocessor:
        return ImagePreprocessor.read(
            self.side_files, self.config.image_processor, self.config.channels
        )

    @property
    def example(self) -> Arguments:
        sides = self.config.image or (224, 224)
        return (np.zeros((1, *sides, self.config.channels), np.float32),)

    @property
    def side_files(self) -> Mapping[str, bytes]:
        return dict(self.files)


def compile_for(model: TextEncoder, shape: tuple[int, int]) -> None:
    """Compiles a call on `preprocess`'s arrays of this shape. Running it could take minutes."""
    inputs = tuple(np.zeros(shape, part.dtype) for part in model.example)
    forward = _forward_for(model, shape)
    forward.lower(_encode_texts, model.config, inputs, *model._flat_params()).compile()


def _forward_for(model: TextEncoder, shape: tuple[int, ...]) -> Any:
    is_small = is_outermost() and math.prod(shape) * model.config.hidden_size <= _MOST_SERIAL_STATES
    return _serial_forward if is_small else _forward


def _second_texts(is_separator: Any) -> Any:
    """Returns 1 for the tokens after a row's first separator, up to its last."""
    before = is_separator.cumsum(axis=1) - is_separator.astype(np.int32)
    return ((before > 0) & (before < is_separator.sum(axis=1, keepdims=True))).astype(np.int32)


def _as_input(x: Any) -> Any:
    """Leaves to `jit` the NumPy arrays that it takes as they are, since it copies them faster."""
    x = narrowed(x)
    return x if isinstance(x, np.ndarray) and x.dtype.itemsize <= 4 else jnp.asarray(x)


def _encode(
    network: Callable[..., Any], config: Any, inputs: Any, structure: Any, *leaves: Any
) -> jax.Array:
    params, batch = structure.unflatten(leaves), inputs[0].shape[0]
    encode = functools.partial(run, functools.partial(network, config), params)
    size = _slice_size(inputs[0].shape) if is_packed(params) else None
    if not size or batch < 2 * size:
        return encode(*inputs)
    whole = batch // size * size
    slices = [x[:whole].reshape(-1, size, *x.shape[1:]) for x in inputs]
    y = jax.lax.collapse(jax.lax.map(lambda own: encode(*own), slices), 0, 2)
    return y if whole == batch else jnp.concatenate([y, encode(*(x[whole:] for x in inputs))])


_forward = jax.jit(_encode, static_argnums=(0, 1, 3))
_serial_forward = jax.jit(_encode, static_argnums=(0, 1, 3), compiler_options=SERIAL)


def _slice_size(shape: tuple[int, ...]) -> int | None:
    """Returns how many texts or images a CPU takes at a time, so that they stay in its caches."""
    if current().library != "cpu" or may_split() or not all(isinstance(n, int) for n in shape):
        return None
    most = _SLICE_TOKENS if len(shape) == 2 else _SLICE_PIXELS
    size = max(1, int(most * cpu.threads() / math.prod(shape[1:3])))
    # A slice that divides the batch spares compiling the model for a remainder.
    return next((n for n in range(size, size // 2, -1) if shape[0] % n == 0), size)


def _encode_texts(
    config: TextEncoderFamily, params: Params, ids: jax.Array, mask: jax.Array, segments: jax.Array
) -> jax.Array:
    mask = mask.astype(bool)
    outside = checks.is_outside(ids, config.vocabulary)
    outside |= checks.is_outside(segments, config.segments) if config.segments else False
    x = config.hidden_states(params, ids, mask, segments)
    x = jnp.where((outside & mask).any(axis=1)[:, None, None], jnp.nan, x)
    x = jnp.where(mask[..., None], x, 0)
    if config.task != "classify":
        return jnp.where(mask[..., None], config.classify_tokens(params, x), 0)
    if config.labels:
        y = jnp.where(mask.any(axis=1, keepdims=True), config.classify(params, x), 0)
    elif config.pooling:
        y = pool(config.pooling, x, mask, config.unpooled_tokens)
    else:
        return x
    if config.normalized:
        y *= jax.lax.rsqrt(jnp.maximum(jnp.sum(y * y, axis=1, keepdims=True), 1e-24))
    return y[:, : config.embedding_size]
