"""Any build or fork of llama.cpp as a peer, timed by its own `llama-bench`."""

import argparse
import dataclasses
import re
import shlex
import shutil
from pathlib import Path

from benchmarks.llama_tools import run
from bitfold.ops.backends.cpu import threads

_MAX_REPEATED_TOKENS = 512  # Longer runs warm themselves up.


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    path: Path
    flags: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Program":
        """Reads "NAME=PATH FLAGS", as in "ik_llama.cpp=build/bin/llama-bench -rtr 1"."""
        name, _, command = text.partition("=")
        path, *flags = shlex.split(command) or [""]
        if not (found := shutil.which(Path(path).expanduser())):
            raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH with a program at PATH.")
        return cls(name, Path(found), tuple(flags))

    def runners(self, gguf: Path) -> list["LlamaBench"]:
        """Returns the program with and without flash attention, unless its flags choose."""
        chosen = {"-fa", "--flash-attn"} & {*self.flags}
        variants = [()] if chosen else [("-fa", "0"), ("-fa", "1")]
        return [LlamaBench(self.path, gguf, (*self.flags, *flags)) for flags in variants]


@dataclasses.dataclass(frozen=True)
class LlamaBench:
    """Each timing is a new process, whose own clock leaves out loading the model."""

    path: Path
    gguf: Path
    flags: tuple[str, ...]

    def time_prefill(self, tokens: int) -> float:
        return self._time(tokens, "-p", tokens, "-n", 0)

    def time_decode(self, tokens: int, context: int) -> float:
        test: tuple[object, ...] = "-n", tokens
        if context:  # llama.cpp and ik_llama.cpp spell an untimed prompt differently.
            has_depth = "--n-depth" in run(self.path, "--help")
            test = (*test, "-d", context) if has_depth else ("-n", 0, "-gp", f"{context},{tokens}")
        return self._time(context + tokens, "-p", 0, *test)

    def _time(self, tokens: int, *test: object) -> float:
        # ik_llama.cpp warms up with one token, so its first repetition also maps its buffers.
        repetitions = 2 if tokens <= _MAX_REPEATED_TOKENS else 1
        settings = "-m", self.gguf, "-t", threads(), "-r", repetitions, "-o", "json"
        report = run(self.path, *settings, *test, *self.flags)
        # A flag with several values makes several tests, of which the fastest counts.
        tests = re.findall(r'"samples_ns": \[([^\]]+)\]', report)
        return min(int(samples.split(",")[-1]) for samples in tests) / 1e9
