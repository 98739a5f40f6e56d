"""Times the host's share of a warm eager call, beside that of `F.linear`.

Each round queues a burst of calls without waiting for the GPU. A figure is the rounds' median.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import packmul as pm
from benchmarks.harness import Benchmark, figure, print_table, text
from packmul.bench.measure import normal, random_weight
from packmul.bench.peers import OURS
from packmul.bench.results import Cell, Results

DENSE = "`F.linear`"
BURST = 100  # calls, whose launches all fit the driver's queue
EXPERTS, TOP_K = 32, 4


def block(acc: Tensor, residual: Tensor, gain: Tensor) -> Tensor:
    return residual + functional.gelu(acc) * gain


def calls(size: int, device: torch.device) -> dict[str, Callable[[], object]]:
    random, inner = partial(normal, device=device), size // 16
    x, dense, residual = random(1, size), random(size, size), random(1, size)
    w = random_weight(size, size, "int4", device)
    gate_up = pm.quantize(random(EXPERTS, 2 * inner, size), "int4")
    down = pm.quantize(random(EXPERTS, size, inner), "int4")
    offsets = torch.arange(EXPERTS, device=device) // 2 + 1

    def rounding(format: str, activations: str) -> Callable[[], object]:
        return partial(pm.linear, x, pm.quantize(dense, format, activations=activations))

    def layer(tokens: int) -> Callable[[], object]:
        weights, ids = random(tokens, EXPERTS).float().softmax(-1).topk(TOP_K)
        return partial(pm.moe, random(tokens, size), gate_up, down, ids, weights)

    return {
        DENSE: partial(functional.linear, x, dense),
        "`pm.linear`": partial(pm.linear, x, w),
        "`pm.Linear`": partial(pm.Linear(w), x),
        "`pm.swiglu`": partial(pm.linear, x, w, epilogue=pm.swiglu),
        "A function with two operands": partial(
            pm.linear, x, w, epilogue=block, operands=(residual, 0.5)
        ),
        "FP8 activations": rounding("int4", "fp8"),
        "int8 activations": rounding("int4", "int8"),
        "MXFP8 activations": rounding("mxfp4", "mxfp8"),
        "`pm.grouped_linear`": partial(
            pm.grouped_linear, random(EXPERTS // 2, size), gate_up, offsets
        ),
        "`pm.moe`, 1 token": layer(1),
        "`pm.moe`, 64 tokens": layer(64),
    }


def microseconds(call: Callable[[], object], burst: int, device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(burst):
        call()
    return 1e6 * (time.perf_counter() - start) / burst


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    contenders = calls(options.size, options.device)
    for call in contenders.values():
        call()  # compiles
    timer = partial(microseconds, burst=options.burst, device=options.device)
    rounds = [[*map(timer, contenders.values())] for _ in range(options.rounds)]
    for title, times in zip(contenders, zip(*rounds, strict=True), strict=True):
        yield Cell(OURS, {"call": title}, {"host": statistics.median(times)})


def show(results: Results) -> None:
    times = {title: figure(results, "host", call=title) for title in results.values("call")}
    rows = [[title, text(us, digits=1), text(us / times[DENSE])] for title, us in times.items()]
    print_table(["Call", "Host time, us", f"Over {DENSE}"], rows)


def main() -> None:
    benchmark = Benchmark("host_time", __doc__)
    benchmark.add_device()
    benchmark.add_counts("--size", 4096, "N and K")
    benchmark.add_counts("--burst", BURST)
    benchmark.add_counts("--rounds", 41)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
