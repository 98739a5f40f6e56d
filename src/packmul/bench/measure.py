"""Checks and times every contender on one shape."""

import timeit
import warnings
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from packmul.bench.peers import DENSE, GROUP_SIZE, OURS, Layer, Problem, installed
from packmul.bench.results import Cell
from packmul.ops.timing import Timer, Timing, cold_copies

_CHECKED_TOKENS = 64
_TOLERANCE = 0.03  # of an element plus the typical one: about four steps of bf16


def measure(
    n: int, k: int, bits: int, tokens: Sequence[int], device: torch.device
) -> Iterator[Cell]:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    # Bell-shaped like real codes: a GPU's power, and so its clock, depends on the data.
    zero = 2 ** (bits - 1)
    codes = normal(n, k).mul_(zero / 3).round_().add_(zero).clamp_(0, 2 * zero - 1).to(torch.uint8)
    scales = (1 + normal(n, -(-k // GROUP_SIZE)) / 8) * (0.06 / zero)
    problem = Problem(codes, scales, bits, tokens)
    dense, contenders = problem.dense(), installed(device, bits)

    layers: dict[str, list[Layer]] = {}
    for name, contender in contenders.items():
        nbytes = n * k * (16 if name == DENSE else bits) // 8 + 1
        try:
            another = contender.make(problem)
            count = cold_copies(nbytes, device) if device.type == "cuda" else 1
            layers[name] = [another() for _ in range(count)]
            layers[name][0](normal(tokens[0], k))
        except Exception as error:  # a peer may be of any version, and refuse any shape
            if name in (OURS, DENSE):
                raise
            layers.pop(name, None)
            warnings.warn(f"{name} cannot run {n}x{k}: {error}", stacklevel=1)

    time = Timer(device).time if device.type == "cuda" else _time_on_cpu
    for m in tokens:
        x = normal(m, k)
        rows = slice(None, None, -(-m // _CHECKED_TOKENS))
        expected = x[rows].float() @ dense.float().T
        allowed = _TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
        for name, copies in layers.items():
            if m > contenders[name].max_tokens:
                continue
            if ((copies[0](x)[rows] - expected).abs() <= allowed).all():
                chained, spaced = time([partial(layer, x) for layer in copies])
                yield Cell(name, n, k, m, 1e6 * chained, 1e6 * spaced)
            elif name == OURS:
                raise RuntimeError(f"packmul is wrong for {n}x{k} at M = {m}; please report this")
            else:
                warnings.warn(f"{name} is wrong for {n}x{k} at M = {m}", stacklevel=1)


def _time_on_cpu(calls: Sequence[partial[Tensor]]) -> Timing:
    seconds = min(timeit.repeat(calls[0], number=1, repeat=5))
    return Timing(seconds, seconds)
