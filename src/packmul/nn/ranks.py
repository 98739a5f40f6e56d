"""The processes that share a layer, and the collectives between them, with their gradients.

Outside a sharded layer every rank holds the same tensors and computes the same loss, so a gradient
there is whole on each rank. Inside, a rank has only the part that flows through its shard.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from packmul.weight.checks import needs_grad


class Ranks:
    """This is a process group, as one of its members sees it."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError(
                "torch.distributed has no process group; launch with torchrun, and call "
                "torch.distributed.init_process_group first"
            )
        self.group = dist.group.WORLD if group is None else group
        if not isinstance(self.group, dist.ProcessGroup):
            raise TypeError(
                f"group is {group!r}; it must be a process group that this rank is in, or None"
            )
        self.rank, self.count = dist.get_rank(self.group), dist.get_world_size(self.group)

    def __deepcopy__(self, _: object) -> Self:
        return self  # a copy of a layer talks to the same peers

    def enter(self, x: Tensor) -> Tensor:
        """Marks a tensor that all ranks hold as the input of their shards."""
        return _apply(_Enter, x, self) if needs_grad(x) else x

    def sum(self, part: Tensor, in_order: bool = False) -> Tensor:
        """Returns the float32 sum over ranks, which may take the memory of `part`.

        An all-reduce adds in an order that depends on an element's place in the tensor. `in_order`
        adds by rank, at the cost of sending every part to every rank.
        """
        if needs_grad(part):
            return _apply(_Sum, part.float(), self, in_order)
        return self._sum(part.float().contiguous(), in_order)

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Puts the ranks' parts side by side, along the last dimension."""
        if needs_grad(part):
            return _apply(_Gather, part, self, widths)
        return self._gather(part, widths)

    def _sum(self, part: Tensor, in_order: bool) -> Tensor:
        if not in_order:
            dist.all_reduce(part, group=self.group)
            return part
        total, *others = self._from_each(part)
        for other in others:
            total = total + other
        return total

    def _gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._from_each(pad(part, (0, max(widths) - widths[self.rank])))
        return torch.cat([each[..., :width] for each, width in zip(parts, widths, strict=True)], -1)

    def _from_each(self, part: Tensor) -> list[Tensor]:
        parts = [part.new_empty(part.shape) for _ in range(self.count)]
        dist.all_gather(parts, part.contiguous(), group=self.group)
        return parts


def _apply(function: Any, *arguments: object) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result


def _float_copy(values: Tensor) -> Tensor:
    return values.float().clone(memory_format=torch.contiguous_format)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum(_float_copy(dy)).to(dy.dtype), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ranks, in_order: bool) -> Tensor:
        ctx.ranks = ranks
        # Compiled by torch 2.11, a result that was written in place would get a gradient of zero.
        return ranks._sum(_float_copy(part), in_order).clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.ranks.enter(dy), None, None  # `enter` is for a second derivative


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ranks, widths: Sequence[int]) -> Tensor:
        ctx.ranks, ctx.start, ctx.width = ranks, sum(widths[: ranks.rank]), widths[ranks.rank]
        return ranks._gather(part, widths)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.ranks.enter(dy).narrow(-1, ctx.start, ctx.width), None, None
