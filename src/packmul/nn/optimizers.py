"""Stops an optimizer that holds a layer's former parameter, and not its present one.

Fused layers share one bias, and packed experts interleave theirs, so a layer gets a new one as it
is packed, fused, unfused or made dense. In the last case it gets a new weight too. An optimizer
from before would leave those untrained.
"""

import functools
import weakref

from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

# For each former parameter that is alive: the layers that had it, with the new one's name.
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
            heir = getattr(layer(), "_parameters", {}).get(name)
            if heir is not None and heir.requires_grad and id(heir) not in held:
                kind = "bias" if name.endswith("bias") else "weight"
                raise RuntimeError(
                    f"the optimizer holds a {kind} that was replaced when its quantized layer was "
                    "made, unfused or made dense, as in a merge; make the optimizer after that, or "
                    "for linear layers' biases pass fuse=False"
                )
