"""Reads the text of a compiled program: the types of its products, and what it gathers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bitfold._compat.jaxprs import LABEL

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
_CALLED = re.compile(r"(?:calls|to_apply|body|condition|\w+_computations?)=(\{.*?\}|%\S+)")
_NAME = re.compile(r"%([\w.-]+)")
_PRODUCTS = "dot", "convolution", "custom-call", "ragged-dot"


class _Instruction(NamedTuple):
    computation: str
    type: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def element(self) -> str:
        return self.type.lstrip("(").partition("[")[0]

    @property
    def called(self) -> list[str]:
        return _NAME.findall(" ".join(_CALLED.findall(self.attributes)))


class HloModule:
    """Optimized HLO, as `jax.stages.Compiled.as_text` prints it."""

    def __init__(self, text: str) -> None:
        self._all: dict[str, _Instruction] = {}
        self._roots: dict[str, str] = {}
        computation = ""
        for line in text.splitlines():
            if start := _COMPUTATION.fullmatch(line):
                computation = start[2]
            elif found := _INSTRUCTION.fullmatch(line):
                is_root, name, *parts = found.groups("")
                self._all[name] = _Instruction(computation, *parts)
                self._roots |= {computation: name} if is_root else {}
        self._callers = {name: each for each in self._all.values() for name in each.called}

    def products(self) -> dict[str, str]:
        """Returns the types of each product, by the label that it was traced with."""
        types = {}
        for each in self._all.values():
            if each.opcode in _PRODUCTS and (labels := LABEL.findall(each.attributes)):
                operands = " x ".join(self._all[name].element for name in each.operands[:2])
                types[labels[-1]] = f"{operands} -> {each.element}"
        return types

    def gathered(self) -> Iterator[set[int]]:
        """Yields the parameters behind each gathered array that no product has had a part in."""
        for each in self._all.values():
            if each.opcode in ("all-gather", "all-gather-start"):
                yield from filter(None, map(self._parameters, each.operands))

    def _parameters(self, name: str) -> set[int] | None:
        found, seen = set(), set()
        pending: list[tuple[str, tuple[int, ...]]] = [(name, ())]  # With a path into its tuples.
        while pending:
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            each, path = self._all[item[0]], item[1]
            if each.opcode in (*_PRODUCTS, "while", "conditional"):
                return None
            if each.type.endswith("[]"):  # A scale or an index.
                continue
            if each.opcode == "get-tuple-element":
                index = int(re.findall(r"index=(\d+)", each.attributes)[0])
                pending.append((each.operands[0], (index, *path)))
            elif each.opcode == "tuple" and path:
                pending.append((each.operands[path[0]], path[1:]))
            elif each.opcode in ("fusion", "call"):
                pending.append((self._roots[each.called[0]], path))
            elif each.opcode != "parameter":
                pending += [(operand, ()) for operand in each.operands]
            elif (caller := self._callers.get(each.computation)) is None:
                found.add(int(each.arguments))
            elif caller.opcode == "conditional":
                pending.append((caller.operands[1 + caller.called.index(each.computation)], path))
            else:
                pending.append((caller.operands[int(each.arguments)], path))
                if caller.opcode == "while":  # Later turns get what the body returns.
                    pending.append((self._roots[each.computation], path))
        return found
