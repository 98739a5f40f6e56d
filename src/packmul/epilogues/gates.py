"""The built-in epilogues, for weights from `interleave`. Each comes with its graph ready made."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from packmul.epilogues.graph import Access, Builder, Graph, matrix_output

LIMIT, ALPHA = 7.0, 1.702  # gpt-oss's


def swiglu(acc: Tensor) -> Tensor:
    """Computes `silu(gate) * up`, where gate and up are the even and the odd channels."""
    return silu(acc[..., 0::2]) * acc[..., 1::2]


def geglu(acc: Tensor) -> Tensor:
    """Computes `gelu(gate) * up`, with the exact GELU."""
    return gelu(acc[..., 0::2]) * acc[..., 1::2]


def clamped_swiglu(acc: Tensor) -> Tensor:
    """Computes gpt-oss's `gate * sigmoid(1.702 * gate) * (up + 1)`, with both clamped at 7."""
    gate, up = acc[..., 0::2].clamp(max=LIMIT), acc[..., 1::2].clamp(-LIMIT, LIMIT)
    return gate * torch.sigmoid(gate * ALPHA) * (up + 1)


def _clamp(b: Builder, gate: int, up: int) -> tuple[int, int]:
    gate = b.add("minimum", gate, b.constant(LIMIT))
    return gate, b.add("minimum", b.add("maximum", up, b.constant(-LIMIT)), b.constant(LIMIT))


def _clamped(b: Builder, gate: int, up: int) -> int:
    gate, up = _clamp(b, gate, up)
    gated = b.add("mul", gate, b.add("sigmoid", b.add("mul", gate, b.constant(ALPHA))))
    return b.add("mul", gated, b.add("add", up, b.constant(1)))


_FORMULAS: dict[object, Callable[[Builder, int, int], int]] = {
    swiglu: lambda b, gate, up: b.add("mul", b.add("silu", gate), up),
    geglu: lambda b, gate, up: b.add("mul", b.add("gelu", gate), up),
    clamped_swiglu: _clamped,
}


_FIXED: list[Callable[[Tensor], Tensor]] = [swiglu, geglu, clamped_swiglu]
_TRAINED = ("swiglu", "geglu", "clamped_swiglu", "tanh_geglu", "reglu")


def fixed(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Marks another gate of ours that reads nothing but `acc`, so torch.compile needs no guards."""
    _FIXED.append(function)
    return function


def is_fixed(function: object) -> bool:
    return any(function is each for each in _FIXED)


def training_name(function: Callable[..., object]) -> str | None:
    """Names a gate whose derivatives kernels/epilogue/gate_gradient.cuh has under that name."""
    return function.__name__ if is_fixed(function) and function.__name__ in _TRAINED else None


def named(name: str) -> Callable[[Tensor], Tensor]:
    return next(each for each in _FIXED if each.__name__ == name)


def is_gate(function: object) -> bool:
    return function is swiglu or function is geglu or function is clamped_swiglu


@functools.lru_cache(maxsize=256)
def gate_graph(function: Callable[..., object], n: int, operands: int) -> Graph:
    if operands:
        raise TypeError(f"operands holds {operands} values; {function.__name__} takes none")
    if n % 2:
        raise ValueError(f"w has {n} rows; {function.__name__} pairs them, so N must be even")
    builder = Builder()
    gate, up = (builder.add("pick", builder.add("acc"), numbers=(2, i)) for i in (0, 1))
    result = _FORMULAS[function](builder, gate, up)
    return builder.finish((), [matrix_output(result, n, span=2)], single=True)


def _builder_of(graph: Graph) -> Builder:
    """Starts from a gate's nodes, which keep their places."""
    builder = Builder()
    for op, inputs, numbers, _ in graph.nodes:
        builder.add(op, *inputs, numbers=numbers)
    return builder


@functools.lru_cache(maxsize=256)
def with_static_scale(graph: Graph, dtype: str) -> Graph:
    """Makes a gate round to that dtype, and then to FP8. Its one operand is the scale, `[1]`."""
    builder, (result,) = _builder_of(graph), graph.outputs
    x = builder.add(f"to_{dtype}", result.node)
    scale = builder.add("load", access=Access(0, (0,), ()))
    codes = result._replace(node=builder.add("e4m3_quotient", x, scale), dtype="float8_e4m3fn")
    return builder.finish([(1,)], [codes], single=True)


@functools.lru_cache(maxsize=256)
def with_sums(graph: Graph, name: str, dtype: str) -> Graph:
    """Gives a gate's graph a second output: the sums, in that dtype, for the backward pass."""
    builder, (result,) = _builder_of(graph), graph.outputs
    sums = builder.add("acc")
    if named(name) is clamped_swiglu:
        # Rounding could move a sum from beyond the limit onto it, where the slope is not zero.
        # Out there its size does not matter, so it is doubled.
        pair = [builder.add("pick", sums, numbers=(2, i)) for i in (0, 1)]
        kept = [
            builder.add("where", builder.add("eq", clamped, v), v, builder.add("add", v, v))
            for v, clamped in zip(pair, _clamp(builder, *pair), strict=True)
        ]
        sums = builder.add("merge", *kept, numbers=(1,))
    second = matrix_output(sums, 2 * result.shape[1], span=1)
    second = second._replace(dtype=dtype, access=second.access._replace(tensor=1))
    return builder.finish((), [result, second], single=False)
