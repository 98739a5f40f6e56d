"""Checks and times every contender on one shape."""

import timeit
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packmul.bench.peers import DENSE, OURS, Layer, Problem, installed
from packmul.bench.results import Cell
from packmul.formats import Quantized
from packmul.tuning.timer import Timer, Timing, cold_copies
from packmul.weight import Weight, quantize

_CHECKED_TOKENS = 64
_TOLERANCE = 0.03  # of an element plus the typical one: about four steps of bf16


def random_weight(n: int, k: int, format: str, device: torch.device, **options: Any) -> Weight:
    """Bell-shaped like a real one: a GPU's power, and so its clock, depends on the data."""
    generator = torch.Generator(device).manual_seed(0)
    dense = torch.randn(n, k, generator=generator, device=device, dtype=torch.bfloat16)
    return quantize(dense.mul_(0.02), format, **options)


def measure(w: Weight, tokens: Sequence[int]) -> Iterator[Cell]:
    (n, k), device = w.shape, w.device
    generator = torch.Generator(device).manual_seed(1)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    problem = Problem(w, Quantized.cat(list(w._blocks())), tokens)
    dense, contenders = w.dequantize(torch.float32), installed(device, problem.scheme)

    layers: dict[str, list[Layer]] = {}
    for name, contender in contenders.items():
        nbytes = 2 * n * k if name == DENSE else w.nbytes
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
        expected = x[rows].float() @ dense.T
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
