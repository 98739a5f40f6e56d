"""Probes of one instruction on one lane's operands: edge cases first, then random values."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from .probe import Probe, Tolerance, noise

_CASES = 256
_FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}  # exponent, mantissa
# Ties and limits of the narrower floats and of the integers.
_NUMBERS = [
    *(0.0, 0.5, 1.0, 1.5, 2.5, 127.5, 255.5, 448.0, 464.0, 465.0, 32767.5, 57344.0, 61440.0),
    *(65504.0, 65519.0, 65520.0, 2.0**31, 2.0**32, 2.0**63, 2.0**64, 2.0**127, 3.4e38, np.inf),
    *(2.0**-9, 2.0**-10, 3 * 2.0**-10, 2.0**-17, 2.0**-24, 2.0**-25, 2.0**-126, 2.0**-130),
]


def _bits(kind: str) -> int:
    if kind in ("pred", "count", "e4m3x2", "e5m2x2"):
        return 16 if kind.endswith("x2") else 32
    return int(kind.removesuffix("x2").lstrip("bfus")) * (2 if kind.endswith("x2") else 1)


def _float_cases(kind: str, seed: str) -> tuple[np.ndarray, np.ndarray]:
    exponent, mantissa = _FLOATS[kind]
    bits, bias = 1 + exponent + mantissa, (1 << exponent - 1) - 1
    with np.errstate(over="ignore"):
        native = np.array(_NUMBERS, "f4" if kind == "bf16" else f"f{bits // 8}")
    edges = native.view(f"u{native.itemsize}").astype("u8") >> 8 * native.itemsize - bits
    infinity = (1 << exponent) - 1 << mantissa
    edges = np.append(edges, np.array([1, infinity - 1, infinity | 1 << mantissa - 1], "u8"))

    # Half of the mantissas are cut short at a random bit, which makes ties and exact results.
    words = noise(seed, _CASES, "u8")
    cut = noise(seed + "cut", _CASES).astype("u8") % mantissa * (words >> 62 & 1)
    power = bias - 10 + noise(seed + "power", _CASES).astype("u8") % 20
    fraction = (words & (1 << mantissa) - 1) >> cut << cut
    random = words >> 63 << bits - 1 | power << mantissa | fraction
    return np.concatenate([edges, edges | 1 << bits - 1]), random


def _cases(kind: str, seed: str, in_order: bool) -> np.ndarray:
    bits = _bits(kind)
    if kind in ("e4m3x2", "e5m2x2"):
        return np.arange(_CASES, dtype="u8") * 255 + 255  # every code in each half
    if kind == "count":
        return noise(seed, _CASES).astype("u8") % 70
    if kind.endswith("x2"):
        low, high = (_cases(kind[:-2], seed + half, in_order and half == "l") for half in "lh")
        return low | high << 16
    if kind in _FLOATS:
        edges, values = _float_cases(kind, seed)
    else:
        tops = [1 << n for n in (1, 7, 8, 15, 16, 24, 31, 32, 63) if n < bits]
        near = [sign * top + step for top in tops for sign in (1, -1) for step in (-1, 0, 1)]
        edges = np.array([n % (1 << bits) for n in (0, *near)], "u8")
        shifts = noise(seed + "shift", _CASES).astype("u8") % bits * (np.arange(_CASES) % 2 == 0)
        values = noise(seed, _CASES, "u8") >> 64 - bits >> shifts
    picks = np.arange(len(edges)) if in_order else noise(seed + "pick", _CASES // 2) % len(edges)
    values[: len(picks)] = edges[picks]
    return values


def _register(kind: str, index: int) -> str:
    return f"%p{index}" if kind == "pred" else f"%{'hhrrdddd'[_bits(kind) // 8 - 1]}{index}"


def scalar(
    opcode: str,
    result: str,
    *sources: str,
    tail: str = "",
    tolerance: Tolerance | None = None,
    adjust: Callable[[list[np.ndarray]], None] | None = None,
) -> Probe:
    """`opcode result, *sources, tail`. `adjust` may change the bits of the sources."""
    name = opcode + tail.replace(" ", "") + (f".{adjust.__name__[1:]}" if adjust else "")
    columns = [_cases(kind, f"{i}{kind}", len(sources) == 1) for i, kind in enumerate(sources)]
    if adjust:
        adjust(columns)
    lines = [f"mad.wide.u32 %d7, %t, {8 * len(sources)}, %in;"]
    for index, kind in enumerate(sources, 1):
        target = f"%r{index}" if kind == "pred" else _register(kind, index)
        lines.append(f"ld.global.b{_bits(kind)} {target}, [%d7+{8 * (index - 1)}];")
        if kind == "pred":
            lines.append(f"and.b32 {target}, {target}, 1; setp.ne.b32 %p{index}, {target}, 0;")
    operands = ", ".join(_register(kind, i) for i, kind in enumerate((result, *sources)))
    lines.append(f"{opcode} {operands}{tail};")
    if result == "pred":
        lines.append("selp.b16 %h0, 1, 0, %p0;")
        result = "u8"
    width = _bits(result) // 8
    lines.append(f"mad.wide.u32 %d7, %t, {width}, %out;")
    lines.append(f"st.global.b{8 * width} [%d7], {_register(result, 0)};")
    data = np.stack(columns, axis=1).tobytes()
    return Probe(name, "\n".join(lines), data, width * _CASES, _CASES, tolerance=tolerance)


def _uniform(opcodes: str, arity: int, **options: object) -> Iterator[Probe]:
    """Instructions whose operands all have the type that ends the opcode."""
    for opcode in opcodes.split():
        yield scalar(opcode, *[opcode.rpartition(".")[2]] * (1 + arity), **options)


def _nonzero(columns: list[np.ndarray]) -> None:
    columns[-1][columns[-1] == 0] = 3


def _small(columns: list[np.ndarray]) -> None:
    """Finite f32 values lose their exponent's top bit, and so lie under 2."""
    columns[0][columns[0] & 0x7F80_0000 != 0x7F80_0000] &= 0xBFFF_FFFF


def _bytes(columns: list[np.ndarray]) -> None:
    """Every byte in each half. As 16-bit floats they are subnormal, or only just normal."""
    columns[0] = np.arange(_CASES, dtype="u8") * 0xFFFF + 0xFF
    columns[1] &= 0x00FF_00FF


def _bytes_times_large(columns: list[np.ndarray]) -> None:
    """What a weight decoder computes. The exponents of the factor lie just under the top."""
    columns[0] = np.arange(_CASES, dtype="u8") * 0xFFFF + 0xFF
    columns[1] = columns[1] & 0x83FF_83FF | 0x7800_7800


def _conversions() -> Iterator[Probe]:
    forms = """
        f32.f16 f32.bf16 f64.f32 ftz.f32.f32 sat.f32.f32 rn.f32.f64 rz.f32.f64 rn.f16.f64
        rn.f16.f32 rz.f16.f32 rm.f16.f32 rp.f16.f32 rn.relu.f16.f32 rn.satfinite.f16.f32
        rn.sat.f16.f32 rn.bf16.f32 rz.bf16.f32 rn.relu.bf16.f32 rn.satfinite.bf16.f32
        rn.bf16.f16 rn.f16.bf16 rni.f32.f32 rzi.f32.f32 rmi.f32.f32 rpi.f32.f32 rni.f16.f16
        rni.s32.f32 rzi.s32.f32 rmi.s32.f32 rpi.s32.f32 rzi.u32.f32 rzi.s64.f32 rzi.u64.f32
        rni.sat.s8.f32 rni.sat.u8.f32 rzi.s16.f32 rzi.u16.f32 rni.s32.f16 rzi.s32.bf16 rzi.s32.f64
        rn.f32.s32 rz.f32.s32 rn.f32.u32 rp.f32.u32 rn.f32.s64 rn.f32.u64 rn.f32.s16 rn.f32.u16
        rni.s8.f32 rzi.u8.f32 rzi.ftz.s32.f32 rzi.u16.f16
        rn.f32.s8 rn.f32.u8 rn.f16.s32 rn.f16.u16 rn.bf16.s32 rn.f64.s64
        s32.s8 u32.u8 s32.s16 u32.u16 u16.u32 s64.s32 u64.u32 u32.u64 sat.s8.s32 sat.u8.s32
        sat.s32.u32 rn.f16x2.e4m3x2 rn.f16x2.e5m2x2 rn.relu.f16x2.e4m3x2
        rn.satfinite.e4m3x2.f16x2 rn.satfinite.e5m2x2.f16x2
    """
    for form in forms.split():
        yield scalar(f"cvt.{form}", *form.split(".")[-2:])
    pairs = """
        rn.f16x2 rz.f16x2 rn.relu.f16x2 rn.satfinite.f16x2 rn.bf16x2 rz.bf16x2 rn.satfinite.bf16x2
        rn.satfinite.e4m3x2 rn.satfinite.e5m2x2 rn.satfinite.relu.e4m3x2
    """
    for form in pairs.split():
        yield scalar(f"cvt.{form}.f32", form.rpartition(".")[2], "f32", "f32")
    for form in ("rzi.u32.f64", "rzi.s16.f64", "rn.bf16.f64", "f64.f16", "rn.f64.s32"):
        yield scalar(f"cvt.{form}", *form.split(".")[-2:])
    for kind in ("s8", "u8"):
        yield scalar(f"cvt.pack.sat.{kind}.s32.b32", "b32", "s32", "s32", "b32")


def _arithmetic() -> Iterator[Probe]:
    for kind in ("f16x2", "bf16x2", "f32"):
        yield from _uniform(f"add.rn.{kind} sub.rn.{kind} mul.rn.{kind} min.{kind} max.{kind}", 2)
        yield from _uniform(f"min.NaN.{kind} max.NaN.{kind}", 2)
        yield from _uniform(f"fma.rn.{kind}", 3)
        yield from _uniform(f"neg.{kind} abs.{kind}", 1)
    yield from _uniform("add.rz.f32 add.rm.f32 mul.rp.f32 add.ftz.f32 mul.ftz.f32 add.sat.f32", 2)
    yield from _uniform("add.rn.f16 mul.rn.bf16 div.rn.f32 copysign.f32 mul.rn.f64", 2)
    yield from _uniform("fma.rm.f32 fma.rz.f32 fma.rn.ftz.f32 fma.rn.sat.f32", 3)
    yield from _uniform("fma.rn.f16 fma.rn.bf16 fma.rn.relu.f16x2", 3)
    yield from _uniform("div.rz.f32 div.rn.ftz.f32 min.ftz.f32 max.ftz.NaN.f32 div.rn.f64", 2)
    yield from _uniform("fma.rn.f64", 3)
    yield from _uniform("rcp.rn.f32 sqrt.rn.f32 abs.ftz.f32", 1)
    for relation in "eq ne lt ge equ neu ltu geu num nan lt.ftz".split():  # noqa: SIM905
        yield scalar(f"setp.{relation}.f32", "pred", "f32", "f32")
    for kind in ("f16", "bf16", "f64"):
        yield scalar(f"setp.gt.{kind}", "pred", kind, kind)
    for test in ("finite", "infinite", "number", "notanumber", "normal", "subnormal"):
        yield scalar(f"testp.{test}.f32", "pred", "f32")
    yield scalar("selp.f32", "f32", "f32", "f32", "pred")


def _subnormals() -> Iterator[Probe]:
    for kind in ("f16x2", "bf16x2"):
        yield from _uniform(f"add.rn.{kind} sub.rn.{kind}", 2, adjust=_bytes)
        yield from _uniform(f"mul.rn.{kind}", 2, adjust=_bytes_times_large)
        yield from _uniform(f"fma.rn.{kind}", 3, adjust=_bytes_times_large)


def _approximations() -> Iterator[Probe]:
    two_ulp = Tolerance("f32", 2.0**-22, 2.0**-148)
    unary = "ex2.approx ex2.approx.ftz rcp.approx rcp.approx.ftz sqrt.approx sqrt.approx.ftz"
    for opcode in [*unary.split(), "rsqrt.approx", "rsqrt.approx.ftz"]:
        yield from _uniform(f"{opcode}.f32", 1, tolerance=two_ulp)
    yield from _uniform("div.approx.f32 div.approx.ftz.f32 div.full.f32", 2, tolerance=two_ulp)
    near_one = Tolerance("f32", 2.0**-22, 2.0**-22)
    yield from _uniform("lg2.approx.f32 lg2.approx.ftz.f32", 1, tolerance=near_one)
    on_the_circle = Tolerance("f32", 0, 2.0**-19)
    yield from _uniform("sin.approx.f32 cos.approx.f32", 1, tolerance=on_the_circle, adjust=_small)
    yield from _uniform("tanh.approx.f32", 1, tolerance=Tolerance("f32", 2.0**-11))
    for kind, step, tiny in (("f16", 2.0**-10, 2.0**-24), ("bf16", 2.0**-7, 2.0**-126)):
        flush, tolerance = ".ftz" if kind == "bf16" else "", Tolerance(kind, step, tiny)
        yield from _uniform(
            f"tanh.approx.{kind}x2 ex2.approx{flush}.{kind}x2", 1, tolerance=tolerance
        )


def _integers() -> Iterator[Probe]:
    yield from _uniform("mul.hi.s32 mul.hi.u32 mul.hi.u64 mul.hi.s64 mul.lo.s16 min.s32 max.u32", 2)
    yield from _uniform("div.s32 rem.s32 div.u32 rem.u32 div.s64 rem.u64", 2, adjust=_nonzero)
    yield from _uniform("mad.lo.s32 mad.hi.u32 prmt.b32", 3)
    yield from _uniform("abs.s32 neg.s32 brev.b32 popc.b32 clz.b32", 1)
    yield from _uniform("bfind.u32 bfind.shiftamt.u32", 1)
    yield scalar("mul.wide.s32", "s64", "s32", "s32")
    yield scalar("mul.wide.u16", "u32", "u16", "u16")
    yield scalar("mad.wide.u32", "u64", "u32", "u32", "u64")
    for a, b in product(("s32", "u32"), repeat=2):
        yield scalar(f"dp4a.{a}.{b}", *["b32"] * 4)
    for form in ("u32.u32", "u32.u32.add", "s32.s32", "u32.s32", "s32.u32.add"):
        yield scalar(f"vabsdiff4.u32.{form}", *["b32"] * 4)
    for opcode in ("shl.b16", "shl.b32", "shl.b64", "shr.u32", "shr.s16", "shr.s32", "shr.s64"):
        yield scalar(opcode, opcode[4:], opcode[4:], "count")
    for direction, mode in product("lr", ("wrap", "clamp")):
        yield scalar(f"shf.{direction}.{mode}.b32", "b32", "b32", "b32", "count")
    for kind in ("u32", "s32", "u64", "s64"):
        yield scalar(f"bfe.{kind}", kind, kind, "count", "count")
    yield scalar("bfi.b32", "b32", "b32", "b32", "count", "count")
    for table in (0xEA, 0x6A, 0x96, 0xE8, 0x1B):
        yield from _uniform("lop3.b32", 3, tail=f", {table}")
    for opcode in ("setp.lt.s32", "setp.lt.u32", "setp.ge.s64", "setp.le.s16", "setp.hi.u32"):
        yield scalar(opcode, "pred", *[opcode[-3:]] * 2)
    yield scalar("setp.lt.xor.s32", "pred", "s32", "s32", "pred")


def probes() -> Iterator[Probe]:
    for family in (_conversions, _arithmetic, _subnormals, _approximations, _integers):
        yield from family()
