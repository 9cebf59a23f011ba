"""Sampling: the kernel against its definition, and both against NumPy and transformers."""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from bitfold.errors import InputError, UsageError
from bitfold.ops.sampling import NONE_ALLOWED, NOT_FINITE, Bans, Rows, Sampling, pick

NO_BANS = Bans.of()
FILTERS = [
    {},
    {"temperature": 1},
    {"temperature": 0.05, "top_p": 0.99},
    {"temperature": 0.7, "top_k": 1},
    {"temperature": 1.3, "top_k": 20},
    {"temperature": 2, "top_k": 5000},
    {"temperature": 1, "top_p": 0.3},
    {"temperature": 3, "top_p": 0.9},
    {"temperature": 1, "min_p": 0.02},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
    {"temperature": 1.5, "top_p": 0.95, "min_p": 0.01},
]
PENALTIES = [
    {},
    {"repetition_penalty": 1.8},
    {"presence_penalty": -2, "frequency_penalty": 0.5},
    {"repetition_penalty": 0.6, "frequency_penalty": -0.3},
]


def packed(allowed):
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)])
    return np.packbits(padded, axis=1, bitorder="little").view("<u4")


def rows_for(logits, settings=({},), allowed=True, **fields):
    """Each field is broadcast over the rows. Unless given, the history is empty."""
    usual = {"draws": 0.5, "sequences": 0, "lengths": 0, "prompt_lengths": 0, "wants_logprobs": 1}
    dtypes = "f4", "i4", "i4", "i4", bool
    return Rows(
        np.broadcast_to(np.float32([Sampling.of(**each) for each in settings]), (len(logits), 7)),
        *(
            np.broadcast_to(value, len(logits)).astype(dtype)
            for value, dtype in zip((usual | fields).values(), dtypes, strict=True)
        ),
        packed(np.broadcast_to(allowed, logits.shape)),
    )


def compiled(top=0):
    """A new function each time, since a test may have changed the back end."""
    return jax.jit(lambda *operands: pick(*operands, top))


def picked(logits, rows, history=((0,),), bans=NO_BANS, top=0):
    return jax.device_get(compiled(top)(np.float32(logits), rows, np.int32(history), bans))


def assert_drawn(token, weights, draw):
    """The token has weight, and the draw lies in its part of the CDF but for rounding."""
    end = weights[: token + 1].sum() / weights.sum()
    assert weights[token] > 0 and end - weights[token] / weights.sum() - 1e-4 <= draw <= end + 1e-4


def weights_by_sorting(logits, sampling, prompt, new, allowed):
    scores, factor = logits.copy(), sampling.repetition_penalty
    seen = np.unique(np.concatenate([prompt, new]))
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / factor, scores[seen] * factor)
    ids, counts = np.unique(new, return_counts=True)
    scores[ids] -= sampling.presence_penalty + sampling.frequency_penalty * np.float32(counts)
    scores = np.where(allowed, np.float64(scores), -np.inf)
    if sampling.temperature == 0:
        return np.float64(np.arange(len(scores)) == scores.argmax())
    mass = np.exp((scores - scores.max()) / sampling.temperature)
    heaviest = np.sort(mass)[::-1]
    heaviest = heaviest[heaviest >= heaviest[int(min(sampling.top_k, len(mass))) - 1]]
    if sampling.top_p < 1:
        heaviest = heaviest[: 1 + (heaviest.cumsum() >= sampling.top_p * heaviest.sum()).argmax()]
    return np.where(mass >= max(heaviest[-1], sampling.min_p), mass, 0)


def mixed_call(vocabulary):
    """Every filter with every penalty, on long and short histories, with masks and ties."""
    rng = np.random.default_rng(vocabulary)
    settings = [a | b for a, b in itertools.product(FILTERS, PENALTIES)]
    count = len(settings)
    logits = 3 * rng.standard_normal((count, vocabulary), np.float32)
    logits[::3] = logits[::3].round()
    allowed = rng.random(logits.shape) < rng.choice([1, 1, 0.5, 0.01], (count, 1))
    allowed[:, -1] = True
    lengths = rng.choice([0, 1, 9, 2048, 2100], count)
    rows = rows_for(
        logits,
        settings,
        allowed,
        draws=rng.random(count),
        sequences=rng.integers(3, size=count),
        lengths=lengths,
        prompt_lengths=rng.integers(lengths + 1),
    )
    return logits, rows, rng.integers(vocabulary, size=(3, 2100), dtype=np.int32), allowed


def by_sorting(logits, rows, history, allowed):
    for index, sequence in enumerate(rows.sequences):
        ids = np.split(history[sequence, : rows.lengths[index]], [rows.prompt_lengths[index]])
        yield weights_by_sorting(
            logits[index], Sampling(*rows.settings[index]), *ids, allowed[index]
        )


@pytest.mark.parametrize(
    ("vocabulary", "top"),
    [(37, 37), (12_301, 5), pytest.param(151_669, 20, marks=pytest.mark.slow)],
)
def test_tokens_and_logprobs_are_those_of_numpy(path, vocabulary, top):
    logits, rows, history, allowed = mixed_call(vocabulary)
    tokens, ids, logprobs = picked(logits, rows, history, top=top)
    for each in zip(tokens, by_sorting(logits, rows, history, allowed), rows.draws, strict=True):
        assert_drawn(*each)
    np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[:, :top])
    expected = logits - np.logaddexp.reduce(np.float64(logits), axis=1, keepdims=True)
    expected = np.take_along_axis(expected, np.c_[tokens, ids], axis=1)
    np.testing.assert_allclose(logprobs, expected, atol=1e-5)


@pytest.mark.parametrize(("vocabulary", "top"), [(1, 1), (1000, 20)])
def test_the_kernel_agrees_with_the_definition(against_definition, vocabulary, top):
    logits, rows, history, _ = mixed_call(vocabulary)
    words = [[*history[0, 7:9], logits[0].argmax()], [history[1, 0], 3]]
    bans = Bans.of(logits.argmax(axis=1)[1::4], logits.argmax(axis=1)[2::4], words)
    ours, expected = against_definition(lambda: picked(logits, rows, history, bans, top))
    np.testing.assert_array_equal(ours.tokens, expected.tokens)
    has_token = ours.tokens >= 0
    np.testing.assert_array_equal(ours.ids[has_token], expected.ids[has_token])
    np.testing.assert_allclose(ours.logprobs[has_token], expected.logprobs[has_token], atol=1e-5)


@pytest.mark.parametrize("period", [0, 1, 64, 65])
def test_a_filter_keeps_its_last_token_and_no_more_however_logits_are_arranged(path, period):
    """The kernel estimates a threshold from every 64th logit here, which a period misleads."""
    size, rng = 65_536, np.random.default_rng(0)
    filters = [{"top_k": k} for k in (3, 255, 700, 40_000)] + [{"top_p": p} for p in (0.01, 0.7)]
    settings = [{"temperature": 1} | each for each in filters for _ in range(4)]
    logits = np.tile(rng.standard_normal(size, np.float32).round(2), (len(settings), 1))
    if period:
        logits[:, ::period] += np.resize(np.float32([3, 3, -3, -3]), (len(logits), 1))
    else:
        logits[:] = 0
    rows = rows_for(logits, settings, draws=rng.random(len(logits)))
    expected = list(by_sorting(logits, rows, np.zeros((1, 0), int), np.ones(logits.shape, bool)))
    # A draw of 0 takes the first token that is kept. Put there the lightest, or the next below it.
    for index, (row, weights) in enumerate(zip(logits, expected, strict=True)):
        is_out = index % 2 and not weights.all()
        place = np.where(weights > 0, *((-np.inf, row) if is_out else (-row, -np.inf))).argmax()
        row[[0, place]], weights[[0, place]] = row[[place, 0]], weights[[place, 0]]
    firsts = picked(logits, rows._replace(draws=0 * rows.draws)).tokens
    np.testing.assert_array_equal(firsts, np.argmax(np.array(expected) > 0, axis=1))


def test_the_definition_follows_transformers(monkeypatch):
    import torch
    from transformers import generation

    monkeypatch.setenv("BITFOLD_KERNELS", "reference")
    rng, prompt = np.random.default_rng(0), 4
    logits, history = rng.standard_normal(24, np.float32), rng.permutation(24)[None, :9]
    best = np.argsort(-logits).tolist()
    words = [[*history[0, 5:7].tolist(), best[2]], [history[0, 8].item(), best[3]], [best[4]]]
    processors = generation.LogitsProcessorList(
        [
            generation.RepetitionPenaltyLogitsProcessor(1.4),
            generation.NoBadWordsLogitsProcessor(words),
            generation.SuppressTokensLogitsProcessor(best[:1]),
            generation.SuppressTokensAtBeginLogitsProcessor(best[1:2], prompt),
            generation.TemperatureLogitsWarper(0.8),
            generation.TopKLogitsWarper(15),
            generation.TopPLogitsWarper(0.9),
            generation.MinPLogitsWarper(0.2),
        ]
    )
    settings = {"temperature": 0.8, "top_k": 15, "top_p": 0.9, "min_p": 0.2}
    lengths, draws = np.reshape(np.meshgrid(range(prompt, 10), np.arange(100) / 100), (2, -1))
    tiled = np.tile(logits, (len(draws), 1))
    rows = rows_for(
        tiled,
        [settings | {"repetition_penalty": 1.4}],
        draws=draws,
        lengths=lengths,
        prompt_lengths=prompt,
    )
    tokens = picked(tiled, rows, history, Bans.of(best[:1], best[1:2], words)).tokens
    for token, length, draw in zip(tokens, rows.lengths, draws, strict=True):
        scores = processors(torch.tensor(history[:, :length]), torch.tensor(logits[None]))
        assert_drawn(token, scores[0].softmax(0).numpy(), draw)


def test_samples_follow_their_distribution(path):
    cases = [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-44}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, [0, 4, 1, 3, 2]),
        ({"temperature": 0.5}, [0, 16, 1, 9, 4]),
        ({"temperature": 1e300, "top_k": 10**400}, [1, 1, 1, 1, 1]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 0, 3, 2]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_p": 1e-99}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.6}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
    ]
    logits = np.tile(np.float32([-1e4, *np.log([4, 1, 3, 2])]), (1000, 1))
    run, draws = compiled(), np.linspace(0, 1 - 2**-24, 1000)
    for settings, expected in cases:
        rows = rows_for(logits, [settings], draws=draws)
        counts = np.bincount(run(logits, rows, np.int32([[0]]), NO_BANS).tokens, minlength=5)
        np.testing.assert_allclose(counts, 1000 * np.divide(expected, sum(expected)), atol=1.5)
        assert not counts[np.equal(expected, 0)].any()


def test_bans_apply_where_their_conditions_hold_and_never_within_a_prompt(path):
    logits = np.tile(-np.arange(8), (7, 1))
    words = [[5, 6, 1], [1, 1, 1, 1, 5, 6, 5, 1], [7, 5, 6, 5, 1], ["5", 1], [-1, 1], [], [99]]
    rows = rows_for(logits, lengths=[0, 1, 1, 2, 2, 3, 1], prompt_lengths=[0, 1, 0, 1, 2, 1, 2])
    tokens = picked(logits, rows, [[5, 6, 5, 6]], Bans.of([0], [1, 2], words)).tokens
    assert tokens.tolist() == [3, 3, 1, 2, 3, 1, 0]


def test_a_row_without_a_token_says_why_and_harms_no_other(path):
    logits, allowed = np.zeros((8, 300), np.float32), np.ones((8, 300), bool)
    logits[[0, 1, 2, 6], [0, 299, 130, 5]] = np.nan, np.inf, -np.inf, np.nan
    allowed[0, 0], allowed[3:6], allowed[4, 7], allowed[5, 299] = False, False, True, True
    logits[7, 200:202] = 3e38  # Their sum is not finite, but they are.
    for settings in ({}, {"temperature": 1, "top_k": 2, "top_p": 0.9}):
        rows = rows_for(logits, [settings], allowed, draws=0.2, sequences=[0] * 6 + [-1, 0])
        tokens, _, logprobs = picked(logits, rows, bans=Bans.of([7]), top=2)
        assert tokens.tolist() == [*[NOT_FINITE] * 3, *[NONE_ALLOWED] * 2, 299, 0, 200]
        np.testing.assert_allclose(logprobs[5], -np.log(300), atol=1e-5)


def test_penalties_ignore_garbage_and_never_rule_a_token_out(path):
    history = [[0, -1, 4, 2**31 - 1, -(2**31), 1, 1, 2]]
    cases = [
        ({"repetition_penalty": 9}, 7, 0, 2),
        ({"repetition_penalty": 9}, 10**6, 0, 3),
        ({"repetition_penalty": 9}, -5, -9, 0),
        ({"presence_penalty": 9}, 7, 1, 0),
        ({"frequency_penalty": 1.1}, 8, 0, 0),
        ({"frequency_penalty": -0.6}, 8, 1, 1),
        ({"frequency_penalty": -1e300, "temperature": 1}, 7, 1, 1),
        ({"repetition_penalty": 1e-300, "temperature": 1}, 1, 0, 0),
        ({"presence_penalty": 1e300, "frequency_penalty": 1e300}, 8, 0, 2),
    ]
    settings, lengths, prompt_lengths, expected = zip(*cases, strict=True)
    logits = np.tile([4, 3, 2, 1], (len(cases), 1))
    allowed = np.ones(logits.shape, bool)
    allowed[-1] = 0, 0, 1, 0
    rows = rows_for(logits, settings, allowed, lengths=lengths, prompt_lengths=prompt_lengths)
    assert picked(logits, rows, history).tokens.tolist() == list(expected)


def test_no_operand_crashes_the_kernel(path):
    if path == "jax":
        pytest.skip("has no kernel")
    rng, count = np.random.default_rng(0), 400
    floats = np.float32([np.nan, np.inf, -np.inf, -1, 0, 1e-40, 0.5, 1, 1, 2, 3000, 3e38])
    integers = np.int32([-(2**31), -1, 0, 0, 0, 1, 1, 3, 5000, 2**31 - 1])
    logits = rng.standard_normal((count, 5000), np.float32)
    logits[::2] = rng.choice(floats[3:], logits[::2].shape) * rng.choice([-1, 1], 5000)
    rows = rows_for(logits)._replace(
        settings=rng.choice(floats, (count, 7)),
        draws=rng.choice(floats, count),
        **{name: rng.choice(integers, count) for name in Rows._fields[2:5]},
    )
    bans = Bans(rng.choice(integers, 9), rng.choice(integers, (9, 3)), rng.random(9) < 0.5)
    tokens = picked(logits, rows, rng.choice(integers, (2, 4)), bans, top=3).tokens
    assert ((tokens >= 0) & (tokens < 5000)).all()


def test_the_kernel_refuses_an_operand_that_is_too_small(path):
    if path == "jax":
        pytest.skip("has no kernel")
    rows = rows_for(logits := np.zeros((2, 40)))
    for field, value in rows._asdict().items():
        with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit its logits"):
            picked(logits, rows._replace(**{field: value[..., 1:]}))


def test_a_row_does_not_depend_on_the_others_in_its_call(path):
    if path == "jax":
        pytest.skip("XLA orders its sums by the shape")
    (logits, rows, history, _), run = mixed_call(12_301), compiled(top=2)
    together = jax.device_get(run(logits, rows, history, NO_BANS))
    for index in range(0, len(logits), 3):
        own = jax.tree.map(lambda x, index=index: x[[index]], (logits, rows, together))
        jax.tree.map(np.testing.assert_array_equal, run(*own[:2], history, NO_BANS), own[2])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": 0},
        {"top_p": 0},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": np.inf},
        {"frequency_penalty": np.nan},
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Sampling.of(**settings)


def test_more_alternatives_than_tokens_are_refused():
    logits = np.zeros((1, 4))
    with pytest.raises(UsageError, match="vocabulary's 4, not 5"):
        picked(logits, rows_for(logits), top=5)


@pytest.mark.devices
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_loop_picks_from_a_sharded_vocabulary(path, kind):
    logits, rows, history, _ = mixed_call(1000)
    mesh = jax.make_mesh((2,), ("model",), axis_types=(kind,))
    split = jax.device_put(logits, NamedSharding(mesh, PartitionSpec(None, "model")))

    @jax.jit
    def steps(logits):
        def step(_, scale):
            return scale, pick(logits * scale, rows, history, Bans.of([3]), 2)

        return jax.lax.scan(step, np.float32(0), np.float32([1, -1]))[1]

    ours, expected = steps(split), steps(logits)
    assert ours.tokens.is_fully_replicated
    np.testing.assert_array_equal(ours.tokens, expected.tokens)
    np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-5)
