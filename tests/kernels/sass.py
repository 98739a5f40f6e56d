"""Reads machine code, for the faults that the simulator cannot see in the PTX."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

# An instruction after its predicate, and then its two words of 64 bits.
_INSTRUCTION = re.compile(r"/\*\w{4,}\*/\s+(@\S+ )?(.*?) ?;\s*/\* \w+ \*/\s*/\* (\w+) \*/")


class Instruction(NamedTuple):
    text: str
    sets: int  # the scoreboard that tracks its result, or 7 for none
    awaits: int  # a mask of scoreboards
    is_predicated: bool = False


def disassemble(binary, folder):
    """With the cuobjdump that Triton brings."""
    if (triton := find_spec("triton")) is None:
        pytest.skip("needs Triton")
    tool = Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"
    (cubin := folder / "kernel.cubin").write_bytes(binary.cubin)
    path = {"PATH": str(tool.parent)}  # for nvdisasm
    text = subprocess.check_output([tool, "-sass", cubin], text=True, env=path)
    found = ((bool(guard), line, int(word, 16)) for guard, line, word in _INSTRUCTION.findall(text))
    return [Instruction(line, word >> 46 & 7, word >> 52 & 63, p) for p, line, word in found]


def loads_at_releases(instructions):
    """For each arrival on an mbarrier, how many loads from shared memory may still be in flight."""
    in_flight, counts = [], []  # they return in order, in one queue with shuffles
    for text, sets, awaits, _ in instructions:
        done = [i + 1 for i, (scoreboard, _) in enumerate(in_flight) if awaits >> scoreboard & 1]
        del in_flight[: max(done, default=0)]
        if re.match(r"LDS\S* R\d|SHFL", text):
            in_flight.append((sets, text.startswith("LDS")))
        elif text.startswith("SYNCS.ARRIVE"):
            counts.append(sum(is_load for _, is_load in in_flight))
    return counts


def overwritten_operands(instructions):
    """Those that write a register which a wgmma may still be reading as operand A, on any path."""
    pending, seen, faults = [(0, (), frozenset())], set(), set()
    while pending:
        at, committed, open_group = state = pending.pop()
        if state in seen or at == len(instructions):
            continue
        seen.add(state)
        line = instructions[at].text
        if match := re.match(r"\wGMMA\S* R\d+, R(\d+)", line):
            open_group |= set(range(int(match[1]), int(match[1]) + 4))
            if "gsb0" in line:
                committed, open_group = (*committed, open_group), frozenset()
        elif match := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", line):
            committed = committed[::-1][: int(match[1])][::-1]
        elif match := re.match(r"(?!ST|BAR|SYNCS)(\S+) (?:P\w, )?R(\d+)", line):
            count = 4 if ".128" in match[1] else 2 if re.search(r"\.64|WIDE|CS2R", match[1]) else 1
            if set(range(int(match[2]), int(match[2]) + count)) & open_group.union(*committed):
                faults.add(at)
        pending += [(after, committed, open_group) for after in _successors(instructions, at)]
    return [instructions[at].text for at in sorted(faults)]


def _successors(instructions, at):
    """Every instruction takes 16 bytes. A branch may have a condition among its operands."""
    text, *_, is_predicated = instructions[at]
    branch = re.fullmatch(r"BRA\S* (.+, )?(0x\w+)", text)
    leaves = not is_predicated and (text == "EXIT" or (branch and not branch[1]))
    return [at + 1] * (not leaves) + ([int(branch[2], 16) // 16] if branch else [])
