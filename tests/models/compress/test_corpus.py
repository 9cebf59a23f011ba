import numpy as np

from bitfold import models
from bitfold.models.compress import corpus

from ..checkpoints import edit_json


def test_a_models_own_text_starts_in_many_ways_and_fills_even_a_short_context(folder):
    edit_json(folder / "config.json", max_position_embeddings=12)
    lm = models.load(folder)
    ids = np.stack(list(corpus.sampled(lm)))
    assert ids.shape == (corpus.SEQUENCES, 12) and ids.min() >= 0
    texts = [lm.tokenizer.decode(row).lstrip() for row in ids]
    assert all(any(text.startswith(words) for text in texts) for words in ("def main(", "Once up"))


def test_a_model_without_a_tokenizer_starts_from_random_tokens(folder):
    edit_json(folder / "config.json", max_position_embeddings=12)
    (folder / "tokenizer.json").unlink()
    ids = np.stack(list(corpus.sampled(models.load(folder))))
    assert len(np.unique(ids[:, 0])) > corpus.SEQUENCES / 2
