"""Measures the time and the GPU memory of calibrating a Llama-3-8B, from a few of its blocks.

A checkpoint with random weights and `--layers` blocks is loaded with `calibration="self"`. Each
block that it lacks then adds the time of its last but one, a block's share of all that came before
the first (loading, compiling and sampling), and the bytes of a packed block. That overstates the
time, as kernels compile only once.
"""

import argparse
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import packmul as pm
from benchmarks import llama
from benchmarks.harness import Benchmark, print_table, text
from packmul.bench.results import Cell, Results
from packmul.formats import FORMATS
from packmul.models.calibration.lockstep import Lockstep

ALL_LAYERS = 32


def write(folder: str, layers: int, device: torch.device) -> None:
    config = LlamaConfig(**llama.SIZES["llama"] | {"num_hidden_layers": layers})
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def calibrate(folder: str, format: str, device: torch.device) -> dict[str, float]:
    on_gpu, starts, run = device.type == "cuda", {}, Lockstep.run

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def note(module: Any, _: object) -> None:
        if isinstance(module, LlamaDecoderLayer) and module.self_attn.layer_idx not in starts:
            starts[module.self_attn.layer_idx] = now()

    def watched(*arguments: Any) -> None:
        """The hook comes after sampling, which it would send to transformers' slower loop."""
        with register_module_forward_pre_hook(note):
            run(*arguments)

    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    start = now()
    with mock.patch.object(Lockstep, "run", watched):
        model = pm.load(folder, device, format=format, calibration="self")
    layers = len(starts)
    return {
        "seconds": now() - start,
        "seconds_before": starts[0] - start,
        "block_seconds": starts[layers - 1] - starts[layers - 2],
        "block_bytes": sum(p.nbytes for p in model.model.layers[0].parameters()),
        "peak_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else 0,
        "reserved_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else 0,
    }


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    if not 2 <= options.layers <= ALL_LAYERS:
        raise SystemExit(f"--layers is {options.layers}; it must be from 2 to {ALL_LAYERS}")
    with TemporaryDirectory() as folder:
        write(folder, options.layers, options.device)
        for format in options.formats:
            figures = calibrate(folder, format, options.device)
            yield Cell(format, {"layers": options.layers}, figures)


def show(results: Results) -> None:
    rows = []
    for name, case, run in results.cells:
        layers = int(case["layers"])
        each, lacking = run["block_seconds"] + run["seconds_before"] / layers, ALL_LAYERS - layers
        minutes = (run["seconds"] + lacking * each) / 60
        peaks = (
            run[key] + lacking * run["block_bytes"] for key in ("peak_bytes", "reserved_bytes")
        )
        cells = run["seconds"], run["block_seconds"], minutes
        rows.append(
            [name, *(text(c, digits=1) for c in cells), text(*(p / 1e9 for p in peaks), digits=1)]
        )
    titles = [
        "Format",
        "Measured (s)",
        "A block (s)",
        "32 blocks (min)",
        "Allocated / reserved (GB)",
    ]
    print_table(titles, rows)


def main() -> None:
    benchmark = Benchmark("calibration", __doc__)
    benchmark.add_device()
    benchmark.add_choices("--formats", FORMATS, ["int4"])
    # With fewer, the model is so small that it samples densely, which the whole one would not.
    benchmark.add_counts("--layers", 3)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
