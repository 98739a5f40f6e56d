"""Teaches accelerate's offloading our layers.

Its hooks look a module's parameters up in a state dict, where a packed weight has several entries
under other names. They also bring a module's parameters back only when that module is called,
which the weight that fused layers share never is.
"""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packmul.integrations.importing import Function, starts_with, when_imported, wrap
from packmul.models.fusion import unfuse
from packmul.nn.joint import Joint, Part
from packmul.weight import Weight
from packmul.weight.hooks import at_first_use
from packmul.weight.state import Stored, part_names


def install() -> None:
    at_first_use(lambda: when_imported("accelerate.hooks", _wrap_hooks))
    at_first_use(lambda: when_imported("accelerate.big_modeling", _wrap_dispatch))


def _wrap_dispatch(modeling: ModuleType) -> None:
    if starts_with(modeling, "find_tied_parameters", "model"):
        wrap(modeling, "find_tied_parameters", _without_joints)


def _wrap_hooks(hooks: ModuleType) -> None:
    kind: Any = getattr(hooks, "AlignDevicesHook", None)
    if starts_with(kind, "init_hook", "self", "module"):
        wrap(kind, "init_hook", _serving_weights)
    if starts_with(hooks, "attach_align_device_hook", "module", "execution_device", "offload"):
        # It calls itself through the module, so this also serves those who have imported it.
        wrap(hooks, "attach_align_device_hook", _unfusing)


def _without_joints(find: Function, model: Module, *more: Any, **rest: Any) -> list[list[str]]:
    """Fused layers look tied, and `dispatch_model` would try to tie them again once they part."""
    modules = model.named_modules(remove_duplicate=False)
    joints = {name for name, module in modules if isinstance(module, Joint)}
    ties = find(model, *more, **rest)
    return [names for names in ties if names[0].rpartition(".")[0] not in joints]


def _unfusing(
    attach: Function,
    module: Module,
    execution_device: Any = None,
    offload: bool = False,
    *more: Any,
    **rest: Any,
) -> Any:
    if offload:
        unfuse(module)
    return attach(module, execution_device, offload, *more, **rest)


def _serving_weights(init_hook: Function, hook: Any, module: Module) -> Any:
    if hook.place_submodules and (hook.offload or isinstance(module, Part)):
        unfuse(module)  # as the layers that it is fused with may go elsewhere
    if hook.offload and hook.weights_map is not None:
        found = module.named_parameters(recurse=hook.place_submodules)
        if weights := {name: w for name, w in found if isinstance(w, Weight)}:
            device = "cpu" if hook.execution_device is None else hook.execution_device
            hook.weights_map = _Offloaded(hook.weights_map, weights, torch.device(device))
    return init_hook(hook, module)


class _Offloaded(Mapping[str, Tensor]):
    """This is a state dict that also makes each packed weight on demand, under its own name."""

    def __init__(
        self, state: Mapping[str, Tensor], weights: Mapping[str, Weight], device: torch.device
    ) -> None:
        self.state, self.device = state, device
        self.weights = {n: (part_names(w), w.dtype) for n, w in weights.items() if n not in state}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.weights:
            return self.state[name]
        parts, dtype = self.weights[name]
        state = {f"{name}_{part}": self.state[f"{name}_{part}"] for part in parts}
        return Stored.parse(state, f"{name}_").to_weight(dtype, self.device)

    def __iter__(self) -> Iterator[str]:
        return iter([*self.state, *self.weights])

    def __len__(self) -> int:
        return len(self.state) + len(self.weights)
