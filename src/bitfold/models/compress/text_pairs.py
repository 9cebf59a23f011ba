"""What an encoder-decoder of text is calibrated on: sources, and the answers that it samples."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bitfold.models.compress import corpus
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.models.inputs.samples import invent_texts
from bitfold.models.inputs.tokenizer import start_ids
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings
from bitfold.ops.sampling import Bans, Sampling

_PAIRS, _AT_ONCE, _TOKENS = 64, 4, 128
_SLOTS = 16
_REQUESTS = "Write a news article:", "Write a story:", "Explain:", "Write a review:"


def batches(
    model: EncoderDecoder, path: Path | None
) -> Iterator[tuple[tuple[np.ndarray, np.ndarray], np.ndarray]]:
    """Yields a call's arguments and the mask of its ids. Without a file, it writes sources too."""
    tokenizer, length = model.tokenizer, min(_TOKENS, model.config.context)
    if path is None:
        seeds = [
            f"{_REQUESTS[i % len(_REQUESTS)]} {text}"
            for i, text in enumerate(invent_texts(tokenizer, _PAIRS))
        ]
        texts = _answers(model, [tokenizer.encode(text)[:length] for text in seeds], length)
        texts = texts[:, len(model.opening) :]
    else:
        texts = corpus.from_file(model, path, _PAIRS)[:, len(start_ids(tokenizer)) :]
    ending, tasks = tokenizer.named_ids("eos_token")[:1], _task_prefixes(model)
    length, sources = min(length, texts.shape[1]), []
    for index, ids in enumerate(np.resize(texts, (_PAIRS, texts.shape[1]))):
        task = tokenizer.encode(tasks[index % len(tasks)], special=False)
        sources.append([*start_ids(tokenizer), *task, *ids][: length - len(ending)] + ending)
    answers = _answers(model, sources, length)
    for start in range(0, _PAIRS, _AT_ONCE):
        ids = answers[start : start + _AT_ONCE]
        yield (ids, np.array(sources[start : start + _AT_ONCE], np.int32)), np.ones(ids.shape, bool)


def _task_prefixes(model: EncoderDecoder) -> list[str]:
    """Returns the words by which config.json says to ask for each task, and none."""
    tasks = Settings.parse(model.side_files, files.CONFIG).get("task_specific_params", dict, {})
    prefixes = (task.get("prefix") for task in tasks.values() if isinstance(task, dict))
    return ["", *(prefix.strip() for prefix in prefixes if isinstance(prefix, str))]


def _answers(model: EncoderDecoder, sources: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """Returns `length` tokens of the decoder for each source. It is not allowed to stop."""
    new, sampling = length - len(model.opening), Sampling.of(0.9)
    jobs = [
        Job(model.opening, new, sampling, seed=seed, source=model.check_ids(ids, "The text"))
        for seed, ids in enumerate(sources)
    ]
    bans = Bans.of(tuple(model.tokenizer.named_ids("eos_token")))
    for _ in Engine.for_jobs(model, jobs, _SLOTS, bans=bans).run(jobs):
        pass
    return np.array([job.tokens(0, length) for job in jobs], np.int32)
