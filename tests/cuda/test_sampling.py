import jax
import numpy as np
import pytest

from bitfold.ops.backends.dispatch import current
from bitfold.ops.sampling import PICK

from ..ops import test_sampling as shared

test_numpy = shared.test_tokens_and_logprobs_are_those_of_numpy
test_definition = shared.test_the_kernel_agrees_with_the_definition
test_last_token = shared.test_a_filter_keeps_its_last_token_and_no_more_however_logits_are_arranged
test_bans = shared.test_bans_apply_where_their_conditions_hold_and_never_within_a_prompt
test_no_token = shared.test_a_row_without_a_token_says_why_and_harms_no_other
test_penalties = shared.test_penalties_ignore_garbage_and_never_rule_a_token_out
test_any_operand = shared.test_no_operand_crashes_the_kernel
test_rows_apart = shared.test_a_row_does_not_depend_on_the_others_in_its_call
test_sharded = shared.test_a_loop_picks_from_a_sharded_vocabulary


@pytest.mark.slow
def test_distribution(path):
    shared.test_samples_follow_their_distribution(path)


@pytest.mark.slow
def test_a_vocabulary_may_have_more_runs_than_a_thread_block_has_threads(against_definition):
    logits = np.random.default_rng(0).standard_normal((3, 262_208), np.float32)
    logits[:, -3:] += 10
    settings = [{}, {"temperature": 1, "top_k": 50}, {"temperature": 0.7, "top_p": 0.9}]
    rows = shared.rows_for(logits, settings, draws=0.8)
    ours, expected = against_definition(lambda: shared.picked(logits, rows, top=5))
    assert (ours.tokens >= 262_144).all()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), ours, expected)


def test_an_operand_that_is_too_small_is_refused(path):
    """The kernel is called by itself, since the definition would refuse such shapes first."""
    rows = shared.rows_for(logits := np.zeros((2, 40), np.float32))
    [kernel] = PICK.kernels(current())
    for field, value in rows._asdict().items():
        operands = logits, rows._replace(**{field: value[..., 1:]}), np.int32([[0]]), shared.NO_BANS
        with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit its logits"):
            jax.block_until_ready(kernel.run(0, *operands))
