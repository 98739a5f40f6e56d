"""Layers for the families whose experts are not called as a `MoE` is.

Pickles of models name these classes, so they cannot be moved or renamed.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from packmul.nn.base import QuantizedModule
from packmul.nn.low_rank import Update, add_updates
from packmul.nn.moe import MoE
from packmul.ops.linear import grouped_linear
from packmul.weight import Weight


class _Separate(MoE):
    def each(self, rows: Tensor, expert_ids: Tensor, updates: Sequence[Update] = ()) -> Tensor:
        """Sends each row of `[..., H]` through the one expert that `[...]` names."""
        ids = expert_ids.unsqueeze(-1)
        return self._mix(rows, ids, torch.ones_like(ids, dtype=torch.float32), None, updates)


class BatchedMoE(_Separate):
    """Runs Llama 4's experts, which take equally many rows each, one expert after another."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, ids: Tensor | None = None, *, updates: Sequence[Update] = ()
    ) -> Tensor:
        """With `ids`, the rows may come in any order, as for `each`."""
        if ids is not None:
            return self.each(hidden_states, ids, updates)
        count, hidden, _ = self.down.shape
        rows = hidden_states.reshape(count, -1, hidden)
        ids = torch.arange(count, device=rows.device).repeat_interleave(rows.shape[1])
        return self.each(rows.flatten(0, 1), ids, updates)


class NormedMoE(_Separate):
    """Runs experts whose results pass through a norm before they are weighted."""

    apply_norm: Callable[[Module, Tensor, Tensor], Tensor]  # the family's own method

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        updates: Sequence[Update] = (),
    ) -> Tensor:
        count, ids = self.down.shape[0], expert_ids.flatten()
        rows = x.reshape(-1, x.shape[-1]).repeat_interleave(expert_ids.shape[-1], 0)
        normed = self.apply_norm(self, self.each(rows, ids, updates), ids.clamp(0, count - 1))
        weights = expert_weights * ((expert_ids >= 0) & (expert_ids < count))
        weighted: Tensor = normed.unflatten(0, expert_ids.shape).float() * weights.unsqueeze(-1)
        return weighted.sum(-2).to(x.dtype)


class GroupedLinear(QuantizedModule):
    """Runs one projection of JetMoE's experts, on rows sorted by expert. It is `[E, N, K]`."""

    weight: Weight
    _BIAS_OF: ClassVar = {"weight": "bias"}

    def forward(
        self, inputs: Tensor, expert_size: Sequence[int], *, updates: Sequence[Update] = ()
    ) -> Tensor:
        """`expert_size` has each expert's number of rows."""
        offsets = torch.tensor([*accumulate(expert_size)], device=inputs.device)
        y: Tensor = grouped_linear(
            inputs, self.weight, offsets, batch_invariant=self.batch_invariant
        )
        return add_updates(y, inputs.to(y.dtype), offsets, updates)

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, {self.weight._describe()}"

    def _adopt(self, weight: Tensor, batch_invariant: bool) -> None:
        self.batch_invariant = batch_invariant
        self._set_weight("weight", weight)
        self.register_parameter("bias", None)
