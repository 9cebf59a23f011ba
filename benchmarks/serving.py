"""`bitfold serve` over loopback: prefix caching, batching, speculation, and a soak test."""

import concurrent.futures
import contextlib
import http.client
import itertools
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.measure import Table, race
from bitfold import models
from bitfold.ops.backends.cpu import threads

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CLIENTS, NEW_TOKENS, SEEN = 4, 128, 1000
ESSAYS = [f"Write a long essay about {each}." for each in ("rivers", "music", "bread", "Rome")]
MANY_ESSAYS = [
    f"{essay} {wish}."
    for essay in ESSAYS
    for wish in ("Be plain", "Be vivid", "Give dates", "Argue")
]
PASSAGE = (
    "The ferry left the harbour shortly after dawn, carrying twelve passengers and a crate of "
    "oranges. By noon the wind had turned, and the captain decided to shelter behind the island. "
    "Nobody complained, because the cook had made soup and the youngest sailor knew a great many "
    "songs. When evening came they saw the lights of the town across the water, and the captain "
    "promised that they would all be home before the bakery opened."
)
TASKS = {
    "Copying": [f"Repeat this text exactly:\n\n{PASSAGE}"],
    "Editing": [f'Repeat this text, but replace "captain" with "pilot":\n\n{PASSAGE}'],
    "Free writing": ESSAYS[:2],
}


class Served:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._pid = process.pid
        [self._address] = re.findall(r"http://([\d.:]+)", process.stderr.readline())

    def send(self, path: str, **body: object) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self._address)
        connection.request(
            "POST", f"/v1/{path}", json.dumps({"model": "m", "temperature": 0} | body)
        )
        return connection

    def ask(self, path: str, **body: object) -> dict:
        with contextlib.closing(self.send(path, **body)) as connection:
            return json.load(connection.getresponse())

    def chat(self, prompt: str) -> tuple[str, int]:
        """Returns the text of a streamed answer, and its number of tokens."""
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": NEW_TOKENS}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with contextlib.closing(self.send("chat/completions", **body)) as connection:
            lines = connection.getresponse().read().split(b"\n\n")[:-2]
        events = (line.removeprefix(b"data: ") for line in lines if not line.startswith(b":"))
        *pieces, last = map(json.loads, events)
        text = "".join(each["choices"][0]["delta"].get("content", "") for each in pieces)
        return text, last["usage"]["completion_tokens"]

    def token_time(self, prompts: list[str], clients: int = 1) -> float:
        """Returns the seconds for each new token, prefill included."""
        start = time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(clients) as pool:
            tokens = sum(count for _, count in pool.map(self.chat, prompts))
        return (time.perf_counter() - start) / tokens

    def first_token_time(self, ids: list[int], **body: object) -> float:
        start = time.perf_counter()
        connection = self.send("completions", prompt=ids, max_tokens=2, stream=True, **body)
        with contextlib.closing(connection):
            (response := connection.getresponse()).readline()
            seconds = time.perf_counter() - start
            response.read()
        return seconds

    def resident_bytes(self) -> int:
        return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self._pid)]))


@contextlib.contextmanager
def served(folder: Path, programs: Path, *flags: str) -> Iterator[Served]:
    command = [sys.executable, "-m", "bitfold.cli", "serve", folder, "--port", "0", "--name", "m"]
    settings = os.environ | {"XDG_CACHE_HOME": str(programs)}
    with subprocess.Popen([*command, *flags], env=settings, stderr=subprocess.PIPE, text=True) as p:
        try:
            yield Served(p)
        finally:
            p.terminate()


class LlamaCppBatch:
    """Decodes several sequences as `llama-batched-bench` does: no prompts, sampling or server."""

    def __init__(self, gguf: Path, flash_attention: bool) -> None:
        import llama_cpp

        self._owner = llama_cpp.Llama(str(gguf), n_ctx=32, verbose=False)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = 256 * CLIENTS, CLIENTS
        settings.n_threads = settings.n_threads_batch = threads()
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._owner.model, settings)
        self._batch = llama_cpp.llama_batch_init(CLIENTS, 0, 1)

    def token_time(self) -> float:
        import llama_cpp

        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch, start = self._batch, time.perf_counter()
        batch.n_tokens = CLIENTS
        for step in range(NEW_TOKENS):
            for row in range(CLIENTS):
                batch.token[row], batch.pos[row], batch.logits[row] = 99 + step + row, step, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
            if llama_cpp.llama_decode(self._context, batch) != 0:
                raise RuntimeError("llama_decode failed.")
        return (time.perf_counter() - start) / (CLIENTS * NEW_TOKENS)


def compare(work: Path, rounds: int) -> None:
    folder, programs = checkpoints.quantized(MODEL, "int4", work), work / "serving"
    with served(folder, programs, "--no-drafts") as plain:
        compare_prefixes(plain, rounds)
        compare_batches(plain, folder, rounds)
        with served(folder, programs) as drafting:
            compare_drafts(plain, drafting, rounds)
    mix(folder, work / "serving-mix")


def compare_prefixes(server: Served, rounds: int) -> None:
    rng, scopes = random.Random(0), map(str, itertools.count())
    seen = rng.choices(range(100, 9999), k=SEEN)

    def ask(is_new: bool) -> float:
        ids = seen + rng.choices(range(100, 9999), k=20)
        return server.first_token_time(ids, prompt_cache_key=next(scopes) if is_new else "kept")

    ask(False)  # The round that warms up then reuses it.
    new, kept = race({"new": partial(ask, True), "kept": partial(ask, False)}, rounds).values()
    table = Table(f"The first token after {SEEN} + 20, in ms", "All new", "Cached prefix", "Ratio")
    table.add([f"{1e3 * new:.0f}", f"{1e3 * kept:.0f}", f"{new / kept:.1f}"])


def compare_batches(server: Served, folder: Path, rounds: int) -> None:
    lm, gguf = models.load(folder), checkpoints.exported(folder)
    timers = {
        "`bench`": lambda: models.time_decode(lm, NEW_TOKENS) / NEW_TOKENS,
        "One client": partial(server.token_time, ESSAYS[:1]),
        f"{CLIENTS} clients": partial(server.token_time, ESSAYS, CLIENTS),
        "16 clients": partial(server.token_time, MANY_ESSAYS, 16),
        f"llama.cpp, {CLIENTS} sequences": LlamaCppBatch(gguf, False).token_time,
        "The same, with flash attention": LlamaCppBatch(gguf, True).token_time,
    }
    table = Table("Serving", "", "Tokens a second")
    for name, seconds in race(timers, rounds).items():
        table.add([name, f"{1 / seconds:.0f}"])


def compare_drafts(plain: Served, drafting: Served, rounds: int) -> None:
    table = Table(
        "Speculative decoding, tokens a second", "Task", "Without", "With", "Ratio", "Same text"
    )
    for task, prompts in TASKS.items():
        servers = {"without": plain, "with": drafting}
        timers = {name: partial(each.token_time, prompts) for name, each in servers.items()}
        is_same = all(plain.chat(each) == drafting.chat(each) for each in prompts)
        slow, fast = race(timers, rounds).values()
        table.add([task, f"{1 / slow:.0f}", f"{1 / fast:.0f}", f"{slow / fast:.2f}", is_same])


def mix(folder: Path, programs: Path, requests: int = 2000) -> None:
    """Of each four requests, one is cancelled, one bad, one sampled and one greedy."""
    openings = [PASSAGE[start : start + 170] for start in range(0, 240, 30)]
    prompts = [f"{opening}\n{essay}" for opening in openings for essay in ESSAYS]
    answers: dict[str, set[str]] = {prompt: set() for prompt in prompts}

    def request(seed: int) -> None:
        prompt = random.Random(seed).choice(prompts)
        if seed % 4 == 0:
            connection = server.send("completions", prompt=prompt, max_tokens=99, stream=True)
            time.sleep(seed % 7 / 50)
            connection.close()
        elif seed % 4 == 1:
            assert "error" in server.ask("completions", prompt=prompt, top_p=7)
        elif seed % 4 == 2:
            server.ask("completions", prompt=f"{seed} {prompt}", max_tokens=2, temperature=1)
        else:
            answer = server.ask("completions", prompt=prompt, max_tokens=6)
            answers[prompt].add(answer["choices"][0]["text"])

    table = Table("Mixed requests", "Requests", "Resident MB", "Programs", "Answers that varied")
    with served(folder, programs) as server, concurrent.futures.ThreadPoolExecutor(6) as pool:
        for done in range(requests // 4, requests + 1, requests // 4):
            list(pool.map(request, range(done - requests // 4, done)))
            varied = sum(len(texts) > 1 for texts in answers.values())
            count = len(list(programs.rglob("*-cache")))
            table.add([done, f"{server.resident_bytes() / 1e6:.0f}", count, varied])
