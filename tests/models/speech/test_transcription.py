"""Long recordings and the guards, with scripts in place of the model's tokens."""

import itertools

import numpy as np
import pytest

from bitfold import models
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Logprobs
from bitfold.models.speech import subtitles, windows
from bitfold.models.speech.transcription import SLOTS

from ..speech_checkpoints import DE, EN, END, NO_SPEECH, PREVIOUS, RATE, TRANSCRIBE, ZERO, speech


@pytest.fixture
def script(whisper, monkeypatch):
    """Gives each job the next reply: texts, and timestamps in ticks. Returns a list of the jobs.

    The first jobs have the languages in `doubts`, and are sure of nothing.
    """

    def start(*replies, language=EN, doubts=()):
        jobs, left = [], itertools.chain(replies, itertools.repeat(replies[-1]))

        def run(engine, work, shape):
            assert len(engine.scheduler.running) + len(engine.scheduler.waiting) <= SLOTS
            for sequence in work:
                jobs.append(sequence.job)
                parts, ids = next(left), [language, TRANSCRIBE]
                for part in parts[parts[0] is None :]:
                    ids += (
                        whisper.tokenizer.encode(part) if isinstance(part, str) else [ZERO + part]
                    )
                logprob, likeliest = (-2, NO_SPEECH) if parts[0] is None else (-0.1, language)
                if len(jobs) <= len(doubts):
                    logprob, ids[0] = -2, doubts[len(jobs) - 1]
                for id in [*ids, END]:
                    engine._accept(sequence, id, Logprobs(id, logprob, [(likeliest, -0.1)]))

        monkeypatch.setattr(Engine, "_run", run)
        return jobs

    return start


def timed(result):
    return [(round(s.start, 2), round(s.end, 2), s.text) for s in result.segments]


def test_segments_have_their_times(whisper, script):
    script([2, " the cat", 10, 12, " sat", 50], language=DE)
    result = models.transcribe(whisper, speech(0.8))
    assert timed(result) == [(0.04, 0.2, "the cat"), (0.24, 0.8, "sat")]
    assert (result.text, result.language, result.duration) == ("the cat sat", "de", 0.8)


def test_an_unfinished_segment_is_heard_again(whisper, script):
    jobs = script([0, " the cat", 20, 20, " sa"], [0, " sat", 10])
    assert timed(models.transcribe(whisper, speech(1))) == [(0, 0.4, "the cat"), (0.4, 0.6, "sat")]
    assert len(jobs) == 2


def test_a_loop_is_tried_again_warmer_and_the_best_try_is_kept(whisper, script):
    jobs = script([0, " the" * 30, 40], [0, " a dog", 40])
    assert models.transcribe(whisper, speech(1)).text == "a dog"
    assert [job.sampling.temperature for job in jobs] == pytest.approx([0, 0.2])

    jobs = script([0, " the" * 30, 40], [0, " the" * 20, 40], [0, " the" * 25, 40])
    assert models.transcribe(whisper, speech(1)).text.count("the") == 20 and len(jobs) == 6


def test_silence_gives_no_words_and_no_language(whisper, script):
    jobs = script([None, 0, " the", 40], language=DE)
    nothing = models.Transcription("", None, [], 2.5)
    assert models.transcribe(whisper, np.zeros(40_000)) == nothing and not jobs
    assert models.transcribe(whisper, speech(2.5)) == nothing and len(jobs) == 3


def test_doubted_words_in_a_steady_noise_are_dropped(whisper, script):
    script([0, " the", 40], doubts=[DE] * 3)
    hiss = np.random.default_rng(0).normal(0, 0.01, RATE)
    texts = [models.transcribe(whisper, x).text for x in (speech(1), hiss, hiss[: RATE // 3])]
    assert texts == ["the", "", "the"]


@pytest.mark.parametrize(("doubts", "seconds", "found"), [(3, 5, "en"), (4, 5, "de"), (1, 1, "de")])
def test_a_doubtful_start_does_not_decide_the_language(whisper, script, doubts, seconds, found):
    script([0, " the", 30], doubts=[DE] * doubts)
    assert models.transcribe(whisper, speech(seconds)).language == found


def test_a_long_recording_is_batched_in_order_and_in_one_language(whisper, script):
    jobs, seen, x = script([0, " the", 30], language=DE), [], speech(20)
    result = models.transcribe(whisper, x, prompt="a cat", progress=lambda *done: seen.append(done))
    starts = [start / RATE for start, _ in windows.cut(x, RATE)]
    assert [s.start for s in result.segments] == starts and len(jobs) == len(starts) > 2 * SLOTS
    assert seen == sorted(seen) and seen[-1] == (len(x), len(x)) and len(seen) < 8
    assert jobs[0].prompt[0] == PREVIOUS and whisper.tokenizer.decode(jobs[0].prompt) == " a cat"


def test_windows_are_cut_in_pauses_and_cover_all():
    x = np.random.default_rng(0).normal(size=80 * RATE).astype(np.float32)
    x[25 * RATE : 26 * RATE] = x[53 * RATE : 54 * RATE] = 0
    (start, first), (also_first, second), last = windows.cut(x, 30 * RATE)
    assert (start, also_first, last) == (0, first, (second, len(x)))
    assert 25 < first / RATE < 26 and 53 < second / RATE < 54


def test_subtitles_keep_a_segments_text_as_text():
    segments = [models.Segment(0, 1.5, "A"), models.Segment(3661.007, 3662, "<b>&\n\n1 --> 2")]
    result = models.Transcription("", "en", segments, 4000)
    assert subtitles.as_vtt(result) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nA\n\n"
        "01:01:01.007 --> 01:01:02.000\n&lt;b&gt;&amp; 1 --&gt; 2\n\n"
    )
    first, second, _ = subtitles.as_srt(result).split("\n\n")
    assert first == "1\n00:00:00,000 --> 00:00:01,500\nA"
    assert second.count("-->") == 1 and "<" not in second
