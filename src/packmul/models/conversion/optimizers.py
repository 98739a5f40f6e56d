"""Stops an optimizer that holds a bias which its layer no longer has.

Fused layers share one bias, and packed experts interleave theirs, so the dense layers get new ones.
An optimizer from before would step the old one, and leave the new ones untrained.
"""

import functools
import weakref

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_replaced: set[int] = set()  # the ids of those that are still alive


def retire(bias: Tensor | None) -> None:
    if bias is not None and bias.requires_grad:
        _watch()
        _replaced.add(id(bias))
        weakref.finalize(bias, _replaced.discard, id(bias))


@functools.cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: object) -> None:
    groups = optimizer.param_groups if _replaced else []
    if any(id(held) in _replaced for group in groups for held in group["params"]):
        raise RuntimeError(
            "the optimizer holds a bias that was replaced when its quantized layer became dense, "
            "as in a merge; make the optimizer after that, or for linear layers pass fuse=False"
        )
