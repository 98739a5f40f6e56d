"""Tokens/s of greedy decoding on the CPU: dense against quantized, in one process.

The models take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import statistics
import time

import torch

import packmul as pm
from packmul.checkpoints import Checkpoint, Source
from packmul.models.engine import generation

PROMPT = "Write a long story about a lighthouse keeper."
VARIANTS = {
    "dense": {},
    "int4": {"format": "int4"},
    "int4, zero points": {"format": "int4", "symmetric": False},
    "int8": {"format": "int8"},
    "int8, one group a row": {"format": "int8", "group_size": None},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine: one thread, and its CPU time"
    )
    args = parser.parse_args()
    torch.set_num_threads(1 if args.cpu_time else args.threads)
    clock = time.process_time if args.cpu_time else time.perf_counter

    prompter = generation.Prompter(Checkpoint(Source.at(args.model)), args.tokens)
    ids = prompter.encode([{"role": "user", "content": PROMPT}])
    models = {
        name: pm.load(args.model, "cpu", dtype=getattr(torch, args.dtype), **VARIANTS[name])
        for name in dict.fromkeys(["dense", *args.variants])
    }
    rates = {name: [] for name in models}
    for turn in range(1 + args.rounds):
        for name, model in models.items():
            model.generation_config.eos_token_id = None
            writer = generation.Writer(model, prompter.tokenizer)
            answer = writer.answer(ids, args.tokens, lambda _: None, clock)
            if turn:  # the first warms up
                rates[name].append(answer.tokens_per_second)

    capability = torch.backends.cpu.get_cpu_capability()
    timing = f"{torch.get_num_threads()} threads, {'CPU' if args.cpu_time else 'wall'} time"
    print(f"torch {torch.__version__}, {capability}, {args.dtype}, {timing}\n")
    print("| Weights | MB | Tokens/s | Against dense (range over rounds) |\n|---|---|---|---|")
    for name, model in models.items():
        ratios = [rate / dense for rate, dense in zip(rates[name], rates["dense"], strict=True)]
        print(
            f"| {name} | {generation.weight_bytes(model)[1] / 1e6:.0f} "
            f"| {statistics.median(rates[name]):.1f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()
