"""Random epilogues.

A value is *exact* while it comes from correctly rounded operations alone, so that torch and a
kernel agree on its bits. Only exact values meet comparisons and casts, which would turn a
difference in the last bit into a large one.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.epilogues.checking import eighths, quantized_groups

EXACT = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: (a * b).clamp(-8, 8),
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: 1.5 - a,
    lambda a, b: torch.maximum(a, b),
    lambda a, b: torch.minimum(-a, b),
    lambda a, b: a.relu() - functional.leaky_relu(b, 0.3),
    lambda a, b: (a**2).clamp(max=9),
    lambda a, b: a.clamp(min=b),
]
SMOOTH = [
    lambda a, b: (a.abs() + 1).sqrt(),
    lambda a, b: a.clamp(max=2).exp(),
    lambda a, b: (a.abs() + 0.5).log(),
    lambda a, b: (a * a + 0.5).rsqrt(),
    lambda a, b: (a.abs() + 0.5) ** b.tanh(),
    lambda a, b: a.sigmoid() * b,
    lambda a, b: functional.silu(a),
    lambda a, b: functional.gelu(a),
    lambda a, b: functional.gelu(a, approximate="tanh"),
    lambda a, b: functional.hardswish(a),
]
ABRUPT = [
    lambda a, b: torch.where(a > b, a, 0.25),
    lambda a, b: a * ((a <= 1) & (b != 0)),
    lambda a, b: a.masked_fill(~(a >= b) | (a == 0), -1.0),
    lambda a, b: a.half().float() - b.bfloat16(),
    lambda a, b: a.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    lambda a, b: (a * 1.3).round() + b.floor(),
]

# The shape of an operand for a [tokens, width] value, and how the epilogue views it.
OPERANDS = [
    (lambda m, width: (), lambda operand: operand),
    (lambda m, width: (width,), lambda operand: operand),
    (lambda m, width: (m,), lambda operand: operand[:, None]),
    (lambda m, width: (m, width), lambda operand: operand),
    (lambda m, width: (width, m), lambda operand: operand.T),
    (lambda m, width: (m, 2 * width), lambda operand: operand[:, 1::2]),
    (lambda m, width: (m, 1, width), lambda operand: operand.flatten(1)),
]
OUTPUTS = [
    lambda y: y,
    lambda y: y.T,
    lambda y: y.T.contiguous(),
    lambda y: y.reshape(-1),
    lambda y: y.mean(-1),
    lambda y: y.mean(0, keepdim=True),
    lambda y: y.mean(),
    lambda y: y.amax(1, keepdim=True) / 3,
    lambda y: y.amin(0),
    lambda y: y.abs().amax(),
]
EXACT_OUTPUTS = [lambda y: y.bfloat16(), lambda y: y > 0, lambda y: y.to(torch.float8_e5m2)]


class Program(NamedTuple):
    m: int
    n: int
    function: Callable
    operands: list


def random_program(seed, device, max_tokens, max_channels):
    rng = random.Random(seed)
    gated, group = rng.random() < 0.4, rng.choice([1, 1, 1, 4, 16, 32])
    m, width = rng.randint(1, max_tokens), group * rng.randint(1, max_channels // group)

    operands, views = [], []
    for i in range(rng.randint(0, 3)):
        shape, view = rng.choice(OPERANDS)
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
        operand = eighths(*shape(m, width), device=device, dtype=dtype, seed=i)
        operands.append(rng.choice([operand, 0.75]) if operand.ndim == 0 else operand)
        views.append(view)

    # Values are numbered: the operands, then one or two from acc, then a result for each step.
    exact = [True] * (len(operands) + 1 + gated)
    full, steps = list(range(len(operands), len(exact))), []
    for i in range(rng.randint(len(exact), 9)):
        a, b = rng.choice(full[-2:]), i if i < full[-1] else rng.randrange(len(exact))
        kind = rng.choice([EXACT, EXACT, SMOOTH, *[ABRUPT] * (exact[a] and exact[b])])
        steps.append((rng.choice(kind), a, b))
        full.append(len(exact))
        exact.append(exact[a] and exact[b] and kind is not SMOOTH)

    results = [(OUTPUTS[0], full[-1])]
    for value in rng.choices(full, k=rng.randint(1, 3)):
        results.append((rng.choice(OUTPUTS + EXACT_OUTPUTS * exact[value]), value))
    quantized = max(value for value in full if exact[value])

    def function(acc, *operands):
        values = [view(operand) for view, operand in zip(views, operands, strict=True)]
        values += [acc[..., 0::2], acc[..., 1::2]] if gated else [acc]
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        outputs = [output(values[value]) for output, value in results]
        return (*outputs, *quantized_groups(values[quantized], group)) if group > 1 else outputs

    return Program(m, width * (1 + gated), function, operands)
