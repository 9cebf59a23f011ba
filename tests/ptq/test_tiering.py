import functools

import numpy as np
import pytest

import bitfold
from bitfold.formats.tiers import Tiered
from bitfold.ptq import tiering
from bitfold.ptq.recorder import Tally
from bitfold.ptq.statistics import Statistics

RNG = np.random.default_rng(0)


def sizes(importance):
    return tiering.tier_sizes(Statistics(1, np.eye(2), np.float32(importance)))


def test_tiers_end_where_importance_changes():
    assert sizes(np.ones(24_001)) == [24_001]
    assert sizes(np.repeat([100, 1, 30, 1], [640, 12_800, 1280, 9281])) == [640, 12_800, 1280, 9281]


def test_a_budget_gives_common_tokens_more_bits_and_takes_out_the_mean(monkeypatch):
    table = (RNG.standard_normal((20_003, 64)) + RNG.standard_normal(64)).astype(np.float32)
    model = functools.partial(lambda table, ids: table[ids], table)
    *batches, ids = (RNG.zipf(1.2, (3, 4096)) - 1) % len(table)

    def quantized():
        qmodel = bitfold.quantize(model, bitfold.Budget(4), ids, method=bitfold.gptq(batches))
        assert bitfold.report(qmodel).bits_per_weight <= 4
        return qmodel, np.square(qmodel(ids) - model(ids)).mean()

    qmodel, error = quantized()
    (w,) = qmodel.model.args
    assert isinstance(w, Tiered) and w.tiers[0].format.bits > 4 > w.tiers[-1].format.bits
    assert " x trellis3" in repr(bitfold.report(qmodel))
    monkeypatch.setattr(tiering, "_MIN_COLUMNS", 10**6)
    assert error < quantized()[1] / 4


def test_a_few_huge_rows_do_not_hide_the_others():
    x, gradient = RNG.standard_normal((2, 40, 128, 32), np.float32)

    def statistics():
        tally = Tally(32, 32, has_gradients=True)
        for batch in zip(x, gradient, strict=True):
            tally.add_product(*batch, 0)
        found = tally.statistics()
        return np.trace(found.inputs) * found.unit, np.linalg.eigvalsh(found.outputs[0])

    cost, _ = statistics()
    assert cost == pytest.approx((np.square(x).sum(2) * np.square(gradient).sum(2)).sum(), rel=0.1)
    gradient[0, 0] *= 300  # Its square is 95% of all.
    raised, spectrum = statistics()
    assert raised < 1.3 * cost and spectrum[-1] < 0.15 * spectrum.sum()


@pytest.mark.slow
def test_a_wide_mlp_and_a_narrow_table_get_no_tiers():
    def apply(w, ids):
        return (w["table"][ids] @ w["mlp"])[:, :9] + w["biases"][ids].sum(1, keepdims=True)

    shapes = {"table": (20_000, 64), "mlp": (64, 20_000), "biases": (20_000, 2)}
    w = {name: RNG.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    *batches, ids = (RNG.zipf(1.2, (3, 512)) - 1) % 20_000
    model, method = functools.partial(apply, w), bitfold.gptq(batches)
    (found,) = bitfold.quantize(model, bitfold.Budget(7), ids, method=method).model.args
    assert [name for name in w if isinstance(found[name], Tiered)] == ["table"]
    assert found["biases"].nbytes == w["biases"].nbytes
