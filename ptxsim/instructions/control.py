"""Branches, exits, and instructions that only steer the hardware's scheduling."""

from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import IllegalOperation, Unsupported
from ptxsim.lanes import select, where_true
from ptxsim.machine import Warp
from ptxsim.symbols import TIMER


def no_effect(warp: Warp, lanes: int) -> None:
    """Decodes a hint, whose presence or absence no correct kernel can observe."""


@effect("bra")
def branch(i: Instruction) -> Effect:
    i.take("uni")
    label, targets = i.target(i.operand()), i.targets

    def run(warp: Warp, lanes: int) -> None:
        warp.split(lanes).step = targets[label]

    return run


@effect("brx.idx")
def indexed_branch(i: Instruction) -> Effect:
    i.take("uni")
    index, table = i.source(32), i.symbols.entry.jump_tables.get(i.operand())
    if table is None:
        raise Unsupported("unknown list of branch targets")
    labels, targets = [i.target(label) for label in table], i.targets

    def run(warp: Warp, lanes: int) -> None:
        indices = warp.registers[index]
        for case in sorted(set(select(indices, lanes).tolist())):
            if case >= len(labels):
                raise IllegalOperation(f"index {case} into {len(labels)} branch targets")
            warp.split(lanes & where_true(indices == case)).step = targets[labels[case]]

    return run


@effect("ret", "exit")
def leave(i: Instruction) -> Effect:
    return Warp.exit


@effect("trap")
def trap(i: Instruction) -> Effect:
    def run(warp: Warp, lanes: int) -> None:
        raise IllegalOperation("the kernel trapped")

    return run


@effect("nanosleep.u32")
def nanosleep(i: Instruction) -> Effect:
    """A warp's timer counts its own sleep, and nothing else."""
    duration, special = i.source(32), i.symbols.special

    def run(warp: Warp, lanes: int) -> None:
        registers = warp.registers
        if (timer := special.get(TIMER)) is not None:
            registers[timer] = registers[timer] + select(registers[duration], lanes).max()
        warp.grid.on_sleep()

    return run


@effect("griddepcontrol.launch_dependents")
def launch_dependents(i: Instruction) -> Effect:
    i.need_architecture(90)
    return no_effect


@effect("griddepcontrol.wait")
def wait_for_previous_kernel(i: Instruction) -> Effect:
    i.need_architecture(90)

    def run(warp: Warp, lanes: int) -> None:
        warp.clock.learn(warp.cluster.previous_kernel)
        warp.grid.has_waited = True

    return run
