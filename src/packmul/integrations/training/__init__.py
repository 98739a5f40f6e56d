"""Teaches the libraries that fine-tune models our layers, once a program has its first weight.

adapters   PEFT: LoRA on experts, DoRA, and merging
ddp        torch's DistributedDataParallel
fsdp       torch's FSDP2
trainers   transformers' Trainer, accelerate, which that builds on, and TRL

None of them has an entry point for this, so some of their functions are wrapped. For any other
model those do just what they did.
"""

from packmul.integrations.training import adapters, ddp, fsdp, trainers
from packmul.weight.hooks import at_first_use


def install() -> None:
    for module in (adapters, ddp, fsdp, trainers):
        at_first_use(module.install)
