"""The tables. Beside each of our figures stands its speed over that of the fastest of vLLM's."""

import statistics
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.serving.engine import SWITCHES
from benchmarks.serving.worker import CASES

Results = dict[str, dict[str, Any]]

_MEASURES = {  # each has a title, and the power of it that is a speed
    "tokens_per_second": ("Tokens a second", 1),
    "gpu_microseconds": ("Microseconds for which a step keeps the GPU busy", -1),
}


def show(results: Results) -> None:
    for name, result in results.items():
        if "error" in result:
            print(f"{name} failed: {result['error']}")
    for measure, (title, power) in _MEASURES.items():
        medians = {
            name: [statistics.median(result[measure][case]) for case in CASES]
            for name, result in results.items()
            if result.get(measure, {}).keys() == CASES.keys()
        }
        table = Table("engine", *CASES, "weights, MiB", "start, s", title=title, box=None)
        for name in medians:
            memory, start = results[name]["weight_bytes"] / 2**20, results[name]["start_s"]
            table.add_row(name, *_cells(name, medians, power), f"{memory:.0f}", f"{start:.0f}")
        if medians:
            Console(width=160).print(table)  # a narrower one would cut the engines' names


def _cells(name: str, medians: dict[str, list[float]], power: int) -> list[str]:
    model, kernels = name.split(":")
    peers = [
        theirs
        for other, theirs in medians.items()
        if other.split(":")[0] == model and other.split(":")[1] not in SWITCHES
    ]
    cells = [f"{figure:.0f}" for figure in medians[name]]
    for i, figure in enumerate(medians[name] if peers and kernels in SWITCHES else ()):
        cells[i] += f" ({min((figure / theirs[i]) ** power for theirs in peers):.3f})"
    return cells
