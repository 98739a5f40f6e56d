"""What a benchmark measured, and the file that holds it."""

import contextlib
import json
import math
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple, Self

FORMAT = 2
MODES = ("chained", "spaced")  # the figures that are microseconds a call

Case = dict[str, int | str]


class Cell(NamedTuple):
    name: str  # of a contender, or "contender/setting" for one that is tried in several ways
    case: Case  # such as the shape and M
    figures: dict[str, float]


class Results(NamedTuple):
    benchmark: str  # the command that measured them
    setup: dict[str, str]  # such as the device
    cells: list[Cell]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(cell.name.partition("/")[0] for cell in self.cells))

    @property
    def modes(self) -> list[str]:
        return ["chained"] if self.setup["device"] == "CPU" else list(MODES)

    def values(self, label: str) -> list[Any]:
        return list(dict.fromkeys(cell.case[label] for cell in self.cells if label in cell.case))

    def where(self, **labels: int | str) -> Self:
        return self._replace(cells=[c for c in self.cells if labels.items() <= c.case.items()])

    def mean(self, mode: str, *names: str) -> float:
        """Returns the geometric mean of each case's fastest of `names`, or NaN if one has none."""
        times: dict[frozenset[object], list[float]] = {}
        for name, case, figures in self.cells:
            own = [figures[mode]] if name.partition("/")[0] in names else []
            times.setdefault(frozenset(case.items()), []).extend(own)
        return geometric_mean([min(own, default=math.nan) for own in times.values()] or [math.nan])

    def save(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, **self._asdict()})
        path.write_text(text.replace("}], [", "}],\n[") + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path, benchmark: str) -> Self:
        with contextlib.suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
            file, cells = json.loads(path.read_bytes()), []
            if file["format"] == 1:
                file = _from_format_1(file)
            for name, case, figures in file["cells"]:
                cells.append(Cell(str(name), dict(case), {f: float(figures[f]) for f in figures}))
            times = [cell.figures.get(mode, 1) for cell in cells for mode in MODES]
            known = (file["format"], file["benchmark"]) == (FORMAT, benchmark)
            if known and cells and all(0 < time < math.inf for time in times):
                return cls(benchmark, {**file["setup"], "device": file["setup"]["device"]}, cells)
        raise ValueError(f"{path} is not what `{benchmark} --save` writes (formats 1 to {FORMAT})")


def _from_format_1(file: dict[str, Any]) -> dict[str, Any]:
    cells = []
    for name, n, k, m, *times in file["cells"]:
        case = {"format": file["weights"], "shape": f"{n}x{k}", "m": int(m)}
        cells.append((name, case, dict(zip(MODES, times, strict=True))))
    setup = {"device": file["device"]}
    return {"format": FORMAT, "benchmark": "packmul bench", "setup": setup, "cells": cells}
