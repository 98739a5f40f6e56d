"""What a fused epilogue costs, on the projections of Llama-3-8B in int4 with bfloat16 tokens.

Each epilogue is compared with the plain matmul, and with the plain matmul followed by the same
function under torch.compile. Calls replay from a CUDA graph, with cold weights and residuals.

    python benchmarks/epilogues.py
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier, Lock

import torch
from torch import Tensor

import packmul as pm
from packmul.tuning.timer import Timer, cold_copies

PROJECTIONS = {
    "qkv": (6144, 4096),
    "o": (4096, 4096),
    "gate_up": (28672, 4096),
    "down": (4096, 14336),
}
TOKENS = (1, 32, 256, 4096)
ROUNDS = 3

Contenders = dict[str, list[Callable[[], object]]]


def add(acc: Tensor, residual: Tensor) -> Tensor:
    return acc + residual


def add_both(y: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return y + bias + residual


def swiglu_of_halves(y: Tensor) -> Tensor:
    """Without fusion, gate and up would be concatenated, which suits torch.compile better."""
    gate, up = y.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def contenders(n: int, k: int, m: int) -> Contenders:
    """For each way to do the work, one call on each copy of the weight."""
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    first = pm.pack(codes, "int4", scales=random(n, k // 128) / 256)
    copies = [(first.clone(), random(m, n)) for _ in range(cold_copies(first.nbytes, first.device))]
    x, bias = random(m, k), random(n)

    gate, add_after = (torch.compile(f, dynamic=False) for f in (swiglu_of_halves, add_both))
    ways: dict[str, Callable[[pm.Weight, Tensor], object]] = {
        "plain": lambda w, r: pm.linear(x, w),
        "swiglu": lambda w, r: pm.linear(x, w, epilogue=pm.swiglu),
        "swiglu, unfused": lambda w, r: gate(pm.linear(x, w)),
        "residual": lambda w, r: pm.linear(x, w, bias, epilogue=add, operands=(r,)),
        "residual, unfused": lambda w, r: add_after(pm.linear(x, w), bias, r),
    }
    return {name: [functools.partial(way, *copy) for copy in copies] for name, way in ways.items()}


def measure(timer: Timer, calls: Contenders) -> dict[str, float]:
    """Microseconds a call. The contenders take turns, so that a drifting clock favours none."""
    rounds = [
        {name: timer.time(each).chained for name, each in calls.items()} for _ in range(ROUNDS)
    ]
    return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in calls}


def run_case(n: int, k: int, m: int, everyone: Barrier, gpu: Lock) -> dict[str, float]:
    """Cases compile side by side, each in a process, and then have the GPU one at a time."""
    try:
        calls = contenders(n, k, m)
        for first, *_ in calls.values():
            first()
        torch.cuda.synchronize()
        everyone.wait()
        with gpu:
            times = measure(Timer(torch.device("cuda")), calls)
        everyone.wait()  # since a process that ends disturbs the GPU
    except BaseException:
        if not everyone.broken:  # the others will only report the barrier
            traceback.print_exc()
        everyone.abort()
        raise
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--jobs", type=int, default=16, help="processes, of about 1 GB on the GPU")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times relative to plain\n")
    print("| Projection | M | Plain, us | SwiGLU | unfused | Bias + residual | unfused |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    cases = [(name, m) for name in PROJECTIONS for m in options.tokens]
    context = multiprocessing.get_context("spawn")
    with multiprocessing.get_context("fork").Manager() as manager:
        for start in range(0, len(cases), options.jobs):
            wave = cases[start : start + options.jobs]
            turns = manager.Barrier(len(wave)), manager.Lock()
            with ProcessPoolExecutor(len(wave), context) as pool:
                runs = [pool.submit(run_case, *PROJECTIONS[name], m, *turns) for name, m in wave]
                for (name, m), run in zip(wave, runs, strict=True):
                    plain, *others = run.result().values()
                    ratios = " | ".join(f"{time / plain:.3f}" for time in others)
                    print(f"| {name} | {m} | {plain:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
