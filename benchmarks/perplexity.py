"""Perplexity of a language model on a text file: dense against quantized.

The text's first tokens are cut into windows that do not overlap. Each window is scored by itself,
so every token but its first is predicted from those before it in the window.
"""

import argparse
import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import packmul as pm
from packmul.models.generation import weight_bytes

VARIANTS: dict[str, dict[str, Any]] = {
    "dense": {},
    "int8": {"format": "int8"},
    "int4": {"format": "int4"},
    "int4, zero points": {"format": "int4", "symmetric": False},
    "int4, groups of 32": {"format": "int4", "group_size": 32},
    "int4, groups of 32, zero points": {"format": "int4", "group_size": 32, "symmetric": False},
}


@torch.inference_mode()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    total = 0.0
    for ids in windows.to(model.device):
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.float(), ids[1:]).item()
    return math.exp(total / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=1024)
    args = parser.parse_args()

    content, count = args.text.read_bytes(), args.windows * args.window_tokens
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(content.decode(), add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < count:
        parser.error(f"{args.text} has {len(ids)} tokens; these windows need {count}")
    windows = torch.tensor(ids[:count]).view(args.windows, -1)

    print(f"{args.model}, torch {torch.__version__}, on {args.device}")
    print(f"{args.text.name}, SHA-256 {hashlib.sha256(content).hexdigest()[:16]}")
    print(f"{args.windows} windows of {args.window_tokens} tokens\n")
    print("| Weights | MB | Perplexity |\n|---|---|---|")
    for name in args.variants:
        model = pm.load(args.model, args.device, **VARIANTS[name])
        megabytes = weight_bytes(model)[1] / 1e6
        print(f"| {name} | {megabytes:.0f} | {perplexity(model, windows):.2f} |", flush=True)


if __name__ == "__main__":
    main()
