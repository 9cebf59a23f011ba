"""Compiles a function of shapes, and reads what XLA made of it."""

import math
import re
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp

import bitfold

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")

# These only name memory, or run other computations.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_FREE |= {"while", "conditional", "call", "after-all", "add-dependency"}

HADAMARD = 64 * 64  # A rotation multiplies the activations by this matrix, in float32 by design.


class Instruction(NamedTuple):
    name: str
    arrays: list[tuple[str, int]]  # Each result's type and size.
    opcode: str
    operands: list[str]
    attributes: str
    is_fused: bool
    computation: str


class Compiled:
    def __init__(self, function, *args, device=None, **options):
        """Without a `device`, each argument must have a sharding."""

        def shape(x):
            sharding = jax.sharding.SingleDeviceSharding(device) if device else x.sharding
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        self.seconds = {}  # Of all threads.
        traced = self._timed(
            "trace", jax.jit(function, **options).trace, *jax.tree.map(shape, args)
        )
        compiled = self._timed("compile", self._timed("lower", traced.lower).compile)
        self.scratch, self.text = compiled.memory_analysis().temp_size_in_bytes, compiled.as_text()
        fused = set(re.findall(r"(?: fusion\(.*calls|to_apply)=%([\w.-]+)", self.text))
        self.instructions, computation = {}, None
        for line in self.text.splitlines():
            if start := re.match(r"(?:ENTRY )?%(\S+) \(", line):
                computation = start[1]
            elif found := _INSTRUCTION.fullmatch(line):
                name, result, opcode, operands, attributes = found.groups()
                arrays = [
                    (kind, math.prod(int(n) for n in dims.split(",") if n))
                    for kind, dims in _ARRAY.findall(result)
                ]
                names = re.findall(r"%([\w.-]+)", operands)
                place = computation in fused, computation
                self.instructions[name] = Instruction(
                    name, arrays, opcode, names, attributes, *place
                )

    def _timed(self, stage, function, *args):
        start = time.process_time()
        result = function(*args)
        self.seconds[stage] = time.process_time() - start
        return result

    def all_launches(self):
        """XLA's fusions, copies and sorts too. Those in a loop or a branch are listed once."""
        own = (each for each in self.instructions.values() if not each.is_fused)
        return [each for each in own if each.opcode not in _FREE]

    def control_flow(self):
        """The loops and branches, each of which may make the device wait for the host."""
        return [x for x in self.instructions.values() if x.opcode in ("while", "conditional")]

    def launches(self, op=""):
        target = f'custom_call_target="bitfold_{op}'
        return [each for each in self.instructions.values() if target in each.attributes]

    def largest(self, kind):
        """The most numbers in an array of this type that a kernel of XLA's writes to memory."""
        writers = (
            each
            for each in self.instructions.values()
            if each.opcode in ("fusion", "copy", "custom-call") and not each.is_fused
        )
        return max((n for each in writers for own, n in each.arrays if own == kind), default=0)

    def largest_copy(self):
        copies = (each for each in self.instructions.values() if each.opcode.startswith("copy"))
        return max((n for each in copies for _, n in each.arrays), default=0)

    def products(self, without=None):
        """The operands' types in all products, but those with an operand of the size `without`."""
        types = set()
        for each in self.instructions.values():
            if each.opcode == "dot" or "__cublas" in each.attributes:
                operands = [self.instructions[name].arrays[0] for name in each.operands[:2]]
                if all(size != without for _, size in operands):
                    types |= {kind for kind, _ in operands}
        return types


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def packed(format, *shape, axis=0):
    return jax.eval_shape(lambda: bitfold.pack(jnp.ones(shape, jnp.bfloat16), format, axis))
