"""A whole layer of experts on a GPU: packmul, Humming, and bf16 `torch._grouped_mm`.

    python -m benchmarks.moe

The layer runs from the tokens, the experts' ids and their weights to the combined output. The
router is outside. `humming` is the fastest of its indexed and grouped matmuls, with and without
dependent launch, between the Triton kernels of moe_glue.py. `humming-matmuls` is those two matmuls
alone: a floor that no such kernels can move.

Each call of a CUDA graph has a routing of its own and the next copy of the weights, so they are
cold. Each token draws distinct experts. Under skewed routing the r-th most popular of the shuffled
experts is drawn with a weight of 1 / r.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks import race
from benchmarks.moe_contenders import CONTENDERS, Way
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

TOKENS = (1, 16, 128, 1024, 4096)
_TOLERANCE = 0.1  # a peer rounds to bf16 after each matmul and after each part of a split K


def cold_copies(model: Model, experts: int) -> int:
    """For calls that each read this many experts of 4 bits."""
    return race.cold_copies(experts * model.expert_size // 2)


def cold_batches(model: Model, tokens: int, routing: str) -> list[tuple[Batch, int]]:
    """The calls of one graph: a batch, and which copy of the weights it meets."""
    experts = len(random_batch(model, tokens, routing).ids.unique())
    copies = cold_copies(model, experts)
    nbytes, flops = experts * model.expert_size // 2, 2 * tokens * model.top_k * model.expert_size
    calls = race.call_count(copies, nbytes, flops)
    return [(random_batch(model, tokens, routing, seed), seed % copies) for seed in range(calls)]


def prepare(runner: race.Race, layer: Layer, names: Sequence[str]) -> dict[str, Way]:
    ways: dict[str, Way] = {}
    for make in dict.fromkeys(CONTENDERS[name] for name in names):
        with runner.attempt(make.__name__):
            ways |= make(layer, cold_copies(layer.model, layer.model.top_k))
    return {name: way for name, way in ways.items() if name.partition("/")[0] in names}


def measure(
    runner: race.Race, name: str, layer: Layer, ways: dict[str, Way], tokens: int, routing: str
) -> dict[str, race.Result]:
    batches = cold_batches(layer.model, tokens, routing)
    last, _ = batches[-1]
    expected = reference(layer, Batch(*(t[race.checked_rows(tokens)] for t in last)))

    def entry(way: Way) -> race.Entry:
        works = [way(*call) for call in batches]
        return race.Entry([work.timed for work in works], expected, _TOLERANCE, works[-1].finish)

    makers = {contender: partial(entry, way) for contender, way in ways.items()}
    return runner.run(makers, rest=tokens >= 64, model=name, tokens=tokens, routing=routing)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for option, choices in (
        ("--models", MODELS),
        ("--routings", ZIPF_EXPONENTS),
        ("--contenders", CONTENDERS),
    ):
        parser.add_argument(option, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--json", type=Path, help="gets every setting's times as they come")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0):
        parser.exit(1, "This benchmark needs an NVIDIA GPU from Hopper on.\n")

    runner, names = race.Race(options.json), [c for c in CONTENDERS if c in options.contenders]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: us, chained / spaced")
    race.print_header(["Model", "Tokens", "Routing"], names, "Humming's setting")
    for name in options.models:
        layer = random_layer(MODELS[name])
        ways, cells = prepare(runner, layer, names), []
        for tokens in options.tokens:
            for routing in options.routings:
                cells.append(measure(runner, name, layer, ways, tokens, routing))
                _, setting = race.best(cells[-1], "humming", "chained") or (None, "-")
                race.print_row(name, tokens, routing, *race.columns(cells[-1:], names), setting)
        race.print_row(name, "all", "geometric mean", *race.columns(cells, names), "")
        del layer, ways
        torch.cuda.empty_cache()
    if runner.failed:
        parser.exit(1, f"Failed or wrong: {', '.join(sorted(runner.failed))}\n")


if __name__ == "__main__":
    main()
