"""Stops an optimizer that holds a layer's former bias, and not its present one.

Fused layers share one bias, and packed experts interleave theirs, so a layer gets a new one as it
is packed, fused, unfused or made dense. An optimizer from before would leave that untrained.
"""

import functools
import weakref

from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

# For each former bias that is still alive: the layers that had it, and their names for the new one.
_heirs = WeakIdKeyDictionary()


def note_replaced(former: Tensor, layer: Module, name: str) -> None:
    _watch()
    _heirs.setdefault(former, []).append((weakref.ref(layer), name))


@functools.cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: object) -> None:
    if not _heirs:
        return
    held = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for former, heirs in _heirs.items():
        for layer, name in heirs if id(former) in held else ():
            bias = getattr(layer(), "_parameters", {}).get(name)
            if bias is not None and bias.requires_grad and id(bias) not in held:
                raise RuntimeError(
                    "the optimizer holds a bias that was replaced when its quantized layer was "
                    "made, unfused or made dense, as in a merge; make the optimizer after that, or "
                    "for linear layers pass fuse=False"
                )
