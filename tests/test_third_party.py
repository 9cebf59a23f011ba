"""Other libraries' models, unedited and in their own loops. benchmarks/third_party lists them."""

import jax
import pytest

from benchmarks.third_party import SUITE, error_of

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


@pytest.mark.filterwarnings("error:.*(dequantizes|compil)")
@pytest.mark.parametrize("name", SUITE)
def test_a_model_is_accurate_and_runs_on_packed_weights(name):
    subject = SUITE[name]()
    weights = subject.report.weights
    assert [(w.path, w.note) for w in weights if "dequantized" in w.note] == []
    assert sum(w.bytes for w in weights if not w.format) < 0.2 * subject.report.weight_bytes
    jax.block_until_ready(subject.loop(subject.quantized))
    assert 0 < error_of(subject) < subject.max_error
