"""Measures whole LoRA steps of a random Llama-3-8B, for `python -m benchmarks.gradients`.

A step is the forward pass with its loss, the backward pass and AdamW, run eagerly and timed by the
host's clock. Every contender has PEFT's adapters in bfloat16, and a dense head and embedding.
"""

import argparse
import gc
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch

import packmul as pm
from benchmarks.harness import figure, print_table, text
from benchmarks.llama import build_with
from packmul.bench.measure import attempt
from packmul.bench.peers import DENSE, OURS
from packmul.bench.results import Cell, Results

NF4 = "bitsandbytes NF4"
TARGETS = {  # only the first leaves the gate fused
    "attention": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "all": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}
RANK = 16
SEQUENCE = 2048  # more tokens make a batch, which needs activation checkpointing to fit
_WARM_UP_STEPS = 2


def _to_nf4(model: Any) -> None:
    """Does what `from_pretrained` does with QLoRA's `BitsAndBytesConfig`."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for path, dense in [*model.model.layers.named_modules()]:
        if isinstance(dense, torch.nn.Linear):
            sizes, weight = (dense.in_features, dense.out_features), dense.weight.detach()
            layer = Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
            layer.weight = Params4bit(weight, False, quant_type="nf4", module=layer).to(
                weight.device
            )
            model.model.layers.set_submodule(path, layer)
    model.is_loaded_in_4bit = True  # by which PEFT picks its layers


CONTENDERS: dict[str, Callable[[Any], object]] = {
    OURS: lambda model: pm.quantize_model(model, "int4"),
    DENSE: lambda model: None,
    NF4: _to_nf4,
}


def build(name: str, targets: str, blocks: int, device: torch.device) -> Any:
    model = build_with("llama", CONTENDERS[name], blocks, device)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=TARGETS[targets]))
    for parameter in _trained(model):
        parameter.data = parameter.data.bfloat16()
    return model.train()


def _trained(model: Any) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def time_steps(model: Any, tokens: int, rounds: int) -> dict[str, float]:
    """Trains on one batch, so the loss should fall."""
    device, batch = model.device, -(-tokens // SEQUENCE)
    generator = torch.Generator().manual_seed(tokens)
    ids = torch.randint(model.config.vocab_size, (batch, tokens // batch), generator=generator)
    ids, optimizer = ids.to(device), torch.optim.AdamW(_trained(model), 1e-4, fused=True)
    if batch > 1:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})

    seconds, losses = [], []
    for step in range(_WARM_UP_STEPS + rounds):
        if step == _WARM_UP_STEPS and device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        start = time.perf_counter()
        with torch.enable_grad():
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which waits for the whole step
        seconds.append(time.perf_counter() - start)
    figures = {"seconds": statistics.median(seconds[_WARM_UP_STEPS:])}
    return figures | {"first_loss": losses[0], "last_loss": losses[-1]}


def measure_model(name: str, targets: str, options: argparse.Namespace) -> Iterator[Cell]:
    device, on_gpu = options.device, options.device.type == "cuda"
    gc.collect()  # so that the card holds one model at a time
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    model = build(name, targets, options.blocks, device)
    for tokens in sorted(options.tokens):  # checkpointing stays on once it is needed
        figures = time_steps(model, tokens, options.rounds)
        if on_gpu:
            figures["peak_bytes"] = torch.cuda.max_memory_allocated(device) - before
        case = {"adapters": targets, "blocks": options.blocks, "tokens": tokens}
        if not figures["last_loss"] < figures["first_loss"]:
            options.failures.append(f"the loss of {name} did not fall for {case}")
        yield Cell(name, case, figures)


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    names = [name for name in CONTENDERS if name != NF4 or importlib.util.find_spec("bitsandbytes")]
    for targets in options.adapters:
        for name in names:
            with attempt(name, {"adapters": targets}):
                yield from measure_model(name, targets, options)


def show(results: Results) -> None:
    names = [name for name in CONTENDERS if any(c.name == name for c in results.cells)]
    rows = []
    for case in {str(cell.case): cell.case for cell in results.cells}.values():
        own = results.where(**case)
        times = [1e3 * figure(own, "seconds", name) for name in names]
        peaks = [figure(own, "peak_bytes", name) / 2**30 for name in names]
        speed = figure(own, "seconds", DENSE) / figure(own, "seconds")
        rows.append([*case.values(), text(*times, digits=0), text(speed), text(*peaks, digits=1)])
    print(f"\nA LoRA step. Cells are {' / '.join(names)}.")
    print_table(["Adapters", "Blocks", "Tokens", "Step, ms", "Speed over bf16", "Peak, GiB"], rows)
