"""A random model shaped like Llama-3-8B, in the loop of `packmul run --compile`.

Each variant lives in a process of its own. They compile at the same time, and then take turns, so
that a change in the card's temperature falls on all of them.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.llama import VARIANTS, build
from packmul.models.engine.decoding import Decoder
from packmul.models.engine.generation import weight_bytes


class Case(NamedTuple):
    batch: int
    prompt: int
    new: int  # tokens after the first. With none, it is the prompt that is timed.
    compile: bool = True


CASES = {
    "Prefill of 2048, ms": Case(1, 2048, 0),
    "Batch 1, tokens/s": Case(1, 128, 255),
    "Batch 1 after 2048, tokens/s": Case(1, 2048, 127),
    "Batch 32, tokens/s": Case(32, 128, 127),
    "Batch 1 uncompiled, tokens/s": Case(1, 128, 127, compile=False),
}
_PREFILLS = 8  # in a round, back to back

_decoders: dict[Case, Decoder] = {}  # of a worker


def prepare(variant: str, layers: int) -> tuple[int, Tensor]:
    """Returns the bytes of the weights, and some logits to compare."""
    model = build(variant, layers)
    with torch.no_grad():
        logits = model(torch.arange(128, device="cuda")[None], logits_to_keep=1).logits
    for case in CASES.values():
        _decoders[case] = Decoder(model, case.batch, compile=case.compile)
        measure(case)
    torch.cuda.empty_cache()
    return weight_bytes(model)[1], logits.float().flatten().cpu()


def measure(case: Case) -> float:
    times = []
    for _ in range(1 if case.new else _PREFILLS):
        ids = torch.randint(100_000, (case.batch, case.prompt))  # which no cache holds
        start = time.perf_counter()
        first, *rest = (time.perf_counter() for _ in _decoders[case].generate(ids, 1 + case.new))
        times.append(first - start)
    if not _decoders[case].uses_graph:
        raise RuntimeError("the step was not captured")
    return case.batch * case.new / (rest[-1] - first) if rest else 1e3 * statistics.median(times)


def peak_bytes(case: Case) -> int:
    """With this case's cache alone."""
    others = [decoder for each, decoder in _decoders.items() if each != case]
    torch.cuda.reset_peak_memory_stats()
    measure(case)
    return torch.cuda.max_memory_allocated() - sum(decoder.cache_bytes for decoder in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, context) for name in args.variants}
    jobs = {name: worker.submit(prepare, name, args.layers) for name, worker in workers.items()}
    for name, job in jobs.items():
        if error := job.exception():
            print(f"{name} FAILED: {error!r}\n{error.__cause__}")
            workers.pop(name).shutdown()
    sizes = {name: jobs[name].result()[0] for name in workers}
    logits = {name: jobs[name].result()[1] for name in workers}

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.layers} layers\n")
    print("|", " | ".join(["", *workers]), "|\n|---|" + "--:|" * len(workers))
    for title, case in CASES.items():
        rounds = [
            [worker.submit(measure, case).result() for worker in workers.values()]
            for _ in range(args.rounds)
        ]
        row(title, [statistics.median(column) for column in zip(*rounds, strict=True)], 1)
    row("Weights, GB", [size / 1e9 for size in sizes.values()], 2)
    for title, case in {"prefill": Case(1, 2048, 0), "batch 32": Case(32, 128, 127)}.items():
        peaks = [worker.submit(peak_bytes, case).result() / 1e9 for worker in workers.values()]
        row(f"Peak in {title}, GB", peaks, 2)
    if "int4" in logits:
        cosines = [torch.cosine_similarity(y, logits["int4"], 0).item() for y in logits.values()]
        row("Cosine of logits with int4's", cosines, 3)


def row(title: str, values: list[float], digits: int) -> None:
    print("|", " | ".join([title, *(f"{value:.{digits}f}" for value in values)]), "|", flush=True)


if __name__ == "__main__":
    main()
