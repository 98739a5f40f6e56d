"""How matrices are spread over the registers of a warp.

Every fragment is built of tiles of 8 rows by 16 bytes, one to a register: lane l holds bytes
4 * (l % 4) to 4 * (l % 4) + 3 of row l // 4. Accumulators are the exception: a lane has two
neighbouring columns of an 8 x 8 tile, in two registers.

Sums are formed in float64 and rounded once. The hardware truncates along the way, so the two
agree exactly only where a sum is exact, and otherwise to a few units in the last place.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from ptxsim.faults import IllegalOperation
from ptxsim.floats import VALUES
from ptxsim.lanes import ALL_LANES, Array, Registers

with np.errstate(invalid="ignore"):
    _TABLES = {name: table.astype(np.float64) for name, table in VALUES.items()}
_TABLES["u8"] = np.arange(256, dtype=np.float64)
_TABLES["s8"] = np.arange(256).astype(np.int8).astype(np.float64)

ELEMENT_BYTES = {name: 2 if len(table) > 256 else 1 for name, table in _TABLES.items()}
ACCUMULATOR_OF = {name: "s32" if name in ("s8", "u8") else "f32" for name in _TABLES}


def need_whole_warp(lanes: int) -> None:
    if lanes != ALL_LANES:
        raise IllegalOperation(f"only lanes {lanes:#010x} are left to execute it")


def values_of(data: Array, element: str) -> Array:
    """Decodes bytes, along the last axis."""
    return _TABLES[element].take(data.view(f"u{ELEMENT_BYTES[element]}"))


def _words(registers: Registers, slots: list[int], dtype: type) -> Array:
    return np.frombuffer(b"".join([registers[slot] for slot in slots]), dtype)  # type: ignore[misc]


def operand_reader(slots: list[int], rows: int, element: str) -> Callable[[Registers], Array]:
    """Reads [rows, K] from tiles that run down the rows first and then along K."""
    tiles = np.arange(32 * len(slots)).reshape(-1, rows // 8, 8, 4)  # K tile, row tile, row, word
    order = tiles.transpose(1, 2, 0, 3).reshape(rows, -1)
    table, code = _TABLES[element], np.dtype(f"u{ELEMENT_BYTES[element]}")
    return lambda r: table.take(_words(r, slots, np.uint32).take(order).view(code))


@cache
def _accumulator_order(columns: int) -> Array:
    """For each register and lane, its index in the flattened [16, columns] matrix."""
    # row tile, row, column tile, pair of columns, column in the pair
    matrix = np.arange(16 * columns).reshape(2, 8, columns // 8, 4, 2)
    return matrix.transpose(2, 0, 4, 1, 3).reshape(-1, 32)


def accumulate(
    registers: Registers,
    product: Array,
    addend: list[int] | None,
    result: list[int],
    kind: str,
    saturates: bool,
) -> None:
    """`result = product + addend`, for a [16, N] product and accumulators of type `kind`."""
    dtype = np.float32 if kind == "f32" else np.int32
    total = product.take(_accumulator_order(product.shape[1]))
    if addend is not None:
        total += _words(registers, addend, dtype).reshape(total.shape)
    if saturates:
        total = total.clip(-(2**31), 2**31 - 1)
    exact = total if kind == "f32" else total.astype(np.int64)  # integers wrap
    for slot, row in zip(result, exact.astype(dtype).view(np.uint32), strict=True):
        registers[slot] = row
