"""What the benchmark adds to vLLM's worker, which imports this in the engine's own process."""

from typing import Any

import torch
from vllm.model_executor.model_loader import dummy_loader

from benchmarks.serving import engine, models

engine.adapt()
dummy_loader.initialize_single_dummy_weight = models.randomize


class Probe:
    model_runner: Any

    def weight_bytes(self) -> int:
        return self.model_runner.model_memory_usage

    def start_trace(self) -> None:
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def stop_trace(self) -> list[tuple[float, float, str]]:
        """Returns the start, the end and the name of each kernel since `start_trace`."""
        torch.cuda.synchronize()
        self._trace.stop()
        on_gpu = [e for e in self._trace.events() if e.device_type.name == "CUDA"]
        return sorted((e.time_range.start, e.time_range.end, e.name[:110]) for e in on_gpu)
