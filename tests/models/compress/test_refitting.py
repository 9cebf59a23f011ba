import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.models import network
from bitfold.models.compress import refitting
from bitfold.models.families.building_blocks import scope

from ..families.test_mixtures import write


@pytest.mark.parametrize("variant", ["qwen3", "gpt2", "phi3-window"])
def test_the_sublayers_that_are_refitted_add_up_to_the_block(variant, tmp_path):
    lm = models.load(write(tmp_path, variant))
    config, own = lm.config, scope(lm.params, lm.config.layer_prefix(0))
    assert refitting.can_refit(config)
    x = y = jax.random.normal(jax.random.key(0), (2, 9, config.hidden_size))
    for sublayer in config.sublayers:
        _, y = refitting._run(refitting._Section(config, 0, sublayer), own, y)
    expected, _ = network.block(config, 0, own, x, None, network.whole_sequences(config, 0, x))
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("variant", ["granite", "mixtral", "qwen3_5_text"])
def test_other_blocks_are_not_refitted(variant, tmp_path):
    assert not refitting.can_refit(models.load(write(tmp_path, variant)).config)
