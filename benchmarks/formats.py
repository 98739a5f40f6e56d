"""Times each weight format, beside Humming where it is installed and has the format."""

import argparse
from collections.abc import Iterator

import torch

from benchmarks.harness import Benchmark, print_table, speed_up, text
from packmul.bench import measure as bench
from packmul.bench.peers import OURS
from packmul.bench.results import Cell, Results

FORMATS = ("int4", "int2", "int3", "int8", "fp8", "mxfp4", "nvfp4", "nf4", "Q4_K")
Q4_K = {"group_size": 32, "symmetric": False, "zero_kind": "offset", "scale_dtype": torch.int8}


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    for name in options.formats:
        format, keywords = ("int4", Q4_K) if name == "Q4_K" else (name, {})
        for n, k in options.shapes:
            w = bench.random_weight(n, k, format, options.device, **keywords)
            yield from bench.measure(w, name, options.tokens)


def show(results: Results) -> None:
    """Times are microseconds, chained / spaced."""
    tokens, modes, int4 = results.values("m"), results.modes, results.where(format="int4")
    rows = []
    for name in results.values("format"):
        own = results.where(format=name)
        times = [[own.where(m=m).mean(mode, OURS) for mode in modes] for m in tokens]
        against_int4 = text(*(own.mean(mode, OURS) / int4.mean(mode, OURS) for mode in modes))
        over_humming = text(*(speed_up(own, mode, "Humming") for mode in modes))
        rows.append([name, *(text(*each, digits=1) for each in times), against_int4, over_humming])
    titles = [f"M = {m}" for m in tokens]
    print_table(["Format", *titles, "Time against int4", "Speed-up over Humming"], rows)


def main() -> None:
    benchmark = Benchmark("formats", __doc__)
    benchmark.add_device()
    benchmark.add_choices("--formats", FORMATS)
    benchmark.add_shapes([(8192, 8192), (4096, 14336)])
    benchmark.add_counts("--tokens", [1, 64, 4096])
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
