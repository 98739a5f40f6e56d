"""Times a random model shaped like Llama-3-8B, in the loop of `packmul run --compile`.

Each variant lives in a process of its own. They compile at the same time, and then take turns, so
that a change in the card's temperature falls on all of them.
"""

import argparse
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import Benchmark, figure, medians, print_table, text
from benchmarks.llama import VARIANTS, build
from packmul.bench.results import Cell, Results
from packmul.models.engine.decoding import Decoder


class Case(NamedTuple):
    batch: int
    prompt: int
    new: int  # tokens after the first. With none, it is the prompt that is timed.
    compile: bool = True


CASES = {
    "decode": Case(1, 128, 255),
    "decode-long": Case(1, 2048, 127),
    "uncompiled": Case(1, 128, 127, compile=False),
    "batch": Case(32, 128, 127),
    "prefill": Case(1, 2048, 0),
}
ROWS = {  # the case, the figure, its unit, and the digits to show
    "Batch 1, tokens/s": ("decode", "tokens_per_second", 1, 0),
    "The same after 2,048 tokens": ("decode-long", "tokens_per_second", 1, 0),
    "Batch 1 without `--compile`": ("uncompiled", "tokens_per_second", 1, 0),
    "Batch 32, tokens/s": ("batch", "tokens_per_second", 1, 0),
    "Prefill of 2,048 tokens, ms": ("prefill", "seconds", 1e-3, 1),
    "Weights, GB": ("model", "bytes", 1e9, 2),
    "Peak in that prefill, GB": ("prefill", "peak_bytes", 1e9, 2),
    "Peak at batch 32, GB": ("batch", "peak_bytes", 1e9, 2),
    "Cosine of logits with int4's": ("model", "cosine", 1, 3),
}
_PREFILLS = 8  # in a round, back to back

_decoders: dict[Case, Decoder] = {}  # of a worker


def prepare(variant: str, layers: int, cases: list[Case]) -> tuple[int, Tensor]:
    """Returns the bytes of the weights, and some logits to compare."""
    model = build(variant, layers, torch.device("cuda"))
    with torch.no_grad():
        logits = model(torch.arange(128, device="cuda")[None], logits_to_keep=1).logits
    for case in cases:
        _decoders[case] = Decoder(model, case.batch, compile=case.compile)
        run(case)
    torch.cuda.empty_cache()
    return sum(p.nbytes for p in model.parameters()), logits.float().flatten().cpu()


def run(case: Case) -> dict[str, float]:
    """The peak is the one with this case's cache alone."""
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(1 if case.new else _PREFILLS):
        ids = torch.randint(100_000, (case.batch, case.prompt))  # which no cache holds
        start = time.perf_counter()
        first, *rest = (time.perf_counter() for _ in _decoders[case].generate(ids, 1 + case.new))
        times.append(first - start)
    if not _decoders[case].uses_graph:
        raise RuntimeError("the step was not captured")
    others = sum(decoder.cache_bytes for each, decoder in _decoders.items() if each != case)
    figures = {"peak_bytes": torch.cuda.max_memory_allocated() - others}
    if rest:
        return figures | {"tokens_per_second": case.batch * case.new / (rest[-1] - first)}
    return figures | {"seconds": statistics.median(times)}


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    options.setup["layers"] = str(options.layers)
    context, cases = multiprocessing.get_context("spawn"), [CASES[name] for name in options.cases]
    workers = {name: ProcessPoolExecutor(1, context) for name in options.variants}
    jobs = {
        name: pool.submit(prepare, name, options.layers, cases) for name, pool in workers.items()
    }
    for name, job in jobs.items():
        if error := job.exception():
            traceback.print_exception(error)
            options.failures.append(name)
            workers.pop(name).shutdown()

    for name in workers:
        nbytes, logits = jobs[name].result()
        figures = {"bytes": nbytes}
        if "int4" in workers:
            figures["cosine"] = torch.cosine_similarity(logits, jobs["int4"].result()[1], 0).item()
        yield Cell(name, {"case": "model"}, figures)
    for label in options.cases:
        rounds = [
            {name: worker.submit(run, CASES[label]).result() for name, worker in workers.items()}
            for _ in range(options.rounds)
        ]
        for name in workers:
            yield Cell(name, {"case": label}, medians([each[name] for each in rounds]))


def show(results: Results) -> None:
    rows = []
    for title, (case, key, unit, digits) in ROWS.items():
        if case in results.values("case"):
            found = (figure(results, key, name, case=case) for name in results.names)
            rows.append([title, *(text(number / unit, digits=digits) for number in found)])
    print_table(["", *results.names], rows)


def main() -> None:
    benchmark = Benchmark("generation", __doc__)
    benchmark.add_choices("--variants", VARIANTS)
    benchmark.add_choices("--cases", CASES)
    benchmark.add_counts("--layers", 32)
    benchmark.add_counts("--rounds", 3)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
