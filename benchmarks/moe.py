"""Times a whole layer of experts: packmul, Humming or vLLM, and bf16 `torch._grouped_mm`.

The layer runs from the tokens, the experts' ids and their weights to the combined output. The
router is outside. Humming counts with the fastest of its indexed and grouped matmuls, with and
without PDL, between the Triton kernels of moe_glue.py. "Humming's matmuls" are those two alone,
which is a floor that no such kernels can move. Block FP8 has vLLM's `fused_experts` in Humming's
place, with the tiles that vLLM picks for the card. The peers need Hopper or later.
They all round each expert's product to 16 bits, and so does "packmul-rounded".

Each call of a CUDA graph has a routing of its own and the next copy of the weights, so they are
cold. Each token draws distinct experts. Under skewed routing the r-th most popular of the shuffled
experts is drawn with a weight of 1 / r.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks.harness import Benchmark, print_table, speed_up, take_turns, text
from benchmarks.moe_contenders import CONTENDERS, ROUNDED, Way, contenders_for
from benchmarks.moe_data import (
    MODELS,
    ZIPF_EXPONENTS,
    Batch,
    Layer,
    Model,
    random_batch,
    random_layer,
    reference,
)
from packmul.bench.measure import Entry, attempt, check, checked_rows
from packmul.bench.peers import OURS
from packmul.bench.results import Cell, Results
from packmul.tuning.timer import cold_copies

# A peer rounds to bf16 after each matmul, and after each part of a split-K sum.
TOLERANCES = {"most": 0.1, "rms": 0.02}
# The reference rounds neither matmul's input to FP8, which leaves an RMS error of 0.043.
FP8_TOLERANCES = {"most": 0.4, "rms": 0.08}
# A graph has as many routings as take an H100 about a millisecond, within these limits.
_BYTES_A_GRAPH, _FLOPS_A_GRAPH = 3e9, 8e11
_FEWEST_ROUTINGS, _MOST_ROUTINGS = 2, 48


def count_copies(model: Model, experts: int, device: torch.device) -> int:
    """Returns how many copies stay cold, if each call reads this many experts."""
    return cold_copies(experts * model.expert_bytes, device) if device.type == "cuda" else 1


def cold_batches(
    model: Model, tokens: int, routing: str, device: torch.device
) -> list[tuple[Batch, int]]:
    """Returns a batch for each call of a graph, and which copy of the weights it meets."""
    draw = partial(random_batch, model, tokens, routing, device)
    experts = len(draw(seed=0).ids.unique())
    copies = count_copies(model, experts, device)
    nbytes, flops = experts * model.expert_bytes, 2 * tokens * model.top_k * model.expert_size
    wanted = min(_MOST_ROUTINGS, round(min(_BYTES_A_GRAPH / nbytes, _FLOPS_A_GRAPH / flops)))
    # Every copy has the same number of turns, so that a replay also starts cold.
    calls = copies * max(1, max(_FEWEST_ROUTINGS, wanted) // copies)
    return [(draw(seed=seed), seed % copies) for seed in range(calls)]


def check_layer(
    model: Model, expected: Tensor, finish: Callable[[Tensor], Tensor], y: Tensor
) -> None:
    check(expected, finish(y), **FP8_TOLERANCES if model.is_block_fp8 else TOLERANCES)


def measure_model(label: str, layer: Layer, options: argparse.Namespace) -> Iterator[Cell]:
    ways: dict[str, Way] = {}
    copies = count_copies(layer.model, layer.model.top_k, options.device)
    for name in contenders_for(layer.model):
        if name in options.contenders:
            with attempt(name, {"model": label}):
                ways |= CONTENDERS[name](layer, copies)
    for tokens in options.tokens:
        for routing in options.routings:
            case = {"model": label, "m": tokens, "routing": routing}
            batches = cold_batches(layer.model, tokens, routing, options.device)
            last, _ = batches[-1]
            expected = reference(layer, Batch(*(each[checked_rows(tokens)] for each in last)))
            entries: dict[str, Entry] = {}
            for name, way in ways.items():
                with attempt(name, case):
                    works = [way(*call) for call in batches]
                    verify = partial(check_layer, layer.model, expected, works[-1].finish)
                    entries[name] = [work.timed for work in works], verify
            yield from take_turns(case, entries, options)


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    for label in options.models:
        yield from measure_model(label, random_layer(MODELS[label], options.device), options)
        torch.cuda.empty_cache()  # which the allocator cannot do by itself during a capture


def show(results: Results) -> None:
    """Prints a table for each of our two contenders."""
    ours = [name for name in (OURS, ROUNDED) if name in results.names] or [OURS]
    peers = [name for name in results.names if name not in ours]
    for mode, name in product(results.modes, ours):
        show_one(results, mode, name, peers)


def show_one(results: Results, mode: str, name: str, peers: list[str]) -> None:
    routings, rows = results.values("routing"), []
    over = partial(speed_up, mode=mode, name=name)
    for label in results.values("model"):
        own = results.where(model=label)
        for m in own.values("m"):
            points = [own.where(m=m, routing=routing) for routing in routings]
            ratios = [text(*(over(each, rival=peer) for each in points)) for peer in peers]
            times = text(*(each.mean(mode, name) for each in points), digits=1)
            rows.append([label, m, times, *ratios])
        rows.append([label, "Mean", "", *(text(over(own, rival=peer)) for peer in peers)])
    print(f"\n{mode.capitalize()}, {' / '.join(routings)}")
    print_table(["Model", "Tokens", f"{name}, us", *(f"Over {peer}" for peer in peers)], rows)


def main() -> None:
    benchmark = Benchmark("moe", __doc__)
    benchmark.add_device()
    benchmark.add_choices("--models", MODELS)
    benchmark.add_choices("--routings", ZIPF_EXPONENTS)
    benchmark.add_choices("--contenders", CONTENDERS)
    benchmark.add_counts("--tokens", [1, 16, 128, 1024, 4096])
    benchmark.add_counts("--rounds", 3)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
