"""Reads machine code, for the one fault of ptxas that the simulator cannot see in the PTX."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest


def disassemble(binary, folder):
    """With the cuobjdump that Triton brings."""
    if (triton := find_spec("triton")) is None:
        pytest.skip("needs Triton")
    tool = Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"
    (cubin := folder / "kernel.cubin").write_bytes(binary.cubin)
    path = {"PATH": str(tool.parent)}  # for nvdisasm
    text = subprocess.check_output([tool, "-sass", cubin], text=True, env=path)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;", text)


def overwritten_operands(instructions):
    """Those that write a register which a wgmma before them may still be reading as operand A."""
    committed, open_group, faults = [], set(), []
    for line in instructions:
        if match := re.match(r"\wGMMA\S* R\d+, R(\d+)", line):
            open_group |= set(range(int(match[1]), int(match[1]) + 4))
            if "gsb0" in line:
                committed, open_group = [*committed, open_group], set()
        elif match := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", line):
            committed = committed[::-1][: int(match[1])][::-1]
        elif match := re.match(r"(?!ST|BAR|SYNCS)(\S+) (?:P\w, )?R(\d+)", line):
            count = 4 if ".128" in match[1] else 2 if re.search(r"\.64|WIDE|CS2R", match[1]) else 1
            if set(range(int(match[2]), int(match[2]) + count)) & open_group.union(*committed):
                faults.append(line)
    return faults
