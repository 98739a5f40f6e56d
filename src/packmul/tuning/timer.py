"""Times calls on a GPU as a model makes them: from a CUDA graph, with cold weights."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

_GRAPH_SECONDS = 400e-6  # against which the launch of the graph itself is small
_MAX_CALLS = 48
_REPLAYS = 3


class Timing(NamedTuple):
    """Seconds a call."""

    chained: float  # when calls follow each other directly, and so may overlap
    spaced: float  # with an ordinary kernel between them, whose own time is left out


def cold_copies(nbytes: int, device: torch.device) -> int:
    """How many copies of a weight must take turns, so that none is found in the L2."""
    l2_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(_MAX_CALLS, 3 * l2_bytes // nbytes + 1)


class Timer:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._counter = torch.zeros(1, device=device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive between timings
        # The counter may lie in memory that queued work still uses.
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            self._space()
            self._spacer = self._replay([self._space] * _MAX_CALLS, spaced=False)

    def time(self, calls: Sequence[Callable[[], object]]) -> Timing:
        """`calls` do the same work, each on its own copy of the weights."""
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            calls[0]()  # whatever is compiled or loaded at first use
            rough = self._elapsed(calls[-1], 1)
            laps = -(-min(_MAX_CALLS, max(2, int(_GRAPH_SECONDS / rough))) // len(calls))
            chained, spaced = (self._replay([*calls] * laps, mode) for mode in (False, True))
        return Timing(chained, spaced - self._spacer)

    def _space(self) -> None:
        self._counter.add_(1)

    def _replay(self, calls: Sequence[Callable[[], object]], spaced: bool) -> float:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for call in calls:
                if spaced:
                    self._space()
                call()
        finally:
            graph.capture_end()
        self._graph = graph
        seconds = self._elapsed(graph.replay, _REPLAYS)
        # A GPU that never rests lowers its clock, and the next timing would pay for this one.
        time.sleep(seconds * _REPLAYS)
        return seconds / len(calls)

    def _elapsed(self, work: Callable[[], object], repeats: int) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:  # the first run hides the host's latency, and is not counted
            work()
            event.record()
        events[-1].synchronize()
        spans = (start.elapsed_time(end) for start, end in pairwise(events))
        return float(min(spans)) / 1e3
