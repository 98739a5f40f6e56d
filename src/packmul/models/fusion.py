"""Fuses projections in transformers' blocks: q, k and v; and gate, up and their activation."""

from collections import Counter
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module

from packmul._torch import has_any_global_hook, has_hooks
from packmul.checkpoints.heap import release_temporaries
from packmul.epilogues.matching import Function
from packmul.layouts.tiles import TiledLayout
from packmul.models.families import family_of
from packmul.models.gating import find_gate
from packmul.nn.base import change_class, is_observed
from packmul.nn.joint import Part, can_join, join, sharing
from packmul.nn.linear import Linear
from packmul.ops.mlp import hands_over, mlp
from packmul.weight import Weight

_MLP_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")
_LAST_LAYERS = ("o_proj", "down_proj")
_GATED_CLASSES: dict[type[Module], type[Module]] = {}


def fuse(model: Module) -> None:
    """Leaves alone the layers that differ in kind, or whose parameters are shared or offloaded."""
    uses = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))

    def free_layers(block: Module, *names: str, alternate: bool = False) -> list[Any]:
        layers: list[Any] = [block._modules.get(name) for name in names]
        if len(set(layers)) < len(names) or not can_join(layers, alternate):
            return []
        if any(layer.weight.is_meta and "_hf_hook" in vars(layer) for layer in layers):
            return []
        return layers if all(uses[id(p)] == 1 for x in layers for p in x.parameters()) else []

    for block in [m for m in model.modules() if type(m).__module__.startswith("transformers.")]:
        if family_of(type(block), "Attention").merges_qkv:
            if layers := free_layers(block, "q_proj", "k_proj", "v_proj"):
                _join(layers)
                if share_input not in block._forward_pre_hooks.values():
                    block.register_forward_pre_hook(share_input, with_kwargs=True)
        elif _is_gated(block) and (layers := free_layers(block, *_MLP_PARTS[:2], alternate=True)):
            function = block._modules["act_fn"]
            if epilogue := find_gate(function):
                _join(layers, epilogue)
                change_class(block, _gated(type(block)))
                vars(block)["function_class"] = type(function)


def _join(layers: list[Any], epilogue: Function | None = None) -> None:
    join(layers, epilogue)
    release_temporaries(layers[0].joint.weight.numel())


def unfuse(model: Module) -> None:
    for module in [*model.modules()]:
        if isinstance(module, Part):
            module.leave()
        elif isinstance(module, Gated):
            change_class(module, module.unfused)
            del module.function_class
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is share_input]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def unfuse_remains(model: Module) -> None:
    """Unfuses the blocks that a layer has left, as the others would still multiply by its rows."""
    for block in [*filter(is_fused_block, model.modules())]:
        parts = [module for module in block.modules() if isinstance(module, Part)]
        if not parts or len(parts) < len(parts[0].joint.sizes):
            unfuse(block)


def is_fused_block(module: Module) -> bool:
    return isinstance(module, Gated) or share_input in module._forward_pre_hooks.values()


class Gated(Module):
    """Comes before an MLP's own class, which takes over for hooks and adapters."""

    unfused: type[Module]
    function_class: type[Module]  # of the `act_fn` that the epilogue stands for

    def forward(self, x: Tensor) -> Any:
        if not self.uses_epilogue():
            return super().forward(shared_input(self, x))
        parts: dict[str, Any] = self._modules
        gate, down = parts["gate_proj"], parts["down_proj"]
        if not self.is_one_call():
            return down(gate.multiply(x, gate.joint.epilogue))
        first, second = (gate.joint.weight, gate.joint.bias), (down.weight, down.bias)
        return mlp(x, *first, *second, gate.joint.epilogue, gate.batch_invariant)

    def is_one_call(self) -> bool:
        """Tells whether an MLP that `uses_epilogue` also does the work of `down_proj` itself."""
        parts: dict[str, Any] = self._modules
        gate, down = parts["gate_proj"], parts["down_proj"]
        weight = down._parameters.get("weight")
        return (
            (type(down), type(weight)) == (Linear, Weight)
            and hands_over(gate.joint.weight, weight)
            and gate.batch_invariant == down.batch_invariant
            and not is_observed(down)
        )

    def uses_epilogue(self) -> bool:
        parts: dict[str, Any] = self._modules
        gate, up, function = parts["gate_proj"], parts["up_proj"], parts["act_fn"]
        return (
            (type(gate), type(up), type(function)) == (Part, Part, self.function_class)
            and gate.joint is up.joint
            and gate.index < up.index
            and _gains_from_epilogues(gate.joint.weight)
            and not any(map(is_observed, (gate, up, function)))
        )

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return new_gated, (self.unfused,), self.__getstate__()  # type: ignore[no-untyped-call]


# Pickles of models name the next two functions, so they cannot be moved or renamed.


def new_gated(kind: type[Module]) -> Module:
    return Module.__new__(_gated(kind))


def share_input(block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if [*block._forward_pre_hooks.values()][-1] is not share_input:
        return args, kwargs  # a later hook could call a projection, and then write to its input
    if args:
        return (shared_input(block, args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": shared_input(block, kwargs["hidden_states"])}


def shared_input(block: Module, x: Tensor) -> Tensor:
    """Returns x as it is if foreign code runs between the projections, since that may write to it.

    There is no telling afterwards: writes through `.data` or in inference mode leave no trace.
    """
    parts: list[Part] = []
    for name, child in block._modules.items():
        if child is not None and name not in _LAST_LAYERS and not _is_quiet(child, parts):
            return x
    return x if has_any_global_hook() else sharing(x, parts)


def _is_quiet(module: Module, parts: list[Part]) -> bool:
    """Tells whether only known code runs in a module, and adds its slices to `parts`."""
    if has_hooks(module) or ("forward" in module.__dict__ and not _only_moves_inputs(module)):
        return False
    if isinstance(module, Part):
        parts.append(module)
        return True
    count = len(parts)
    for child in module._modules.values():
        if child is not None and not _is_quiet(child, parts):
            return False
    return len(parts) == count or type(module).__module__.startswith("peft.")


def _only_moves_inputs(module: Module) -> bool:
    """Tells whether the module's wrapper is accelerate's, for a `device_map`."""
    return type(module.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"


def _gated(kind: type[Module]) -> type[Module]:
    if kind not in _GATED_CLASSES:
        _GATED_CLASSES[kind] = type(kind.__name__, (Gated, kind), {"unfused": kind})
    return _GATED_CLASSES[kind]


def _gains_from_epilogues(w: Weight) -> bool:
    """On a CPU an epilogue runs in torch, and its float32 sums rule out ATen's packed kernels."""
    return type(w._cell.layout) is TiledLayout


class _Term:
    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term(f"{self.text} * {other.text}")

    def __call__(self, argument: "_Term") -> "_Term":
        return _Term(f"{self.text}({argument.text})")


def _is_gated(block: Module) -> bool:
    """Runs its `forward` on names, which fails if that uses anything but the four parts."""
    if not all(name in block._modules for name in _MLP_PARTS):
        return False
    names: Any = SimpleNamespace(**{name: _Term(name) for name in _MLP_PARTS})
    try:
        formula: str = type(block).forward(names, x=_Term("x")).text
    except (AttributeError, TypeError):
        return False
    return formula == "down_proj(act_fn(gate_proj(x)) * up_proj(x))"
