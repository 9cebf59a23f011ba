"""Counts the machine instructions in the CUDA matmuls' inner loops, and finds spills.

Run `python -m benchmarks.instructions [ARCHITECTURE]`. It needs nvcc and `pip install
nvidia-cuda-nvdisasm`, but no GPU.
"""

import collections
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent.parent / "kernels" / "cuda"
WEIGHTS_IN_A_LOOP = 256  # That one lane multiplies: 8 blocks, of 4 columns and 8 channels.
_LINE = re.compile(r'File "[^"]*/levels\.h", line (\d+)')
_INSTRUCTION = re.compile(
    r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\d+\s+)?([A-Z0-9_]+)[^;`]*(?:`\((\S+)\))?"
)
_USAGE = re.compile(
    r"Function properties for (\S+)\s+\d+ bytes stack frame, (\d+) bytes spill stores.*?"
    r"Used (\d+) registers",
    re.DOTALL,
)


class Kernel(NamedTuple):
    registers: int
    spilled_bytes: int
    loops: dict[str, list[float]]  # By codec, the instructions for a weight, fewest first.


def kernels(architecture: str = "sm_90") -> dict[str, Kernel]:
    with ThreadPoolExecutor() as threads:
        files = threads.map(lambda file: _compile(file, architecture), sorted(SOURCES.glob("*.cu")))
        return {name: kernel for file in files for name, kernel in file.items()}


def _compile(source: Path, architecture: str) -> dict[str, Kernel]:
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or ()
    (nvdisasm,) = (file.locate() for file in files if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        flags = f"-arch={architecture}", "-std=c++17", "-cubin", "-lineinfo", "-Xptxas=-v"
        usage = _output(
            "nvcc", *flags, "-I", SOURCES, "-I", SOURCES / "gpu", source, "-o", cubin.name
        )
        listing = _output(nvdisasm, "--print-code", "--print-line-info-inline", cubin.name)
    functions = dict(re.findall(r"^\.text\.(\S+):$(.*?)(?=^//-----|\Z)", listing, re.S | re.M))
    found = {}
    for symbol, spilled, registers in _USAGE.findall(usage):
        loops = collections.defaultdict(list)
        for codec, length in sorted(_loops(functions[symbol])):
            loops[codec].append(length / WEIGHTS_IN_A_LOOP)
        name = re.search(r"(\w+(<.*>)?)\(", _output("c++filt", symbol).replace("(anonymous ", ""))
        found[name[1]] = Kernel(int(registers), int(spilled), dict(loops))
    return found


def _loops(listing: str) -> Iterator[tuple[str, int]]:
    """Yields the codec and the length of each innermost loop that uses the int8 tensor cores.

    The length includes the branches that a format skips, such as that for zero points. A loop's
    codec is the one whose `case` in levels.h its code was inlined at.
    """
    lines = (SOURCES / "levels.h").read_text("utf-8").splitlines()
    labels, code, codec, spans = {}, [], None, []
    for line in listing.splitlines():
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(code)
        elif found := _INSTRUCTION.match(line):
            code.append((found[1], codec))
            if found[1] == "BRA" and found[2] in labels:
                spans.append(range(labels[found[2]], len(code)))
        for number in _LINE.findall(line):
            if case := re.search(r"case Codec::k(\w+)", lines[int(number) - 1]):
                codec = case[1].lower()
    products = [i for i, (operation, _) in enumerate(code) if operation == "IMMA"]
    for span in {min((s for s in spans if i in s), key=len) for i in products}:
        yield next(code[i][1] for i in products if i in span), len(span)


def _output(*command: object) -> str:
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return subprocess.run(list(map(str, command)), check=True, **options).stdout


def main() -> None:
    found = kernels(*sys.argv[1:])
    matmuls = {name: kernel.loops for name, kernel in found.items() if kernel.loops}
    print("| Instructions a weight |", " | ".join(matmuls), "|")
    print("| --- " * (1 + len(matmuls)) + "|")
    for codec in next(iter(matmuls.values())):
        cells = (" / ".join(f"{n:.2f}" for n in loops[codec]) for loops in matmuls.values())
        print(f"| {codec} |", " | ".join(cells), "|")
    print("\n| Kernel | Registers | Spilled bytes |\n| --- | --- | --- |")
    for name, kernel in found.items():
        print(f"| {name} | {kernel.registers} | {kernel.spilled_bytes} |")


if __name__ == "__main__":
    main()
