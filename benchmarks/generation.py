"""Times `generate` on random models shaped like Llama-3-8B and Qwen3-30B-A3B.

Each variant lives in a process of its own. They compile at the same time, and then take turns, so
that a change in the card's temperature falls on all of them.
"""

import argparse
import multiprocessing
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import packmul as pm
from benchmarks.harness import Benchmark, count, figure, medians, print_table, text
from benchmarks.llama import VARIANTS, build
from packmul import runtime
from packmul.bench.results import Cell, Results
from packmul.models.engine import decoding


class Case(NamedTuple):
    batch: int
    prompt: int
    new: int  # tokens after the first. With none, it is the prompt that is timed.
    samples: bool = False


CASES = {
    "decode": Case(1, 128, 255),
    "sampled": Case(1, 128, 127, samples=True),
    "decode-long": Case(1, 2048, 127),
    "batch": Case(32, 128, 127),
    "prefill": Case(1, 2048, 0),
}
ROWS = {  # the case, the figure, its unit, and the digits to show
    "Batch 1, tokens/s": ("decode", "tokens_per_second", 1, 0),
    "Its share of the memory's rate, %": ("decode", "memory_share", 0.01, 0),
    "The same, sampled": ("sampled", "tokens_per_second", 1, 0),
    "After 2,048 tokens": ("decode-long", "tokens_per_second", 1, 0),
    "Batch 32, tokens/s": ("batch", "tokens_per_second", 1, 0),
    "Prefill of 2,048 tokens, ms": ("prefill", "seconds", 1e-3, 1),
    "Weights, GB": ("model", "bytes", 1e9, 2),
}
_PREFILLS = 3  # in a round, back to back
_PROFILED_TOKENS = 16
_LAYER = ("q, k and v", "Attention", "o", "Gate and up", "Down")

_worker: dict[str, Any] = {}


class _Clock:
    """This is a streamer that notes when it gets the prompt, and each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def prepare(variant: str, layers: int | None, cases: list[Case], device: torch.device) -> int:
    """Returns the bytes of the weights."""
    model = _worker["model"] = build(variant, layers, device)
    for case in cases:
        generate(case)
    return sum(p.nbytes for p in model.parameters())


def generate(case: Case) -> list[float]:
    """Returns the time of the call, and of each token."""
    model, clock = _worker["model"], _Clock()
    ids = torch.randint(model.config.vocab_size, (case.batch, case.prompt), device=model.device)
    options = {"do_sample": True, "temperature": 0.8, "top_p": 0.9} if case.samples else {}
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1 + case.new}
    start = time.perf_counter()
    with mock.patch.object(decoding, "is_plain", bool):  # it does not know the peers' modules
        model.generate(ids, custom_generate=pm.generate, streamer=clock, **options)
    if ids.is_cuda and not decoding.Decoder.of(model).used_graph:
        raise RuntimeError("the step was not captured")
    return [start, *clock.times[1:]]


def run(case: Case) -> dict[str, float]:
    if not case.new:
        spans = (generate(case) for _ in range(_PREFILLS))
        return {"seconds": statistics.median(first - start for start, first in spans)}
    _, first, *_, last = generate(case)
    rate, model = case.new / (last - first), _worker["model"]
    figures = {"tokens_per_second": case.batch * rate}
    if case.batch == 1 and (gpu := runtime.gpu_for(model.device)):
        nbytes = bytes_of_a_token(model, case.prompt + case.new // 2)
        figures["memory_share"] = rate * nbytes / gpu.hardware.memory_bytes_per_s
    return figures


def bytes_of_a_token(model: Any, length: int) -> float:
    """Counts the weights that it reads, and the cache."""
    config, layers = model.config, model.model.layers
    used = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    weights = sum(p.nbytes * (used if p.dim() == 3 else 1) for p in layers.parameters())
    cache = 2 * len(layers) * length * config.num_key_value_heads * config.head_dim * 2
    return weights + model.lm_head.weight.nbytes + cache


def divide(case: Case) -> dict[str, float]:
    """Says where a token's seconds go, in a model whose layers have five kernels each.

    Kernels overlap, so each is charged from the end of the one before it to its own.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        generate(case._replace(new=_PROFILED_TOKENS + 1))
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.end)
    spans = [0, *((b.time_range.end - a.time_range.end) / 1e6 for a, b in pairwise(events))]
    starts = [i - 1 for i, event in enumerate(events) if event.name == "packmul_attention"]
    layers, seconds = _worker["model"].config.num_hidden_layers, Counter[str]()
    starts = starts[-(_PROFILED_TOKENS + 1) * layers :][: _PROFILED_TOKENS * layers + 1]
    for index, (start, end) in enumerate(pairwise(starts)):
        seconds.update(dict(zip(_LAYER, spans[start:], strict=False)))
        if index % layers == layers - 1:
            rest = spans[start + len(_LAYER) : end]
            seconds.update({"Head": max(rest), "The rest": sum(rest) - max(rest)})
    return {name: total / _PROFILED_TOKENS for name, total in seconds.items()}


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    options.setup["layers"] = str(options.layers or "all")
    context, cases = multiprocessing.get_context("spawn"), [CASES[name] for name in options.cases]
    workers = {name: ProcessPoolExecutor(1, context) for name in options.variants}
    jobs = {
        name: pool.submit(prepare, name, options.layers, cases, options.device)
        for name, pool in workers.items()
    }
    for name, job in jobs.items():
        if error := job.exception():
            traceback.print_exception(error)
            options.failures.append(name)
            workers.pop(name).shutdown()

    for name in workers:
        yield Cell(name, {"case": "model"}, {"bytes": jobs[name].result()})
    for label in options.cases:
        rounds = [
            {name: worker.submit(run, CASES[label]).result() for name, worker in workers.items()}
            for _ in range(options.rounds)
        ]
        for name in workers:
            yield Cell(name, {"case": label}, medians([each[name] for each in rounds]))
    if "int4" in workers and options.device.type == "cuda":
        for label in (x for x in options.cases if CASES[x].new and not CASES[x].samples):
            yield Cell(
                "int4",
                {"case": label, "view": "profile"},
                workers["int4"].submit(divide, CASES[label]).result(),
            )


def show(results: Results) -> None:
    rows = []
    for title, (case, key, unit, digits) in ROWS.items():
        if case in results.values("case"):
            found = (figure(results, key, name, case=case) for name in results.names)
            rows.append([title, *(text(number / unit, digits=digits) for number in found)])
    print_table(["", *results.names], rows)
    if profiles := [cell for cell in results.cells if "view" in cell.case]:
        parts = profiles[0].figures
        rows = [
            [part, *(text(x.figures[part] * 1e6, digits=0) for x in profiles)] for part in parts
        ]
        print_table(["int4, us of a step", *(str(x.case["case"]) for x in profiles)], rows)


def main() -> None:
    benchmark = Benchmark("generation", __doc__)
    benchmark.add_choices("--variants", VARIANTS)
    benchmark.add_choices("--cases", CASES)
    benchmark.add_argument("--layers", type=count, help="(default: the model's own)")
    benchmark.add_device()
    benchmark.add_counts("--rounds", 3)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
