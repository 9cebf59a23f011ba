import jax
import numpy as np
import pytest

from bitfold.ops.backends import native

from ..ops import test_routing as shared

test_choice = shared.test_every_path_picks_the_best_experts_and_groups_the_picks
test_ties = shared.test_ties_go_to_the_first_expert_and_nan_reaches_the_weights


@pytest.mark.parametrize(("tokens", "experts", "chosen"), [(301, 8, 2), (9, 130, 40), (0, 4, 1)])
def test_routing_of_any_size(against_definition, tokens, experts, chosen):
    operands = shared.operands(tokens, 16, experts)
    ours, expected = against_definition(lambda: shared.compiled(*operands, chosen))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), ours, expected)


def integers(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes]


def test_grouping_clamps_experts_that_do_not_exist(path):
    ids, types = np.int32([[7, -1], [1, 2**31 - 1]]), integers((2, 2), (4,), (4,), (3,))
    places, _, expert_at, _ = native.call("bitfold_group_picks_cuda", types, ids)
    assert (places.tolist(), expert_at.tolist()) == ([[2, 0], [1, 3]], [0, 1, 2, 2])


def test_operands_that_do_not_fit_are_refused(path):
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        types, ids = integers((2, 2), (3,), (4,), (3,)), np.zeros((2, 2), np.int32)
        jax.block_until_ready(native.call("bitfold_group_picks_cuda", types, ids))
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        types, logits = [*integers((2, 6)), (2, 6)], np.zeros((2, 5), np.float32)
        jax.block_until_ready(
            native.call("bitfold_choose_experts_cuda", types, logits, normalized=np.True_)
        )
