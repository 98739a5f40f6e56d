"""The 32 bits that give a `tcgen05.mma` its shape and types.

bits     without scales          with block scales
2        sparse                  sparse
3        saturate
5..4     type of D               first byte of B's scales
12..7    types of B and A        types of B and A
14..13   negate B, A             negate B, A
16..15   B, A are MN-major       B, A are MN-major
22..17   N / 8                   N / 8
23                               scales are ue8m0, not ue4m3
28..24   M / 16                  M / 16
30..29                           first byte of A's scales
31                               K is 96
"""

from dataclasses import dataclass
from functools import lru_cache

from ptxsim.faults import IllegalOperation, Unsupported

_SMALL_FLOATS = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
ELEMENTS = {
    "f16": {0: "f16", 1: "bf16"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": _SMALL_FLOATS,
    "mxf8f6f4": _SMALL_FLOATS,
    "mxf4": {1: "e2m1x2"},
    "mxf4nvf4": {1: "e2m1x2"},
}
_RESERVED, _RESERVED_WITH_SCALES = 0xE080_0043, 0x0000_004B


@dataclass(frozen=True)
class Operand:
    element: str
    is_mn_major: bool
    first_scale: int


@dataclass(frozen=True)
class Mma:
    m: int
    n: int
    a: Operand
    b: Operand
    negates: bool
    saturates: bool
    scale_type: str


@lru_cache(maxsize=256)
def decode(bits: int, kind: str, group: int, scales: int) -> Mma:
    """`scales` is the number of block scales for each row, or 0."""

    def field(shift: int, width: int = 1) -> int:
        return bits >> shift & (1 << width) - 1

    def require(condition: object, rule: str) -> None:
        if not condition:
            raise IllegalOperation(
                f"the instruction descriptor {bits:#010x} of kind::{kind} {rule}"
            )

    def operand(name: str, type_code: int, is_mn_major: int, first_scale: int) -> Operand:
        require(type_code in ELEMENTS[kind], f"gives {name} the unknown type {type_code}")
        element = ELEMENTS[kind][type_code]
        is_narrow = element.startswith(("e2", "e3"))
        require(not (is_mn_major and is_narrow), f"transposes {name}, which is {element}")
        if scales:
            require(first_scale % scales == 0, f"starts {name}'s scales at byte {first_scale}")
        return Operand(element, bool(is_mn_major), first_scale)

    require(not bits & (_RESERVED_WITH_SCALES if scales else _RESERVED), "has reserved bits set")
    require(not field(2), "is sparse")
    if field(31) or (kind in ("f16", "f8f6f4") and field(4, 2) == 0):
        raise Unsupported("a tcgen05.mma with a K of 96, or with sums in f16")
    a = operand("A", field(7, 3), field(15), field(29, 2))
    b = operand("B", field(10, 3), field(16), field(4, 2))
    require(kind != "f16" or a.element == b.element, "mixes f16 and bf16")
    require(scales or field(4, 2) == (2 if kind == "i8" else 1), "gives D the wrong type")
    require(not field(13, 2) if kind == "i8" else not field(3), "negates integers or clamps floats")
    require(not scales or field(23) or scales == 4, "has ue4m3 scales, which need blocks of 16")

    m, n = 16 * field(24, 5), 8 * field(17, 6)
    heights = [128] if scales and group == 1 else [64 * group, 128 * group]
    require(m in heights, f"has M = {m}, where cta_group::{group} allows {heights}")
    if scales and m == 64 * group:
        raise Unsupported("block scales with 64 rows in each CTA of a pair")
    is_coarse = (kind == "i8" and (n > 32 or group == 2)) or (b.is_mn_major and kind != "f16")
    step = (16 if is_coarse else 8) * group
    require(n in range(step, 257, step), f"has N = {n}: not a multiple of {step} up to 256")
    scale_type = "ue8m0" if field(23) else "ue4m3"
    return Mma(m, n, a, b, field(13) != field(14), bool(field(3)), scale_type)
