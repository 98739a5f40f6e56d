"""What a benchmark measured, as a table and as a file."""

import json
import math
from pathlib import Path
from statistics import geometric_mean
from typing import Literal, NamedTuple, Self

from packmul.bench.peers import DENSE, OURS

FORMAT = 1

Mode = Literal["chained", "spaced"]


class Cell(NamedTuple):
    name: str
    n: int
    k: int
    m: int
    chained: float  # microseconds
    spaced: float


class Results(NamedTuple):
    device: str
    weights: str  # their format
    cells: list[Cell]

    @property
    def modes(self) -> list[Mode]:
        return ["chained"] if self.device == "CPU" else ["chained", "spaced"]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(cell.name for cell in self.cells))

    @property
    def tokens(self) -> list[int]:
        return sorted({cell.m for cell in self.cells})

    def mean(self, names: list[str], m: int, mode: Mode) -> float | None:
        """Over the shapes, of the fastest of `names` on each. None if that leaves a shape out."""
        times: dict[tuple[int, int], list[float]] = {}
        for cell in self.cells:
            if cell.m == m:
                own = [getattr(cell, mode)] if cell.name in names else []
                times.setdefault((cell.n, cell.k), []).extend(own)
        return geometric_mean(map(min, times.values())) if all(times.values()) else None

    def table(self, mode: Mode) -> list[list[str]]:
        """Microseconds a call, and packmul's speed-ups."""
        rivals = {"over dense": [DENSE]}
        if peers := [name for name in self.names if name not in (OURS, DENSE)]:
            rivals["over the best peer"] = peers
        rows = [["M", *self.names, *rivals]]
        for m in self.tokens:
            times = [self.mean([name], m, mode) for name in self.names]
            ours = self.mean([OURS], m, mode)
            theirs = [self.mean(names, m, mode) for names in rivals.values()]
            rows.append(
                [str(m)]
                + [f"{time:.1f}" if time else "-" for time in times]
                + [f"{time / ours:.2f}" if time and ours else "-" for time in theirs]
            )
        return rows

    def save(self, path: Path) -> None:
        cells = [
            cell._replace(chained=round(cell[4], 2), spaced=round(cell[5], 2))
            for cell in self.cells
        ]
        content = {"format": FORMAT, **self._asdict(), "cells": cells}
        path.write_text(json.dumps(content).replace("], [", "],\n[") + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            cells = [
                Cell(str(name), int(n), int(k), int(m), float(chained), float(spaced))
                for name, n, k, m, chained, spaced in content["cells"]
            ]
            if (
                content["format"] == FORMAT
                and cells
                and all(0 < number < math.inf for cell in cells for number in cell[1:])
            ):
                return cls(str(content["device"]), str(content["weights"]), cells)
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            pass
        raise ValueError(f"{path} is not what `packmul bench --save` writes (format {FORMAT})")
