"""The tables. Beside each of our figures stands its speed over that of the fastest of vLLM's."""

import operator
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
_SCATTER = 0.1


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
        table.caption = f"* A round lies over {_SCATTER:.0%} from the median, as on a busy host."
        for name in medians:
            memory, start = results[name]["weight_bytes"] / 2**20, results[name]["start_s"]
            marks = ("*" * _scatters(results[name][measure][case]) for case in CASES)
            cells = map(operator.add, _cells(name, medians, power), marks)
            table.add_row(name, *cells, f"{memory:.0f}", f"{start:.0f}")
        if medians:
            Console(width=160).print(table)  # a narrower one would cut the engines' names


def _scatters(rounds: list[float]) -> bool:
    median = statistics.median(rounds)
    return any(abs(each / median - 1) > _SCATTER for each in rounds)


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
