"""Decodes an entry once, into the steps that the scheduler executes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import ptxsim.instructions  # noqa: F401  (registers the decoders)
from ptxsim.decoding import Effect, Instruction, Pure, find_decoder
from ptxsim.faults import Unsupported
from ptxsim.lanes import ALL_LANES, Registers
from ptxsim.machine import Warp
from ptxsim.straight_line import Operation, optimise
from ptxsim.symbols import Symbols
from ptxsim.syntax import Statement, read_entry


@dataclass
class Decoded:
    statement: Statement
    instruction: Instruction
    guard: int | None = None
    negated: bool = False
    pure: Pure | None = None
    effect: Effect | None = None


@dataclass(slots=True)
class Step:
    """One instruction with an effect, or a run of pure ones that no branch enters."""

    parts: list[Decoded]
    run: Effect
    guard: int | None = None
    flip: int = 0  # XORed into the lanes where the guard is true
    members: Callable[[Registers, int], int] | None = None
    touched: frozenset[int] = frozenset()
    # Registers that it writes and that a later step may read: inactive lanes must keep theirs.
    results: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Kernel:
    """A decoded entry. Launching does not change it."""

    name: str
    symbols: Symbols = field(repr=False)
    steps: list[Step] = field(repr=False)
    step_names: list[str] = field(repr=False)
    narrowest_store: int = field(repr=False)


def parse(ptx: str, name: str | None = None) -> Kernel:
    """Decodes the entry `name`, or the only one. Raises `Unsupported` for any unknown PTX."""
    entry = read_entry(ptx, name)
    symbols = Symbols(entry)
    falls_off_the_end = Statement(None, "ret", [], (0,), "the end of the kernel")
    decoded, unknown = [], dict[str, str]()
    for statement in [*entry.statements, falls_off_the_end]:
        try:
            decoded.append(_decode(statement, symbols))
        except Unsupported as error:
            unknown.setdefault(statement.opcode, f"{statement}: {error}")
    if unknown:
        raise Unsupported("\n".join(unknown.values()))
    narrowest_store = min(part.instruction.store_bytes for part in decoded)
    steps = _link(decoded)
    step_names = [str(step.parts[0].statement) for step in steps]
    return Kernel(entry.name, symbols, steps, step_names, narrowest_store)


def _decode(statement: Statement, symbols: Symbols) -> Decoded:
    name, decoder = find_decoder(statement.opcode)
    instruction = Instruction(statement, name, symbols)
    decoded = Decoded(statement, instruction)
    if decoder.pure:
        decoded.pure = decoder.pure(instruction)
    elif decoder.effect:
        decoded.effect = decoder.effect(instruction)
    if instruction.modifiers:
        raise Unsupported(f"unknown modifier .{instruction.modifiers[0]}")
    if instruction.operands:
        raise Unsupported(f"unexpected operand {instruction.operands[0]}")
    if statement.guard:
        instruction.operands.append(statement.guard.removeprefix("!"))
        decoded.guard, decoded.negated = instruction.source(1), statement.guard[0] == "!"
    return decoded


def _link(decoded: list[Decoded]) -> list[Step]:
    entered = {index for part in decoded for index in part.instruction.targets}
    groups: list[list[Decoded]] = []
    step_of = {}
    for index, part in enumerate(decoded):
        if index == 0 or index in entered or part.effect or decoded[index - 1].effect:
            step_of[index] = len(groups)
            groups.append([])
        groups[-1].append(part)
    for part in decoded:
        targets = part.instruction.targets
        targets.update({index: step_of[index] for index in targets})

    inputs = set().union(*map(_inputs, groups))
    return [_step(parts, inputs) for parts in groups]


def _inputs(parts: list[Decoded]) -> set[int]:
    """The registers that a step reads before it has written them."""
    inputs: set[int] = set()
    for part in reversed(parts):
        if part.guard is None:
            inputs.difference_update(part.instruction.writes)
        inputs.update(part.instruction.reads)
    return inputs


def _step(parts: list[Decoded], inputs: set[int]) -> Step:
    head = parts[0]
    if head.effect:
        flip = ALL_LANES if head.negated else 0
        step = Step(parts, head.effect, head.guard, flip, head.instruction.members)
    else:
        operations = [_operation(part, part.pure) for part in parts if part.pure]
        step = Step(parts, _in_sequence(optimise(operations)))
    writes = {slot for part in parts for slot in part.instruction.writes}
    step.results = sorted(writes & inputs)
    if not head.instruction.is_asynchronous:
        step.touched = frozenset(writes.union(*(part.instruction.reads for part in parts)))
    return step


def _in_sequence(functions: list[Pure]) -> Effect:
    def run(warp: Warp, lanes: int) -> None:
        registers = warp.registers
        for function in functions:
            function(registers)

    return run


def _operation(part: Decoded, function: Pure) -> Operation:
    i, guard = part.instruction, part.guard
    if guard is None:
        widths = map(i.symbols.bits, [*i.writes, *i.reads])
        kind = part.statement.opcode, len(i.writes), tuple(i.constants), *widths
        return Operation(function, i.reads, i.writes, kind, i.lanewise)

    def run(r: Registers) -> None:
        active = ~r[guard] if part.negated else r[guard]
        before = [r[slot] for slot in i.writes]
        function(r)
        for slot, old in zip(i.writes, before, strict=True):
            r[slot] = np.where(active, r[slot], old)

    return Operation(run, i.reads, i.writes)
