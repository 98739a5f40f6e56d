"""Captures a step as a CUDA graph, while other threads may be generating too."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.weight.overwriting import ignore_graph

no_capture = threading.RLock()
"""While one thread captures, torch lets no other capture, or draw random numbers on that GPU."""


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


def capture(step: Callable[[], Tensor], device: torch.device) -> Graph | None:
    """Returns None if the step waits for the device, as dense experts may.

    It runs the step twice. The caller must drop the graph when a weight's layout changes.
    """
    # A capture writes to the generator's state, so that must not become an inference tensor.
    with no_capture, torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
        step()  # compiles
        if _waits(step):
            return None
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog calls CUDA from another thread. torch's own stream is of one device only.
        with (
            _without_collection(),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            result = step()
    ignore_graph(graph)
    return Graph(graph, result)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold the graphs of a dropped model, and destroying one would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _waits(step: Callable[[], object]) -> bool:
    """The debug mode and the filters belong to all threads, so others' warnings do not count."""
    mode, thread, messages = torch.cuda.get_sync_debug_mode(), threading.get_ident(), []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_, **__: messages.append((threading.get_ident(), text))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any(by == thread and "called a synchronizing" in str(text) for by, text in messages)
