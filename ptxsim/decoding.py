"""What an instruction's decoder is given and what it returns.

A decoder runs once for each statement. It takes the modifiers and operands that it understands
and returns a closure; anything that it leaves behind makes the statement unsupported.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ptxsim.faults import Unsupported
from ptxsim.lanes import ALL_LANES, Array, Registers, as_indices, broadcast, select
from ptxsim.machine import Warp
from ptxsim.symbols import Symbols
from ptxsim.syntax import Statement, integer, split_operands

# Computes all 32 lanes from registers alone. The scheduler discards those that are inactive.
Pure = Callable[[Registers], None]
# Anything else. It is told which lanes execute it.
Effect = Callable[[Warp, int], None]

INTEGERS = tuple(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))
FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64")
BITS = {name: int(name[1:]) for name in INTEGERS} | {
    "pred": 1,
    "f16": 16,
    "bf16": 16,
    "f16x2": 32,
    "bf16x2": 32,
    "f32": 32,
    "f32x2": 64,
    "f64": 64,
}


@dataclass(frozen=True)
class Address:
    base: int
    offset: Array | None

    def __call__(self, registers: Registers, lanes: int) -> Array:
        """The addresses of the given lanes. A 32-bit sum wraps before it is widened."""
        base = registers[self.base]
        return select(base if self.offset is None else base + self.offset, lanes).astype(np.int64)

    def of_lane(self, registers: Registers, lane: int) -> int:
        return int(self(registers, 1 << lane).item())


class Instruction:
    def __init__(self, statement: Statement, name: str, symbols: Symbols) -> None:
        self.name = name
        self.modifiers = statement.opcode[len(name) :].split(".")[1:]
        self.operands = list(statement.operands)
        self.scope = statement.scope
        self.symbols = symbols

        # What decoding finds out, for the scheduler.
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.constants: list[int] = []  # operands that have no slot
        self.lanewise: Callable[..., Array] | None = None  # see `batched`
        self.is_copy = False  # a plain move, which a register allocator can make vanish
        self.is_asynchronous = False  # checks for itself which registers it may touch
        self.is_warp_barrier = False  # its members may meet in different statements
        self.members: Callable[[Registers, int], int] | None = None  # lanes that must meet here
        self.targets: dict[int, int] = {}  # statement index -> step, filled in by the linker
        self.store_bytes = 16  # the narrowest write that it can make to shared memory

    # Modifiers

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is one of `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if (modifier := self.take(*choices)) is None:
            raise Unsupported(f"expected one of .{', .'.join(choices)}")
        return modifier

    def need_architecture(self, oldest: int) -> None:
        if self.symbols.entry.architecture < oldest:
            raise Unsupported(f"needs sm_{oldest}")

    def need_family(self, *families: int) -> None:
        """Asks for a target with a suffix: the family 100 is sm_100a, sm_103f, and so on."""
        entry = self.symbols.entry
        if entry.architecture // 10 * 10 not in families or entry.target[-1].isdigit():
            names = " or ".join(f"sm_{family}a" for family in families)
            raise Unsupported(f"needs {names}, or another of that family")

    def need_target(self, *targets: str) -> None:
        if self.symbols.entry.target not in targets:
            raise Unsupported(f"needs {' or '.join(targets)}")

    def aligned(self) -> None:
        """Every lane that has not exited executes this instruction, and all at once."""
        self.members = lambda registers, lanes: ALL_LANES

    # Operands, taken from left to right

    def operand(self) -> str:
        if not self.operands:
            raise Unsupported("too few operands")
        return self.operands.pop(0)

    def unpack(self) -> int:
        """Replaces the next operand by its parts, if it is {a, b} or a|b. Returns their number."""
        text = self.operand()
        parts = split_operands(text[1:-1]) if text[0] in "{[" else text.split("|")
        self.operands[:0] = parts
        return len(parts)

    def source(self, bits: int, *, or_wider: bool = False) -> int:
        slot = self.symbols.value(self.operand(), self.scope, bits)
        self.reads.append(slot)
        return self._checked(slot, bits, or_wider)

    def destination(self, bits: int, *, or_wider: bool = False) -> int:
        name = self.operand()
        slot = self.symbols.sink(bits) if name == "_" else self.symbols.register(name, self.scope)
        if slot is None:
            raise Unsupported(f"{name} is not a register")
        self.writes.append(slot)
        return self._checked(slot, bits, or_wider)

    def _checked(self, slot: int, bits: int, or_wider: bool) -> int:
        found = self.symbols.bits(slot)
        if found < bits or (found > bits and not or_wider):
            raise Unsupported(f"{self.symbols.names[slot]} has {found} bits, not {bits}")
        return slot

    def sources(self, bits: int, count: int, *, or_wider: bool = False) -> list[int]:
        self._unpack_exactly(count)
        return [self.source(bits, or_wider=or_wider) for _ in range(count)]

    def destinations(self, bits: int, count: int, *, or_wider: bool = False) -> list[int]:
        self._unpack_exactly(count)
        return [self.destination(bits, or_wider=or_wider) for _ in range(count)]

    def _unpack_exactly(self, count: int) -> None:
        if (found := self.unpack()) != count:
            raise Unsupported(f"expected a vector of {count}, not of {found}")

    def predicate(self) -> Callable[[Registers], Array]:
        """A predicate operand that may be written !p."""
        text = self.operand()
        self.operands.insert(0, text.removeprefix("!"))
        slot = self.source(1)
        self.constants.append(text[0] == "!")
        return (lambda r: ~r[slot]) if text[0] == "!" else (lambda r: r[slot])

    def constant(self) -> int:
        self.constants.append(integer(self.operand()))
        return self.constants[-1]

    def address(self) -> Address:
        base, _, offset = self.operand().strip("[]").partition("+")
        slot = self.symbols.value(base, self.scope, 64)
        self.reads.append(slot)
        displacement = integer(offset or "0")
        bits = self.symbols.bits(slot)
        return Address(slot, broadcast(displacement, bits) if displacement else None)

    def target(self, label: str) -> int:
        """The key under which `targets` will hold the step that a label names."""
        index = self.symbols.label(label, self.scope)
        self.targets[index] = -1
        return index


@dataclass(frozen=True)
class Decoder:
    types: Collection[str]  # if not empty, it serves only statements that end in one of these
    pure: Callable[[Instruction], Pure] | None = None
    effect: Callable[[Instruction], Effect] | None = None


_DECODERS: dict[str, list[Decoder]] = {}
_P = TypeVar("_P", bound=Callable[[Instruction], Pure])
_E = TypeVar("_E", bound=Callable[[Instruction], Effect])


def pure(*names: str, types: Collection[str] = ()) -> Callable[[_P], _P]:
    def register(decode: _P) -> _P:
        for name in names:
            _DECODERS.setdefault(name, []).append(Decoder(types, pure=decode))
        return decode

    return register


def effect(*names: str) -> Callable[[_E], _E]:
    def register(decode: _E) -> _E:
        for name in names:
            _DECODERS.setdefault(name, []).append(Decoder((), effect=decode))
        return decode

    return register


def find_decoder(opcode: str) -> tuple[str, Decoder]:
    """The decoder registered under the longest prefix of an opcode, and that prefix."""
    name, last = opcode, opcode.rpartition(".")[2]
    while name:
        for decoder in _DECODERS.get(name, ()):
            if not decoder.types or last in decoder.types:
                return name, decoder
        name = name.rpartition(".")[0]
    raise Unsupported("unknown instruction")


def each_lane(action: Callable[[Warp, int], None]) -> Effect:
    """Makes a step that every thread executes for itself. `action` is given a lane's index."""

    def run(warp: Warp, lanes: int) -> None:
        for lane in as_indices(lanes).tolist():
            action(warp, lane)

    return run


def copy_register(d: int, a: int) -> Pure:
    def run(r: Registers) -> None:
        r[d] = r[a]

    return run


def batched(i: Instruction, function: Callable[..., Array]) -> Pure:
    """Applies a costly function of all the operands taken, which accepts any number of lanes."""
    i.lanewise = function
    return apply(function, *i.writes, *i.reads)


def apply(function: Callable[..., Array], d: int, *sources: int) -> Pure:
    """`d = function(*sources)`. Each arity is spelt out, as most of a run is spent here."""
    match sources:
        case (a,):

            def run(r: Registers) -> None:
                r[d] = function(r[a])
        case (a, b):

            def run(r: Registers) -> None:
                r[d] = function(r[a], r[b])
        case (a, b, c):

            def run(r: Registers) -> None:
                r[d] = function(r[a], r[b], r[c])
        case _:

            def run(r: Registers) -> None:
                r[d] = function(*[r[source] for source in sources])

    return run
