"""Times the greedy loop of `packmul run` on the CPU: dense against quantized, in one process.

The models take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch

import packmul as pm
from benchmarks.harness import Benchmark, figure, print_table, text
from packmul.bench.results import Cell, Results
from packmul.checkpoints import Checkpoint, Source
from packmul.models.engine import generation

PROMPT = "Write a long story about a lighthouse keeper."
VARIANTS = {
    "dense": {},
    "int4": {"format": "int4"},
    "int4, zero points": {"format": "int4", "symmetric": False},
    "int8": {"format": "int8"},
    "int8, one group a row": {"format": "int8", "group_size": None},
}


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    torch.set_num_threads(1 if options.cpu_time else options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter
    options.setup.update(
        model=options.model,
        instructions=torch.backends.cpu.get_cpu_capability(),
        dtype=options.dtype,
        threads=str(torch.get_num_threads()),
        clock="CPU time" if options.cpu_time else "wall time",
    )
    prompter = generation.Prompter(Checkpoint(Source.at(options.model)), options.tokens)
    ids = prompter.encode([{"role": "user", "content": PROMPT}])
    models = {
        name: pm.load(options.model, "cpu", dtype=getattr(torch, options.dtype), **VARIANTS[name])
        for name in dict.fromkeys(["dense", *options.variants])
    }
    for turn in range(1 + options.rounds):
        for name, model in models.items():
            model.generation_config.eos_token_id = None
            writer = generation.Writer(model, prompter.tokenizer)
            rate = writer.answer(ids, options.tokens, lambda _: None, clock).tokens_per_second
            if rate is None:
                raise SystemExit("--tokens must be at least 2, since the first is not timed")
            if turn:  # the first warms up
                nbytes = sum(p.nbytes for p in model.parameters())
                yield Cell(name, {"round": turn}, {"tokens_per_second": rate, "bytes": nbytes})


def show(results: Results) -> None:
    def rates(name: str) -> list[float]:
        return [
            figure(results, "tokens_per_second", name, round=r) for r in results.values("round")
        ]

    rows = []
    for name in results.names:
        ratios = [rate / dense for rate, dense in zip(rates(name), rates("dense"), strict=True)]
        against = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        megabytes = text(figure(results, "bytes", name) / 1e6, digits=0)
        rows.append([name, megabytes, text(statistics.median(rates(name)), digits=1), against])
    print_table(["Weights", "MB", "Tokens/s", "Against dense (range over rounds)"], rows)


def main() -> None:
    benchmark = Benchmark("cpu_generation", __doc__, "cpu")
    benchmark.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    benchmark.add_argument(
        "--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"]
    )
    benchmark.add_choices("--variants", VARIANTS)
    benchmark.add_counts("--tokens", 16)
    benchmark.add_counts("--rounds", 5)
    benchmark.add_counts("--threads", torch.get_num_threads())
    benchmark.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine: one thread, and its CPU time"
    )
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
