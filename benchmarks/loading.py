"""Peak memory and time of `pm.load` on the CPU, for a model and for one ten times its size.

Each checkpoint is a Llama with random codes, and is loaded by a process of its own. Memory is the
growth of that process's resident set, so it includes the allocator's waste. Linux only.
"""

import argparse
import json
import multiprocessing
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

import packmul as pm

HIDDEN, INTERMEDIATE, VOCABULARY = 2048, 5632, 256
Parts = dict[str, Tensor]


def noise(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Random bytes that are finite in every float type."""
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
        write_gguf(folder / "model.gguf", config, tensors)
        return
    fields = config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(tensors, folder / "model.safetensors")


def write_gguf(path: Path, config: Any, tensors: Parts) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType.Q4_K if tensor.dtype == torch.uint8 else None
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def measure(folder: Path, warm_up: Path) -> tuple[int, int, float]:
    """The model's bytes, the peak's bytes, and seconds of CPU time."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*activations stay in 16 bits")
    transformers.logging.disable_progress_bar()
    pm.load(warm_up, "cpu")  # so that imports do not count
    before, start = resident("VmRSS"), time.process_time()
    model = pm.load(folder, "cpu")
    seconds = time.process_time() - start
    return sum(p.nbytes for p in model.parameters()), resident("VmHWM") - before, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1, help="of the smaller model")
    parser.add_argument("--kind", choices=KINDS, action="append")
    arguments = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["__main__", "transformers.models.llama.modeling_llama"])
    print(f"Two dense copies of the largest layer: {4 * HIDDEN * INTERMEDIATE / 1e6:.0f} MB\n")
    print("| Checkpoint | Model (MB) | Peak above it (MB) | Seconds | Ratio of times |")
    print("|---|---|---|---|---|")
    for kind in arguments.kind or KINDS:
        results = []
        for layers in (arguments.layers, 10 * arguments.layers):
            with TemporaryDirectory() as folder, TemporaryDirectory() as warm_up:
                write(kind, Path(warm_up), 1, 256, 256)
                write(kind, Path(folder), layers, HIDDEN, INTERMEDIATE)
                with processes.Pool(1) as pool:
                    results.append(pool.apply(measure, (Path(folder), Path(warm_up))))
        cells = [
            kind,
            " / ".join(f"{size / 1e6:.0f}" for size, _, _ in results),
            " / ".join(f"{(peak - size) / 1e6:.0f}" for size, peak, _ in results),
            " / ".join(f"{seconds:.2f}" for _, _, seconds in results),
            f"{results[1][2] / results[0][2]:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
