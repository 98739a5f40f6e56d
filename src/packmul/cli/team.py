"""The processes of one command: one, or torchrun's ranks, of which the first talks to the user."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import typer

from packmul.checkpoints.devices import get_device

_PATIENCE = timedelta(days=365)  # with a user who is typing


@dataclass(frozen=True)
class Team:
    device: torch.device
    group: Any = None
    listeners: Any = None  # the same ranks over gloo, as NCCL would give up on the user

    def __str__(self) -> str:
        if self.group is None:
            return str(self.device)
        return f"{self.device}, the first of {self.group.size()} ranks"

    @property
    def speaks(self) -> bool:
        return self.group is None or self.group.rank() == 0

    def write(self, text: str) -> None:
        """Answers alone go to stdout, so that they can be piped."""
        if self.speaks:
            typer.echo(text, nl=False)

    def note(self, text: str) -> None:
        if self.speaks:
            typer.echo(text, err=True)

    def seed(self, seed: int | None) -> None:
        """Gives all ranks the same random numbers, or they would sample different tokens."""
        seeds = [torch.seed() if seed is None else seed]
        if self.group is not None:
            dist.broadcast_object_list(seeds, src=0, group=self.listeners)
        torch.manual_seed(seeds[0])

    def read(self) -> str | None:
        """Returns the user's next line on every rank, or None after the last."""
        lines = [""]
        if self.speaks:
            if sys.stdin.isatty():
                typer.echo("\n> ", nl=False, err=True)
            lines = [sys.stdin.buffer.readline().decode(sys.stdin.encoding, "surrogateescape")]
        if self.group is not None:
            dist.broadcast_object_list(lines, src=0, group=self.listeners)
        return lines[0].strip() if lines[0] else None


@contextlib.contextmanager
def joining(device: str | None) -> Iterator[Team]:
    target = get_device(device)
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Team(target)
        return
    if target.type == "cuda":
        if device not in (None, "cuda"):
            raise ValueError(f"--device is {device!r}; under torchrun it must be cuda or cpu")
        if (ranks := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
            raise ValueError(f"torchrun started {ranks} ranks on a machine with {gpus} GPUs")
        torch.cuda.set_device(target := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if target.type == "cuda" else "gloo")
    team = Team(target, dist.group.WORLD, dist.new_group(timeout=_PATIENCE, backend="gloo"))
    if not team.speaks:
        from transformers.utils import logging

        logging.disable_progress_bar()
    yield team
    # Not after an error, when the others may be inside a collective; torchrun ends them.
    dist.destroy_process_group()
