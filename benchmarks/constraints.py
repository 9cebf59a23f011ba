"""Constrained decoding: whether answers fit their schemas, and what a constraint costs."""

import datetime
import statistics
import time
import types
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
from pydantic import BaseModel, Field

from benchmarks import checkpoints
from benchmarks.measure import Table
from bitfold import models
from bitfold.io.gguf.reading import read_gguf
from bitfold.models.checkpoint.exchange.gguf_vocabulary import read_vocabulary
from bitfold.models.generation.completions import Request
from bitfold.models.generation.constraints.grammars import Demands
from bitfold.models.generation.constraints.vocabularies import vocabulary
from bitfold.models.generation.engine import Engine
from bitfold.models.metadata.settings import Settings

SAMPLES, MAX_TOKENS, NEIGHBOURS = 20, 200, 3
ESSAY = "Write a long essay about rivers."
SAMPLED = {"temperature": 1, "seed": 0}


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=120)
    is_student: bool


class Review(BaseModel):
    sentiment: Literal["positive", "neutral", "negative"]
    confidence: float = Field(ge=0, le=1)
    reason: str = Field(max_length=120)


class Ingredient(BaseModel):
    name: str
    grams: int = Field(gt=0, lt=5000, multiple_of=5)


class Recipe(BaseModel):
    title: str
    ingredients: list[Ingredient] = Field(min_length=2, max_length=4)


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    place: str | None = None


class Contact(BaseModel):
    phone: str = Field(pattern=r"^\+\d{2} \d{3}-\d{4}$")
    handle: str = Field(pattern=r"^@[a-z_]{3,12}$")


class Topic(BaseModel):
    title: str = Field(max_length=40)
    subtopics: list["Topic"] = Field(max_length=2)


class Circle(BaseModel):
    kind: Literal["circle"]
    radius: float = Field(gt=0)


class Polygon(BaseModel):
    kind: Literal["polygon"]
    corners: list[tuple[int, int]] = Field(min_length=3, max_length=5)


class Drawing(BaseModel):
    shapes: list[Annotated[Circle | Polygon, Field(discriminator="kind")]] = Field(max_length=3)


class Scores(pydantic.RootModel[dict[str, int]]):
    pass


class Colours(pydantic.RootModel):
    root: list[Literal["red", "grün", "青", "🟣"]] = Field(min_length=3, max_length=8)


class Story(BaseModel):
    title: str
    text: str = Field(min_length=200)


TASKS = {
    Person: "Invent a person.",
    Review: "Rate this review: The soup was cold, but the waiter was kind.",
    Recipe: "Give a recipe for pancakes.",
    Event: "Invent a concert.",
    Contact: "Invent a phone number and a handle.",
    Topic: "Outline a book on birds.",
    Drawing: "Draw a house from circles and polygons.",
    Scores: "Give three players' scores, by name.",
    Colours: "List some colours.",
    Story: "Tell a short story.",
}


def compare(work: Path, rounds: int, vocabularies: Sequence[Path] = ()) -> None:
    """`vocabularies` are GGUF files, such as models/ggml-vocab-qwen2.gguf in llama.cpp's source."""
    lm = models.load(checkpoints.quantized(checkpoints.SMALL, "int4", work))
    answers = validate(lm)
    compare_speed(lm, rounds)
    tokenizers = {checkpoints.short_name(checkpoints.SMALL): lm.tokenizer}
    time_masks(tokenizers | {path.stem: _tokenizer(path) for path in vocabularies}, answers)


def validate(lm: models.LanguageModel) -> dict[type, list[str]]:
    """Returns the whole answers for each schema."""
    table = Table("Sampled answers", "Schema", "Valid", "Cut by the length", "Invalid")
    whole = {}
    for schema, task in TASKS.items():
        prompts = [f"{task} Answer in JSON."] * SAMPLES
        answers = models.generate_batch(
            lm, prompts, schema=schema, max_tokens=MAX_TOKENS, **SAMPLED
        )
        texts = whole[schema] = [answer.text for answer in answers if answer.ended_by == "stop"]
        valid = sum(_fits(schema, text) for text in texts)
        table.add([schema.__name__, valid, SAMPLES - len(texts), len(texts) - valid])
    return whole


def _fits(schema: type[BaseModel], text: str) -> bool:
    try:
        schema.model_validate_json(text, strict=True)
    except pydantic.ValidationError:
        return False
    return True


def compare_speed(lm: models.LanguageModel, rounds: int) -> None:
    """In a server's engine, each constrained request takes turns with a free one as long."""
    settings = Request(lm, []).settings
    plain, drafting = (Engine.serving(lm, 4, 1e9, drafts=on, **settings) for on in (False, True))
    cases = {
        "The request alone": (plain, 0),
        "The request alone, with speculative decoding": (drafting, 0),
        f"Each of {NEIGHBOURS} free neighbours": (plain, NEIGHBOURS),
    }
    table = Table("Decoding, tokens a second", "", "Free", "Constrained", "Ratio")
    for name, (engine, neighbours) in cases.items():
        times = []
        for schema, task in TASKS.items():
            prompt, pairs = f"{task} Answer in JSON.", []
            for _ in range(rounds + 1):
                bound, tokens = _decode(lm, engine, neighbours, prompt, 64, schema)
                pairs.append((_decode(lm, engine, neighbours, ESSAY, tokens)[0], bound))
            times.append(np.median(pairs[1:], axis=0))
        free, bound = np.mean(times, axis=0)
        table.add([name, f"{1 / free:.0f}", f"{1 / bound:.0f}", f"{free / bound:.2f}"])


def _decode(
    lm: models.LanguageModel,
    engine: Engine,
    neighbours: int,
    prompt: str,
    max_tokens: int,
    schema: type | None = None,
) -> tuple[float, int]:
    """Returns the seconds for a token after prefill, and the request's tokens with its stop token.

    If there are neighbours, their tokens are timed for as long as the request runs.
    """
    # A free request must not end early: the mean of the neighbours' tokens would then lag.
    endless = SAMPLED | {"logit_bias": dict.fromkeys(lm.tokenizer.named_ids("eos_token"), -100)}
    options = SAMPLED | {"schema": schema} if schema else endless
    [job] = Request(lm, [prompt], max_tokens=max_tokens, **options).jobs
    others = Request(lm, [ESSAY] * neighbours, **endless).jobs
    steps = engine.run([*others, job])

    def count(jobs: list) -> float:
        return statistics.mean(len(each.ids) + (each.ended_by == "stop") for each in jobs)

    while not all(each.ids for each in [job, *others]):
        next(steps)
    start, before = time.perf_counter(), count(others or [job])
    while not job.is_over:
        next(steps)
    seconds = (time.perf_counter() - start) / (count(others or [job]) - before)
    for each in others:
        each.cancel()
    return seconds, int(count([job]))


def _tokenizer(path: Path) -> models.Tokenizer:
    metadata, _ = read_gguf(np.fromfile(path, np.uint8))
    return models.Tokenizer(
        read_vocabulary(Settings(metadata, path.name))[0] | {"config.json": b"{}"}
    )


def time_masks(tokenizers: dict[str, models.Tokenizer], answers: dict[type, list[str]]) -> None:
    """Replays answers, and text that may yet turn into a strict tool's call, without a model."""
    columns = (
        "Tokens",
        "Preparing, s",
        "A schema, ms",
        "A mask in JSON, µs",
        "Slowest 1%",
        "In text",
    )
    table = Table("Masks", "Vocabulary", *columns)
    tools = [{"name": "f", "parameters": Person, "strict": True}]
    for name, tokenizer in tokenizers.items():
        config = types.SimpleNamespace(vocabulary=tokenizer.size)
        stops = tokenizer.named_ids("eos_token")
        lm = types.SimpleNamespace(tokenizer=tokenizer, config=config)
        vocabulary.cache_clear()
        start = time.perf_counter()
        vocabulary(tokenizer, tokenizer.size, frozenset(stops))
        preparing = time.perf_counter() - start
        replays = [
            _replay(lm, stops, text, schema=schema)
            for schema, texts in answers.items()
            for text in texts[:3]
        ]
        compiling = statistics.mean(first for first, *_ in replays)
        masks = 1e6 * np.concatenate([rest for _, *rest in replays])
        in_text = 1e6 * np.mean(
            _replay(lm, stops, " ".join([*TASKS.values()] * 3), tools=tools)[1:]
        )
        cells = [f"{each:.0f}" for each in (masks.mean(), np.percentile(masks, 99), in_text)]
        table.add([name, tokenizer.size, f"{preparing:.1f}", f"{1e3 * compiling:.1f}", *cells])


def _replay(
    lm: types.SimpleNamespace, stops: list[int], text: str, **options: object
) -> list[float]:
    """Returns the seconds to compile the grammar, and then those of each token's mask."""
    start, rest = time.perf_counter(), text.encode()
    [constraint] = Demands.of(options).constraints(lm, stops, [([0], True)])
    seconds = [time.perf_counter() - start]
    tokens = vocabulary(lm.tokenizer, lm.config.vocabulary, frozenset(stops))
    while rest:
        token = (constraint.forced or tokens.tokenize_bytes(rest[:64]))[0]
        rest, start = rest[len(tokens.decode_bytes([token])) :], time.perf_counter()
        constraint.add(token)
        seconds.append(time.perf_counter() - start)
    assert not constraint.failure, constraint.failure
    return seconds
