"""Start-up, host time, batch invariance and the cost model's accuracy, on a GPU with int4.

python benchmarks/planner.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

import packmul as pm
from packmul.bench.measure import random_weight
from packmul.tuning.timer import Timer, cold_copies

LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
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
print(f"{time.perf_counter() - start:.3f}", end="")
"""


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def layers(shapes: tuple[tuple[int, int], ...]) -> torch.nn.ModuleList:
    weights = (random_weight(n, k, "int4", torch.device("cuda")) for n, k in shapes)
    return torch.nn.ModuleList(map(pm.Linear, weights))


def tokens(m: int, w: pm.Weight) -> torch.Tensor:
    return torch.randn(m, w.shape[1], dtype=w.dtype, device=w.device)


def host_time(w: pm.Weight) -> None:
    x, dense = tokens(1, w), w.dequantize()
    calls = partial(pm.linear, x, w), partial(torch.nn.functional.linear, x, dense)
    rounds = [
        [seconds(lambda call=call: [call() for _ in range(100)]) for call in calls]
        for _ in range(30)
    ]
    ours, theirs = (1e4 * statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"Host time a call: {ours:.1f} us; F.linear: {theirs:.1f} us")


def batch_invariance(weights: list[pm.Weight]) -> None:
    timer = Timer(weights[0].device)
    for m in (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096):
        ratios = []
        for w in weights:
            x, copies = tokens(m, w), [w.clone() for _ in range(cold_copies(w.nbytes, w.device))]
            default, invariant = (
                timer.time([partial(pm.linear, x, copy, batch_invariant=flag) for copy in copies])
                for flag in (False, True)
            )
            ratios.append([ours / usual for ours, usual in zip(invariant, default, strict=True)])
        chained, spaced = map(statistics.geometric_mean, zip(*ratios, strict=True))
        worst = max(map(max, ratios))
        print(f"Batch-invariant, M = {m}: {chained:.2f} / {spaced:.2f} times; worst {worst:.2f}")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PACKMUL_CACHE_DIR"] = f"{folder}/first"
        for cache in ("cold", "warm"):
            first = subprocess.check_output([sys.executable, "-c", FIRST_CALL], text=True)
            print(f"First call of a process, {cache} cache: {first} s")

        os.environ["PACKMUL_CACHE_DIR"] = f"{folder}/model"
        model = layers(LLAMA_3_8B)
        print(f"warmup, to 8192 tokens: {seconds(lambda: pm.warmup(model, 8192)):.1f} s")
        host_time(model[1].weight)
        batch_invariance([layer.weight for layer in model])
        print(f"tune: {seconds(lambda: pm.tune(model)):.1f} s")

        results = pm.tune(layers(UNSEEN), UNSEEN_TOKENS)
        losses = [each.estimated_seconds / each.seconds for each in results]
        mean = statistics.geometric_mean(losses)
        print(f"Estimate against tuned, unseen shapes: {mean:.3f} times; worst {max(losses):.2f}")


if __name__ == "__main__":
    main()
