"""What the benchmarks share: their options, their rounds of timing, and their tables.

A benchmark has a function that measures and yields cells, and one that prints its table in the
docs from them. The timer, the check of results and the file format are those of `packmul bench`.
"""

import argparse
import math
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from packmul.bench import measure as bench
from packmul.bench.peers import OURS
from packmul.bench.results import Case, Cell, Results

LLAMA_3_8B = {
    "qkv": (6144, 4096),
    "o": (4096, 4096),
    "gate_up": (28672, 4096),
    "down": (4096, 14336),
}
LLAMA_3_70B = ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672))


class Benchmark(argparse.ArgumentParser):
    """Parses the command line of one script, and runs it. `device` is its default one."""

    def __init__(self, name: str, description: str, device: str = "cuda") -> None:
        super().__init__(
            f"python -m benchmarks.{name}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.failures: list[str] = []
        self.add_argument("--save", type=Path, help="write every figure as JSON, as it comes")
        self.add_argument("--load", type=Path, nargs="+", help="show saved runs; measure nothing")
        self.set_defaults(device=torch.device(device))

    def add_device(self) -> None:
        self.add_argument("--device", type=torch.device, help="cpu or cuda (default: %(default)s)")

    def add_choices(self, option: str, choices: Iterable[str], default: Iterable[str] = ()) -> None:
        """Adds an option that takes several of `choices`, and by default all."""
        choices = list(choices)
        self.add_argument(option, nargs="+", choices=choices, default=list(default) or choices)

    def add_counts(self, option: str, default: int | Sequence[int] | None, help: str = "") -> None:
        several = None if isinstance(default, int) else "+"
        self.add_argument(option, type=count, nargs=several, default=default, help=help)

    def add_shapes(self, default: Iterable[tuple[int, int]] | None) -> None:
        self.add_argument("--shapes", type=shape, nargs="+", default=default, metavar="NxK")

    def run(
        self,
        measure: Callable[[argparse.Namespace], Iterable[Cell]],
        show: Callable[[Results], None],
    ) -> None:
        """Ends with an error if there are `failures`, but only after it has shown the rest."""
        options = self.parse_args()
        results = self._load(options.load) if options.load else self._measure(measure, options)
        print(", ".join(f"{key}: {value}" for key, value in results.setup.items()))
        show(results)
        if self.failures:
            self.exit(1, f"Failed: {'; '.join(self.failures)}\n")

    def _note(self, message: object, category: type, filename: str, *_: object) -> None:
        print(f"{category.__name__}: {message}", file=sys.stderr)
        if filename == bench.__file__:
            self.failures.append(f"{message!s:.100}")

    def _load(self, paths: Sequence[Path]) -> Results:
        try:
            runs = [Results.load(path, self.prog) for path in paths]
        except (OSError, ValueError) as error:
            self.error(str(error))
        if any(run.setup != runs[0].setup for run in runs):
            self.error(f"these runs differ in their setup: {[run.setup for run in runs]}")
        return runs[0]._replace(cells=[cell for run in runs for cell in run.cells])

    def _measure(
        self, measure: Callable[[argparse.Namespace], Iterable[Cell]], options: argparse.Namespace
    ) -> Results:
        if options.device.type == "cuda" and not torch.cuda.is_available():
            self.exit(1, "This benchmark needs an NVIDIA GPU.\n")
        if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
            self.error(f"--save is '{options.save}'; it must name a file in a folder that exists")
        # A benchmark may add to both of these.
        options.setup, options.failures = bench.describe(options.device), self.failures
        results = Results(self.prog, options.setup, [])
        with torch.no_grad(), warnings.catch_warnings():
            warnings.showwarning = self._note
            for cell in measure(options):
                results.cells.append(cell)
                if options.save:
                    results.save(options.save)
        return results


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def shape(text: str) -> tuple[int, int]:
    n, k = map(count, text.split("x"))
    return n, k


def take_turns(
    case: Case, entries: Mapping[str, bench.Entry], options: argparse.Namespace
) -> Iterator[Cell]:
    """Times the contenders in turns, so that a drifting clock favours none, and yields medians."""
    cells: list[Cell] = []
    for _ in range(options.rounds):
        cells += (latest := bench.race(case, entries, options.device))
        entries = {cell.name: entries[cell.name] for cell in latest}  # without those that failed
    for name in entries:
        yield Cell(name, case, medians([cell.figures for cell in cells if cell.name == name]))


def medians(rounds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}


def figure(results: Results, key: str, name: str = OURS, **labels: int | str) -> float:
    """Looks up one figure. It is NaN if it was not measured."""
    cells = results.where(**labels).cells
    return next((c.figures[key] for c in cells if c.name == name and key in c.figures), math.nan)


def speed_up(results: Results, mode: str, rival: str, name: str = OURS) -> float:
    return results.mean(mode, rival) / results.mean(mode, name)


def text(*numbers: float, digits: int = 2) -> str:
    """Formats a cell of a table, such as `1.30 / 1.20`."""
    if all(map(math.isnan, numbers)):
        return "-"
    return " / ".join(f"{number:.{digits}f}" for number in numbers)


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """Prints Markdown. The first `labels` columns are words, and the others numbers."""
    print("\n|", " | ".join(titles), "|")
    print("|---" * labels + "|--:" * (len(titles) - labels) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")
