"""Gives every name and literal of an entry a slot in the register file.

Literals, special registers and the addresses of variables are slots like any other, so an
instruction never asks what kind of operand it has.
"""

import re

import numpy as np

from ptxsim.faults import Unsupported
from ptxsim.lanes import Array, Registers, broadcast
from ptxsim.syntax import Entry, Scope, Variable, integer

# The driver keeps the first kilobyte of a CTA's shared memory, so 0 is never a valid address.
SHARED_START = 1024
TIMER = "%globaltimer"

_SPECIAL = re.compile(
    r"%(n?(tid|ctaid|clusterid)|cluster_n?ctaid)\.[xyz]"
    r"|%(laneid|warpid|cluster_n?ctarank|dynamic_smem_size|lanemask_(eq|lt|le|gt|ge))"
)


class Symbols:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.initial: Registers = []  # what a warp starts with; true registers are poisoned
        self.names: list[str] = []
        self.special: dict[str, int] = {}  # filled in for each warp
        self.shared_addresses: list[int] = []  # slots that get their CTA's rank added
        self.cta_group: int | None = None  # on which all tcgen05 instructions must agree
        self._slots: dict[tuple[object, ...], int] = {}

        self.addresses: dict[str, int] = {}
        self.parameter_bytes = self._place(self.variables("param"), 0)
        self.local_bytes = self._place(self.variables("local"), 0)
        shared = self.variables("shared")
        self.dynamic_start = self._place(sorted(shared, key=lambda v: not v.nbytes), SHARED_START)
        self.tables = {v.name: self._table(v) for v in self.variables("global", "const")}

    def variables(self, *spaces: str) -> list[Variable]:
        return [variable for variable in self.entry.variables if variable.space in spaces]

    def _place(self, variables: list[Variable], end: int) -> int:
        for variable in variables:
            self.addresses[variable.name] = start = end + -end % variable.alignment
            end = start + variable.nbytes
        return end

    def _table(self, variable: Variable) -> Array:
        """A module's variable lives in host memory, like all other global memory."""
        room = np.zeros(variable.nbytes + variable.alignment, np.uint8)
        table = room[-room.ctypes.data % variable.alignment :][: variable.nbytes]
        table[: len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
        self.addresses[variable.name] = table.ctypes.data
        return table

    def _slot(self, key: tuple[object, ...], name: str, value: int, bits: int) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.initial)
            self.initial.append(broadcast(value, bits))
            self.names.append(name)
        return self._slots[key]

    def register(self, name: str, scope: Scope) -> int | None:
        declared = self.entry.registers
        family = name.rstrip("0123456789") + "<>"
        while scope:
            if bits := declared.get((scope, name)) or declared.get((scope, family)):
                return self._slot((scope, name), name, -1, bits)
            scope = scope[:-1]
        return None

    def sink(self, bits: int) -> int:
        return self._slot(("_", bits), "_", -1, bits)

    def literal(self, value: int, bits: int) -> int:
        return self._slot((value, bits), str(value), value, bits)

    def value(self, text: str, scope: Scope, bits: int) -> int:
        """The slot of any operand. `bits` is the width to give one that has none of its own."""
        if (slot := self.register(text, scope)) is not None:
            return slot
        if text == TIMER or _SPECIAL.fullmatch(text):
            slot = self._slot((text,), text, 0, 64 if text == TIMER else 32)
            return self.special.setdefault(text, slot)
        name, _, offset = text.partition("+")
        if name not in self.addresses:
            return self.literal(32 if text == "WARP_SZ" else integer(text), bits)
        slot = self._slot((text, bits), text, self.addresses[name] + integer(offset or "0"), bits)
        is_shared = any(variable.name == name for variable in self.variables("shared"))
        if is_shared and slot not in self.shared_addresses:
            self.shared_addresses.append(slot)
        return slot

    def bits(self, slot: int) -> int:
        value = self.initial[slot]
        return 1 if value.dtype == np.bool_ else 8 * value.itemsize

    def label(self, name: str, scope: Scope) -> int:
        """The index of the statement that follows a label."""
        while scope:
            if (scope, name) in self.entry.labels:
                return self.entry.labels[scope, name]
            scope = scope[:-1]
        raise Unsupported(f"unknown label {name}")
