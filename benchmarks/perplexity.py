"""Perplexity of a language model on a text file: dense against quantized.

The text's first tokens are cut into windows that do not overlap. Each window is scored by itself,
so every token but its first is predicted from those before it in the window.

A static scale for activations is the largest magnitude that a layer of the dense model sees in the
window after the scored ones, over the largest code.
"""

import argparse
import hashlib
import math
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer

import packmul as pm
from packmul.models.engine.generation import weight_bytes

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
# Such as "int4 x fp8 token": the weights, the activations, and what shares a scale of theirs.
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
    """For each linear layer but the head."""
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


def quantized_twice(source: str, device: str, stored: str, **options: Any) -> Any:
    with TemporaryDirectory() as folder:
        pm.save(pm.load(source, device, format=stored), folder)
        return pm.load(folder, device, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--variants", nargs="+", default=DEFAULTS, choices=list(VARIANTS))
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=1024)
    args = parser.parse_args()

    content, count = args.text.read_bytes(), (args.windows + 1) * args.window_tokens
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(content.decode(), add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < count:
        parser.error(f"{args.text} has {len(ids)} tokens; these windows need {count}")
    rows = torch.tensor(ids[:count]).view(-1, args.window_tokens)
    windows, unscored = rows[:-1], rows[-1]

    print(f"{args.model}, torch {torch.__version__}, on {args.device}")
    print(f"{args.text.name}, SHA-256 {hashlib.sha256(content).hexdigest()[:16]}")
    print(f"{args.windows} windows of {args.window_tokens} tokens\n")
    print("| Weights | MB | Perplexity |\n|---|---|---|")
    largest: dict[str, float] = {}
    for name in args.variants:
        options = VARIANTS[name]
        if options.get("activation_scale") == "static":
            largest = largest or largest_inputs(pm.load(args.model, args.device), unscored)
            dense = pm.load(args.model, args.device)
            model = with_static_scales(dense, largest, options["format"], options["activations"])
        elif "stored" in options:
            model = quantized_twice(args.model, args.device, **options)
        else:
            model = pm.load(args.model, args.device, **options)
        megabytes = weight_bytes(model)[1] / 1e6
        print(f"| {name} | {megabytes:.0f} | {perplexity(model, windows):.2f} |", flush=True)


if __name__ == "__main__":
    main()
