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

RULES: dict[str, Callable[..., Argument]] = {}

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


def _rule(function: Callable[..., Argument]) -> Callable[..., Argument]:
    RULES[function.__name__.removeprefix("_")] = function
    return function


RULES.update({name: _direct(name) for name in _SAME_NAME.split()})
RULES.update({name: _direct(function) for name, function in _RENAMED.items()})


@_rule
def _add(f: Apply, a: Argument, b: Argument, alpha: Argument = 1) -> Value:
    return f("add", a, b if alpha == 1 else f("mul", b, alpha))


@_rule
def _sub(f: Apply, a: Argument, b: Argument, alpha: Argument = 1) -> Value:
    return f("sub", a, b if alpha == 1 else f("mul", b, alpha))


@_rule
def _rsub(f: Apply, a: Value, b: Argument, alpha: Argument = 1) -> Argument:
    return _sub(f, b, a, alpha)


@_rule
def _div(f: Apply, a: Value, b: Argument, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Unfusable("it has a rounding_mode; divide, then call floor or trunc")
    return f("div", a, b)


@_rule
def _reciprocal(f: Apply, x: Value) -> Value:
    return f("div", 1, x)


@_rule
def _addcmul(f: Apply, x: Value, a: Value, b: Value, value: Argument = 1) -> Value:
    return f("add", x, f("mul", a if value == 1 else f("mul", a, value), b))


@_rule
def _pow(f: Apply, x: Argument, exponent: Argument) -> Argument:
    return _POWERS[exponent](f, x) if exponent in _POWERS else f("pow", x, exponent)


@_rule
def _round(f: Apply, x: Value, decimals: int = 0) -> Value:
    if decimals:
        raise Unfusable("it has decimals; scale, round and scale back")
    return f("round", x)


@_rule
def _clamp(f: Apply, x: Value, low: Argument | None = None, high: Argument | None = None) -> Value:
    x = x if low is None else f("maximum", x, low)
    return x if high is None else f("minimum", x, high)


@_rule
def _hardtanh(f: Apply, x: Value, low: Argument = -1, high: Argument = 1) -> Value:
    return f("minimum", f("maximum", x, low), high)


@_rule
def _relu(f: Apply, x: Value) -> Value:
    return f("maximum", x, 0)


@_rule
def _leaky_relu(f: Apply, x: Value, slope: Argument = 0.01) -> Value:
    return f("where", f("gt", x, 0), x, f("mul", x, slope))


@_rule
def _gelu(f: Apply, x: Value, approximate: str = "none") -> Value:
    return f("gelu" if approximate == "none" else "gelu_tanh", x)


@_rule
def _masked_fill(f: Apply, x: Value, mask: Value, fill: Argument) -> Value:
    return f("where", mask, fill, x)


@_rule
def _isnan(f: Apply, x: Value) -> Value:
    return f("ne", x, x)
