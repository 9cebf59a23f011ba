"""Start-up, memory, and behaviour on a busy or an idle machine. Linux only."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.measure import Table, race, timed
from bitfold import models
from bitfold.models.generation import programs
from bitfold.models.generation.engine import Engine

# Runs a command and prints its peak memory. It is a process of its own, because a child's peak
# starts from the size of its parent.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def recipes(name: str, work: Path) -> None:
    """Runs `bitfold quantize` once for each recipe."""
    table = Table(
        f"Quantizing {checkpoints.short_name(name)}", "Recipe", "Seconds", "Peak memory, GB"
    )
    for options in ("--to int4", "--to int4 --method gptq", ""):
        with tempfile.TemporaryDirectory() as out:
            command = ["quantize", checkpoints.source(name, work), "--out", out, *options.split()]
            start = time.perf_counter()
            peak = peak_bytes([sys.executable, "-m", "bitfold.cli", *command])
            seconds = time.perf_counter() - start
        table.add(
            [f"`{options}`" if options else "The default", f"{seconds:.0f}", f"{peak / 1e9:.1f}"]
        )


def measure(names: list[str], work: Path, rounds: int) -> None:
    table = Table(
        "Resources, int4",
        *(
            "Model",
            "First token, in imports of JAX",
            "Peak MB beyond the weights: first run, second",
        ),
        *("Scratch of a decoding step, MB", "Speed kept beside a busy process", "Idle CPU"),
    )
    for name in names:
        folder = checkpoints.quantized(name, "int4", work)
        command = [sys.executable, "-m", "bitfold.cli", "generate", str(folder), "Why is ice cold?"]
        imports = timed(lambda: subprocess.run([sys.executable, "-c", "import jax"], check=True))
        starts = race({"ours": functools.partial(_first_output, command), "jax": imports}, rounds)
        with tempfile.TemporaryDirectory() as cache:
            peaks = [peak_bytes(command, XDG_CACHE_HOME=cache) for _ in range(2)]

        lm = models.load(folder)
        decode = functools.partial(models.time_decode, lm, 128)
        speeds = race(
            {"alone": decode, "busy": functools.partial(_beside_a_busy_process, lm)}, rounds
        )
        table.add(
            [
                checkpoints.short_name(name),
                f"{starts['ours'] / starts['jax']:.1f}",
                ", ".join(f"{(peak - lm.weight_bytes) / 1e6:.0f}" for peak in peaks),
                f"{_scratch_bytes(lm) / 1e6:.2f}",
                f"{speeds['alone'] / speeds['busy']:.0%}",
                f"{_idle_cpu():.1%}",
            ]
        )


def peak_bytes(command: list[str], **variables: str) -> int:
    measured = [sys.executable, "-c", _PEAK, *command]
    return int(subprocess.check_output(measured, env=os.environ | variables))


def _first_output(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen([*command, "--max-tokens", "8"], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def _beside_a_busy_process(lm: models.LanguageModel) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, {max(os.sched_getaffinity(0))})
            time.sleep(0.2)
            return models.time_decode(lm, 128)
        finally:
            busy.kill()


def _scratch_bytes(lm: models.LanguageModel) -> int:
    lowered = programs.step.lower(lm.config, lm.params, *Engine(lm, 1, 2048).idle_arguments(1))
    return lowered.compile().memory_analysis().temp_size_in_bytes


def _idle_cpu() -> float:
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    return time.process_time() - before
