"""Measures what the machine can do at best, so that results can be given as shares of it."""

import concurrent.futures
import ctypes
import dataclasses
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bitfold.ops.backends.dispatch import kernels

# So that a path which BITFOLD_KERNELS forces is held to its own peak.
_WITHOUT = {
    "avx512": ["-mno-avx512vnni", "-mno-avxvnni"],
    "avxvnni": ["-mno-avx512f"],
    "avx2": ["-mno-avx512f", "-mno-avxvnni"],
}


@dataclasses.dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    int8_ops_per_s: float


def measure_limits(threads: int, work: Path) -> Limits:
    source, built = Path(__file__).with_suffix(".cc"), work / "limits.so"
    subprocess.run(
        [
            "c++",
            "-O3",
            "-march=native",
            *_WITHOUT.get(kernels(), ()),
            "-shared",
            "-fPIC",
            source,
            "-o",
            built,
        ],
        check=True,
    )
    library = ctypes.CDLL(str(built))
    library.read_memory.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
    library.multiply_bytes.argtypes = (ctypes.c_int64,)
    library.multiply_bytes.restype = ctypes.c_int64

    def best_rate(job: Callable[..., int], shares: Sequence[object]) -> float:
        rates = []
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            for _ in range(5):
                start = time.perf_counter()
                rates.append(sum(pool.map(job, shares)) / (time.perf_counter() - start))
        return max(rates)

    def read(share: tuple[np.ndarray, int]) -> int:
        data, streams = share
        library.read_memory(data.ctypes.data, data.nbytes, streams)
        return data.nbytes

    # Far more than any cache holds. NumPy asks for huge pages.
    parts = np.array_split(np.ones(2**31, np.uint8), threads)
    return Limits(
        max(best_rate(read, [(part, streams) for part in parts]) for streams in (1, 2, 4, 8)),
        best_rate(library.multiply_bytes, [30_000_000] * threads),
    )
