"""Tiled tensor maps: their 128 bytes, and the boxes that they cut out of global memory."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from ptxsim.faults import IllegalOperation, Misaligned, Unsupported
from ptxsim.lanes import POISON, Array
from ptxsim.memory import Memory

TENSOR_MAP_BYTES = 128
_MAX_RANK = 5
# The driver's encoding is private, so this one is the simulator's own.
_LAYOUT = struct.Struct("<8sQBBBB5Q4Q5H")
_MAGIC = b"ptxsimTM"


def encode_tensor_map(
    *,
    address: int,
    element_bytes: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int = 0,
    padded_bits: int | None = None,
) -> bytes:
    """Stands for cuTensorMapEncodeTiled without interleave, with unit steps and zero fill.

    Dimensions are innermost first. `strides` are in bytes and leave out the innermost.
    `padded_bits` of 4 or 6 stands for the types 16U4_ALIGN16B and 16U6_ALIGN16B. Sizes then count
    values, and `element_bytes` is the 1 that each takes in shared memory.
    """

    def require(condition: bool, name: str, value: object, rule: str) -> None:
        if not condition:
            raise ValueError(f"{name}={value}: {rule}")

    rank = len(shape)
    require(1 <= rank <= _MAX_RANK, "shape", shape, "expected 1 to 5 dimensions")
    require(len(strides) == rank - 1, "strides", strides, f"expected {rank - 1} of them")
    require(len(box) == rank, "box", box, f"expected {rank} dimensions")
    require(element_bytes in (1, 2, 4, 8), "element_bytes", element_bytes, "expected 1, 2, 4 or 8")
    require(swizzle in (0, 32, 64, 128), "swizzle", swizzle, "expected 0, 32, 64 or 128")
    require(address > 0 and address % 16 == 0, "address", address, "expected a multiple of 16")
    require(all(1 <= n <= 2**32 for n in shape), "shape", shape, "expected sizes of 1 to 2**32")
    require(
        all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides),
        *("strides", strides, "expected multiples of 16 below 2**40"),
    )
    require(all(1 <= n <= 256 for n in box), "box", box, "expected sizes of 1 to 256")
    row_bytes = box[0] * element_bytes
    require(row_bytes % 16 == 0, "box", box, "a row must be a multiple of 16 bytes")
    require(not swizzle or row_bytes <= swizzle, "box", box, f"a row must fit in {swizzle} bytes")
    if padded_bits is not None:
        require(padded_bits in (4, 6), "padded_bits", padded_bits, "expected 4 or 6")
        require(element_bytes == 1, "element_bytes", element_bytes, "padded values take 1")
        require(swizzle in (0, 128), "swizzle", swizzle, "padded values allow 0 or 128")
        require(address % 32 == 0, "address", address, "padded values need a multiple of 32")
        require(all(s % 32 == 0 for s in strides), "strides", strides, "expected multiples of 32")
        require(shape[0] % 128 == 0, "shape", shape, "a row must be a multiple of 128 values")
        require(box[0] == 128, "box", box, "a row must be 128 values")

    unused = [0] * (_MAX_RANK - rank)
    fields = [*shape, *unused, *strides, *unused, *box, *unused]
    packed = _LAYOUT.pack(_MAGIC, address, element_bytes, padded_bits or 0, swizzle, rank, *fields)
    return packed.ljust(TENSOR_MAP_BYTES, b"\0")


def swizzled(offsets: Array, span: int) -> Array:
    """Where 16-byte chunks really lie: bits 7 and up of the address are XORed into bits 4 and up,
    three of them for a span of 128 bytes, two for 64 and one for 32."""
    return offsets ^ (offsets >> 3 & span - 16) if span else offsets


@dataclass(frozen=True)
class TensorMap:
    """The tensor as bytes: the innermost size and box are multiplied by the element size."""

    address: int
    element_bits: int
    swizzle: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @property
    def box_bytes(self) -> int:
        return prod(self.box)

    def as_in_shared(self, data: Array) -> Array:
        """Values of less than a byte are padded: each 16 of them start a chunk of 16 bytes."""
        if self.element_bits >= 8:
            return data
        groups = data.reshape(-1, 2 * self.element_bits)
        return np.pad(groups, [(0, 0), (0, 16 - groups.shape[1])], constant_values=POISON)

    def window(
        self, memory: Memory, corner: Sequence[int], write: bool, early: bool
    ) -> tuple[Array, tuple[slice, ...]] | None:
        """The part of a box that lies inside the tensor, if any: a view of it in global memory,
        and where it is in the box. Both have the outermost dimension first."""
        if len(corner) != len(self.shape):
            raise IllegalOperation(f"{len(corner)} coordinates for {len(self.shape)} dimensions")
        if self.element_bits < 8 and write:
            raise Unsupported("a tensor store of padded values")
        if self.element_bits < 8 and corner[0] % 128:
            raise Misaligned(f"the box starts {corner[0]} values into a row: not a multiple of 128")
        corner = [corner[0] * self.element_bits // 8, *corner[1:]]
        if corner[0] % 16:
            raise Misaligned(f"the box starts {corner[0]} bytes into a row: not a multiple of 16")
        if write and min(corner) < 0:
            raise IllegalOperation(f"a tensor store at the negative coordinates {corner}")
        shape = list(self.shape)
        if write:  # an H100 stores the whole of the 16 bytes in which a row ends
            shape[0] += -shape[0] % 16
        start, last, sizes, part = self.address, self.address, [], []
        for at, extent, size, stride in zip(corner, self.box, shape, self.strides, strict=True):
            low, high = max(at, 0), min(at + extent, size)
            if low >= high:
                return None
            start, last = start + low * stride, last + (high - 1) * stride
            sizes.append(high - low)
            part.append(slice(low - at, high - at))
        layout = start, last + 1, sizes[::-1], self.strides[::-1]
        inside = memory.find(start, last + 1, write, early, lambda region: region.strided(*layout))
        return inside, tuple(part[::-1])


@lru_cache(maxsize=256)
def decode_tensor_map(encoded: bytes) -> TensorMap:
    magic, address, element_bytes, padded_bits, swizzle, rank, *fields = _LAYOUT.unpack_from(
        encoded
    )
    if magic != _MAGIC:
        raise IllegalOperation("the address does not hold a tensor map")
    shape, strides, box = fields[:rank], [1, *fields[5:9]][:rank], fields[9:][:rank]
    if swizzle and (row_bytes := box[0] * element_bytes) != swizzle:
        raise Unsupported(f"a box with rows of {row_bytes} bytes under a swizzle of {swizzle}")
    bits = padded_bits or 8 * element_bytes
    shape[0], box[0] = shape[0] * bits // 8, box[0] * bits // 8
    return TensorMap(address, bits, swizzle, tuple(shape), tuple(strides), tuple(box))
