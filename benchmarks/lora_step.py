"""Measures whole LoRA steps of a random Llama-3-8B, for `python -m benchmarks.gradients`.

A step is the forward pass with its loss, the backward pass and AdamW, run eagerly and timed by the
host's clock. The host's speed drifts, so the contenders take their steps in turns. Each has PEFT's
adapters in bfloat16, and a dense head and embedding.
"""

import argparse
import gc
import importlib.util
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import peft
import torch

import packmul as pm
from benchmarks.harness import figure, print_table, text
from benchmarks.llama import build_with
from packmul.bench.measure import attempt
from packmul.bench.peers import DENSE, OURS
from packmul.bench.results import Case, Cell, Results

NF4 = "bitsandbytes NF4"
TARGETS = {  # only the first leaves the gate fused
    "attention": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "all": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}
RANK = 16
SEQUENCE = 2048  # more tokens make a batch, which needs activation checkpointing to fit
_CHECKPOINTING = {"use_reentrant": False}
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


class Step(NamedTuple):
    seconds: float
    loss: float
    peak: int | None  # bytes on a GPU


class Trainee:
    """Holds a contender's model. All share the card, so each counts only its own memory."""

    def __init__(self, name: str, targets: str, blocks: int, device: torch.device) -> None:
        self.device = device
        before = self._allocated()
        self.model = build(name, targets, blocks, device)
        self.optimizer = torch.optim.AdamW(_trained(self.model), 1e-4, fused=True)
        self.bytes = self._allocated() - before

    def step(self, ids: torch.Tensor) -> Step:
        others, on_gpu = self._allocated() - self.bytes, self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        start = time.perf_counter()
        with torch.enable_grad():
            loss = self.model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        value = loss.item()  # which waits for the whole step
        seconds, self.bytes = time.perf_counter() - start, self._allocated() - others
        peak = torch.cuda.max_memory_allocated(self.device) - others if on_gpu else None
        return Step(seconds, value, peak)

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0


def take_turns(
    trainees: dict[str, Trainee], case: Case, tokens: int, options: argparse.Namespace
) -> Iterator[Cell]:
    """All train on one batch, so their losses should fall."""
    batch, generator = -(-tokens // SEQUENCE), torch.Generator().manual_seed(tokens)
    vocabulary = trainees[OURS].model.config.vocab_size
    ids = torch.randint(vocabulary, (batch, tokens // batch), generator=generator)
    ids, steps = ids.to(options.device), defaultdict(list)
    for trainee in trainees.values() if batch > 1 else ():
        trainee.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=_CHECKPOINTING)
    for _ in range(_WARM_UP_STEPS + options.rounds):
        for name, trainee in trainees.items():
            with attempt(name, case):
                step = trainee.step(ids)
                steps[name].append(step)

    for name, own in steps.items():
        first, last = own[0], own[-1]
        if not last.loss < first.loss:
            options.failures.append(f"the loss of {name} did not fall for {case}")
        seconds = statistics.median(step.seconds for step in own[-options.rounds :])
        figures = {"seconds": seconds, "first_loss": first.loss, "last_loss": last.loss}
        yield Cell(name, case, figures | ({"peak_bytes": last.peak} if last.peak else {}))


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    names = [name for name in CONTENDERS if name != NF4 or importlib.util.find_spec("bitsandbytes")]
    for targets in options.adapters:
        trainees: dict[str, Trainee] = {}
        gc.collect()  # the last ones
        for name in names:
            with attempt(name, {"adapters": targets}):
                trainees[name] = Trainee(name, targets, options.blocks, options.device)
        for tokens in sorted(options.tokens):  # checkpointing stays on once it is needed
            case: Case = {"adapters": targets, "blocks": options.blocks, "tokens": tokens}
            yield from take_turns(trainees, case, tokens, options)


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
