"""Moves, integer arithmetic, logic and comparisons."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxsim.decoding import BITS, INTEGERS, Instruction, Pure, apply, copy_register, pure
from ptxsim.faults import Unsupported
from ptxsim.lanes import WARP_SIZE, Array, Registers, broadcast, unsigned

Function = Callable[..., Array]

_LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum, **_LOGIC}


def dtype_of(name: str) -> np.dtype[Any]:
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{BITS[name] // 8}")


def _typed(function: Function, name: str) -> Function:
    """Makes a function of signed values work on registers, which are stored unsigned."""
    if name[0] != "s":
        return function
    signed, stored = dtype_of(name), unsigned(BITS[name])
    return lambda *values: function(*[value.view(signed) for value in values]).view(stored)


def _uniform(i: Instruction, function: Function, bits: int, arity: int) -> Pure:
    return apply(function, i.destination(bits), *[i.source(bits) for _ in range(arity)])


def _per_lane(function: Callable[..., int], dtype: np.dtype[Any]) -> Function:
    """Runs a rare instruction where it is clearest: on Python's unbounded integers."""
    mask = (1 << 8 * dtype.itemsize) - 1
    return lambda *values: np.array(
        [function(*lane) & mask for lane in zip(*[v.tolist() for v in values], strict=True)],
        unsigned(8 * dtype.itemsize),
    )


@pure("mov")
def move(i: Instruction) -> Pure:
    bits = BITS[i.need(*BITS)]
    if (count := i.unpack()) > 1:
        parts = [i.destination(bits // count) for _ in range(count)]
        whole, part_type = i.source(bits), unsigned(bits // count)

        def split(r: Registers) -> None:
            pieces = r[whole].view(part_type)
            for index, part in enumerate(parts):
                r[part] = pieces[index::count].copy()

        return split

    d = i.destination(bits)
    if (count := i.unpack()) > 1:
        joined = unsigned(bits)
        return apply(
            lambda *pieces: np.array(pieces).T.ravel().view(joined),
            d,
            *[i.source(bits // count) for _ in range(count)],
        )

    a = i.source(bits, or_wider=i.operands[0] in i.symbols.special or "." in i.operands[0])
    if i.symbols.bits(a) != bits:  # the 16-bit read of a special register
        return apply(lambda value: value.astype(unsigned(bits)), d, a)
    i.is_copy = True
    return copy_register(d, a)


@pure("selp")
def select(i: Instruction) -> Pure:
    bits = BITS[i.need(*BITS)]
    d, a, b, condition = i.destination(bits), i.source(bits), i.source(bits), i.source(1)
    return apply(np.where, d, condition, a, b)


@pure("add", "sub", "neg", "and", "or", "xor", "not", types=(*INTEGERS, "pred"))
def sign_blind(i: Instruction) -> Pure:
    unary: dict[str, Function] = {"neg": np.negative, "not": np.invert}
    function = (unary | REDUCTIONS | {"sub": np.subtract})[i.name]
    return _uniform(i, function, BITS[i.need(*INTEGERS, "pred")], 1 if i.name in unary else 2)


def _quotient(a: Array, b: Array) -> Array:
    quotient: Array = (a - np.fmod(a, b)) // b  # exact, so it rounds toward zero
    return quotient


@pure("min", "max", "abs", "div", "rem", types=INTEGERS)
def sign_aware(i: Instruction) -> Pure:
    name = i.need(*INTEGERS)
    functions: dict[str, Function] = {
        "min": np.minimum,
        "max": np.maximum,
        "abs": np.abs,
        "div": _quotient,
        "rem": np.fmod,
    }
    return _uniform(i, _typed(functions[i.name], name), BITS[name], 1 if i.name == "abs" else 2)


@pure("mul", "mad", types=INTEGERS)
def multiply(i: Instruction) -> Pure:
    half, name = i.need("lo", "hi", "wide"), i.need(*INTEGERS)
    bits, narrow = BITS[name], dtype_of(name)
    product: Function
    if half == "lo":
        product = np.multiply
    elif bits == 64:
        high = _per_lane(lambda a, b: a * b >> 64, narrow)
        product = lambda a, b: high(a.view(narrow), b.view(narrow))  # noqa: E731
    else:
        wide = dtype_of(f"{name[0]}{2 * bits}")

        def product(a: Array, b: Array) -> Array:
            full: Array = a.view(narrow).astype(wide) * b.view(narrow).astype(wide)
            if half == "wide":
                return full.view(unsigned(2 * bits))
            return full.view(unsigned(bits))[1::2].copy()

    result_bits = 2 * bits if half == "wide" else bits
    d, a, b = i.destination(result_bits), i.source(bits), i.source(bits)
    if i.name == "mul":
        return apply(product, d, a, b)
    return apply(lambda a, b, c: product(a, b) + c, d, a, b, i.source(result_bits))


@pure("dp4a")
def dot_bytes(i: Instruction) -> Pure:
    a_type, b_type = (dtype_of(i.need("u32", "s32")[0] + "8") for _ in range(2))

    def function(a: Array, b: Array, c: Array) -> Array:
        products = a.view(a_type).astype(np.int32) * b.view(b_type)
        total: Array = products.reshape(-1, 4).sum(axis=1).astype(np.uint32) + c
        return total

    return _uniform(i, function, 32, 3)


@pure("vabsdiff4")
def byte_distances(i: Instruction) -> Pure:
    i.need("u32")
    a_type, b_type = (dtype_of(i.need("u32", "s32")[0] + "8") for _ in range(2))
    sums = i.take("add")

    def function(a: Array, b: Array, c: Array) -> Array:
        distances: Array = np.abs(a.view(a_type).astype(np.int32) - b.view(b_type))
        if not sums:
            return distances.astype(np.uint8).view(np.uint32)
        total: Array = distances.reshape(-1, 4).sum(axis=1).astype(np.uint32) + c
        return total

    return _uniform(i, function, 32, 3)


@pure("shl", "shr")
def shift(i: Instruction) -> Pure:
    name = i.need(*INTEGERS)
    bits = BITS[name]
    d, a, amount = i.destination(bits), i.source(bits), i.source(32)
    # NumPy agrees with PTX that a shift by the width or more leaves nothing but the sign.
    function: Function = np.left_shift if i.name == "shl" else np.right_shift
    if bits == 32 and name[0] != "s":
        return apply(function, d, a, amount)
    dtype, stored, limit = dtype_of(name), unsigned(bits), broadcast(bits, 32)
    return apply(
        lambda a, n: function(a.view(dtype), np.minimum(n, limit).astype(dtype)).view(stored),
        *(d, a, amount),
    )


@pure("shf")
def funnel_shift(i: Instruction) -> Pure:
    left, clamp = i.need("l", "r") == "l", i.need("clamp", "wrap") == "clamp"
    i.need("b32")

    def function(low: Array, high: Array, amount: Array) -> Array:
        amount = np.minimum(amount, 32) if clamp else amount & 31
        right = 32 - amount if left else amount
        shifted: Array = low >> right | high << 32 - right
        return shifted

    return _uniform(i, function, 32, 3)


@pure("bfe")
def extract_field(i: Instruction) -> Pure:
    name = i.need("u32", "s32", "u64", "s64")
    bits, dtype = BITS[name], dtype_of(name)

    def function(value: Array, position: Array, length: Array) -> Array:
        # Shift the field to the top, then back down, which extends its sign if it has one.
        spare = (bits - np.minimum(length & 255, bits)).astype(dtype)
        field = value.view(dtype) >> (position & 255).astype(dtype) << spare >> spare
        result: Array = field.view(value.dtype)
        return result

    return apply(function, i.destination(bits), i.source(bits), i.source(32), i.source(32))


@pure("bfi")
def insert_field(i: Instruction) -> Pure:
    bits = BITS[i.need("b32", "b64")]
    ones = broadcast(-1, bits)

    def function(field: Array, base: Array, position: Array, length: Array) -> Array:
        mask = ~(ones << (length & 255)) << (position & 255)
        merged: Array = base & ~mask | field << (position & 255) & mask
        return merged

    d = i.destination(bits)
    return apply(function, d, i.source(bits), i.source(bits), i.source(32), i.source(32))


@pure("popc", "clz", "brev", "bfind")
def count_bits(i: Instruction) -> Pure:
    name = i.need("u32", "u64") if i.name == "bfind" else i.need("b32", "b64")
    bits = BITS[name]
    functions: dict[str, Callable[[int], int]] = {
        "popc": int.bit_count,
        "clz": lambda value: bits - value.bit_length(),
        "brev": lambda value: int(f"{value:0{bits}b}"[::-1], 2),
        "bfind": lambda value: value.bit_length() - 1,
    }
    if i.name == "bfind" and i.take("shiftamt"):
        functions["bfind"] = lambda value: bits - value.bit_length() if value else -1
    result_bits = bits if i.name == "brev" else 32
    function = _per_lane(functions[i.name], unsigned(result_bits))
    return apply(function, i.destination(result_bits), i.source(bits))


def _from_truth_table(table: int, inputs: int) -> Function:
    """Expands a truth table on its first input, dropping the terms that cannot matter."""
    if inputs == 0:
        constant = broadcast(-table, 32)
        return lambda: constant
    half = 1 << inputs - 1
    ones = (1 << half) - 1
    if_clear, if_set = table & ones, table >> half
    low, high = _from_truth_table(if_clear, inputs - 1), _from_truth_table(if_set, inputs - 1)
    if if_clear == if_set:
        return lambda a, *rest: low(*rest)
    if (if_clear, if_set) == (0, ones):
        return lambda a, *rest: a
    if if_clear == 0:
        return lambda a, *rest: a & high(*rest)
    if if_set == ones:
        return lambda a, *rest: a | low(*rest)
    if if_clear ^ if_set == ones:
        return lambda a, *rest: a ^ low(*rest)
    return lambda a, *rest: a & high(*rest) | ~a & low(*rest)


# Masking a field and giving it an exponent is the heart of every weight decoder.
_COMMON_TABLES: dict[int, Function] = {
    0xEA: lambda a, b, c: a & b | c,
    0x6A: lambda a, b, c: a & b ^ c,
}


@pure("lop3")
def three_input_logic(i: Instruction) -> Pure:
    i.need("b32")
    slots = i.destination(32), i.source(32), i.source(32), i.source(32)
    table = i.constant()
    if not -0x80 <= table <= 0xFF:  # NVRTC prints a byte with its sign
        raise Unsupported(f"truth table {table:#x}")
    return apply(_COMMON_TABLES.get(table & 0xFF) or _from_truth_table(table & 0xFF, 3), *slots)


@pure("prmt")
def permute_bytes(i: Instruction) -> Pure:
    i.need("b32")
    lane_start = 4 * np.arange(WARP_SIZE)[:, None]
    plans: dict[bytes, tuple[Array, Array | None]] = {}

    def plan(selector: Array) -> tuple[Array, Array | None]:
        nibbles = selector[:, None].astype(np.int64) >> np.arange(0, 16, 4) & 15
        indices = lane_start + (nibbles & 3) + (nibbles & 4) * WARP_SIZE
        # The top bit of a nibble asks for the byte's sign in all eight bits.
        shifts = (7 * (nibbles >> 3)).astype(np.int8).ravel()
        return indices.ravel(), shifts if shifts.any() else None

    def function(a: Array, b: Array, selector: Array) -> Array:
        key = selector.tobytes()
        if key not in plans:  # most selectors are literals, so the last plan is worth keeping
            plans.clear()
            plans[key] = plan(selector)
        indices, shifts = plans[key]
        picked = np.frombuffer(a.tobytes() + b.tobytes(), np.int8).take(indices)
        return (picked if shifts is None else picked >> shifts).view(np.uint32)

    return _uniform(i, function, 32, 3)


def comparison(i: Instruction, compare: Function, bits: int) -> Pure:
    """The rest of `setp`, once the comparison is known: `p|q, a, b, c` and the logic with c."""
    combine = _LOGIC.get(i.take(*_LOGIC) or "")
    results = [i.destination(1) for _ in range(i.unpack())]
    a, b = i.source(bits), i.source(bits)
    if combine is None and len(results) == 1:
        return apply(compare, results[0], a, b)
    other = i.predicate() if combine else None

    def run(r: Registers) -> None:
        outcome = compare(r[a], r[b])
        outcomes = [outcome, ~outcome]
        if combine and other:
            outcomes = [combine(outcome, other(r)) for outcome in outcomes]
        for slot, outcome in zip(results, outcomes, strict=False):
            r[slot] = outcome

    return run


RELATIONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


@pure("setp", types=INTEGERS)
def compare_integers(i: Instruction) -> Pure:
    relation, name = i.need(*RELATIONS, *_UNSIGNED_RELATIONS), i.need(*INTEGERS)
    function, dtype = RELATIONS[_UNSIGNED_RELATIONS.get(relation, relation)], dtype_of(name)
    if name[0] != "s" or relation not in ("lt", "le", "gt", "ge"):
        return comparison(i, function, BITS[name])
    return comparison(i, lambda a, b: function(a.view(dtype), b.view(dtype)), BITS[name])
