"""An encoder-decoder of text answers completions."""

import openai
import pytest

from bitfold import models

from ..models.checkpoints import TEXT
from .servers import running


def test_each_prompt_gets_its_own_answer_whole_and_streamed(t5_folder):
    model, prompts = models.load(t5_folder), [TEXT[:9], TEXT[:150], TEXT[1:151]]
    expected = [each.text for each in models.generate_batch(model, prompts, max_tokens=12)]
    with running(model) as served:
        create = served.client.completions.create
        options = {"model": "tiny", "max_tokens": 12, "temperature": 0}
        whole = create(prompt=prompts, **options)
        assert [choice.text for choice in whole.choices] == expected and len(set(expected)) > 1
        assert whole.usage.prompt_tokens == sum(len(model.tokenizer.encode(p)) for p in prompts)
        pieces = create(prompt=prompts[1], stream=True, **options)
        assert "".join(piece.choices[0].text for piece in pieces) == expected[1]
        with pytest.raises(openai.BadRequestError, match="Leave out echo"):
            create(prompt="a", echo=True, **options)
        with pytest.raises(openai.BadRequestError, match="reads at most 2048"):
            create(prompt=[5] * 3000, **options)
