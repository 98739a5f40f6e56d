"""Probes of the MMA instructions and of the moves between shared memory and their fragments.

Most multiply small integers, whose sums are exact, so that a wrong layout cannot hide in a
tolerance. Those named `rounded` multiply full mantissas.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from .probe import Probe, Tolerance, dump_tile, fill_tile, load_words, noise, store_words, vector

# The codes of 0, 1, 2 and 3, and the sign bit.
_SMALL = {
    "f16": ([0, 0x3C00, 0x4000, 0x4200], 0x8000),
    "bf16": ([0, 0x3F80, 0x4000, 0x4040], 0x8000),
    "e4m3": ([0, 0x38, 0x40, 0x44], 0x80),
    "e5m2": ([0, 0x3C, 0x40, 0x42], 0x80),
}
_MANTISSA = {"f16": 0x3FF, "bf16": 0x7F, "e4m3": 7, "e5m2": 3}
_TILE_BYTES = 32768
_B_START = 16384
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


def _elements(kind: str, seed: str, nbytes: int, rounded: bool = False) -> bytes:
    if kind in ("s8", "u8"):
        return noise(seed, nbytes).tobytes()
    if kind in ("f32", "s32"):
        small = noise(seed, nbytes // 4).astype("i4") % 16 - 8
        return small.astype("f4" if kind == "f32" else "i4").tobytes()
    magnitudes, sign = _SMALL[kind]
    dtype = "u2" if sign == 0x8000 else "u1"
    bits = noise(seed, nbytes // np.dtype(dtype).itemsize, "u2")
    codes = np.array(magnitudes)[bits >> 13 & 3] | (bits >> 15) * sign
    return (codes ^ bits & _MANTISSA[kind] * rounded).astype(dtype).tobytes()


def _accumulator(element: str) -> str:
    return "s32" if element in ("s8", "u8") else "f32"


def _tolerance(element: str) -> Tolerance:
    """Sums reach about 2**7. Hopper keeps 23 bits below the largest term, and 13 for FP8."""
    return Tolerance("f32", 0, 2.0**-14 if element in ("f16", "bf16") else 2.0**-4)


def _mma_body(opcode: str, b_words: int) -> str:
    """The input holds A, B and C, 512 bytes apart."""
    loads = load_words(0, 2 * b_words) + load_words(4, b_words, 512) + load_words(8, 4, 1024)
    operands = vector(12, 4), vector(0, 2 * b_words), vector(4, b_words), vector(8, 4)
    return f"{loads}{opcode} {', '.join(operands)};{store_words(12, 4)}"


def _mma(depth: int, a: str, b: str, rounded: bool = False) -> Probe:
    kind, words = _accumulator(a), depth * (2 if a in ("f16", "bf16") else 1) // 16
    opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.{kind}.{a}.{b}.{kind}"
    data = b"".join(_elements(e, f"{i}{opcode}", 512, rounded) for i, e in enumerate((a, b, kind)))
    body = _mma_body(opcode, words)
    name = f"mma.k{depth}.{a}.{b}" + ".rounded" * rounded
    return Probe(name, body, data, 512, tolerance=_tolerance(a) if rounded else None)


def _mma_at_a_limit(name: str, form: str, a: np.ndarray, b: bytes, c: np.ndarray) -> Probe:
    body = _mma_body(f"mma.sync.aligned.{form}", 2)
    return Probe(f"mma.{name}", body, a.tobytes() + b + c.tobytes(), 512)


def _limits() -> Iterator[Probe]:
    for element in ("f16", "bf16"):
        # Tiny weights decode to subnormal numbers. B is raised so that the sums are normal.
        tiny = noise(element, 256, "u2") & 0x807F
        b = np.frombuffer(_elements(element, "b", 512), "u2")
        raised = np.where(b & 0x7FFF, b + 0x2000, b).tobytes()
        form = f"m16n8k16.row.col.f32.{element}.{element}.f32"
        yield _mma_at_a_limit(f"{element}.subnormal", form, tiny, raised, np.zeros(128, "f4"))
    # Every product is positive, so it does not matter when the sum is clamped.
    a, b, nearly_full = noise("a", 512), noise("b", 512).tobytes(), np.full(128, 0x7FF8_0000, "i4")
    for name in ("s32", "satfinite.s32"):
        form = f"m16n8k32.row.col.{name}.u8.u8.s32"
        yield _mma_at_a_limit(f"{name}.overflow", form, a, b, nearly_full)


def _descriptor(register: str, start: int, swizzle: int, transposed: bool) -> str:
    """The two offsets differ and leave gaps, so that one cannot pass for the other."""
    leading, stride = (4096, 1024) if transposed else (256, 1024)
    fields = leading // 16 << 16 | stride // 16 << 32 | _SWIZZLE_CODES[swizzle] << 62
    return f"""
        add.u32 %r4, %tile, {start};
        bfe.u32 %r4, %r4, 4, 14;
        cvt.u64.u32 {register}, %r4;
        or.b64 {register}, {register}, {fields:#x};
    """


def _wgmma(
    a: str = "f16",
    b: str | None = None,
    *,
    n: int = 16,
    swizzle: int = 128,
    shared_a: bool = False,
    transposed: bool = False,
    start: int = 0,
    adds: bool = True,
    negated: bool = False,
    rounded: bool = False,
) -> Probe:
    b, kind, is_half = b or a, _accumulator(a), a in ("f16", "bf16")
    flags = {"ss": shared_a, "trans": transposed, "neg": negated, "rounded": rounded}
    flags |= {f"at{start}": start > 0, "overwrite": not adds}
    name = ".".join([f"wgmma.n{n}.{a}.{b}.swizzle{swizzle}", *filter(flags.get, flags)])
    # The tile holds A and then B. Fragments of A and the accumulators follow it in the input.
    parts = (a, _B_START), (b, _TILE_BYTES - _B_START), (a, 2048), (kind, 256 * n)
    data = b"".join(_elements(e, f"{i}{e}", size, rounded) for i, (e, size) in enumerate(parts))

    operands = [vector(8, n // 2), "%d0" if shared_a else vector(0, 4), "%d1", "%p0"]
    if kind == "f32":
        operands += ["1", "-1" if negated else "1"]
    if is_half:
        operands += [str(int(transposed))] * (1 + shared_a)
    body = f"""
        {fill_tile(_TILE_BYTES)}
        {load_words(0, 4, _TILE_BYTES)}
        {load_words(8, n // 2, _TILE_BYTES + 2048)}
        {_descriptor("%d0", start, swizzle, transposed)}
        {_descriptor("%d1", _B_START + start, swizzle, transposed)}
        setp.ne.u32 %p0, {int(adds)}, 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{16 if is_half else 32}.{kind}.{a}.{b}
            {", ".join(operands)};
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        {store_words(8, n // 2)}
    """
    return Probe(name, body, data, 256 * n, 128, tolerance=_tolerance(a) if rounded else None)


def _fragment_moves() -> Iterator[Probe]:
    rows = "mul.lo.u32 %r4, %t, 13; and.b32 %r4, %r4, 31; mad.lo.u32 %r4, %r4, 16, %tile;"
    data = np.arange(256, dtype="u2").tobytes()
    for count, transposed in product((1, 2, 4), ("", ".trans")):
        form, registers = f"sync.aligned.m8n8.x{count}{transposed}.shared.b16", vector(0, count)
        body = fill_tile(512) + rows + f"ldmatrix.{form} {registers}, [%r4];"
        yield Probe(
            f"ldmatrix.x{count}{transposed}", body + store_words(0, count), data, 128 * count
        )
        body = fill_tile(512, -2) + load_words(0, count) + rows
        body += f"stmatrix.{form} [%r4], {registers};" + dump_tile(512)
        yield Probe(f"stmatrix.x{count}{transposed}", body, data, 512)


def probes() -> Iterator[Probe]:
    yield from _fragment_moves()
    yield from _limits()
    for element in ("f16", "bf16"):
        yield from (_mma(8, element, element), _mma(16, element, element))
        yield _mma(16, element, element, rounded=True)
        yield _wgmma(element, n=8, rounded=True)
    for a, b in (("s8", "s8"), ("u8", "s8"), ("e4m3", "e4m3"), ("e5m2", "e4m3")):
        yield from (_mma(16, a, b), _mma(32, a, b), _wgmma(a, b, n=8))
    yield _mma(32, "e4m3", "e4m3", rounded=True)
    yield _wgmma("s8", shared_a=True)
    yield _wgmma("e4m3", n=8, rounded=True)
    yield _wgmma("e4m3", shared_a=True, swizzle=64)
    yield from (_wgmma(), _wgmma("bf16", n=24), _wgmma(adds=False), _wgmma(negated=True))
    yield from (_wgmma(start=start) for start in (32, 96))
    for swizzle in _SWIZZLE_CODES:
        yield _wgmma(swizzle=swizzle, shared_a=True)
        # Transposed, a line of the swizzle runs along N, and two of them show both offsets.
        yield _wgmma(n=max(swizzle, 16), swizzle=swizzle, transposed=True)
    yield _wgmma(shared_a=True, transposed=True)
