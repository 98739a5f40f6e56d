"""Measures the memory and time of `pm.load` on the CPU, for a model and one ten times its size.

Each checkpoint is a Llama with random codes, and is loaded by a process of its own. Memory is the
growth of that process's resident set, so it includes the allocator's waste. Linux only.
"""

import argparse
import json
import multiprocessing
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

import packmul as pm
from benchmarks import llama_gguf
from benchmarks.harness import Benchmark, print_table, text
from packmul.bench.results import Cell, Results

HIDDEN, INTERMEDIATE, VOCABULARY = 2048, 5632, 256
Parts = dict[str, Tensor]


def noise(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Draws random bytes that are finite in every float type."""
    *outer, last = shape
    return torch.randint(64, (*outer, last * dtype.itemsize), dtype=torch.uint8).view(dtype)


def gptq(n: int, k: int) -> Parts:
    return {
        "qweight": noise(k // 8, n, dtype=torch.int32),
        "qzeros": noise(k // 128, n // 8, dtype=torch.int32),
        "scales": noise(k // 128, n, dtype=torch.float16),
        "g_idx": (torch.randperm(k) // 128).int(),
    }


def awq(n: int, k: int) -> Parts:
    parts = gptq(n, k) | {"qweight": noise(k, n // 8, dtype=torch.int32)}
    del parts["g_idx"]
    return parts


def int4(n: int, k: int) -> Parts:
    return {
        "weight_packed": noise(n, k // 8, dtype=torch.int32),
        "weight_scale": noise(n, k // 128, dtype=torch.bfloat16),
        "weight_shape": torch.tensor([n, k]),
    }


def fp8(n: int, k: int) -> Parts:
    codes = noise(n, k, dtype=torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.rand(n // 128, k // 128)}


def nf4(n: int, k: int) -> Parts:
    state = json.dumps({"blocksize": 64, "shape": [n, k]}).encode()
    return {
        "weight": noise(n * k // 2, 1),
        "weight.absmax": torch.rand(n * k // 64),
        "weight.quant_map": torch.linspace(-1, 1, 16),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor([*state], dtype=torch.uint8),
    }


INT4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
# The settings are None for GGUF.
KINDS: dict[str, tuple[Callable[[int, int], Parts], dict[str, Any] | None]] = {
    "compressed-tensors int4": (
        int4,
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": INT4_GROUP},
        },
    ),
    "GPTQ act-order": (
        gptq,
        {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 128},
    ),
    "AWQ": (awq, {"quant_method": "awq", "group_size": 128}),
    "block FP8": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "bitsandbytes": (nf4, {"quant_method": "bitsandbytes"}),
    "GGUF Q4_K": (lambda n, k: {"weight": noise(n, k // 256 * 144)}, None),
}


def write(kind: str, folder: Path, layers: int, hidden: int, intermediate: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        dtype="bfloat16",
    )
    with torch.device("meta"):
        skeleton = transformers.LlamaForCausalLM(config)
    (make, settings), tensors = KINDS[kind], {}
    for name, tensor in skeleton.state_dict().items():
        if name.endswith("_proj.weight"):
            parts = make(*tensor.shape).items()
            tensors |= {name.removesuffix("weight") + part: value for part, value in parts}
        else:
            tensors[name] = torch.ones(tensor.shape, dtype=torch.float16)
    if settings is None:
        llama_gguf.finish(llama_gguf.begin(folder / "model.gguf", config), config, tensors.items())
        return
    fields = config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(tensors, folder / "model.safetensors")


def resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def load(folder: Path, warm_up: Path) -> dict[str, float]:
    """Returns the bytes of the model and of the peak, and the seconds of CPU time."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*activations stay in 16 bits")
    transformers.logging.disable_progress_bar()
    pm.load(warm_up, "cpu")  # so that imports do not count
    before, start = resident("VmRSS"), time.process_time()
    model = pm.load(folder, "cpu")
    seconds, nbytes = time.process_time() - start, sum(p.nbytes for p in model.parameters())
    return {"bytes": nbytes, "peak_bytes": resident("VmHWM") - before, "seconds": seconds}


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["__main__", "transformers.models.llama.modeling_llama"])
    options.setup["two dense copies of the largest layer"] = (
        f"{4e-6 * HIDDEN * INTERMEDIATE:.0f} MB"
    )
    for kind in options.kinds:
        for layers in options.layers:
            with TemporaryDirectory() as folder, TemporaryDirectory() as warm_up:
                write(kind, Path(warm_up), 1, 256, 256)
                write(kind, Path(folder), layers, HIDDEN, INTERMEDIATE)
                with processes.Pool(1) as pool:
                    figures = pool.apply(load, (Path(folder), Path(warm_up)))
            yield Cell(kind, {"layers": layers}, figures)


def show(results: Results) -> None:
    """A cell has a figure for each number of layers."""
    rows = []
    for kind in results.names:
        runs = [cell.figures for cell in results.cells if cell.name == kind]
        sizes = text(*(run["bytes"] / 1e6 for run in runs), digits=0)
        peaks = text(*((run["peak_bytes"] - run["bytes"]) / 1e6 for run in runs), digits=0)
        seconds = [run["seconds"] for run in runs]
        rows.append([kind, sizes, peaks, text(*seconds), text(seconds[-1] / seconds[0], digits=1)])
    titles = ["Checkpoint", "Model (MB)", "Peak above it (MB)", "Seconds", "Ratio of times"]
    print_table(titles, rows)


def main() -> None:
    benchmark = Benchmark("loading", __doc__, "cpu")
    benchmark.add_choices("--kinds", KINDS)
    benchmark.add_counts("--layers", [1, 10])
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
