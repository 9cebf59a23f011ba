import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold.ops.backends import cache_codes, native
from bitfold.ops.backends.pages import PAGE, Pages, Placement
from bitfold.ops.paged_attention import paged_attention

from ..ops import test_paged_attention as shared
from ..ops.test_paged_attention import CASES, TOLERANCES, Conversations, garbage, one_sequence

test_missing_pages = shared.test_a_page_that_does_not_exist_is_neither_written_nor_seen
test_offset = shared.test_the_norms_offset_is_added_to_their_weights
test_padding = shared.test_a_token_outside_the_table_is_padding
test_rounding = shared.test_every_size_of_float_is_rounded_to_nearest
test_overflow = shared.test_a_key_that_overflows_gives_nan
test_codes = shared.test_codes_lose_little_of_what_sets_vectors_apart
test_constants = shared.test_codes_hold_zeros_and_constants
test_reading = shared.test_a_later_layer_may_only_read_and_may_be_replayed
test_scratch = shared.test_scratch_follows_neither_the_pool_nor_the_table
test_alone = shared.test_a_long_result_is_the_same_alone_and_among_many


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.bias is None])
def test_definition(against_definition, case):
    shared.test_kernels_agree_with_the_definition_and_write_the_same_slots(against_definition, case)


def test_a_bias_steps_down_with_a_warning(path):
    case = Conversations((40,), (9,), (2, 1), 16, "float32").biased()
    with pytest.warns(UserWarning, match="a bias of the scores has no CUDA kernel"):
        np.testing.assert_allclose(case.run(0)[0], case.expected(), atol=TOLERANCES["float32"])


def step_after(runs, heads, size, dtype, **options):
    """Returns a step of `(first position, tokens)` for each sequence. Only seen slots are set."""
    rng = np.random.default_rng(0)
    width, window = max(map(sum, runs)) // PAGE + 2, options.get("window", 2**20)
    table = rng.permutation(len(runs) * width).reshape(-1, width)
    pages = garbage(table.size, heads[1], size, dtype)
    for row, (first, _) in zip(table, runs, strict=True):
        past = np.arange(max(0, first + 1 - window), first)
        slots = np.s_[row[past // PAGE], :, :, past % PAGE]
        values = rng.standard_normal(pages.data[slots].shape)
        if pages.scale is not None:
            pages.scale[slots] = rng.uniform(0.01, 0.02, values.shape[:-1])
            pages.share[slots] = rng.uniform(-1, 1, values.shape[:-1])
            centres = rng.standard_normal(pages.centre[slots[0]].shape) / 2
            pages.centre[slots[0]] = cache_codes.as_centre(centres)
            values = rng.integers(-128, 128, values.shape).astype(pages.data.dtype)
        pages.data[slots] = values
    sequences = np.repeat(range(len(runs)), [count for _, count in runs])
    positions = np.concatenate([first + np.arange(count) for first, count in runs])
    q, k, v = (
        rng.standard_normal((len(sequences), n, size), np.float32) for n in (*heads, heads[1])
    )
    placement = Placement(table, sequences, np.zeros(len(runs)))
    # Sharp scores, so that a key which is lost or counted twice shows in the result.
    return lambda: paged_attention(
        q, k, v, pages, placement, positions, scale=2 * size**-0.5, **options
    )[0]


def assert_agrees(results, dtype):
    found, expected = results
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("size", [8, 64, 72, 80, 96, 100, 128, 256, 512])
def test_every_head_size_and_cache_on_the_smallest_card(against_definition, emulator, size, dtype):
    if dtype == "int4" and size % 8:
        size += 4
    if emulator:
        emulator.emulate_limits(20, 99 << 10)
    step = step_after([(290, 1), (58, 9)], (2, 1), size, dtype)
    assert_agrees(against_definition(step), dtype)


@pytest.mark.parametrize("processors", [1, 7, 132])
@pytest.mark.parametrize("window", [2**20, 700])
@pytest.mark.parametrize(
    "runs",
    [[(2300, 1)], [(1022, 4)], [(0, 1), (255, 1), (256, 1), (900, 1)], [(600, 1), (310, 50)]],
    ids=["decoding", "drafts", "batch", "mixed"],
)
def test_the_splits_of_long_contexts_add_up(against_definition, emulator, runs, window, processors):
    if emulator:
        emulator.emulate_limits(processors, 227 << 10)
    step = step_after(runs, (6, 2), 16, "float16", window=window, sinks=np.arange(6.0))
    assert_agrees(against_definition(step), "float16")


@pytest.mark.parametrize("processors", [3, 4])
def test_a_very_long_sequence_among_short_ones(against_definition, emulator, processors):
    if emulator:
        emulator.emulate_limits(processors, 227 << 10)
    step = step_after([(40, 1), (9000, 1), (4200, 1), (300, 1)], (2, 1), 8, "float16")
    assert_agrees(against_definition(step), "float16")


@pytest.mark.parametrize(("group", "tokens"), [(1, 300), (7, 40), (71, 3), (128, 2)])
def test_a_tile_holds_any_group_of_queries(against_definition, group, tokens):
    step = step_after([(5, tokens), (0, 2)], (group, 1), 8, "float16")
    assert_agrees(against_definition(step), "float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (160, 20), (256, 128)])
def test_it_agrees_with_attention_that_has_no_cache(path, size, pairs, dtype):
    case = Conversations((45, 9), (30, 2), (4, 1), size, dtype, 37, pairs, extras=True)
    np.testing.assert_allclose(case.run(0, 24)[0], case.expected(), atol=TOLERANCES[dtype])


def test_tokens_in_any_order_are_all_attended(against_definition):
    rng = np.random.default_rng(0)
    pages = Pages(rng.standard_normal((4, 1, 2, PAGE, 8), np.float32))
    q, positions = rng.standard_normal((30, 2, 8), np.float32), rng.integers(-3, 70, 30)
    placement = Placement(np.arange(4).reshape(2, 2), rng.integers(-1, 3, 30), np.zeros(2))
    results = against_definition(
        lambda: paged_attention(q, None, None, pages, placement, positions, scale=1)[0]
    )
    assert_agrees(results, "float32")


def test_results_do_not_vary_from_run_to_run(path):
    step = step_after([(1500, 1), (300, 20)], (4, 2), 16, "bfloat16")
    np.testing.assert_array_equal(step(), step())


@pytest.mark.parametrize(
    ("heads", "size", "reason"), [(1, 520, "wider than 512"), (129, 8, "over 128 query heads")]
)
def test_shapes_with_no_kernel_work_with_a_warning(path, heads, size, reason):
    q, pages = np.ones((1, heads, size), np.float32), Pages(np.ones((1, 1, 2, PAGE, size), "f2"))
    with pytest.warns(UserWarning, match=reason):
        y, _ = one_sequence(pages, [0], q, [0], reads=True)
    np.testing.assert_allclose(y, q, 1e-6)


@pytest.mark.parametrize("wrong", range(1, 5))
def test_the_handler_refuses_scratch_that_is_too_small(path, monkeypatch, wrong):
    def call(name, shapes, *operands, original=native.call, **attributes):
        shape, dtype = shapes[wrong].shape, shapes[wrong].dtype
        shapes[wrong] = jax.ShapeDtypeStruct((*shape[:-1], shape[-1] - 1), dtype)
        return original(name, shapes, *operands, **attributes)

    monkeypatch.setattr(native, "call", call)
    x = jnp.ones((wrong, 3, 24))  # A shape of its own, which no other test has traced.
    with pytest.raises(Exception, match="scratch memory does not fit"):
        one_sequence(garbage(9, 3, 24, "float16"), range(9), x, range(wrong))[0].block_until_ready()
