"""Times the kernels for sm80 beside Marlin, on a card of sm80 or later. Marlin needs vLLM.

This is `packmul bench` for int4, with packmul held to what an A100 has: `mma.sync`, `cp.async` and
its size of shared memory, without clusters or PDL. A later card's driver translates the PTX.
Marlin uses those same instructions on every card.
"""

import argparse
import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.harness import LLAMA_3_8B, LLAMA_3_70B, Benchmark, print_table, speed_up, text
from packmul import runtime
from packmul.bench import measure as bench
from packmul.bench.peers import OURS, installed
from packmul.bench.results import Cell, Results
from packmul.hardware import NAMED

MARLIN = "Marlin"


@contextlib.contextmanager
def as_sm80(device: torch.device) -> Iterator[None]:
    """Makes packmul take this GPU for one of sm80, with as many SMs."""
    gpu_for, a100 = runtime.gpu_for, NAMED["sm_80"]
    if (real := gpu_for(device)) is None:
        raise ValueError(f"device is '{device}'; it must be a GPU")
    older = copy.copy(real)  # another object, since plans are cached by GPU
    shared_bytes = min(real.hardware.shared_bytes, a100.shared_bytes)
    older.hardware = replace(
        real.hardware, capability=a100.capability, shared_bytes=shared_bytes, cluster_capacity=()
    )
    with mock.patch.object(
        runtime, "gpu_for", lambda d: older if gpu_for(d) is real else gpu_for(d)
    ):
        yield


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    with as_sm80(options.device):
        for n, k in options.shapes:
            w = bench.random_weight(n, k, "int4", options.device)
            if MARLIN not in installed(w):
                options.failures.append(f"{MARLIN} is not installed, or does not take {n}x{k}")
            yield from bench.measure(w, "int4", options.tokens, only=(OURS, MARLIN))


def show(results: Results) -> None:
    """Cells are chained / spaced. The first two columns are geometric means over the shapes."""
    rows, modes = [], results.modes
    for m in results.values("m"):
        own = results.where(m=m)
        shapes = [own.where(shape=shape) for shape in own.values("shape")]
        times = text(*(own.mean(mode, OURS) for mode in modes), digits=1)
        mean = text(*(speed_up(own, mode, MARLIN) for mode in modes))
        worst = text(*(min(speed_up(each, mode, MARLIN) for each in shapes) for mode in modes))
        rows.append([m, times, mean, worst])
    print_table(["M", "us", f"Over {MARLIN}", "On the worst shape"], rows, labels=0)


def main() -> None:
    benchmark = Benchmark("sm80", __doc__)
    benchmark.add_device()
    benchmark.add_shapes([*LLAMA_3_8B.values(), *LLAMA_3_70B])
    benchmark.add_counts("--tokens", [1, 8, 16, 32, 64])
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
