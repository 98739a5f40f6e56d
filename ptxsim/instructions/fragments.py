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

from ptxsim.decoding import Instruction
from ptxsim.faults import IllegalOperation
from ptxsim.floats import SUB_BYTE_BITS, VALUES
from ptxsim.lanes import ALL_LANES, Array, Registers

ELEMENT_BYTES = {"f16": 2, "bf16": 2, "e5m2": 1, "e4m3": 1, "u8": 1, "s8": 1}
ACCUMULATOR_OF = {name: "s32" if name in ("s8", "u8") else "f32" for name in ELEMENT_BYTES}

# For each kind of MMA with block scales: how many a row can have.
_SCALE_COUNTS = {"mxf8f6f4": (1,), "mxf4": (2,), "mxf4nvf4": (2, 4)}


def _in_a_byte(values: Array, shift: int = 0) -> Array:
    """Decodes codes that do not fill their byte. If another bit is set, the value is NaN."""
    table = np.full(256, np.nan)
    table[np.arange(len(values)) << shift] = values
    return table


with np.errstate(invalid="ignore"):
    _TABLES = {name: table.astype(np.float64) for name, table in VALUES.items()}
_TABLES |= {
    "u8": np.arange(256, dtype=np.float64),
    "s8": np.arange(256).astype(np.int8).astype(np.float64),
    "ue4m3": _in_a_byte(VALUES["e4m3"][:128]),
    "e2m1x2": _TABLES["e2m1"][np.arange(256)[:, None] >> [0, 4] & 15],  # two values for a byte
    **{name: _in_a_byte(VALUES[name], 6 - bits) for name, bits in SUB_BYTE_BITS.items()},
}


def need_whole_warp(lanes: int) -> None:
    if lanes != ALL_LANES:
        raise IllegalOperation(f"only lanes {lanes:#010x} are left to execute it")


def uniform(values: Array) -> int:
    if values.tobytes() != values[:1].tobytes() * len(values):
        raise IllegalOperation("an operand differs between lanes")
    return int(values.item(0))


def values_of(data: Array, element: str) -> Array:
    """Decodes bytes, along the last axis."""
    return _TABLES[element].take(data.view(f"u{ELEMENT_BYTES.get(element, 1)}"), axis=0)


def unpad(chunks: Array, bits: int) -> Array:
    """A chunk of 16 bytes starts with 16 codes of `bits` each. Gives every code its own byte."""
    digits = np.unpackbits(chunks[:, : 2 * bits], axis=1, bitorder="little")
    return np.packbits(digits.reshape(-1, 16, bits), axis=2, bitorder="little").reshape(-1, 16)


def take_scale_count(i: Instruction, kind: str, by_block: bool = False) -> int:
    """How many block scales a row has. `by_block` allows the spelling by the size of a block."""
    if kind not in _SCALE_COUNTS:
        return 0
    i.need("block_scale")
    names = {f"scale_vec::{count}X": count for count in _SCALE_COUNTS[kind]}
    if by_block:
        names |= {"block16" if count == 4 else "block32": count for count in _SCALE_COUNTS[kind]}
    name = i.need(*names) if kind == "mxf4nvf4" else i.take(*names)
    return names[name] if name else _SCALE_COUNTS[kind][0]


def scaled(values: Array, scale_bytes: Array, first: int, count: int, scale_type: str) -> Array:
    """Scales [rows, K] in `count` blocks, by some of the [rows, 4] bytes."""
    if first not in range(0, 4, count):
        raise IllegalOperation(f"{count} scales cannot start at byte {first}")
    scales = _TABLES[scale_type].take(scale_bytes[:, first : first + count])
    result: Array = values * scales.repeat(values.shape[1] // count, axis=1)
    return result


def _words(registers: Registers, slots: list[int], dtype: type) -> Array:
    return np.frombuffer(b"".join([registers[slot] for slot in slots]), dtype)  # type: ignore[misc]


def operand_reader(slots: list[int], rows: int, element: str) -> Callable[[Registers], Array]:
    """Reads [rows, K] from tiles that run down the rows first and then along K."""
    tiles = np.arange(32 * len(slots)).reshape(-1, rows // 8, 8, 4)  # K tile, row tile, row, word
    order = tiles.transpose(1, 2, 0, 3).reshape(rows, -1)
    table, code = _TABLES[element], np.dtype(f"u{ELEMENT_BYTES.get(element, 1)}")
    if table.ndim > 1:
        return lambda r: table[_words(r, slots, np.uint32).take(order).view(code)].reshape(rows, -1)
    return lambda r: table.take(_words(r, slots, np.uint32).take(order).view(code))


@cache
def _accumulator_order(columns: int) -> Array:
    """Returns the index of each register and lane in the flattened [16, columns] matrix."""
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
