"""ATen's element-wise operators, in terms of the functions in kernels/epilogue/functions.cuh.

A rule takes `f`, which applies such a function to values and numbers, and then the operator's own
arguments. Every value is an fp32 number; a truth value is 0 or 1.
"""

from collections.abc import Callable
from typing import Any

from packmul.epilogues.values import Value
from packmul.epilogues.views import Unfusable

Apply = Callable[..., Value]
Argument = Value | float

_SAME_NAME = (
    "abs neg exp exp2 log log2 sqrt rsqrt tanh erf sigmoid silu hardswish floor ceil trunc "
    "mul maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor logical_not where"
)
_RENAMED = {
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "max": "maximum",  # with two tensors; with one, it is a reduction
    "min": "minimum",
    "bitwise_and": "logical_and",  # integers are refused, so these see only truth values
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "bitwise_not": "logical_not",
}
_POWERS: dict[Any, Callable[[Apply, Argument], Argument]] = {
    1: lambda f, x: x,
    2: lambda f, x: f("mul", x, x),
    3: lambda f, x: f("mul", f("mul", x, x), x),
    0.5: lambda f, x: f("sqrt", x),
    -0.5: lambda f, x: f("rsqrt", x),
    -1: lambda f, x: f("div", 1, x),
}


def _direct(function: str) -> Callable[..., Value]:
    return lambda f, *inputs: f(function, *inputs)


def _times(f: Apply, x: Argument, factor: Argument) -> Argument:
    return x if factor == 1 else f("mul", x, factor)


def _div(f: Apply, a: Value, b: Argument, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Unfusable("it has a rounding_mode; divide, then call floor or trunc")
    return f("div", a, b)


def _round(f: Apply, x: Value, decimals: int = 0) -> Value:
    if decimals:
        raise Unfusable("it has decimals; scale, round and scale back")
    return f("round", x)


def _clamp(f: Apply, x: Value, low: Argument | None = None, high: Argument | None = None) -> Value:
    x = x if low is None else f("maximum", x, low)
    return x if high is None else f("minimum", x, high)


def _gelu(f: Apply, x: Value, approximate: str = "none") -> Value:
    return f("gelu" if approximate == "none" else "gelu_tanh", x)


RULES: dict[str, Callable[..., Argument]] = {
    **{name: _direct(name) for name in _SAME_NAME.split()},
    **{name: _direct(function) for name, function in _RENAMED.items()},
    "add": lambda f, a, b, alpha=1: f("add", a, _times(f, b, alpha)),
    "sub": lambda f, a, b, alpha=1: f("sub", a, _times(f, b, alpha)),
    "rsub": lambda f, a, b, alpha=1: f("sub", b, _times(f, a, alpha)),
    "addcmul": lambda f, x, a, b, value=1: f("add", x, f("mul", _times(f, a, value), b)),
    "div": _div,
    "reciprocal": _POWERS[-1],
    "pow": lambda f, x, power: _POWERS[power](f, x) if power in _POWERS else f("pow", x, power),
    "round": _round,
    "clamp": _clamp,
    "hardtanh": lambda f, x, low=-1, high=1: _clamp(f, x, low, high),
    "relu": lambda f, x: f("maximum", x, 0),
    "leaky_relu": lambda f, x, slope=0.01: f("where", f("gt", x, 0), x, f("mul", x, slope)),
    "gelu": _gelu,
    "masked_fill": lambda f, x, mask, fill: f("where", mask, fill, x),
    "isnan": lambda f, x: f("ne", x, x),
}
