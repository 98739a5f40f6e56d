"""Checks and times several ways to do the same work, in turns, from CUDA graphs."""

import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

MODES = ("chained", "spaced")
_COLD_BYTES = 200 << 20  # four times an H100's L2
_CHECKED_TOKENS = 128
_GRAPH_SECONDS = 1e-3  # against which the launch of the graph itself is small
_MAX_CALLS = 48
_REPLAYS = 3
_MAX_REST_SECONDS = 0.08
_BYTES_PER_SECOND, _FLOPS = 3e12, 8e14  # roughly an H100's; they only size the graphs

Call = Callable[[], Tensor]


class Entry(NamedTuple):
    calls: Sequence[Call]
    expected: Tensor
    """What the last call gives, in the rows that `checked_rows` picks."""
    tolerance: float
    """Of an element plus its row's typical one. The RMS error gets a fifth of it."""
    finish: Callable[[Tensor], Tensor] = lambda y: y
    """Untimed work between the last call's result and `expected`."""


class Result(NamedTuple):
    chained: float  # microseconds a call
    spaced: float
    error: float
    right: bool


def checked_rows(tokens: int) -> slice:
    # An odd step visits every position within a tile.
    return slice(None, None, -(-tokens // _CHECKED_TOKENS) | 1)


def cold_copies(nbytes: int) -> int:
    """How many copies must take turns if a call reads `nbytes` of one."""
    return min(_MAX_CALLS, max(2, _COLD_BYTES // nbytes + 1))


def call_count(copies: int, nbytes: int, flops: int) -> int:
    """Calls in a graph: whole laps of the copies, so that replays also start cold."""
    seconds = max(nbytes / _BYTES_PER_SECOND, flops / _FLOPS)
    return copies * max(1, min(_MAX_CALLS, round(_GRAPH_SECONDS / seconds)) // copies)


def errors(entry: Entry, y: Tensor) -> tuple[float, float]:
    """The largest and the RMS error, as `Entry.tolerance` defines them."""
    y = entry.finish(y)
    if not y.isfinite().all():
        return float("inf"), float("inf")
    difference = y[checked_rows(len(y))] - entry.expected
    typical = entry.expected.square().mean(-1, keepdim=True).sqrt()
    largest = (difference.abs() / (entry.expected.abs() + typical)).max()
    return largest.item(), (difference / typical).square().mean().sqrt().item()


def best(results: Mapping[str, Result], contender: str, mode: str) -> tuple[float, str] | None:
    """The time and the setting of the fastest right result named `contender[/setting]`."""
    found = [
        (getattr(result, mode), name.partition("/")[2])
        for name, result in results.items()
        if result.right and name.partition("/")[0] == contender
    ]
    return min(found, default=None)


def mean_time(cells: Sequence[Mapping[str, Result]], contender: str, mode: str) -> float | None:
    """The geometric mean of `best` over the cells. None if that would leave one out."""
    times = [found[0] for cell in cells if (found := best(cell, contender, mode))]
    return statistics.geometric_mean(times) if len(times) == len(cells) else None


def columns(cells: Sequence[Mapping[str, Result]], names: Sequence[str]) -> list[str]:
    """Each contender's time, then the first one's speed-up over each other; chained / spaced."""
    times = [[mean_time(cells, name, mode) for mode in MODES] for name in names]
    ratios = [[a and b and a / b for a, b in zip(row, times[0], strict=True)] for row in times[1:]]
    return [
        " / ".join(f"{number:.{digits}f}" if number else "-" for number in row)
        for rows, digits in ((times, 1), (ratios, 2))
        for row in rows
    ]


def print_header(labels: Sequence[str], names: Sequence[str], *last: str) -> None:
    titles = [*labels, *names, *(f"{names[0]} over {name}" for name in names[1:]), *last]
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*values: object) -> None:
    print("|", " | ".join(map(str, values)), "|", flush=True)


class Race:
    """A contender that raises or is wrong is reported, and the others go on."""

    def __init__(self, log: Path | None = None) -> None:
        self.failed: set[str] = set()
        self._log = log
        self._records: list[dict[str, object]] = []
        torch.set_grad_enabled(False)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        self._counter = torch.zeros(1, device="cuda")
        self._space()
        self._new_pool()
        self._spacer_us = _replay_us(self._spacer) / _MAX_CALLS

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
            torch.cuda.synchronize()
        except Exception as error:  # a peer may be of any version, and refuse any shape
            print(f"FAILED: {name}: {error!r:.200}", flush=True)
            if name not in self.failed:
                traceback.print_exc()
            self.failed.add(name)
            torch.cuda.synchronize()  # raises if the GPU is lost to everyone
            self._new_pool()  # a capture that broke off may still hold the old one

    def run(
        self, makers: Mapping[str, Callable[[], Entry]], *, rest: bool, **cell: object
    ) -> dict[str, Result]:
        """A time is the lower of two medians, taken in forward and in reverse order.

        With `rest`, no contender inherits the lowered clock of the one before it. `cell` labels
        the results in the log.
        """
        graphs, calls, checks = {}, {}, {}
        for name, make in makers.items():
            with self.attempt(name):
                entry = make()
                entry.calls[0]()  # whatever is compiled or loaded at first use
                each = [self._checked_graph(entry, mode == "spaced") for mode in MODES]
                largest, rms = (max(found[i] for _, found in each) for i in (0, 1))
                right = largest < entry.tolerance and rms < entry.tolerance / 5
                if not right:
                    print(f"WRONG: {name}, {cell}: error {largest:.3f}, RMS {rms:.3f}", flush=True)
                    self.failed.add(name)
                calls[name], checks[name] = entry.calls, (largest, right)  # they own the tensors
                graphs[name] = [graph for graph, _ in each]

        times: dict[str, list[list[float]]] = {name: [[] for _ in MODES] for name in graphs}
        us = _MAX_REST_SECONDS * 1e6
        for mode in range(len(MODES)):
            for name in (*graphs, *reversed(graphs)):
                if rest:  # four times as long as the last burst
                    time.sleep(min(_MAX_REST_SECONDS, 4 * (_REPLAYS + 1) * us / 1e6))
                us = _replay_us(graphs[name][mode])
                times[name][mode].append(us / len(calls[name]))

        results = {
            name: Result(min(chained), min(spaced) - self._spacer_us, *checks[name])
            for name, (chained, spaced) in times.items()
        }
        self._records += [{**cell, "name": name, **r._asdict()} for name, r in results.items()]
        if self._log:
            content = {"device": torch.cuda.get_device_name(), "cells": self._records}
            self._log.write_text(json.dumps(content).replace("}, {", "},\n{") + "\n")
        return results

    def _space(self) -> Tensor:
        return self._counter.add_(1)

    def _new_pool(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._spacer, _ = self._capture([self._space] * _MAX_CALLS, False)  # keeps the pool alive

    def _capture(self, calls: Sequence[Call], spaced: bool) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for call in calls:
                if spaced:
                    self._space()
                y = call()
        finally:
            graph.capture_end()
        return graph, y

    def _checked_graph(
        self, entry: Entry, spaced: bool
    ) -> tuple[torch.cuda.CUDAGraph, tuple[float, float]]:
        graph, y = self._capture(entry.calls, spaced)
        y.fill_(float("nan"))
        graph.replay()
        return graph, errors(entry, y)  # at once, since the graphs share their memory


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:  # the first replay hides the host's latency, and is not counted
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
