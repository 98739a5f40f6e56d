"""Measures the perplexity of a language model on a text file: dense against quantized.

The text's first tokens are cut into windows that do not overlap. Each window is scored by itself,
so every token but its first is predicted from those before it in the window.

A static scale for activations is the largest magnitude that a layer of the dense model sees in the
window after the scored ones, over the largest code.
"""

import argparse
import hashlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer

import packmul as pm
from benchmarks.harness import Benchmark, print_table, text
from packmul.bench.results import Cell, Results

VARIANTS: dict[str, dict[str, Any]] = {
    "dense": {},
    "int8": {"format": "int8"},
    "int4": {"format": "int4"},
    "int4, zero points": {"format": "int4", "symmetric": False},
    "int4, groups of 32": {"format": "int4", "group_size": 32},
    "int4, groups of 32, zero points": {"format": "int4", "group_size": 32, "symmetric": False},
    "fp8": {"format": "fp8"},
}
DEFAULTS = list(VARIANTS)
# A name like "int4 x fp8 token" gives the weights, the activations, and what shares their scale.
VARIANTS |= {
    f"{format} x {kind} {scale}": {"format": format, "activations": kind, "activation_scale": scale}
    for format, kind in [("int4", "fp8"), ("int4", "int8"), ("fp8", "fp8"), ("int8", "int8")]
    for scale in ("token", "group", "static")
}
VARIANTS |= {format: {"format": format} for format in ("mxfp4", "nvfp4")}
VARIANTS |= {
    f"{format} x {kind}": {"format": format, "activations": kind}
    for format, kind in [
        ("mxfp8", "mxfp8"),
        ("mxfp4", "mxfp8"),
        ("mxfp4", "mxfp4"),
        ("nvfp4", "nvfp4"),
        ("mxfp4", "fp8"),
    ]
}
VARIANTS["mxfp4 to fp4 x fp8"] = {"format": "fp4", "activations": "fp8", "stored": "mxfp4"}
LARGEST_CODE = {"fp8": 448, "int8": 127}


@torch.inference_mode()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    total = 0.0
    for ids in windows.to(model.device):
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.float(), ids[1:]).item()
    return math.exp(total / len(windows))


@torch.inference_mode()
def largest_inputs(model: Any, ids: torch.Tensor) -> dict[str, float]:
    """Finds the largest magnitude that each linear layer but the head is given."""
    found: dict[str, float] = {}

    def record(name: str, _: object, inputs: tuple[torch.Tensor]) -> None:
        found[name] = inputs[0].abs().max().item()

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(partial(record, name))
    model.base_model(ids[None].to(model.device), use_cache=False)
    return found


def with_static_scales(model: Any, largest: dict[str, float], format: str, kind: str) -> Any:
    for name, value in largest.items():
        scale = value / LARGEST_CODE[kind]
        pm.quantize_model(
            model.get_submodule(name), format, activations=kind, activation_scale=scale
        )
    return model


def quantized_twice(source: str, device: torch.device, stored: str, **options: Any) -> Any:
    with TemporaryDirectory() as folder:
        pm.save(pm.load(source, device, format=stored), folder)
        return pm.load(folder, device, **options)


def read_windows(options: argparse.Namespace) -> torch.Tensor:
    """Returns the ids of the windows to score, and of one more."""
    if options.text is None:
        raise SystemExit("Name a text file, or a saved run with --load.")
    content, count = options.text.read_bytes(), (options.windows + 1) * options.window_tokens
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(content.decode(), add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < count:
        raise SystemExit(f"{options.text} has {len(ids)} tokens; these windows need {count}")
    options.setup.update(
        model=options.model,
        text=f"{options.text.name} (SHA-256 {hashlib.sha256(content).hexdigest()[:16]})",
        windows=f"{options.windows} of {options.window_tokens} tokens",
    )
    return torch.tensor(ids[:count]).view(-1, options.window_tokens)


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    rows, source = read_windows(options), (options.model, options.device)
    windows, unscored = rows[:-1], rows[-1]
    largest: dict[str, float] = {}
    for name in options.variants:
        variant = VARIANTS[name]
        if variant.get("activation_scale") == "static":
            largest = largest or largest_inputs(pm.load(*source), unscored)
            dense = pm.load(*source)
            model = with_static_scales(dense, largest, variant["format"], variant["activations"])
        elif "stored" in variant:
            model = quantized_twice(*source, **variant)
        else:
            model = pm.load(*source, **variant)
        nbytes = sum(p.nbytes for p in model.parameters())
        yield Cell(name, {}, {"bytes": nbytes, "perplexity": perplexity(model, windows)})


def show(results: Results) -> None:
    rows = [
        [name, text(figures["bytes"] / 1e6, digits=0), text(figures["perplexity"])]
        for name, _, figures in results.cells
    ]
    print_table(["Weights", "MB", "Perplexity"], rows)


def main() -> None:
    benchmark = Benchmark("perplexity", __doc__, "cpu")
    benchmark.add_argument("text", type=Path, nargs="?", help="a UTF-8 text file")
    benchmark.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    benchmark.add_device()
    benchmark.add_choices("--variants", VARIANTS, DEFAULTS)
    benchmark.add_counts("--windows", 8)
    benchmark.add_counts("--window-tokens", 1024)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
