"""`tcgen05.mma`.

Each CTA of a pair holds half of the rows of A and D, and half of the rows of B, which both use.
The rows of D that one CTA holds lie in its tensor memory like this, as do those of an A there:

    128 rows              row r in lane r
    64 rows, alone        row r in lane 32 * (r // 16) + r % 16, or 16 lanes further
    64 rows, in a pair    row r in lane r for the first half of N, and in lane 64 + r for the other

The scales of row r are in lane r % 32 of column r // 32, and again in every other 32 lanes.
"""

import numpy as np

from ptxsim.decoding import Effect, Instruction, each_lane, effect
from ptxsim.faults import IllegalOperation, TensorMemoryMisuse, Unsupported
from ptxsim.floats import SUB_BYTE_BITS
from ptxsim.instructions.fragments import (
    ELEMENT_BYTES,
    scaled,
    take_scale_count,
    unpad,
    values_of,
)
from ptxsim.instructions.matrix_descriptor import K_BYTES, k_major, mn_major, read_chunks
from ptxsim.instructions.tcgen05.common import check_descriptor, ctas_of, take_group
from ptxsim.instructions.tcgen05.instruction_descriptor import ELEMENTS, Mma, Operand, decode
from ptxsim.lanes import WARP_SIZE, Array
from ptxsim.machine import Cta, Warp
from ptxsim.tensor_memory import ALL_BANDS, BAND, TensorMemory, split_address
from ptxsim.tensor_order import Access, Issuer


def _from_shared(cta: Cta, descriptor: int, rows: int, form: Operand, access: Access) -> Array:
    """Returns [rows, K]."""
    check_descriptor(descriptor)
    if form.is_mn_major:
        chunks = mn_major(descriptor, 0, rows, ELEMENT_BYTES[form.element])
    else:
        chunks = k_major(descriptor, 0, rows)
    data = read_chunks(cta.shared, chunks, access.warp.clock, access.stamp)
    if bits := SUB_BYTE_BITS.get(form.element):
        data = unpad(data, bits) << 6 - bits
    values = values_of(data, form.element)
    return values.reshape(-1, rows).T if form.is_mn_major else values.reshape(rows, -1)


def _column_of(name: str, address: int, first_lane: int) -> int:
    lane, column = split_address(address)
    if lane != first_lane:
        raise TensorMemoryMisuse(f"{name} must start at lane {first_lane}, not at {lane}")
    return column


def _from_tensor_memory(
    memory: TensorMemory, address: int, bands: slice, form: Operand, access: Access
) -> Array:
    """Returns [lanes, K]."""
    if form.is_mn_major:
        raise IllegalOperation("an A in tensor memory cannot be transposed")
    if form.element in SUB_BYTE_BITS:
        raise Unsupported(f"an A of {form.element}, padded to bytes, in tensor memory")
    words = memory.read(bands, _column_of("A", address, BAND * bands.start), K_BYTES // 4, access)
    return values_of(words.view(np.uint8), form.element).reshape(len(words), -1)


def _scale_bytes(memory: TensorMemory, address: int, rows: int, access: Access) -> Array:
    """Returns [rows, 4]."""
    column, (whole, rest) = _column_of("scales", address, 0), divmod(rows, WARP_SIZE)
    parts = []
    if whole:
        words = memory.read(ALL_BANDS, column, whole, access)
        parts.append(words.reshape(4, WARP_SIZE, whole).transpose(0, 2, 1).reshape(4, -1))
    if rest:
        bands = ALL_BANDS if rest > BAND else slice(0, ALL_BANDS.stop, 2)
        parts.append(memory.read(bands, column + whole, 1, access).reshape(4, -1)[:, :rest])
    copies = np.ascontiguousarray(np.hstack(parts))
    if (copies != copies[0]).any():
        raise TensorMemoryMisuse(
            f"the scales at column {column} differ between the four quarters of the lanes"
        )
    scale_bytes: Array = copies[0].view(np.uint8).reshape(rows, 4)
    return scale_bytes


def _accumulate(
    memory: TensorMemory,
    bands: slice,
    column: int,
    total: Array,
    adds: bool,
    mma: Mma,
    access: Access,
) -> None:
    is_integer = mma.a.element in ("s8", "u8")
    dtype = np.int32 if is_integer else np.float32
    if adds:
        total += memory.read(bands, column, total.shape[1], access).view(dtype)
    if mma.saturates:
        total = total.clip(-(2**31), 2**31 - 1)
    exact = total.astype(np.int64) if is_integer else total  # integers wrap
    memory.write(bands, column, exact.astype(dtype).view(np.uint32), access)


class _Multiply:
    def __init__(self, i: Instruction) -> None:
        self.group = take_group(i)
        self.kind = i.need(*[f"kind::{kind}" for kind in ELEMENTS]).removeprefix("kind::")
        if self.kind == "i8":
            i.need_target("sm_100a", "sm_110a")
        if any(modifier.startswith("scale_vec") for modifier in i.modifiers):
            i.need_target("sm_100a", "sm_103a", "sm_110a")
        self.scales = take_scale_count(i, self.kind, by_block=True)
        self.d = i.address()
        self.a = i.address() if i.operands[0].startswith("[") else i.source(64)
        self.b, self.descriptor = i.source(64), i.source(32)
        self.scale_addresses = [i.address() for _ in range(2 if self.scales else 0)]
        has_mask = not self.scales and i.operands[0].startswith("{")
        self.disabled_lanes = i.sources(32, 4 * self.group) if has_mask else []
        self.adds = i.predicate()

    def __call__(self, warp: Warp, thread: int) -> None:
        r, group = warp.registers, self.group
        if any(r[slot].item(thread) for slot in self.disabled_lanes):
            raise Unsupported("a tcgen05.mma that disables lanes")
        if warp.cta.rank % group:
            raise Unsupported("a tcgen05.mma from the odd CTA of a pair")
        mma = decode(r[self.descriptor].item(thread), self.kind, group, self.scales)
        if not isinstance(self.a, int) and mma.m > 64 and mma.n % (16 * group):
            raise Unsupported(
                f"N = {mma.n} with A in tensor memory: the manual allows it, but CUTLASS wants a "
                f"multiple of {16 * group}"
            )
        address, rows = self.d.of_lane(r, thread), mma.m // group
        bands = ALL_BANDS
        if mma.m == 64:
            bands = slice(int(split_address(address)[0] == BAND), ALL_BANDS.stop, 2)
        column = _column_of("D", address, BAND * bands.start)
        accumulator = address, mma.m, mma.n, self.kind
        access, ctas = warp.unit(Issuer).issue(thread, accumulator), ctas_of(warp, group)

        descriptor = r[self.b].item(thread)
        whole_b = np.vstack(
            [_from_shared(cta, descriptor, mma.n // group, mma.b, access) for cta in ctas]
        )
        for cta in ctas:
            memory, b = cta.unit(TensorMemory), whole_b
            if isinstance(self.a, int):
                a = _from_shared(cta, r[self.a].item(thread), rows, mma.a, access)
            else:
                a = _from_tensor_memory(memory, self.a.of_lane(r, thread), bands, mma.a, access)
            if self.scales:
                a_at, b_at = (at.of_lane(r, thread) for at in self.scale_addresses)
                a = self._scaled(a, _scale_bytes(memory, a_at, rows, access), mma.a, mma)
                b = self._scaled(b, _scale_bytes(memory, b_at, mma.n, access), mma.b, mma)
            if (rows, group) == (64, 2):
                first, second = np.vsplit(b, 2)
                product = np.vstack([a[:rows].dot(first.T), a[-rows:].dot(second.T)])
            else:
                product = a.dot(b.T)
            _accumulate(
                *(memory, bands, column, -product if mma.negates else product),
                *(self.adds(r).item(thread), mma, access._replace(accumulator=accumulator)),
            )

    def _scaled(self, values: Array, scale_bytes: Array, form: Operand, mma: Mma) -> Array:
        return scaled(values, scale_bytes, form.first_scale, self.scales, mma.scale_type)


@effect("tcgen05.mma")
def multiply(i: Instruction) -> Effect:
    return each_lane(_Multiply(i))
