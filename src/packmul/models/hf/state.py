"""Lists what `state_dict` would, without a copy of every weight or the names of wrappers."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from packmul.checkpoints.writing import Piece
from packmul.nn.base import QuantizedModule
from packmul.nn.joint import Part

Tensors = dict[str, Tensor | Piece]

# Where torch.compile and activation checkpointing keep the module that they wrap.
_INNER = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(module: Module) -> Module:
    """Returns the module inside any wrappers that only change how it is run."""
    names = ("module",) if isinstance(module, DataParallel | DistributedDataParallel) else _INNER
    inner = next(filter(lambda m: m is not None, map(module._modules.get, names)), None)
    return module if inner is None else unwrapped(inner)


def modules_of(module: Module, name: str = "") -> Iterator[tuple[str, Module]]:
    """Yields every module under each of its names, as if nothing were wrapped or fused."""
    yield name, module
    for own, child in _children(module):
        yield from modules_of(child, f"{name}.{own}" if name else own)


def state_of(model: Module) -> Tensors:
    state: OrderedDict[str, Any] = OrderedDict()
    _collect(model, "", state)
    for name, value in state.items():
        if isinstance(value, Tensor | Piece):
            if (value.whole if isinstance(value, Piece) else value).is_meta:
                raise ValueError(f"{name} is on the meta device, so it has no data to save")
        elif value is not None:
            raise ValueError(
                f"{name} is a {type(value).__name__}, and a checkpoint holds only tensors; "
                "make it one, or use torch.save(model.state_dict(), path)"
            )
    return {name: value for name, value in state.items() if value is not None}


def _children(module: Module) -> list[tuple[str, Module]]:
    joint = module.joint if isinstance(module, Part) else None
    children = module._modules.items()
    return [(own, unwrapped(m)) for own, m in children if m is not None and m is not joint]


def _collect(module: Module, prefix: str, state: OrderedDict[str, Any]) -> None:
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, True)
    if isinstance(module, Part):
        rows, weight, bias = module.joint.rows(module.index), module.joint.weight, module.joint.bias
        state[f"{prefix}weight"] = Piece(weight, rows)
        state[f"{prefix}bias"] = None if bias is None else bias[rows]
    kind = Module if isinstance(module, QuantizedModule) else type(module)
    kind._save_to_state_dict(module, state, prefix, True)
    for own, child in _children(module):
        _collect(child, f"{prefix}{own}.", state)
    for hook in module._state_dict_hooks.values():
        if (changed := hook(module, state, prefix, {})) is not None and changed is not state:
            state.clear()
            state.update(changed)
