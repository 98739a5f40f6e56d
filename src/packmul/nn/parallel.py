"""Layers that hold one rank's shard, and the hooks that join shards of other layers.

A layer becomes one of these by a change of its class.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor
from torch.nn import Module

from packmul.nn.base import QuantizedModule, change_class
from packmul.nn.linear import Linear
from packmul.nn.moe import MoE
from packmul.nn.ranks import Ranks
from packmul.ops.activations import autocast
from packmul.ops.all_reduce import Endpoint
from packmul.ops.linear import linear
from packmul.weight import Weight
from packmul.weight.checks import needs_grad

Arguments = tuple[Any, ...]


class RowShard(Module):
    """Holds some columns of a dense layer's weight, and all of its bias.

    It is no `torch.nn.Linear`, so that PEFT refuses it: an adapter would add to the sum over ranks
    something that differs between them.
    """

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    ranks: Ranks

    def forward(self, input: Tensor) -> Tensor:
        part = torch.nn.functional.linear(input, self.weight, self._bias_once())
        return self.ranks.sum(part).to(part.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _bias_once(self) -> Tensor | None:
        """The first rank adds the bias. All get its gradient, so that their copies stay equal."""
        bias, is_first = self._parameters["bias"], self.ranks.rank == 0
        if bias is not None and needs_grad(bias):
            return self.ranks.enter(bias) * float(is_first)
        return bias if is_first else None


class QuantizedRowShard(QuantizedModule, RowShard):
    """This is a `RowShard` with a quantized weight. Its partial sums stay in float32."""

    weight: Weight
    batch_invariant: bool
    exchange: Endpoint | None = None
    _BIAS_OF: ClassVar = Linear._BIAS_OF

    def forward(self, input: Tensor) -> Tensor:
        own: dict[str, Any] = self._parameters  # faster than Module.__getattr__
        x, w, invariant = autocast(input), own["weight"], self.batch_invariant
        bias = self._bias_once()
        if self.exchange is not None and self.exchange.fits(x, w, bias):
            return self.exchange.linear(x, w, bias, batch_invariant=invariant)
        part = linear(x, w, bias, out_dtype=torch.float32, batch_invariant=invariant)
        return self.ranks.sum(part, invariant).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.weight._describe()}"


class MoEShard(MoE):
    """Holds some of the experts, or a part of each one's intermediate size."""

    ranks: Ranks
    first_expert: int

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:  # type: ignore[override]
        x, weights = self.ranks.enter(autocast(x)), self.ranks.enter(expert_weights)
        # The experts of other ranks fall out of range, where they add nothing.
        ids = expert_ids - self.first_expert if self.first_expert else expert_ids
        part = self._mix(x, ids, weights, torch.float32)
        return self.ranks.sum(part, self.batch_invariant).to(x.dtype)


def make_row_shard(layer: Module, ranks: Ranks) -> None:
    change_class(layer, QuantizedRowShard if isinstance(layer, Linear) else RowShard)
    cast(RowShard, layer).ranks = ranks


def make_experts_shard(module: Module, ranks: Ranks, experts: range) -> None:
    """Takes a `MoE`, or dense experts that are called as one is."""
    if isinstance(module, MoE):
        change_class(module, MoEShard)
        vars(module).update(ranks=ranks, first_expert=experts.start)
        return
    vars(module).update(num_experts=len(experts))
    module.register_forward_pre_hook(partial(_route_here, ranks, experts.start, len(experts)))
    module.register_forward_hook(partial(_sum_output, ranks), prepend=True)


def mark_inputs(module: Module, ranks: Ranks) -> None:
    """Marks a module whose arguments are the same on all ranks, and reach only its shards."""
    module.register_forward_pre_hook(partial(_enter, ranks), with_kwargs=True)


def gather_output(layer: Module, ranks: Ranks, widths: Sequence[int]) -> None:
    layer.register_forward_hook(partial(_gather_output, ranks, widths), prepend=True)


def mark_sharded(module: Module) -> None:
    """A file of one rank's tensors would pass for a checkpoint, so there must be none."""
    module.register_state_dict_pre_hook(_refuse_state_dict)


def is_sharded(model: Module) -> bool:
    return any(_refuse_state_dict in m._state_dict_pre_hooks.values() for m in model.modules())


def check_whole(model: Module, action: str) -> None:
    if is_sharded(model):
        _refuse(action)


def _refuse_state_dict(*_: object) -> None:
    _refuse("saved or asked for its state_dict")


def _refuse(action: str) -> NoReturn:
    raise ValueError(
        f"the model holds only one rank's shard, so it cannot be {action}; "
        "do that to the whole model, before parallelize"
    )


def _enter(
    ranks: Ranks, _: Module, args: Arguments, kwargs: dict[str, Any]
) -> tuple[Arguments, dict[str, Any]] | None:
    if not torch.is_grad_enabled():
        return None

    def enter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(enter(each) for each in value)
        return ranks.enter(value) if isinstance(value, Tensor) else value

    return enter(args), {name: enter(value) for name, value in kwargs.items()}


def _route_here(ranks: Ranks, first: int, count: int, _: Module, args: Arguments) -> Arguments:
    """Not all of transformers' experts can skip an id, so a foreign one gets a weight of 0."""
    x, ids, weights = args
    own = (ids - first).clamp(0, count - 1)
    return ranks.enter(x), own, ranks.enter(weights).masked_fill(own != ids - first, 0)


def _sum_output(ranks: Ranks, _: Module, args: Arguments, part: Tensor) -> Tensor:
    return ranks.sum(part).to(part.dtype)


def _gather_output(
    ranks: Ranks, widths: Sequence[int], _: Module, args: Arguments, part: Tensor
) -> Tensor:
    return ranks.gather(part, widths)
