"""What the command does as a process: signals, terminals, caches, and failures of its own."""

import io
import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.cli import compilation_cache
from bitfold.errors import InputError
from bitfold.models.inputs.tokenizer import TextDecoder

from ..hub import serving
from .test_commands import shell, truncate  # noqa: F401

COMMAND = sys.executable, "-c", "import bitfold.cli.__main__"
# ruff: noqa: F811


def run(*args, **settings):
    command = [*COMMAND, *map(str, args)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_the_demo_needs_no_listing_and_then_no_hub(gpt2_folder, tmp_path):
    with serving(gpt2_folder) as hub:
        caches = {name: str(tmp_path) for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")}
        settings = caches | {"HF_ENDPOINT": hub.url}
        assert "x smaller" in run("demo", "--quick", **settings).stdout
        hub.requests.clear()
        again = run("demo", "--quick", **settings, HF_HUB_OFFLINE="1")
        assert "x smaller" in again.stdout and "warning" not in again.stderr and not hub.requests


def test_control_codes_are_spelled_out_on_a_terminal_alone(shell, int4_folder, monkeypatch):
    monkeypatch.setattr(TextDecoder, "add", lambda _, id: "\x1b[2J\x9b\té")
    args = "generate", int4_folder, "cat", "--max-tokens", 1
    assert shell.text(*args) == "\x1b[2J\x9b\té\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert shell.text(*args) == "\\x1b[2J\\x9b\té\n"


def test_a_dash_reads_the_prompt_and_two_allow_any(shell, int4_folder, monkeypatch):
    args = "generate", int4_folder, "--max-tokens", 8
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("- café\r\n".encode("utf-8-sig")))
    )
    assert shell.text(*args, "-") == shell.text(*args, "--", "- café") != shell.text(*args, "cat")
    assert "Put -- before" in shell.error(*args, "- café")


@pytest.mark.parametrize(
    "fault", [lambda model: len(3), lambda model: int("x"), lambda model: {}["x"], models.Speed]
)
def test_a_bug_is_owned_and_its_traceback_is_shown_on_request(shell, fault, monkeypatch):
    monkeypatch.setattr(models, "load", fault)
    assert "bug in bitfold" in (line := shell.error("bench", "m")) and "BITFOLD_TRACEBACK" in line
    monkeypatch.setenv("BITFOLD_TRACEBACK", "1")
    assert "Traceback (most recent call last)" in shell.run("bench", "m")[2]


def test_running_out_of_memory_gets_one_line(shell, monkeypatch):
    huge = jax.jit(lambda x: jax.numpy.broadcast_to(x, (2**25, 2**25)))
    monkeypatch.setattr(models, "load", lambda _: huge(1.0).block_until_ready())
    assert "Out of memory" in shell.error("bench", "m")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("wrapper", [None, RuntimeError])
def test_a_signal_while_writing_leaves_nothing(
    shell, llama_folder, tmp_path, monkeypatch, number, wrapper
):
    def interrupted(*_):
        try:
            signal.raise_signal(number)
        except SystemExit as end:
            signal.raise_signal(number)  # A second one does not cut the clean-up short.
            raise (wrapper or end) from None

    monkeypatch.setattr(models.checkpoint.folders, "write_tensors", interrupted)
    previous = signal.signal(number, signal.SIG_DFL)  # Under nohup, it is ignored.
    with pytest.raises(SystemExit, match=str(128 + number)):
        shell.run("quantize", llama_folder, "--to", "int4", "--out", tmp_path / "out")
    signal.signal(number, previous)
    assert not any(tmp_path.iterdir())


# Reports when the command starts to import JAX, and never lets it put its result in place. So a
# signal comes neither before the command nor after it, however fast the machine is.
ENDLESS = """
import os, sys, time

def watch(event, args):
    if event == "import" and args[0] == "jax":
        os.write(1, b"started\\n")
    while event == "os.rename" and os.path.basename(args[1]) == "out":
        time.sleep(0.1)

sys.addaudithook(watch)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_at_any_moment_ends_the_process_cleanly(llama_folder, tmp_path, number):
    command = (
        *COMMAND[:2],
        ENDLESS + COMMAND[2],
        "quantize",
        llama_folder,
        "--out",
        tmp_path / "out",
    )
    for delay in (0, 0.4, 0.8, 1.2, 1.6, 2, 2.5, 3, 4, 6):
        with subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": str(tmp_path), "XDG_CACHE_HOME": "none"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
        ) as process:
            assert process.stdout.readline() == b"started\n"
            time.sleep(delay)
            process.send_signal(number)
            assert (process.stderr.read(), process.wait()) == (b"", 128 + number), delay
        assert not any(tmp_path.iterdir())


@pytest.fixture
def is_cached(shell, tmp_path, monkeypatch):
    """Runs a command that compiles one program, and says whether that came from the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilation_cache, "_MIN_COMPILE_SECONDS", 0)
    events = []

    def listen(event, **_):
        events.append(event)

    def run(size=3):
        def load(_):
            assert jax.jit(lambda x: x + 1)(np.zeros(size)).tolist() == [1] * size
            raise InputError("Done.")

        events.clear()
        monkeypatch.setattr(models, "load", load)
        assert shell.error("bench", "m") == "error: Done.\n"  # And no warning.
        return "/jax/compilation_cache/cache_hits" in events

    jax.monitoring.register_event_listener(listen)
    yield run
    jax.monitoring.unregister_event_listener(listen)


def test_a_damaged_compilation_cache_is_rebuilt(is_cached, tmp_path):
    assert [is_cached(), is_cached()] == [False, True]
    truncate(next(tmp_path.glob("bitfold/*-cache")))
    assert [is_cached(), is_cached()] == [False, True]
    next(tmp_path.glob("bitfold/*-atime")).unlink()  # Without it, JAX can add no other entry.
    assert [is_cached(4), is_cached(4), is_cached(4)] == [False, False, True]
    assert not jax.config.jax_compilation_cache_dir


def test_the_compilation_cache_is_private_and_bounded(is_cached, tmp_path, monkeypatch):
    is_cached()
    [entry] = tmp_path.glob("bitfold/*-cache")
    assert entry.parent.stat().st_mode & 0o777 == 0o700
    for mode in (0o770, 0o707):
        entry.parent.chmod(mode)
        assert not is_cached()
    entry.parent.chmod(0o700)
    monkeypatch.setattr(compilation_cache, "_MAX_BYTES", int(1.5 * entry.stat().st_size))
    assert [is_cached(), is_cached(4), is_cached()] == [True, False, False]
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # No folder can be made in a file.
    assert not is_cached()


@pytest.mark.slow
def test_a_second_run_compiles_nothing_unless_its_kernels_differ(int4_folder, tmp_path):
    def generate(**settings):
        settings |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1", "XLA_FLAGS": ""}
        done = run("generate", int4_folder, "cat", "--max-tokens", 4, **settings)
        return done.stdout, done.stderr.count("Persistent compilation cache hit")

    text, hits = generate(BITFOLD_THREADS="2")
    assert hits == 0 and generate(BITFOLD_THREADS="1") == (text, 2)
    assert generate(BITFOLD_KERNELS="portable")[1] == 0


@pytest.mark.slow
def test_the_cache_of_jax_may_be_on(int4_folder, tmp_path):
    settings = dict.fromkeys(["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"], str(tmp_path))
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    runs = [run("generate", int4_folder, "cat", **settings, BITFOLD_THREADS=n) for n in "211"]
    assert len({done.stdout for done in runs}) == 1 and any(tmp_path.glob("jit_*"))
