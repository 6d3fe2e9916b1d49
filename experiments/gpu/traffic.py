"""Memory traffic and kernel launches, read from the text of an optimised XLA module.

Traffic is the bytes of the operands and results of every kernel. It ignores caches, and counts a
sliced operand whole, so it is a guide to speed and never a time.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier", "add-dependency", "partition-id", "replica-id", "copy-done", "async-done"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Kernel(NamedTuple):
    kind: str  # The operation, or a library call's target.
    source: str  # Where in the program it came from.
    result: str
    size: int  # Bytes per launch.
    launches: int


class _Instruction(NamedTuple):
    result: str
    operation: str
    operands: list[str]
    attributes: str


def _bytes(shape: str) -> int:
    return sum(
        math.prod(int(n) for n in sizes.split(",") if n) * int(bits or 8) // 8
        for _, bits, sizes in _ARRAY.findall(shape)
    )


def _find(pattern: str, text: str) -> str:
    return next(iter(re.findall(pattern, text)), "")


class Module:
    """The computations of one module."""

    def __init__(self, text: str) -> None:
        self._entry = _find(r"(?m)^ENTRY %(\S+)", text)
        self._computations: dict[str, dict[str, _Instruction]] = collections.defaultdict(dict)
        current = ""
        for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
            current = _find(r"^(?:ENTRY )?%(\S+) .*\{$", line) or current
            if match := _INSTRUCTION.match(line):
                name, result, operation, operands, attributes = match.groups("")
                self._computations[current][name] = _Instruction(
                    result, operation, re.findall(r"%([^\s,]+)", operands), attributes
                )

    def kernels(self, branch: int = 0) -> list[Kernel]:
        """What one call launches if each conditional takes `branch`, or else its last.

        A loop counts as often as its known trip count, and once if it has none.
        """
        return list(self._walk(self._entry, branch, 1))

    def _walk(self, name: str, branch: int, times: int) -> Iterator[Kernel]:
        instructions = self._computations[name]
        for result, operation, operands, attributes in instructions.values():
            if operation == "while":
                trips = int(_find(r'"known_trip_count":\{"n":"(\d+)"', attributes) or 1)
                for part in re.findall(r"(?:body|condition)=%([^\s,]+)", attributes):
                    yield from self._walk(part, branch, times * trips)
            elif operation == "conditional":
                listed = _find(r"branch_computations=\{(.*?)\}", attributes) or attributes
                branches = re.findall(r"%([^\s,]+)", listed)
                yield from self._walk(branches[min(branch, len(branches) - 1)], branch, times)
            elif operation == "call":
                yield from self._walk(_find(r"to_apply=%([^\s,]+)", attributes), branch, times)
            elif operation not in _FREE:
                size = _bytes(result) + sum(_bytes(instructions[x].result) for x in operands)
                kind = _find(r'custom_call_target="(.*?)"', attributes) or operation
                yield Kernel(kind, _find(r'op_name="(.*?)"', attributes), result, size, times)


def traffic(kernels: list[Kernel]) -> int:
    return sum(kernel.size * kernel.launches for kernel in kernels)
