"""Measures start-up, tuning, the cost model's accuracy and batch invariance, on a GPU with int4.

The model is the four projections of Llama-3-8B. The run begins with an empty kernel cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

import packmul as pm
from benchmarks.harness import LLAMA_3_8B, Benchmark, figure, print_table, speed_up, text
from packmul.bench.measure import check, checked_rows, copies, normal, race, random_weight
from packmul.bench.peers import OURS
from packmul.bench.results import Cell, Results

INVARIANT = "batch_invariant"
INVARIANT_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
# None of these shapes or counts was used to fit the cost model.
UNSEEN = ((7168, 5120), (5120, 17408), (18432, 2304), (2304, 9216), (1536, 7168), (9216, 3072))
UNSEEN_TOKENS = (3, 13, 29, 57, 100, 200, 333, 700, 1500)

FIRST_CALL = """
import time, torch, packmul as pm
dense = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
w = pm.quantize(dense, "int4")
torch.cuda.synchronize()
start = time.perf_counter()
pm.linear(dense[:1], w)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def layers(shapes: Iterable[tuple[int, int]], device: torch.device) -> torch.nn.ModuleList:
    return torch.nn.ModuleList(pm.Linear(random_weight(n, k, "int4", device)) for n, k in shapes)


def step(title: str, seconds: float) -> Cell:
    return Cell(OURS, {"step": title}, {"seconds": seconds})


def batch_invariance(w: pm.Weight, tokens: Iterable[int]) -> Iterator[Cell]:
    (n, k), cold, dense = w.shape, copies([w]), w.dequantize(torch.float32)
    for m in tokens:
        x = normal(m, k, device=w.device, seed=m)
        verify = partial(check, x[checked_rows(m)].float() @ dense.T)
        entries = {
            name: ([partial(pm.linear, x, *copy, batch_invariant=flag) for copy in cold], verify)
            for name, flag in {OURS: False, INVARIANT: True}.items()
        }
        yield from race({"shape": f"{n}x{k}", "m": m}, entries, w.device)


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    options.setup["cores"] = str(os.cpu_count())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PACKMUL_CACHE_DIR"] = f"{folder}/first"
        for cache in ("cold", "warm") if "start-up" in options.parts else ():
            first = subprocess.check_output([sys.executable, "-c", FIRST_CALL], text=True)
            yield step(f"A process's first call, {cache} cache", float(first))

        os.environ["PACKMUL_CACHE_DIR"] = f"{folder}/model"
        if "model" in options.parts:
            model = layers(options.shapes or LLAMA_3_8B.values(), options.device)
            most = max(options.tokens or [8192])
            yield step(f"`warmup` to {most} tokens", seconds(partial(pm.warmup, model, most)))
            for layer in model:
                yield from batch_invariance(layer.weight, options.tokens or INVARIANT_TOKENS)
            keywords = {"tokens": options.tokens} if options.tokens else {}
            yield step("`tune` after that", seconds(partial(pm.tune, model, **keywords)))

        if "estimate" in options.parts:
            model = layers(options.shapes or UNSEEN, options.device)
            for tuned in pm.tune(model, options.tokens or UNSEEN_TOKENS):
                case = {"unseen": "{}x{}".format(*tuned.shape), "tokens": tuned.tokens}
                yield Cell(OURS, case, {"loss": tuned.estimated_seconds / tuned.seconds})


def show(results: Results) -> None:
    rows = [
        [title, f"{figure(results, 'seconds', step=title):.3g} s"]
        for title in results.values("step")
    ]
    if losses := [cell.figures["loss"] for cell in results.cells if "loss" in cell.figures]:
        ratio = f"{statistics.geometric_mean(losses):.3f} times as long; {max(losses):.2f} at worst"
        rows.append(["The estimate's choice against the tuned one", ratio])
    for m in results.values("m"):
        own = results.where(m=m)
        shapes = [own.where(shape=shape) for shape in own.values("shape")]
        means = text(*(speed_up(own, mode, INVARIANT) for mode in own.modes))
        each = [speed_up(shape, mode, INVARIANT) for shape in shapes for mode in own.modes]
        ratio = f"{means} times as long; {max(each):.2f} on the worst shape"
        rows.append([f"`batch_invariant=True`, M = {m}", ratio])
    print_table(["What", "Measured"], rows, labels=2)


def main() -> None:
    benchmark = Benchmark("planner", __doc__)
    benchmark.add_choices("--parts", ["start-up", "model", "estimate"])
    benchmark.add_shapes(None)
    benchmark.add_counts("--tokens", None, "each part has default shapes and tokens")
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
