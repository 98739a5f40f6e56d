"""Times calls on a GPU as a model makes them: from a CUDA graph, with cold weights."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

_GRAPH_SECONDS = 400e-6  # long enough that launching the graph costs little in comparison
_MAX_CALLS = 48
_REPLAYS = 3

Call = Callable[[], Any]
Check = Callable[[torch.Tensor], None]


class Timing(NamedTuple):
    """The seconds that one call takes."""

    chained: float  # when calls follow each other directly, and so may overlap
    spaced: float  # with an ordinary kernel between them, whose own time is left out


def cold_copies(nbytes: int, device: torch.device) -> int:
    """Returns how many copies of a weight must take turns, so that none is found in the L2."""
    l2_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(_MAX_CALLS, 3 * l2_bytes // nbytes + 1)


class Timer:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._counter = torch.zeros(1, device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        # The counter may lie in memory that queued work still uses.
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            self._space()
            self._spacer = self._replay([self._space] * _MAX_CALLS, spaced=False)

    def time(self, calls: Sequence[Call], check: Check | None = None) -> Timing:
        """Times `calls`, which do the same work, each on its own copy of the weights.

        `check` is given the tensor that the last call wrote in each graph that was timed.
        """
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            calls[0]()  # whatever is compiled or loaded at first use
            rough = self._elapsed(calls[-1], 1)
            wanted = min(_MAX_CALLS, max(2, int(_GRAPH_SECONDS / rough)))
            calls = [*calls] * -(-wanted // len(calls))
            chained, spaced = (self._replay(calls, mode, check) for mode in (False, True))
        return Timing(chained, spaced - self._spacer)

    def _space(self) -> None:
        self._counter.add_(1)

    def _replay(self, calls: Sequence[Call], spaced: bool, check: Check | None = None) -> float:
        steps = [step for call in calls for step in ([self._space, call] if spaced else [call])]
        graph = torch.cuda.CUDAGraph()
        # Each graph takes over the memory of the last. A capture that fails passes none on.
        last, self._graph = self._graph, None
        pool = last.pool() if last else torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            for step in steps[:-1]:
                step()
            result: Any = steps[-1]()
        finally:
            graph.capture_end()
        self._graph = graph
        if check:
            result.fill_(float("nan"))  # it may still hold the right result of another graph
        seconds = self._elapsed(graph.replay, _REPLAYS)
        if check:
            check(result)
        # A GPU that never rests lowers its clock, and the next timing would pay for this one.
        time.sleep(seconds * _REPLAYS)
        return seconds / len(calls)

    def _elapsed(self, work: Call, repeats: int) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:  # the first run hides the host's latency, and is not counted
            work()
            event.record()
        events[-1].synchronize()
        spans = (start.elapsed_time(end) for start, end in pairwise(events))
        return float(min(spans)) / 1e3
