"""`cvt`, among integers, floating-point formats and packed pairs."""

import numpy as np

from ptxsim.decoding import BITS, FLOATS, INTEGERS, Instruction, Pure, apply, batched, pure
from ptxsim.faults import Unsupported
from ptxsim.floats import FORMATS, VALUES, to_minifloat, to_ue8m0
from ptxsim.instructions.floating import ROUNDINGS, rectify, saturate
from ptxsim.instructions.integer import Function, dtype_of
from ptxsim.lanes import Array, unsigned

_FP8_PAIRS = ("e4m3x2", "e5m2x2")
_BLACKWELL_PAIRS = ("e3m2x2", "e2m3x2", "e2m1x2", "ue8m0x2")
_SMALL_PAIRS = _FP8_PAIRS + _BLACKWELL_PAIRS  # a byte for each value, but a nibble for e2m1
_BITS = BITS | dict.fromkeys(_SMALL_PAIRS, 16) | {"e2m1x2": 8}
# These pass on a NaN's sign and payload. The rest give the one NaN of `floats.py`.
_KEEP_NANS = (("f32", "bf16"), ("f32", "f64"), ("f16", "f64"), ("bf16", "f64"))
_TO_INTEGRAL: dict[str, Function] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


@pure("cvt")
def convert(i: Instruction) -> Pure:
    to, source = (i.need(*INTEGERS, *FLOATS, *_SMALL_PAIRS) for _ in range(2))
    if to in _FP8_PAIRS or source in _FP8_PAIRS:
        i.need_architecture(89)
    if to in _BLACKWELL_PAIRS or source in _BLACKWELL_PAIRS:
        i.need_family(100, 110, 120)
    # An integer may sit in a wider register: it is cut on the way in and extended on the way out.
    d = i.destination(_BITS[to], or_wider=to in INTEGERS)
    stored = unsigned(i.symbols.bits(d))
    packs = to.endswith("x2") and not source.endswith("x2")
    sources = [i.source(_BITS[source], or_wider=source in INTEGERS) for _ in range(1 + packs)]

    if to in INTEGERS and source in INTEGERS:
        return apply(_between_integers(i, to, source, stored.type), d, *sources)
    read = _reader(i, source)
    if to in INTEGERS:
        write = _integer_writer(i, to, source, stored.type)
    else:
        write = _float_writer(i, to, source)
    if not packs:
        return batched(i, lambda a: write(read(a)))
    # The first source goes to the upper half.
    return batched(i, lambda a, b: write(np.array((read(b), read(a))).T.ravel()))


@pure("cvt.pack.sat")
def pack_bytes(i: Instruction) -> Pure:
    limits = np.iinfo(dtype_of(i.need("s8", "u8")))
    i.need("s32")
    i.need("b32")

    def function(a: Array, b: Array, c: Array) -> Array:
        high, low = (v.view(np.int32).clip(limits.min, limits.max) & 0xFF for v in (a, b))
        packed: Array = c << 16 | (high << 8 | low).view(np.uint32)
        return packed

    return apply(function, i.destination(32), i.source(32), i.source(32), i.source(32))


def _between_integers(i: Instruction, to: str, source: str, stored: type) -> Function:
    source_type, to_type = dtype_of(source), dtype_of(to)
    if i.take("sat"):
        low = max(np.iinfo(source_type).min, np.iinfo(to_type).min)
        high = min(np.iinfo(source_type).max, np.iinfo(to_type).max)
        return lambda a: a.astype(source_type).clip(low, high).astype(stored)
    return lambda a: (
        a.astype(source_type, copy=False).astype(to_type, copy=False).astype(stored, copy=False)
    )


def _reader(i: Instruction, source: str) -> Function:
    if source == "e2m1x2":
        return lambda a: VALUES["e2m1"].take(np.array((a & 15, a >> 4)).T.ravel())
    if source in _SMALL_PAIRS:
        table = np.resize(VALUES[source.removesuffix("x2")], 256)  # spare bits are ignored
        return lambda a: table.take(a.view(np.uint8))
    if source in INTEGERS:
        # Only a long double holds every 64-bit integer, which must not be rounded twice.
        exact = np.longdouble if BITS[source] == 64 else np.float64
        return lambda a: a.astype(dtype_of(source)).astype(exact)
    form = FORMATS[source]
    if source == "f32" and i.take("ftz"):
        return lambda a: form.flush(form.decode(a))
    return form.decode


def _integer_writer(i: Instruction, to: str, source: str, stored: type) -> Function:
    to_integral, limits = _TO_INTEGRAL[i.need(*_TO_INTEGRAL)], np.iinfo(dtype_of(to))
    i.take("sat")  # it saturates either way
    for_nan = 1 << limits.bits - 1 if limits.bits == 64 or source == "f64" else 0

    def write(values: Array) -> Array:
        whole = to_integral(values).astype(np.float64)
        inside = np.maximum(whole, limits.min).astype(limits.dtype)
        result = np.where(whole >= limits.max, limits.dtype.type(limits.max), inside)
        return np.where(np.isnan(whole), stored(for_nan), result.astype(stored))

    return write


def _float_writer(i: Instruction, to: str, source: str) -> Function:
    mode = i.take(*ROUNDINGS, *_TO_INTEGRAL) or "rn"
    steps: list[Function] = []
    if mode in _TO_INTEGRAL:
        steps.append(_TO_INTEGRAL[mode])
        mode = "rn"
    if clamp := i.take("sat", "relu"):
        steps.append(saturate if clamp == "sat" else rectify)

    if to in _SMALL_PAIRS:
        steps.append(_small_pair_writer(i, to.removesuffix("x2"), mode))
    else:
        form, stored = FORMATS[to.removesuffix("x2")], unsigned(BITS[to])
        if i.take("satfinite"):
            steps.append(lambda values: values.clip(-form.largest, form.largest))
        if to == "f32" and i.take("ftz"):
            steps.append(form.flush)
        steps.append(lambda values: form.round(values, mode).view(stored))
        if (to, source) in _KEEP_NANS:
            steps.append(_keeping_nans(steps.pop(), to))

    def write(values: Array) -> Array:
        for step in steps:
            values = step(values)
        return values

    return write


def _small_pair_writer(i: Instruction, name: str, mode: str) -> Function:
    if mode not in (("rz", "rp") if name == "ue8m0" else ("rn",)):
        raise Unsupported(f".{mode} with .{name}x2")
    if name == "ue8m0":
        saturates = bool(i.take("satfinite"))
        return lambda values: to_ue8m0(values, mode == "rp", saturates).view(np.uint16)
    i.need("satfinite")

    def write(values: Array) -> Array:
        codes = to_minifloat(values, name)
        return codes[::2] | codes[1::2] << 4 if name == "e2m1" else codes.view(np.uint16)

    return write


def _keeping_nans(encode: Function, to: str) -> Function:
    def write(values: Array) -> Array:
        codes = encode(values)
        nans = values.astype(np.float16 if to == "f16" else np.float32).view(codes.dtype)
        return np.where(np.isnan(values), nans[1::2] if to == "bf16" else nans, codes)

    return write
