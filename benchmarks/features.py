"""Each feature as its users call it, on a small and a large input, beside a peer or float JAX.

Other parts time the rest: `step` a student, `export` exports, and `recipes` quantizing.
"""

import functools
import itertools
import operator
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import bitfold
from benchmarks import checkpoints, encoders, recurrent, serving
from benchmarks.measure import Table, race, warm
from bitfold import models, qat

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_CLASSIFIERS = "microsoft/resnet-50", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_FLOAT = "float32 JAX, jitted"
_ENCODE = """
import sys, sentence_transformers
model = sentence_transformers.SentenceTransformer(sys.argv[1])
print(model.encode(open(sys.argv[2]).read().splitlines()).tolist())
"""
_call = jax.jit(operator.call)


class Case(NamedTuple):
    feature: str
    input: str
    ours: Callable[[], object]
    peer: str
    theirs: Callable[[], object]


def compare(data: Path, work: Path, rounds: int) -> None:
    others = (cases(data, work) for cases in (embedding, reranking, classifying, language))
    show(itertools.chain(calls(), decoding(), *others), rounds)


def show(cases: Iterable[Case], rounds: int) -> None:
    columns = "Feature", "Input", "bitfold", "Against", "Its time", "Speed-up"
    table = Table("Features as users call them, milliseconds", *columns)
    for case in cases:
        ours, theirs = race({"a": warm(case.ours), "b": warm(case.theirs)}, rounds).values()
        times = f"{1e3 * ours:.4g}", case.peer, f"{1e3 * theirs:.4g}", f"{theirs / ours:.2f}"
        table.add([case.feature, case.input, *times])


def calls() -> Iterator[Case]:
    rngs = nnx.Rngs(0)
    layers = [f for _ in range(3) for f in (nnx.Linear(256, 256, rngs=rngs), jax.nn.relu)]
    yield _own("An NNX MLP of width 256", "1 row", nnx.Sequential(*layers), jnp.ones((1, 256)))
    yield _own("An NNX MLP of width 256", "16 rows", nnx.Sequential(*layers), jnp.ones((16, 256)))
    mlp, x = eqx.nn.MLP(256, 256, 256, 2, key=jax.random.key(0)), jnp.ones(256)
    case = _own("An Equinox MLP of width 256", "1 row", mlp, x)
    yield case._replace(theirs=functools.partial(eqx.filter_jit(mlp), x))
    yield Case("`bitfold --help`", "", _command("--help"), "`import jax`", _python("import jax"))


def decoding() -> Iterator[Case]:
    for name, make in {"A Mamba": recurrent.mamba, "An LSTM": recurrent.lstm}.items():
        for width, batch in ((256, 1), (768, 1), (768, 8)):
            ids = jnp.ones((32, batch), jnp.int32)
            yield _own(f"{name} of width {width}", f"{batch} x 32 tokens", make(width, 4), ids)
    for width, tokens in ((256, 32), (768, 256)):
        model, ids = recurrent.mamba(width, 4, tokens), jnp.ones((tokens, 1), jnp.int32)
        yield _own(f"A Mamba of width {width}", f"A prompt of {tokens} tokens", model, ids)


def embedding(data: Path, work: Path) -> Iterator[Case]:
    import sentence_transformers

    folder = checkpoints.quantized(_EMBEDDER, checkpoints.DEFAULT, work)
    model, peer = models.load(folder), sentence_transformers.SentenceTransformer(_EMBEDDER)
    (sentences,) = encoders.columns(data / "stsb-dev.tsv", "sentence1")
    inputs = {"1 sentence": sentences[:1], "300 sentences": sentences[::5]}
    with serving.served(folder, work / "programs") as server:
        for label, texts in (inputs | {"64 paragraphs": _paragraphs(data, 64)}).items():
            theirs = "sentence-transformers", functools.partial(peer.encode, list(texts))
            yield Case("`embed`", label, functools.partial(models.embed, model, texts), *theirs)
            body = {"input": texts, "encoding_format": "base64", "temperature": None}
            ask = functools.partial(server.ask, "embeddings", **body)
            assert len(ask()["data"]) == len(texts)
            yield Case("`/v1/embeddings`", label, ask, *theirs)
    for count in (1, len(sentences)):
        (path := work / f"{count}-sentences.txt").write_text("\n".join(sentences[:count]))
        ours, theirs = _command("embed", folder, "--text", path), _python(_ENCODE, _EMBEDDER, path)
        yield Case("`bitfold embed`", _count(count, "line"), ours, "sentence-transformers", theirs)


def reranking(data: Path, work: Path) -> Iterator[Case]:
    import sentence_transformers

    folder = checkpoints.quantized(_RERANKER, checkpoints.DEFAULT, work)
    model, peer = models.load(folder), sentence_transformers.CrossEncoder(_RERANKER)
    query = "Which actor had a role in a television series?"
    with serving.served(folder, work / "programs") as server:
        for documents in (_paragraphs(data, count) for count in (5, 200)):
            label = _count(len(documents), "paragraph")
            pairs = [(query, each) for each in documents]
            theirs = "sentence-transformers", functools.partial(peer.predict, pairs)
            ours = functools.partial(models.rerank, model, query, documents)
            yield Case("`rerank`", label, ours, *theirs)
            body = {"query": query, "documents": documents, "temperature": None}
            ask = functools.partial(server.ask, "rerank", **body)
            assert len(ask()["results"]) == len(documents)
            yield Case("`/v1/rerank`", label, ask, *theirs)


def classifying(data: Path, work: Path) -> Iterator[Case]:
    import transformers

    images = [str(path) for path in encoders.imagenet(data).inputs]
    (sentences,) = encoders.columns(data / "sst2-dev.tsv", "sentence")
    kinds = ("image", images[:16], checkpoints.DEFAULT), ("text", list(sentences[:64]), "int8")
    for name, (kind, inputs, recipe) in zip(_CLASSIFIERS, kinds, strict=True):
        model = models.load(checkpoints.quantized(name, recipe, work))
        peer = transformers.pipeline(f"{kind}-classification", name, batch_size=16)
        for some in (inputs[:1], inputs):
            ours = functools.partial(models.classify, model, some)
            label = _count(len(some), kind)
            yield Case("`classify`", label, ours, "transformers", functools.partial(peer, some))


def language(data: Path, work: Path) -> Iterator[Case]:
    original = models.load(checkpoints.SMALL)
    lm = models.load(checkpoints.quantized(checkpoints.SMALL, "int4", work))
    text = (data / "wikitext2-test.txt").read_text()
    for context in (64, 512):
        score = functools.partial(models.evaluate, text=text, chunks=1, context=context)
        ours, theirs = (functools.partial(score, each) for each in (lm, original))
        yield Case("`evaluate`", f"{context} tokens", ours, _FLOAT, theirs)
    factors = qat.lora_factors(jax.random.key(0), lm, rank=8)
    for tokens in (32, 256):
        ids = jnp.arange(tokens + 1)[None]
        ours = functools.partial(_lora_gradients, factors, lm, ids)
        theirs = functools.partial(_full_gradients, original, ids)
        yield Case("LoRA's gradients", f"{tokens} tokens", ours, "All weights' in float32", theirs)


def _own(feature: str, label: str, model: Any, x: jax.Array) -> Case:
    qmodel = bitfold.quantize(model, "int4", jax.ShapeDtypeStruct(x.shape, x.dtype))
    return Case(feature, label, lambda: qmodel(x), _FLOAT, lambda: _call(model, x))


def _paragraphs(data: Path, count: int) -> list[str]:
    lines = (data / "wikitext2-test.txt").read_text().splitlines()
    return [line for line in lines if 100 < len(line) < 900][:count]


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}"


def _loss(lm: Any, ids: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(lm(ids[:, :-1]), ids[:, 1:]).mean()


_full_gradients = jax.jit(jax.grad(_loss))
_lora_gradients = jax.jit(jax.grad(lambda factors, lm, ids: _loss(qat.with_lora(lm, factors), ids)))


def _python(program: str, *args: object) -> Callable[[], object]:
    command = [sys.executable, "-c", program, *map(str, args)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


_command = functools.partial(_python, "import bitfold.cli.__main__")
