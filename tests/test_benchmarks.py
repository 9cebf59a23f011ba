"""The benchmarks' dealings with their peers. Each test runs in a process, as the benchmarks do."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Logs its arguments, and reports a slow first repetition and two tests, as llama-bench's JSON does.
LLAMA_BENCH = """#!/bin/sh
[ "$1" = --help ] && echo '{usage}' && exit
echo "$*" >> "$0.log"
echo '[{{"samples_ns": [ 9000000000, 3000000000 ]}}, {{"samples_ns": [ 9000000000, 2000000000 ]}}]'
"""


def run(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)


def test_each_llama_bench_gets_its_own_flags(tmp_path):
    programs = {tmp_path / "upstream": "-d, --n-depth <n>", tmp_path / "fork": "-gp <pp,tg>"}
    for path, usage in programs.items():
        path.write_text(LLAMA_BENCH.format(usage=usage))
        path.chmod(0o755)
    upstream, fork = programs
    code = """
import sys
from benchmarks.llama_bench import Program
runners = [runner for text in sys.argv[1:] for runner in Program.parse(text).runners("m.gguf")]
print([runner.time_decode(8, 100) for runner in runners] + [runners[-1].time_prefill(8000)])
"""
    seconds = run(code, f"a={upstream}", f"b={fork} -rtr 1 -fa 1", BITFOLD_THREADS="3")
    assert json.loads(seconds) == [2, 2, 2, 2]
    assert upstream.with_suffix(".log").read_text().splitlines() == [
        f"-m m.gguf -t 3 -r 2 -o json -p 0 -n 8 -d 100 -fa {flash}" for flash in (0, 1)
    ]
    assert fork.with_suffix(".log").read_text().splitlines() == [
        "-m m.gguf -t 3 -r 2 -o json -p 0 -n 0 -gp 100,8 -rtr 1 -fa 1",
        "-m m.gguf -t 3 -r 1 -o json -p 8000 -n 0 -rtr 1 -fa 1",
    ]


@pytest.mark.slow
def test_no_peer_can_send_usage_statistics(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('It was imported.')")
    code = """
import os, sys
sys.path.insert(0, sys.argv[1])
import benchmarks.openvino_encoders
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert run(code, tmp_path).split()[-1] == "1"
