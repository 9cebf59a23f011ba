"""A pytest plugin that sends every kernel call to the program that BITFOLD_RUNNER names."""

import collections
import os
import shlex
import subprocess

import jax
import numpy as np

from bitfold.ops.backends import cpu, native

RUNNER = shlex.split(os.environ["BITFOLD_RUNNER"])
# XLA_FFI_DataType in xla/ffi/api/c_api.h.
DTYPES = {
    **{"bool": 1, "int8": 2, "int32": 4, "uint8": 6, "uint32": 8},
    **{"float16": 10, "float32": 11, "bfloat16": 16},
}
calls = collections.Counter()


def item(kind, name, value):
    if isinstance(value, str):
        kind, value = "string", np.frombuffer(value.encode(), np.uint8)
    fields = [kind, name, DTYPES[value.dtype.name], value.nbytes, value.ndim, *value.shape]
    header = " ".join(map(str, fields)).encode() + b"\n"
    return header if kind == "result" else header + value.tobytes()


def ffi_call(name, types, input_output_aliases):
    def call(*operands, **attributes):
        def run(*operands):
            items = [item("operand", "-", np.asarray(operand)) for operand in operands]
            items += [item("result", "-", np.empty(type.shape, type.dtype)) for type in types]
            for key, value in sorted(attributes.items()):
                items.append(item("array" if np.ndim(value) else "scalar", key, value))
            op = name.removeprefix("bitfold_")
            done = subprocess.run([*RUNNER, op], input=b"".join(items), capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            calls[op] += 1
            ends = np.cumsum([type.size * type.dtype.itemsize for type in types])
            flat = np.split(np.frombuffer(done.stdout, np.uint8), ends)
            return [y.view(t.dtype).reshape(t.shape) for y, t in zip(flat, types, strict=False)]

        return jax.pure_callback(run, types, *operands)

    return call


# On import, since conftest.py asks for the targets before any of pytest's hooks runs.
TARGETS = tuple(subprocess.check_output(RUNNER, text=True).split())
cpu.instruction_sets = lambda: TARGETS
native.kernel_calls = calls.copy
jax.ffi.ffi_call = ffi_call
