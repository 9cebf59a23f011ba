import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold._compat.tracers import rounding
from bitfold.errors import InputError
from bitfold.ops.backends import cache_codes
from bitfold.ops.backends.pages import PAGE, HeadNorms, Pages, Placement, page_shapes, read_page
from bitfold.ops.paged_attention import paged_attention

from .conftest import TARGETS

# A value may round the other way, and XLA multiplies a bfloat16 cache in bfloat16.
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 3e-2, "int8": 2e-2, "int4": 2e-2}


def garbage(count, kv_heads, size, dtype):
    shapes = page_shapes(count, kv_heads, size, dtype)
    fills = {"int8": 99, "uint8": 99, "uint16": 0xFFFF}
    return jax.tree.map(
        lambda x: np.full(x.shape, fills.get(x.dtype.name, np.nan), x.dtype), shapes
    )


class Conversations:
    """Random queries, keys and values of some sequences, which can be fed in any steps."""

    def __init__(self, lengths, prompts, heads, size, dtype, window=None, pairs=0, extras=False):
        self.lengths, self.prompts, self.window, self.dtype = lengths, prompts, window, dtype
        self.size, self.kv_heads = size, heads[1]
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        counts = heads[0], heads[1], heads[1]
        self.qkv = [normal((len(lengths), max(lengths), count, size)) for count in counts]
        angles = normal((max(lengths), pairs))
        self.rotation = (np.cos(angles), np.sin(angles)) if pairs else None
        self.norms = HeadNorms(*(1 + normal((2, size)) / 4), 1e-3) if extras else None
        self.sinks = normal(heads[0]) if extras else None
        self.width, self.bias = max(lengths) // PAGE + 9, None

    def biased(self):
        shape = *self.qkv[0].shape[:3], self.width * PAGE
        self.bias = np.random.default_rng(1).standard_normal(shape, np.float32)
        return self

    def steps(self, rng, tokens):
        """Yields the sequence and the position of each token, for random steps with padding."""
        done = [0] * len(self.lengths)
        while done != list(self.lengths):
            step = []
            for s in rng.permutation(len(done)):
                step += [(-1, rng.integers(-9, 999))] * rng.choice([0, 0, 1])
                wanted = rng.choice([0, 1, 3, rng.integers(tokens), tokens])
                count = max(0, min(wanted, self.lengths[s] - done[s], tokens - len(step)))
                step += [(s, done[s] + i) for i in range(count)]
                done[s] += count
            yield np.array((step + [(-1, 0)] * tokens)[:tokens], np.int32).T

    def run(self, seed, tokens=48):
        """Returns each token's result, the pages and their table, after random steps."""
        rng, width = np.random.default_rng(seed), self.width
        count = len(self.lengths) * width
        table = rng.permutation(count).reshape(-1, width).astype(np.int32)
        pages = garbage(count, self.kv_heads, self.size, self.dtype)
        results = np.zeros_like(self.qkv[0])
        options = {"scale": self.size**-0.5, "window": self.window, "norms": self.norms}
        for sequences, positions in self.steps(rng, tokens):
            is_real, at = sequences >= 0, np.clip(positions, 0, max(self.lengths) - 1)
            shown = rng.choice(np.array([-1, 0, count, 2**31 - 1], np.int32), table.shape)
            for s, p in zip(sequences[is_real], positions[is_real], strict=True):
                seen = slice(max(0, p + 1 - (self.window or p + 1)) // PAGE, p // PAGE + 1)
                shown[s, seen] = table[s, seen]
            y, pages = paged_attention(
                *(np.where(is_real[:, None, None], x[sequences, at], np.nan) for x in self.qkv),
                pages,
                Placement(shown, sequences, np.array(self.prompts)),
                positions,
                sinks=self.sinks,
                bias=None if self.bias is None else self.bias[sequences, at],
                rotation=jax.tree.map(lambda x, at=at: x[at], self.rotation),
                **options,
            )
            assert not np.asarray(y)[~is_real].any()
            results[sequences[is_real], positions[is_real]] = np.asarray(y)[is_real]
        return results, jax.device_get(pages), table

    def expected(self):
        """Returns each token's result, from NumPy with no cache."""
        q, k, v = self.qkv
        if self.norms:
            q, k = (
                x * weight / np.sqrt((x * x).mean(-1, keepdims=True) + self.norms.epsilon)
                for x, weight in zip((q, k), self.norms, strict=False)
            )
        if self.rotation:
            turn, n = (self.rotation[0] + 1j * self.rotation[1])[:, None], self.rotation[0].shape[1]
            turned = [(x[..., :n] + 1j * x[..., n : 2 * n]) * turn for x in (q, k)]
            q, k = (
                np.concatenate([z.real, z.imag, x[..., 2 * n :]], -1)
                for z, x in zip(turned, (q, k), strict=True)
            )
        q, k, v = (np.repeat(x, q.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
        position = np.arange(q.shape[2])
        back = position[:, None] - position
        seen = (back >= 0) & (back < (self.window or np.inf))
        bias = 0 if self.bias is None else self.bias.swapaxes(1, 2)[..., : len(position)]
        weights = np.exp(q @ k.swapaxes(2, 3) * self.size**-0.5 + bias) * seen
        sinks = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        y = (weights @ v / (weights.sum(-1, keepdims=True) + sinks)).swapaxes(1, 2)
        return y * (position < np.array(self.lengths)[:, None])[..., None, None]


CASES = {
    "llama": Conversations((200, 70, 5), (90, 33, 1), (9, 3), 64, "float16", pairs=32),
    "extras": Conversations((150, 40), (77, 0), (10, 2), 32, "bfloat16", 70, 5, extras=True),
    "int8": Conversations((140, 33), (65, 33), (4, 2), 80, "int8", 100, 40, extras=True),
    "no groups": Conversations((100, 64), (0, 64), (2, 2), 16, "float32", window=1),
    "odd size": Conversations((70, 34), (20, 30), (3, 1), 19, "int8", window=33, pairs=9),
    "int4": Conversations((140, 33), (65, 3), (6, 2), 64, "int4", 100, 32, extras=True),
    "int4 in eights": Conversations((70, 34), (20, 30), (2, 1), 24, "int4", pairs=9),
    "biased": Conversations((170, 40), (60, 1), (4, 2), 32, "float16", window=150).biased(),
    "widest": Conversations((70,), (35,), (1, 1), 512, "float32", pairs=256),
}


@pytest.mark.parametrize("case", CASES)
def test_kernels_agree_with_the_definition_and_write_the_same_slots(against_definition, case):
    (y, pages, _), (expected, expected_pages, _) = against_definition(lambda: CASES[case].run(0))
    tolerance = TOLERANCES[CASES[case].dtype]
    np.testing.assert_allclose(y, expected, atol=tolerance)
    atol = 1e-5 if pages.centre is None else 2 * tolerance  # A step of int8.
    for found, wanted in zip(*(read_page(p, ...) for p in (pages, expected_pages)), strict=True):
        np.testing.assert_allclose(np.float32(found), np.float32(wanted), tolerance, atol)


def test_the_norms_offset_is_added_to_their_weights(path):
    case = Conversations((9,), (9,), (2, 1), 16, "float16", pairs=4, extras=True)
    queries, keys, epsilon, _ = case.norms
    case.norms = HeadNorms(1 + queries, 1 + keys, epsilon)
    expected = case.run(0, 12)[0]
    case.norms = HeadNorms(queries, keys, epsilon, offset=1)
    np.testing.assert_array_equal(case.run(0, 12)[0], expected)


@pytest.mark.parametrize("case", ["llama", "extras", "int8", "no groups", "biased"])
@pytest.mark.parametrize("name", ["reference", "jax"])
def test_plain_jax_agrees_with_attention_that_has_no_cache(monkeypatch, name, case):
    monkeypatch.setenv("BITFOLD_KERNELS", name)
    case = CASES[case]
    np.testing.assert_allclose(case.run(0)[0], case.expected(), atol=2 * TOLERANCES[case.dtype])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", TARGETS, indirect=True)
def test_a_kernel_gives_the_same_bits_however_steps_are_composed(path, case):
    first, *others = (CASES[case].run(seed)[0] for seed in range(1, 4))
    for other in others:
        np.testing.assert_array_equal(first, other)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", TARGETS, indirect=True)
def test_rounded_products_are_close_and_do_not_depend_on_steps_either(path, case):
    with rounding(True):
        first, second = (CASES[case].run(seed)[0] for seed in (1, 2))
    np.testing.assert_array_equal(first, second)
    tolerance = 0 if CASES[case].dtype == "float32" else 2e-3
    np.testing.assert_allclose(first, CASES[case].run(1)[0], rtol=0, atol=tolerance)


def one_sequence(pages, table, x, positions, prompt=0, reads=False, **options):
    """`x` `[T, heads, H]` serves as the queries, the keys and the values."""
    placement = Placement(np.array([table]), np.zeros(len(x), int), np.array([prompt]))
    k = None if reads else x
    return paged_attention(x, k, k, pages, placement, np.array(positions), scale=0.25, **options)


def test_a_long_result_is_the_same_alone_and_among_many(path):
    """Alone, a token's keys are cut into many tasks. Among others they are one."""
    rng, count = np.random.default_rng(0), 70
    pages = Pages(rng.standard_normal((count, 2, 2, PAGE, 16), np.float32))
    x, positions = rng.standard_normal((300, 4, 16), np.float32), np.arange(1900, 2200)
    together, _ = one_sequence(pages, range(count), x, positions, reads=True)
    alone, _ = one_sequence(pages, range(count), x[-1:], positions[-1:], reads=True)
    np.testing.assert_allclose(alone, together[-1:], 0, 1e-6 * (path in ("jax", "cuda")))


@pytest.mark.parametrize("prompt", [0, 99])
def test_tokens_that_only_read_may_share_a_position(path, prompt):
    rng = np.random.default_rng(0)
    pages = Pages(rng.standard_normal((3, 2, 2, PAGE, 16), np.float32))
    x = rng.standard_normal((7, 4, 16), np.float32)
    together, _ = one_sequence(pages, range(3), x, [70] * 7, prompt, reads=True)
    alone = [one_sequence(pages, range(3), own[None], [70], reads=True)[0] for own in x]
    np.testing.assert_allclose(together, np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize("prompt", [0, 99])
@pytest.mark.parametrize("missing", [-1, 3, 2**31 - 1])
def test_a_page_that_does_not_exist_is_neither_written_nor_seen(path, prompt, missing):
    x = np.random.default_rng(0).standard_normal((2 * PAGE, 2, 16), np.float32)
    empty = garbage(3, 2, 16, "float32")
    y, pages = one_sequence(empty, [missing, 1], x, range(2 * PAGE), prompt)
    expected, expected_pages = one_sequence(empty, [1, 0], x[PAGE:], range(PAGE), prompt)
    np.testing.assert_allclose(y, np.concatenate([0 * expected, expected]), atol=1e-6)
    np.testing.assert_array_equal(pages.data, expected_pages.data)


def test_a_token_outside_the_table_is_padding(path):
    x, empty = np.ones((5, 2, 16), np.float32), garbage(2, 2, 16, "float32")
    placement = Placement(np.array([[0, 1]]), np.array([0, 0, 0, 1, -7]), np.array([9]))
    positions = np.array([-1, 2 * PAGE, 2**31 - 1, 0, 0])
    y, pages = paged_attention(x, x, x, empty, placement, positions, scale=1)
    assert not y.any() and np.isnan(pages.data).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_size_of_float_is_rounded_to_nearest(path, dtype):
    codes = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).astype(np.float32)
    with np.errstate(all="ignore"):
        middles = codes / 2 + np.roll(codes, 1) / 2
        x = np.concatenate([codes, middles, np.nextafter(middles, 0), middles * 1.0001])
        x = np.where(abs(x) < 1e-37, 0, x).reshape(PAGE, -1, 128)  # XLA flushes subnormals.
        expected = x.astype(dtype).astype(np.float32)
    _, pages = one_sequence(garbage(1, x.shape[1], 128, dtype), [0], x, range(PAGE))
    for data in read_page(jax.device_get(pages), 0):
        np.testing.assert_array_equal(data.astype(np.float32), expected)


@pytest.mark.parametrize(("dtype", "error"), [("int8", 0.008), ("int4", 0.1)])
@pytest.mark.parametrize("size", [64, 96, 256])
@pytest.mark.parametrize("outlier", [0, 400])
def test_codes_lose_little_of_what_sets_vectors_apart(path, dtype, error, size, outlier):
    x = np.random.default_rng(0).standard_normal((PAGE, 2, size), np.float32)
    x[..., 5] += outlier
    x[..., 9] *= 1 + outlier / 100
    _, pages = one_sequence(garbage(1, 2, size, dtype), [0], x, range(PAGE))
    # Beside an outlier, what is rounded is the difference of two vectors.
    allowed = error * x.std(0).dot(x.std(0).T).trace() ** 0.5 * PAGE**0.5 * (1.5 if outlier else 1)
    for found in read_page(pages, 0):
        assert np.linalg.norm(cache_codes.unrotated(found) - x) < allowed


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_codes_hold_zeros_and_constants(path, dtype):
    x = np.zeros((PAGE, 2, 64), np.float32)
    x[3:, 1] = 7
    y, _ = one_sequence(garbage(1, 2, 64, dtype), [0], x, range(PAGE), window=1)
    np.testing.assert_allclose(y, x, atol=0.01)


def test_an_int4_cache_names_heads_that_it_cannot_hold():
    with pytest.raises(InputError, match="multiple of 8, not 20"):
        page_shapes(1, 1, 20, "int4")


@pytest.mark.parametrize(
    ("dtype", "value", "norms"),
    [
        ("int4", np.nan, None),
        ("int4", np.inf, None),
        ("int8", np.nan, None),
        ("int8", np.inf, None),
        ("float32", 1e30, HeadNorms(*[np.ones(16)] * 2, 0)),
    ],
)
def test_a_key_that_overflows_gives_nan(path, dtype, value, norms):
    x = np.ones((1, 1, 16), np.float32)
    wild = np.where(np.arange(16) == 3, value, x)
    _, pages = one_sequence(garbage(1, 1, 16, dtype), [0], wild, [0], norms=norms)
    assert np.isnan(one_sequence(pages, [0], x, [1])[0]).all()


def test_a_later_layer_may_only_read_and_may_be_replayed(path):
    x = np.random.default_rng(0).standard_normal((5, 2, 16), np.float32)
    y, pages = one_sequence(garbage(2, 2, 16, "int8"), [1], x, range(5), 3)
    read = bitfold.intercept(lambda x, pages: one_sequence(pages, [1], x, range(5), 3, reads=True))
    again, same = read(x, pages)
    np.testing.assert_allclose(again, y, atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, same, pages)


@pytest.mark.skipif("BITFOLD_RUNNER" in os.environ, reason="a callback cannot write in place")
@pytest.mark.parametrize(("dtype", "tokens"), [("float16", 1), ("int8", 16)])
def test_scratch_follows_neither_the_pool_nor_the_table(path, dtype, tokens):
    def decode(pages, x, placement, steps):
        def step(i, state):
            attend = functools.partial(paged_attention, placement=placement, scale=1)
            positions = i + jnp.arange(tokens)
            y, pages = attend(*[state[0]] * 3, state[1], positions=positions)
            return attend(y, None, None, pages, positions=positions)

        return jax.lax.fori_loop(0, steps, step, (x, pages))

    pages, x = page_shapes(8192, 2, 16, dtype), np.zeros((tokens, 2, 16), np.float32)
    placement = Placement(*(np.zeros(shape, np.int32) for shape in [(4, 8192), tokens, 4]))
    program = jax.jit(decode, donate_argnums=0).lower(pages, x, placement, 3).compile()
    assert program.memory_analysis().temp_size_in_bytes < pages.data.size / 16


def test_very_wide_heads_work_with_a_warning():
    x = np.ones((1, 1, 520), np.float32)
    with pytest.warns(UserWarning, match="wider than 512"):
        y, _ = one_sequence(garbage(1, 1, 520, "float16"), [0], x, [0])
    np.testing.assert_array_equal(y, x)


def test_a_large_bfloat16_pool_warns_on_a_cpu_without_kernels(monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "jax")
    x = np.ones((1, 1, 8), np.float32)
    with pytest.warns(UserWarning, match="Use float16"):
        one_sequence(garbage(256, 1, 8, "bfloat16"), [0], x, [0])


@pytest.mark.parametrize(
    "wrong",
    [
        {"window": 0},
        {"sinks": np.ones(3)},
        {"bias": np.ones((1, 2, PAGE - 1))},
        {"rotation": (np.ones((1, 9)),) * 2},
        {"norms": HeadNorms(np.ones(8), None, 0)},
        {"positions": [0, 1]},
        {"pages": garbage(1, 3, 16, "float16")},
        {"pages": garbage(1, 2, 16, "int8")._replace(scale=None)},
        {"pages": garbage(1, 2, 16, "int16")},
    ],
)
def test_bad_operands_are_refused(wrong):
    right = {"pages": garbage(1, 2, 16, "float16"), "table": [0], "positions": [0]}
    with pytest.raises(InputError):
        one_sequence(x=np.ones((1, 2, 16), np.float32), **right | wrong)


@pytest.mark.parametrize("window", [None, 1500])
@pytest.mark.parametrize("counts", [(1, 1, 1), (1, 19, 9)], ids=["decoding", "mixed"])
def test_an_accelerator_passes_through_long_blocks(as_on_a_gpu, monkeypatch, counts, window):
    rng, width, starts = np.random.default_rng(0), 100, (3100, 1590, 0)
    pages = Pages(rng.standard_normal((3 * width, 1, 2, PAGE, 8), np.float32))
    sequences = np.repeat([2, -1, 0, 1], [counts[0], 1, *counts[1:]])
    runs = [start + np.arange(count) for start, count in zip(starts, counts, strict=True)]
    positions = np.concatenate([runs[0], [0], *runs[1:]])
    placement = Placement(rng.permutation(3 * width).reshape(3, -1), sequences, np.zeros(3))
    q, k = (rng.standard_normal((len(sequences), n, 8), np.float32) for n in (2, 1))

    def run(name):
        monkeypatch.setenv("BITFOLD_KERNELS", name)
        return paged_attention(q, k, -k, pages, placement, positions, scale=1, window=window)[0]

    np.testing.assert_allclose(run("jax"), run("reference"), atol=1e-5)
