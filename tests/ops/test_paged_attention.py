import functools

import jax
import numpy as np
import pytest

from bitfold.ops.paged_attention import (
    PAGE,
    HeadNorms,
    Placement,
    page_shapes,
    paged_attention,
)

# A value may round the other way, and XLA multiplies a bfloat16 cache in bfloat16.
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 3e-2, "int8": 2e-2}


def garbage(count, kv_heads, size, dtype):
    shapes = page_shapes(count, kv_heads, size, dtype)
    return jax.tree.map(
        lambda x: np.full(x.shape, 99 if x.dtype == np.int8 else np.nan, x.dtype), shapes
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
        rng, width = np.random.default_rng(seed), max(self.lengths) // PAGE + 9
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
        weights = np.exp(q @ k.swapaxes(2, 3) * self.size**-0.5) * seen
        sinks = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        y = (weights @ v / (weights.sum(-1, keepdims=True) + sinks)).swapaxes(1, 2)
        return y * (position < np.array(self.lengths)[:, None])[..., None, None]


CASES = {
    "llama": Conversations((200, 70, 5), (90, 33, 1), (9, 3), 64, "float16", pairs=32),
    "extras": Conversations((150, 40), (77, 0), (10, 2), 32, "bfloat16", 70, 5, extras=True),
    "int8": Conversations((140, 33), (65, 33), (4, 2), 80, "int8", 100, 40, extras=True),
    "no groups": Conversations((100, 64), (0, 64), (2, 2), 16, "float32", window=1),
    "odd size": Conversations((70, 34), (20, 30), (3, 1), 19, "int8", window=33, pairs=9),
    "widest": Conversations((70,), (35,), (1, 1), 512, "float32", pairs=256),
}


@pytest.mark.parametrize("case", CASES)
def test_kernels_agree_with_the_definition_and_write_the_same_slots(against_definition, case):
    (y, pages, _), (expected, expected_pages, _) = against_definition(lambda: CASES[case].run(0))
    tolerance = TOLERANCES[CASES[case].dtype]
    np.testing.assert_allclose(y, expected, atol=tolerance)
    for found, wanted in zip(*map(jax.tree.leaves, (pages, expected_pages)), strict=True):
        atol = 1 if found.dtype == np.int8 else 1e-5
        np.testing.assert_allclose(np.float32(found), np.float32(wanted), tolerance, atol)


@pytest.mark.parametrize("case", ["llama", "extras", "int8", "no groups"])
@pytest.mark.parametrize("name", ["reference", "jax"])
def test_plain_jax_agrees_with_attention_that_has_no_cache(monkeypatch, name, case):
    monkeypatch.setenv("BITFOLD_KERNELS", name)
    case = CASES[case]
    np.testing.assert_allclose(case.run(0)[0], case.expected(), atol=2 * TOLERANCES[case.dtype])


@pytest.mark.parametrize("case", CASES)
def test_a_result_does_not_depend_on_how_steps_are_composed(path, case):
    if path == "jax":
        pytest.skip("only the kernels promise it")
    first, *others = (CASES[case].run(*each)[0] for each in [(1, 48), (2, 48), (3, 48)])
    for other in others:
        np.testing.assert_array_equal(first, other)
