"""Counts from the text of a compiled program, along the path that one call takes.

XLA's own `cost_analysis` follows no branch and no loop, so it cannot tell a real gate from none.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# These name, forward or wait for a buffer, and move nothing themselves.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|.*-done"
    r"|while|conditional|call"
)
_COLLECTIVE = re.compile(r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute")
_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?(%[\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: tuple[str, str]
    opcode: str
    sizes: list[int]  # The bytes of each array in its result.
    operands: list[tuple[str, str]]
    text: str
    on_host: bool  # Whether some array in its result is in host memory.

    def callees(self, attribute: str) -> list[str]:
        match = re.search(rf"\b(?:{attribute})=(\{{[^}}]*\}}|%[\w.\-]+)", self.text)
        return re.findall(r"%[\w.\-]+", match[1]) if match else []


class Program:
    """A compiled program.

    The gate that closes a window is the control flow in the scope `close_window`. A call with
    `closing=False` passes it by. Every other gate is taken, as it is while nothing overflows.
    """

    def __init__(self, text: str) -> None:
        self._bodies: dict[str, list[Instruction]] = {}
        self._named: dict[tuple[str, str], Instruction] = {}
        for entry, computation, body in _COMPUTATION.findall(text):
            if entry:
                self._entry = computation
            self._bodies[computation] = []
            for name, result, opcode, rest in _INSTRUCTION.findall(body):
                names = re.findall(r"%[\w.\-]+", rest.partition(")")[0])
                operands = [(computation, operand) for operand in names]
                instruction = Instruction(
                    (computation, name), opcode, _sizes(result), operands, rest, "S(5)" in result
                )
                self._named[computation, name] = instruction
                self._bodies[computation].append(instruction)

    def __len__(self) -> int:
        """The instructions, those inside fusions included."""
        return len(self._named)

    def bytes_moved(self, closing: bool = True) -> int:
        """The operands and results of every kernel. Of a sliced array, only the slice counts."""
        return sum(times * self._traffic(op) for op, times in self._walk(self._entry, closing))

    def bytes_copied(self, at_least: int, closing: bool = True) -> int:
        """What plain copies and fills write, in arrays of `at_least` bytes.

        A TPU's asynchronous prefetches are left out: they stand in for a kernel's own reads.
        """
        return sum(
            times * size
            for op, times in self._walk(self._entry, closing)
            if self._only_copies(op)
            for size in op.sizes
            if size >= at_least
        )

    def bytes_copied_outside_loops(self, at_least: int) -> int:
        """As `bytes_copied`, but only before, between and after the program's loops."""
        copies = [op for op in self._bodies[self._entry] if self._only_copies(op)]
        return sum(size for op in copies for size in op.sizes if size >= at_least)

    def bytes_to_and_from_host(self, closing: bool = True) -> int:
        """What is copied between the device's memory and the host's, in both directions."""
        return sum(
            times * op.sizes[0]
            for op, times in self._walk(self._entry, closing)
            if op.opcode == "copy-start" and op.on_host
        )

    def bytes_in_collectives(self, at_least: int, closing: bool = True) -> int:
        """The operands of `at_least` bytes that each device passes to collectives."""
        return sum(
            times * size
            for op, times in self._walk(self._entry, closing)
            for _, size in self._collective_operands(op)
            if size >= at_least
        )

    def bytes_sent(self, devices: int, at_least: int = 64) -> float:
        """What one device sends, if every collective spans all `devices` and runs as a ring."""
        share = (devices - 1) / devices
        factors = {"all-reduce": 2 * share, "all-gather": devices - 1, "collective-permute": 1}
        return sum(
            times * size * factors.get(kind, share)
            for op, times in self._walk(self._entry, True)
            for kind, size in self._collective_operands(op)
            if size >= at_least
        )

    def collectives_in_loops(self) -> int:
        """Of any size, and however often the loops run.

        The loops of the check of buckets are left out. There the devices agree once on each sample,
        and a correct model needs one.
        """
        loops = (op for body in self._bodies.values() for op in body if op.opcode == "while")
        loops = (op for op in loops if "check_buckets" not in op.text)
        bodies = (
            name for loop in loops for part in ("body", "condition") for name in loop.callees(part)
        )
        return sum(
            len(self._collective_operands(op))
            for name in bodies
            for op, _ in self._walk(name, True)
        )

    def _walk(self, name: str, closing: bool, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        for op in self._bodies[name]:
            taken = closing or "close_window" not in op.text
            if op.opcode == "while":
                iterations = self._iterations(op) if taken else 0
                yield from self._walk(op.callees("body")[0], closing, times * iterations)
            elif op.opcode == "conditional":
                branches = op.callees("branch_computations") or [
                    *op.callees("false_computation"),
                    *op.callees("true_computation"),
                ]
                yield from self._walk(branches[-1 if taken else 0], closing, times)
            elif op.opcode == "call":
                yield from self._walk(op.callees("to_apply")[0], closing, times)
            elif times:
                yield op, times

    def _iterations(self, loop: Instruction) -> int:
        """The bound that the loop's counter is compared with. A gate has none, and runs once."""
        if known := re.search(r'known_trip_count":\{"n":"(\d+)"', loop.text):
            return int(known[1])
        condition = self._bodies[loop.callees("condition")[0]]
        bounds = [re.match(r"(\d+)\)", op.text) for op in condition if op.opcode == "constant"]
        return max([int(bound[1]) for bound in bounds if bound] + [1])

    def _traffic(self, op: Instruction) -> int:
        if _FREE.fullmatch(op.opcode):
            return 0
        if op.opcode.endswith("-start"):  # Its result lists its operands again.
            return sum(op.sizes)
        if op.opcode != "fusion":
            return self._written(op) + sum(self._read(name, [op]) for name in set(op.operands))
        body = self._bodies[op.callees("calls")[0]]
        read = [self._read(x.name, body) for x in body if x.opcode == "parameter"]
        return self._written(body[-1]) + sum(read)

    def _read(self, name: tuple[str, str], body: list[Instruction]) -> int:
        """How much of an array the instructions of one kernel read."""
        whole = sum(self._named[name].sizes)

        def by(user: Instruction) -> int:
            if user.opcode == "bitcast" and user is not body[-1]:
                return self._read(user.name, body)
            if user.operands[0] != name or not user.opcode.endswith("slice"):
                return whole
            return 0 if user.opcode == "dynamic-update-slice" else sum(user.sizes)

        return min(whole, sum(by(user) for user in body if name in user.operands))

    def _written(self, op: Instruction) -> int:
        if op.opcode in ("bitcast", "tuple"):
            return sum(self._written(self._named[name]) for name in op.operands)
        return sum(
            (self._named[op.operands[1]] if op.opcode == "dynamic-update-slice" else op).sizes
        )

    def _inside(self, op: Instruction) -> list[Instruction]:
        called = [inner for name in op.callees("calls") for inner in self._bodies[name]]
        return [leaf for inner in called for leaf in self._inside(inner)] or [op]

    def _only_copies(self, op: Instruction) -> bool:
        work = {inner.opcode for inner in self._inside(op) if not _FREE.fullmatch(inner.opcode)}
        return bool(work) and work <= {"copy", "broadcast"}

    def _collective_operands(self, op: Instruction) -> list[tuple[str, int]]:
        if op.opcode.endswith("-done"):
            return []
        return [
            (kind[0], size)
            for inner in self._inside(op)
            if (kind := _COLLECTIVE.match(inner.opcode)) and not inner.opcode.endswith("-done")
            for name in inner.operands
            for size in self._named[name].sizes
        ]


def _sizes(types: str) -> list[int]:
    return [
        math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) // 8
        for bits, shape in _ARRAY.findall(types)
    ]
