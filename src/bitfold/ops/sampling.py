"""Picks the next token from logits: biases, penalties, bans, a mask, sampling and logprobs."""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.formats.layout import ceil_div
from bitfold.ops.backends import cpu, native
from bitfold.ops.backends.dispatch import Op, cpu_kernel, cuda_kernel, current

NOT_FINITE, NONE_ALLOWED = -2, -3  # In place of a token.
MAX_BIASES = 1024  # For a row.

_LARGEST = float(np.finfo(np.float32).max)
_RUN = 256  # `kRun` in kernels/sampling_call.h.
_SUMMARY = 6  # The words of a `RunSummary` in kernels/cuda/sampling.h.
_HISTORY_CHUNK = 2048


class Sampling(NamedTuple):
    """A row's settings. They are data, so that one compiled program serves all.

    The repetition penalty is transformers' (Keskar et al., 2019), and the other two are OpenAI's.
    """

    temperature: Any = 0.0
    top_k: Any = math.inf
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = 1.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0

    @classmethod
    def of(
        cls,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        repetition_penalty: float = 1,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
    ) -> "Sampling":
        """Checks the settings, and makes each a finite float32."""
        if not 0 <= temperature < math.inf:
            raise InputError(f"The temperature must be 0 (greedy) or more, not {temperature}.")
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be at least 1, or None for no limit, not {top_k}.")
        if not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")
        if not 0 <= min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, not {min_p}.")
        if not 0 < repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty must be above 0, not {repetition_penalty}.")
        for name, value in ("presence", presence_penalty), ("frequency", frequency_penalty):
            if not -math.inf < value < math.inf:
                raise InputError(f"{name}_penalty must be finite, not {value}.")
        penalties = repetition_penalty, presence_penalty, frequency_penalty
        values = temperature, top_k or math.inf, top_p, min_p, *penalties
        return cls(*(np.float32(max(-_LARGEST, min(value, _LARGEST))) for value in values))

    @property
    def has_penalty(self) -> Any:
        is_repetition = self.repetition_penalty != 1
        return is_repetition | (self.presence_penalty != 0) | (self.frequency_penalty != 0)


class Bans(NamedTuple):
    """Tokens that no row may pick, each under a condition."""

    tokens: Any  # int32 [N]
    prefixes: Any  # int32 [N, L]: only right after these tokens, which -1 pads on the left.
    first_only: Any  # bool [N]: only as the first token after the prompt.

    @classmethod
    def of(
        cls,
        suppressed: Iterable[int] = (),
        suppressed_first: Iterable[int] = (),
        bad_words: Iterable[Sequence[int]] = (),
    ) -> "Bans":
        """Bans tokens everywhere, at the start of the new text, and where they would end a word."""
        first = [[id] for id in suppressed_first]
        others = [[id] for id in suppressed] + [word for word in bad_words if _can_occur(word)]
        words = np.full((len(first + others), max(map(len, others), default=1)), -1, np.int32)
        for row, word in zip(words, first + others, strict=True):
            row[-len(word) :] = word
        return cls(words[:, -1], words[:, :-1], np.arange(len(words)) < len(first))


def _can_occur(word: Sequence[Any]) -> bool:
    is_id = (isinstance(id, int | np.integer) and 0 <= id < 2**31 for id in word)
    return len(word) > 0 and all(is_id)


class Biases(NamedTuple):
    """What is added to some of each row's logits, before the penalties. Zeros pad both."""

    ids: Any  # int32 [R, MAX_BIASES]
    values: Any  # float32 [R, MAX_BIASES]

    @classmethod
    def of(cls, biases: Mapping[int, float], vocabulary: int) -> "Biases":
        """Checks the biases of one row."""
        if not isinstance(biases, Mapping):
            raise UsageError("logit_bias is a dict from token ids to numbers.")
        if len(biases) > MAX_BIASES:
            raise InputError(f"logit_bias takes up to {MAX_BIASES} tokens, not {len(biases)}.")
        row = cls(np.zeros(MAX_BIASES, np.int32), np.zeros(MAX_BIASES, np.float32))
        for place, (id, value) in enumerate(biases.items()):
            if not isinstance(id, numbers.Integral) or not 0 <= int(id) < vocabulary:
                raise InputError(f"logit_bias takes token ids below {vocabulary}, not {id!r}.")
            if not -100 <= value <= 100:
                raise InputError(f"logit_bias takes values from -100 to 100, not {value}.")
            row.ids[place], row.values[place] = id, value
        return row


class Rows(NamedTuple):
    """What each of `R` rows of logits asks for. Several rows may belong to one sequence."""

    settings: Any  # float32 [R, 7]: the fields of `Sampling`.
    draws: Any  # float32 [R]: uniform in [0, 1).
    sequences: Any  # int32 [R]: the row of `history`, or -1 for padding.
    lengths: Any  # int32 [R]: `history[sequence, :length]` are the tokens so far.
    prompt_lengths: Any  # int32 [R]: how many of those are the prompt's.
    wants_logprobs: Any  # bool [R]
    allowed: Any  # uint32 [R, ceil(V / 32)]: bit `id % 32` of word `id // 32`.


class Picked(NamedTuple):
    """Logprobs are the model's own, before biases, penalties, the mask and the temperature."""

    tokens: jax.Array  # int32 [R]: a token, `NOT_FINITE` or `NONE_ALLOWED`. Padding gets 0.
    ids: jax.Array  # int32 [R, top]: the likeliest tokens, best first.
    logprobs: jax.Array  # float32 [R, 1 + top]: of the picked token, then of `ids`.


def pick(
    logits: jax.Array,
    rows: Rows,
    history: jax.Array,
    bans: Bans,
    top: int,
    biases: Biases | None = None,
) -> Picked:
    """Picks a token for each row of float32 `logits [R, V]`, given int32 `history [S, C]`.

    A draw selects a token by the inverse CDF, in the vocabulary's order. Ties go to the lowest id.
    Only penalties and bad words read `history`, and penalties skip ids outside the vocabulary.
    Neither bans nor penalties apply within a prompt, so that `allowed` can force its tokens.
    `ids` and `logprobs` are undefined for rows that do not want them, or that get no token.
    On a mesh, the results are replicated.
    """
    if not 0 <= top <= logits.shape[1]:
        raise UsageError(f"top must be from 0 to the vocabulary's {logits.shape[1]}, not {top}.")
    run = functools.partial(_pick, top)
    return meshes.automatically(run, PartitionSpec(), logits, rows, history, bans, biases)


def _pick(
    top: int, logits: jax.Array, rows: Rows, history: jax.Array, bans: Bans, biases: Biases | None
) -> Picked:
    def only_biased_pick(biases: Biases) -> jax.Array:
        """Returns a mask that forces the token, whose logprobs can then be the model's own."""
        biased = jnp.asarray(logits).at[np.arange(len(logits))[:, None], biases.ids]
        unscored = rows._replace(wants_logprobs=np.zeros(len(logits), bool))
        tokens = PICK(current(), 0, biased.add(biases.values), unscored, history, bans).tokens
        word, bit = jnp.divmod(tokens[:, None], 32)
        words = np.arange(rows.allowed.shape[1], dtype=np.int32)[None]
        return jnp.where(word == words, np.uint32(1) << bit.astype(np.uint32), 0)

    if biases is not None:
        allowed = lax.cond(biases.values.any(), only_biased_pick, lambda _: rows.allowed, biases)
        rows = rows._replace(allowed=allowed)
    return PICK(current(), top, logits, rows, history, bans)


def _on_cpu(instruction_set: str, top: int, logits: jax.Array, *others: Any) -> Picked:
    types, operands = _types(top, logits), _operands(logits, *others)
    return Picked(*cpu.call("sample", instruction_set, types, *operands))


def _on_cuda(top: int, logits: jax.Array, *others: Any) -> Picked:
    runs = len(logits), ceil_div(logits.shape[1], _RUN)
    types = *_types(top, logits), (*runs, _RUN), (*runs, _SUMMARY)  # The last two are scratch.
    return Picked(*native.call("bitfold_sample_cuda", types, *_operands(logits, *others))[:3])


def _types(top: int, logits: jax.Array) -> list[Any]:
    count = len(logits)
    tokens, ids = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ([count], [count, top]))
    return [tokens, ids, (count, 1 + top)]


def _operands(logits: jax.Array, rows: Rows, history: jax.Array, bans: Bans) -> list[Any]:
    """A row needs its whole vocabulary, so it is right that XLA gathers a sharded operand."""
    return [logits, history, bans.prefixes, bans.tokens, bans.first_only, *rows]


def _reference(top: int, logits: jax.Array, rows: Rows, history: jax.Array, bans: Bans) -> Picked:
    logits, rows, history, bans = jax.tree.map(jnp.asarray, (logits, rows, history, bans))
    is_live = (rows.sequences >= 0) & (rows.sequences < len(history))
    settings = jnp.where(is_live[:, None], rows.settings, np.array(Sampling(), np.float32))
    sampling = Sampling(*settings.T[..., None])
    scores = lax.cond(
        sampling.has_penalty.any(),
        lambda: _penalize(logits, sampling, *_occurrences(logits, sampling, rows, history)),
        lambda: logits,
    )
    bits = (rows.allowed[..., None] >> np.arange(32, dtype=np.uint32)[None, None]) & 1
    scores = jnp.where(bits.reshape(len(bits), -1)[:, : logits.shape[1]] != 0, scores, -jnp.inf)
    if len(bans.tokens):
        limits = jnp.where(_banned(bans, rows, history), -jnp.inf, jnp.inf)
        scores = scores.at[:, bans.tokens].min(limits, mode="drop", wrap_negative_indices=False)
    tokens = sample(scores, sampling, rows.draws)
    tokens = jnp.where(scores.max(axis=1) > -jnp.inf, tokens, NONE_ALLOWED)
    tokens = jnp.where(is_live, jnp.where(jnp.isfinite(logits).all(axis=1), tokens, NOT_FINITE), 0)

    def with_logprobs() -> Picked:
        ids = _likeliest(logits, top)
        wanted = jnp.concatenate([tokens[:, None], ids], axis=1)
        return Picked(tokens, ids, jnp.take_along_axis(jax.nn.log_softmax(logits), wanted, axis=1))

    def without() -> Picked:
        count = len(tokens)
        return Picked(tokens, jnp.zeros((count, top), "i4"), jnp.zeros((count, 1 + top), "f4"))

    return lax.cond((rows.wants_logprobs & is_live).any(), with_logprobs, without)


PICK = Op(cpu_kernel(_on_cpu), cuda_kernel(_on_cuda), reference=_reference)


def _occurrences(
    logits: jax.Array, sampling: Sampling, rows: Rows, history: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Counts each token in each row's prompt, and in its new text. Both are `[R, V]`."""
    is_counted = sampling.has_penalty & (rows.lengths >= rows.prompt_lengths)[:, None]
    lengths = jnp.where(is_counted, rows.lengths[:, None], 0).clip(0, history.shape[1])
    size, each = min(_HISTORY_CHUNK, history.shape[1]), np.arange(len(logits))[:, None]

    def add(chunk: jax.Array, counts: jax.Array) -> jax.Array:
        places = chunk * size + np.arange(size, dtype=np.int32)[None]
        ids = jnp.where(places < lengths, history[rows.sequences[:, None], places], -1)
        is_new = (places >= rows.prompt_lengths[:, None]).astype(jnp.int32)
        return counts.at[is_new, each, ids].add(1, mode="drop", wrap_negative_indices=False)

    chunks = -(-lengths.max() // size)
    in_prompt, in_new_text = lax.fori_loop(0, chunks, add, jnp.zeros((2, *logits.shape), "f4"))
    return in_prompt, in_new_text


def _penalize(
    logits: jax.Array, sampling: Sampling, in_prompt: jax.Array, in_new_text: jax.Array
) -> jax.Array:
    """Scores stay finite, so that only a ban or the mask can rule a token out."""
    factor = jnp.where(in_prompt + in_new_text > 0, sampling.repetition_penalty, 1)
    scores = jnp.where(logits > 0, logits / factor, logits * factor).clip(-_LARGEST, _LARGEST)
    cost = sampling.presence_penalty + sampling.frequency_penalty * in_new_text
    return (scores - jnp.where(in_new_text > 0, cost, 0)).clip(-_LARGEST, _LARGEST)


def _banned(bans: Bans, rows: Rows, history: jax.Array) -> jax.Array:
    """Returns which bans apply to each row, as `[R, N]`."""
    places = rows.lengths[:, None] + np.arange(-bans.prefixes.shape[1], 0, dtype=np.int32)[None]
    is_stored = (places >= 0) & (places < history.shape[1])
    recent = jnp.where(is_stored, history[rows.sequences[:, None], places], -1)
    follows = ((bans.prefixes[None] < 0) | (bans.prefixes[None] == recent[:, None])).all(axis=2)
    new = (rows.lengths - rows.prompt_lengths)[:, None]
    return follows & jnp.where(bans.first_only[None], new == 0, new >= 0)


def sample(scores: jax.Array, sampling: Sampling, draws: jax.Array) -> jax.Array:
    """As `pick`'s tokens, without penalties or checks. It is plain JAX, so `vmap` takes it."""
    each = np.arange(len(scores))
    temperature, top_k, top_p, min_p = (jnp.reshape(field, (-1, 1)) for field in sampling[:4])

    def greedy() -> jax.Array:
        runs = _in_runs(scores, -jnp.inf)
        run = runs.max(axis=-1).argmax(axis=-1)
        return _token(run, runs[each, run].argmax(axis=-1))

    def nucleus(mass: jax.Array) -> jax.Array:
        enough = top_p * mass.sum(axis=-1, keepdims=True)
        return jnp.where(top_p < 1, _keep_heaviest(mass, mass, enough), mass)

    def random() -> jax.Array:
        mass = jnp.exp((scores - scores.max(axis=-1, keepdims=True)) / temperature)
        mass = lax.cond(
            jnp.any(top_k < scores.shape[-1]),
            lambda: _keep_heaviest(mass, jnp.ones_like(mass), top_k),
            lambda: mass,
        )
        mass = lax.cond(jnp.any(top_p < 1), nucleus, lambda mass: mass, mass)
        runs = _in_runs(jnp.where(mass < min_p, 0, mass), 0)
        totals = runs.sum(axis=-1)
        run, rest = _locate(totals, draws * totals.sum(axis=-1))
        return _token(run, _locate(runs[each, run], rest)[0])

    is_random, best = temperature[:, 0] > 0, greedy()
    return lax.cond(is_random.any(), lambda: jnp.where(is_random, random(), best), lambda: best)


def _likeliest(logits: jax.Array, top: int) -> jax.Array:
    """As `lax.top_k`'s indices. That may sort its input, so it sees only the best runs."""
    runs = _in_runs(jnp.where(logits == 0, 0, logits), -jnp.inf)  # To it, -0 is less than 0.
    best = jnp.sort(lax.top_k(runs.max(axis=-1), min(top, runs.shape[1]))[1])
    places = lax.top_k(lax.collapse(jnp.take_along_axis(runs, best[..., None], axis=1), 1), top)[1]
    return _token(jnp.take_along_axis(best, places // _RUN, axis=1), places % _RUN)


def _in_runs(x: jax.Array, padding: float) -> jax.Array:
    """Cuts `[R, V]` into `[R, runs, _RUN]`. XLA's argmax and cumsum are slow over a long axis."""
    padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _RUN)], constant_values=padding)
    return padded.reshape(len(x), -1, _RUN)


def _token(run: jax.Array, place: jax.Array) -> jax.Array:
    return (run * _RUN + place).astype(jnp.int32)


def _locate(mass: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns where the running sum of `mass` reaches `target`, and how far into that entry."""
    # Rounding in the sums must not let an entry of no mass be drawn.
    running = jnp.where(mass > 0, jnp.cumsum(mass, axis=-1), -1)
    place = jnp.argmax(running >= jnp.minimum(target, running.max(axis=-1))[:, None], axis=-1)
    return place, target - (running - mass)[np.arange(len(mass)), place]


def _keep_heaviest(mass: jax.Array, worth: jax.Array, enough: jax.Array) -> jax.Array:
    """Keeps the fewest of the heaviest tokens whose `worth` adds up to `enough`, and their ties.

    Floats in [0, 1] order as their 30 low bits do, so the threshold is found a bit at a time.
    That is far cheaper than sorting the vocabulary.
    """
    bits = lax.bitcast_convert_type(mass, jnp.int32)

    def refine(i: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - i)).astype(jnp.int32)
        kept = jnp.where(bits >= higher, worth, 0).sum(axis=-1, keepdims=True)
        return jnp.where((kept >= enough) & (kept > 0), higher, threshold)

    threshold = lax.fori_loop(0, 30, refine, jnp.zeros((len(mass), 1), jnp.int32))
    return jnp.where(bits >= threshold, mass, 0)
