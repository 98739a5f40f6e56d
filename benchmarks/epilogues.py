"""Times fused epilogues on the projections of Llama-3-8B, in int4 with bfloat16 tokens.

Each epilogue is compared with the plain matmul, and with the plain matmul followed by the same
function under torch.compile. The residuals are cold, like the weights.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import packmul as pm
from benchmarks.harness import LLAMA_3_8B, Benchmark, figure, print_table, take_turns, text
from packmul.bench.measure import Entry, check, checked_rows, copies, normal
from packmul.bench.results import Cell, Results

TITLES = {
    "swiglu": "SwiGLU",
    "swiglu, unfused": "unfused",
    "residual": "Bias + residual",
    "residual, unfused": "unfused",
}
# A gate multiplies the errors of one channel by another, which may be several times the typical.
TOLERANCES = {"most": 0.2, "rms": 0.02}


def add(acc: Tensor, residual: Tensor) -> Tensor:
    return acc + residual


def add_both(y: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return y + bias + residual


def swiglu_of_halves(y: Tensor) -> Tensor:
    """Without fusion, gate and up would be concatenated, which suits torch.compile better."""
    gate, up = y.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def contenders(w: pm.Weight, m: int) -> dict[str, Entry]:
    (n, k), random = w.shape, partial(normal, device=w.device)
    x, bias, residual = random(m, k, seed=1), random(n, seed=2), random(m, n, seed=3)
    rows, cold = checked_rows(m), copies([w, residual], w.nbytes)
    product = x[rows].float() @ w.dequantize(torch.float32).T
    summed = add_both(product, bias, residual[rows])

    torch.compiler.reset()  # or it would stop compiling after a few shapes
    gate, add_after = (torch.compile(f, dynamic=False) for f in (swiglu_of_halves, add_both))
    ways = {
        "plain": (lambda w, r: pm.linear(x, w), product),
        "swiglu": (lambda w, r: pm.linear(x, w, epilogue=pm.swiglu), pm.swiglu(product)),
        "swiglu, unfused": (lambda w, r: gate(pm.linear(x, w)), swiglu_of_halves(product)),
        "residual": (lambda w, r: pm.linear(x, w, bias, epilogue=add, operands=(r,)), summed),
        "residual, unfused": (lambda w, r: add_after(pm.linear(x, w), bias, r), summed),
    }
    return {
        name: ([partial(way, *copy) for copy in cold], partial(check, expected, **TOLERANCES))
        for name, (way, expected) in ways.items()
    }


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    for projection in options.projections:
        n, k = LLAMA_3_8B[projection]
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device=options.device)
        w = pm.pack(codes, "int4", scales=normal(n, k // 128, device=options.device) / 256)
        for m in options.tokens:
            yield from take_turns({"projection": projection, "m": m}, contenders(w, m), options)


def show(results: Results) -> None:
    """Times are chained, and relative to the plain matmul."""
    rows = []
    for projection in results.values("projection"):
        for m in results.values("m"):
            time = partial(figure, results, "chained", projection=projection, m=m)
            ratios = [text(time(name) / time("plain"), digits=3) for name in TITLES]
            rows.append([projection, m, text(time("plain"), digits=1), *ratios])
    print_table(["Projection", "M", "Plain, us", *TITLES.values()], rows)


def main() -> None:
    benchmark = Benchmark("epilogues", __doc__)
    benchmark.add_device()
    benchmark.add_choices("--projections", LLAMA_3_8B)
    benchmark.add_counts("--tokens", [1, 32, 256, 4096])
    benchmark.add_counts("--rounds", 3)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
