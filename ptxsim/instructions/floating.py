"""Floating-point arithmetic, from f16x2 to f64.

Sums and products of 16-bit values are formed in float32, which has more than twice their digits,
so rounding twice does no harm. Whatever else needs a wider intermediate gets float64.
"""

from fractions import Fraction

import numpy as np

from ptxsim.decoding import BITS, FLOATS, Instruction, Pure, apply, batched, pure
from ptxsim.faults import Unsupported
from ptxsim.floats import FORMATS
from ptxsim.instructions.integer import RELATIONS, Function, comparison
from ptxsim.lanes import Array, broadcast

ROUNDINGS = ("rn", "rz", "rm", "rp")


def saturate(values: Array) -> Array:
    """`.sat`: clamps to [0, 1], and a NaN becomes 0."""
    return np.where(values > 0, np.minimum(values, 1), 0)


def rectify(values: Array) -> Array:
    """`.relu`: a NaN stays one."""
    return np.where(values <= 0, 0, values)


def _arithmetic(i: Instruction, function: Function, arity: int, mode: str = "rn") -> Pure:
    name = i.need(*FLOATS)
    if name == "f32x2":
        i.need_architecture(100)
    form, bits = FORMATS[name], BITS[name]
    decode, encode = form.decode, form.encode
    i.destination(bits)
    for _ in range(arity):
        i.source(bits)
    flush, clamp = i.take("ftz"), i.take("sat", "relu")
    if mode != "rn" and name != "f32":
        raise Unsupported(f".{mode} with .{name}")

    if flush or clamp or mode != "rn":

        def general(*operands: Array) -> Array:
            values = [decode(operand) for operand in operands]
            if flush:
                values = [form.flush(value) for value in values]
            result = function(*[value.astype(np.float64) for value in values])
            if clamp:
                result = saturate(result) if clamp == "sat" else rectify(result)
            codes = form.round(result, mode)
            return encode(form.flush(decode(codes))) if flush else codes

        return batched(i, general)
    if arity == 1:
        return batched(i, lambda a: encode(function(decode(a))))
    if arity == 2:
        return batched(i, lambda a, b: encode(function(decode(a), decode(b))))
    return batched(i, lambda a, b, c: encode(function(decode(a), decode(b), decode(c))))


def _sum_to_odd(a: Array, b: Array) -> Array:
    """A float64 sum whose last bit is set if it is inexact, so that it can be rounded again."""
    total: Array = a + b
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    inexact = np.abs(error) > 0
    if 1 not in inexact.tobytes():
        return total
    overshot = inexact & (np.signbit(error) != np.signbit(total))
    odd: Array = (total.view(np.uint64) - overshot | inexact).view(np.float64)
    return odd


def _summer(mode: str) -> Function:
    """Terms that cancel give +0, but -0 when rounding down."""
    return (lambda a, b: -_sum_to_odd(-a, -b)) if mode == "rm" else _sum_to_odd


@pure("add", "sub", "mul", types=FLOATS)
def basic(i: Instruction) -> Pure:
    mode = i.take(*ROUNDINGS) or "rn"
    functions: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
    if mode != "rn":
        add = _summer(mode)
        functions |= {"add": add, "sub": lambda a, b: add(a, -b)}
    return _arithmetic(i, functions[i.name], 2, mode)


def _fma_f64(a: Array, b: Array, c: Array) -> Array:
    result: Array = a * b + c
    for lane in np.flatnonzero(np.isfinite(result)):
        result[lane] = float(Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane]))
    return result


@pure("fma", "mad", types=FLOATS)
def fused(i: Instruction) -> Pure:
    mode = i.need(*ROUNDINGS)
    if "f64" in i.modifiers:
        return _arithmetic(i, _fma_f64, 3, mode)

    add = _summer(mode)

    def function(a: Array, b: Array, c: Array) -> Array:
        product = a.astype(np.float64) * b.astype(np.float64)  # exact
        return add(product, c.astype(np.float64))

    return _arithmetic(i, function, 3, mode)


@pure("div", "rcp", "sqrt", types=FLOATS)
def divide(i: Instruction) -> Pure:
    mode = i.need(*ROUNDINGS, "approx", "full")
    functions: dict[str, Function] = {"div": np.divide, "rcp": np.reciprocal, "sqrt": np.sqrt}
    if (i.name, mode) == ("div", "approx"):
        # It multiplies by a reciprocal, which is flushed to zero for the largest divisors.
        functions["div"] = lambda a, b: np.where(np.abs(b) > 2.0**126, a * 0 * np.sign(b), a / b)
    arity = 2 if i.name == "div" else 1
    return _arithmetic(i, functions[i.name], arity, mode if mode in ROUNDINGS else "rn")


_APPROXIMATIONS: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda values: 1 / np.sqrt(values),
}


@pure(*_APPROXIMATIONS, types=FLOATS)
def approximate(i: Instruction) -> Pure:
    i.need("approx")
    function = _APPROXIMATIONS[i.name]
    return _arithmetic(i, lambda values: function(values.astype(np.float64)), 1)


@pure("min", "max", types=FLOATS)
def extremum(i: Instruction) -> Pure:
    keeps_nan, smaller = i.take("NaN"), i.name == "min"

    def function(a: Array, b: Array) -> Array:
        a_is_less = (a < b) | ((a == b) & np.signbit(a))  # -0 is less than +0
        chosen = np.where(a_is_less == smaller, a, b)
        if keeps_nan:
            return np.where(np.isnan(a) | np.isnan(b), np.nan, chosen)
        return np.where(np.isnan(a), b, np.where(np.isnan(b), a, chosen))

    if len(i.operands) == 4 and "f32" in i.modifiers:
        i.need_architecture(100)
        return _arithmetic(i, lambda a, b, c: function(function(a, b), c), 3)
    return _arithmetic(i, function, 2)


@pure("neg", "abs", types=FLOATS)
def change_sign(i: Instruction) -> Pure:
    return _arithmetic(i, np.negative if i.name == "neg" else np.abs, 1)


@pure("copysign")
def copy_sign(i: Instruction) -> Pure:
    bits = BITS[i.need("f32", "f64")]
    sign = broadcast(1 << bits - 1, bits)
    slots = i.destination(bits), i.source(bits), i.source(bits)
    return apply(lambda a, b: a & sign | b & ~sign, *slots)


@pure("setp", types=FLOATS)
def compare_floats(i: Instruction) -> Pure:
    relation = i.need(*RELATIONS, *[name + "u" for name in RELATIONS], "num", "nan")
    name = i.need("f16", "bf16", "f32", "f64")
    form, flush = FORMATS[name], i.take("ftz")

    def compare(a: Array, b: Array) -> Array:
        a, b = form.decode(a), form.decode(b)
        if flush:
            a, b = form.flush(a), form.flush(b)
        unordered: Array = np.isnan(a) | np.isnan(b)
        if relation in ("num", "nan"):
            return unordered if relation == "nan" else ~unordered
        return np.where(unordered, relation.endswith("u"), RELATIONS[relation[:2]](a, b))

    return comparison(i, compare, BITS[name])


@pure("testp")
def classify(i: Instruction) -> Pure:
    name = i.need("f32", "f64")
    form = FORMATS[name]

    def subnormal(values: Array) -> Array:
        result: Array = (values != 0) & (np.abs(values) < form.smallest_normal)
        return result

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda values: values == values,
        "notanumber": np.isnan,
        "normal": lambda values: np.isfinite(values) & ~subnormal(values),  # zero too
        "subnormal": subnormal,
    }
    test = tests[i.need(*tests)]
    return apply(lambda a: test(form.decode(a)), i.destination(1), i.source(BITS[name]))
