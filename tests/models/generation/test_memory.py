"""The engine's memory, for states of a user's own and for models that are placed on devices."""

import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.models.generation import programs
from bitfold.models.generation.engine import Engine

from ..checkpoints import write_checkpoint
from ..families.test_decoders import VARIANTS
from ..families.test_registry import OwnCache, Recurrent, write  # noqa: F401
from .test_engine import TEXT, job, run


class Doubles(Recurrent):
    def final_norm(self, params, x):
        return x * np.float64(0.5)


def test_a_family_may_compute_in_float64(write):  # noqa: F811
    lm = models.load(write(Doubles, decay=0.9)[0])
    with jax.enable_x64():
        assert models.generate(lm, [5, 6], max_tokens=1).ids == [lm([[5, 6]])[0, -1].argmax()]


def test_a_familys_own_kv_cache_has_room_for_the_padding_of_a_scored_prompt(write):  # noqa: F811
    lm = models.load(write(OwnCache, decay=1)[0])
    (scored := job(lm, TEXT[:70], 1, logprobs=0)).prompt_logprobs = []
    run(Engine(lm, 1, 96, memory=1e8), scored)
    expected = jax.nn.log_softmax(lm([TEXT[:70]])[0])[np.arange(69), np.array(TEXT[1:70])]
    actual = [each.logprob for each in scored.prompt_logprobs]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.devices
@pytest.mark.parametrize("place", ["second device", "Auto", "Explicit"])
def test_a_step_leaves_the_memory_where_it_was_and_so_is_compiled_once(place, tmp_path):
    lm = models.load(write_checkpoint(tmp_path, "qwen3_5_text", **VARIANTS["qwen3_5_text"]))
    if place == "second device":
        lm = jax.device_put(lm, jax.devices()[1])
    else:
        lm = models.shard(lm, jax.make_mesh((2,), ("model",), (jax.sharding.AxisType[place],)))
    for tokens in (1, 2, 32):
        before, *others = Engine.serving(lm, 2, 1e8).idle_arguments(tokens)
        after, _ = programs.step(lm.config, lm.params, before, *others)
        for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
            assert old.committed and old.sharding.is_equivalent_to(new.sharding, old.ndim)
