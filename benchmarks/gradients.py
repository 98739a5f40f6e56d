"""Times both passes of Llama-3-8B's projections, in int4 and in frozen dense bfloat16.

Times are chained, and summed over a block's four projections. Memory is the most that one of them
takes in both passes, with its weight.

Then come whole LoRA steps, with their peak memory, also with bitsandbytes' NF4 if it is installed.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

import packmul as pm
from benchmarks import lora_step
from benchmarks.epilogues import swiglu_of_halves
from benchmarks.harness import LLAMA_3_8B, Benchmark, figure, print_table, take_turns, text
from benchmarks.weights import random_coded
from packmul.bench.measure import check, checked_rows, copies, normal
from packmul.bench.peers import DENSE, OURS
from packmul.bench.results import Case, Cell, Results

GATED = "gate_up with SwiGLU"
TOLERANCES = {"most": 0.1, "rms": 0.02}

Layer = Callable[[Tensor, Tensor], Tensor]


def both_passes(layer: Layer, x: Tensor, dy: Tensor, w: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(layer(x, w), x, dy)[0]


def forward_pass(layer: Layer, x: Tensor, dy: Tensor, w: Tensor) -> Tensor:
    with torch.enable_grad():
        return layer(x.detach().requires_grad_(), w).detach()


def peak_bytes(call: Callable[[], Tensor]) -> int:
    call()  # a library may allocate its workspace at the first call on a stream
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure_layer(
    case: Case, ours: tuple[Layer, Tensor], exact: tuple[Layer, Tensor], options: argparse.Namespace
) -> Iterator[Cell]:
    """`exact` is the dense layer, with its weight in float32."""
    (reference, dense), m = exact, case["m"]
    x, rows = normal(m, dense.shape[1], device=dense.device), checked_rows(m)
    dy = normal(m, reference(x[:1].float(), dense).shape[1], device=dense.device, seed=1)
    contenders = {OURS: ours, DENSE: (reference, dense.bfloat16())}
    cold = {name: copies([w]) for name, (_, w) in contenders.items()}

    for label, step in {"forward": forward_pass, "both": both_passes}.items():
        expected = step(reference, x[rows].float(), dy[rows].float(), dense)
        verify = partial(check, expected, **TOLERANCES)
        entries = {
            name: ([partial(step, layer, x, dy, *copy) for copy in cold[name]], verify)
            for name, (layer, _) in contenders.items()
        }
        for cell in take_turns(case | {"pass": label}, entries, options):
            if x.is_cuda:
                (call, *_), (_, w) = entries[cell.name][0], contenders[cell.name]
                cell.figures["peak_bytes"] = w.nbytes + peak_bytes(call)
            yield cell


def measure_projections(options: argparse.Namespace) -> Iterator[Cell]:
    generator = torch.Generator(options.device).manual_seed(0)
    for projection in options.projections:
        coded = random_coded("int4", LLAMA_3_8B[projection], generator)
        w, dense = coded.pack(), coded.dense()
        layers = {projection: ((pm.linear, w), (linear, dense))}
        if projection == "gate_up":
            layers[GATED] = (
                (partial(pm.linear, epilogue=pm.swiglu), w),
                (lambda x, w: swiglu_of_halves(linear(x, w)), torch.cat([dense[::2], dense[1::2]])),
            )
        for layer, pair in layers.items():
            for m in options.tokens:
                yield from measure_layer({"layer": layer, "m": m}, *pair, options)


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    if "projections" in options.parts:
        yield from measure_projections(options)
    if "step" in options.parts:
        yield from lora_step.measure(options)


def totals(results: Results, layers: list[str], name: str) -> tuple[float, float, float]:
    """Returns the microseconds of the forward pass and of both, and the peak in MiB."""

    def each(key: str, label: str) -> list[float]:
        return [figure(results, key, name, layer=layer, **{"pass": label}) for layer in layers]

    forward, both = (sum(each("chained", label)) for label in ("forward", "both"))
    return forward, both, max(each("peak_bytes", "both"), default=math.nan) / 2**20


def show_projections(results: Results) -> None:
    """Cells are int4 / bfloat16."""
    plain = [layer for layer in results.values("layer") if layer != GATED]
    groups = {"All four" if len(plain) == len(LLAMA_3_8B) else ", ".join(plain): plain}
    if GATED in results.values("layer"):
        groups[GATED] = [GATED]
    rows = []
    for title, layers in groups.items():
        for m in results.values("m"):
            pair = [totals(results.where(m=m), layers, name) for name in (OURS, DENSE)]
            forward, both, peak = zip(*pair, strict=True)
            backward = [whole - part for whole, part in zip(both, forward, strict=True)]
            times = [text(*each, digits=0) for each in (forward, backward)]
            rows.append([title, m, *times, text(both[1] / both[0]), text(*peak, digits=0)])
    titles = ["Layers", "Tokens", "Forward, us", "Backward, us", "Speed over bf16", "Peak, MiB"]
    print_table(titles, rows)


def show(results: Results) -> None:
    if results.values("layer"):
        show_projections(results)
    if steps := [cell for cell in results.cells if "adapters" in cell.case]:
        lora_step.show(results._replace(cells=steps))


def main() -> None:
    benchmark = Benchmark("gradients", __doc__)
    benchmark.add_device()
    benchmark.add_choices("--parts", ["projections", "step"])
    benchmark.add_choices("--projections", LLAMA_3_8B)
    benchmark.add_choices("--adapters", lora_step.TARGETS)
    benchmark.add_counts("--blocks", 32, "of the model that takes LoRA steps")
    benchmark.add_counts("--tokens", [256, 2048, 8192])
    benchmark.add_counts("--rounds", 3)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
