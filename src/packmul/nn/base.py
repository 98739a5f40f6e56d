"""Lets a module hold quantized weights: it moves them, and saves and loads their state."""

from collections.abc import Callable, Collection
from functools import partial
from types import MethodType
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from packmul._torch import has_any_global_hook, has_hooks
from packmul.weight import Weight
from packmul.weight.checks import check_operand
from packmul.weight.overwriting import check_kernel_stays, check_same_kind, overwrite
from packmul.weight.state import PARTS, Stored, part_names, to_state

ORIGIN = "_packmul_origin"
"""This attribute of a converted module holds its `Origin`."""


class QuantizedModule(torch.nn.Module):
    """Keeps each weight as a frozen parameter, and in a state dict as its stored form."""

    _BIAS_OF: ClassVar[dict[str, str]]  # for the name of each weight, that of its bias
    under_fsdp = False  # then, between calls, a flat shard of its bytes replaces each weight

    def __getstate__(self) -> dict[str, Any]:
        """Pickle cannot name a class from inside a function, so a copy cannot return to one."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if ORIGIN in state and "<locals>" in state[ORIGIN].kind.__qualname__:
            del state[ORIGIN]
        return state

    def _weights(self) -> dict[str, Weight]:
        """Leaves out any that FSDP has replaced with its shard, which is a plain parameter."""
        held = {name: self._parameters[name] for name in self._BIAS_OF}
        return {name: cast(Weight, w) for name, w in held.items() if isinstance(w, Weight)}

    def _set_weight(self, name: str, weight: Tensor) -> None:
        frozen = weight if isinstance(weight, Parameter) else Parameter(weight, False)
        self.register_parameter(name, frozen)

    def reset_parameters(self) -> None:
        raise NotImplementedError("a quantized layer cannot be initialised; load or copy_ a weight")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Module would use `swap_tensors` on a subclass, and that fails once a compiled function
        # or a backward graph refers to it.
        weights, held = self._weights(), {name: self._parameters[name] for name in self._BIAS_OF}
        with torch.no_grad():
            results = {name: fn(weight) for name, weight in weights.items()}
        self._parameters.update(dict.fromkeys(held))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(held)
        for name, moved in results.items():
            weight = weights[name]
            if moved is weight:
                continue
            anew = moved.is_meta != weight.is_meta or moved.is_inference() != weight.is_inference()
            if anew or weight._cell.is_window:  # a fused layer's weight takes no new data
                self._set_weight(name, moved)
            else:
                weight.data = moved
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, weight in self._weights().items():
            for part, tensor in to_state(weight).items():
                destination[f"{prefix}{name}_{part}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._weights():
            del destination[prefix + name]

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *reports: Any
    ) -> None:
        _strict, missing_keys, _unexpected_keys, error_msgs = reports
        arguments = prefix, metadata, *reports
        # Hooks may rename keys, so they run before the weights are looked for, and not again.
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(state_dict, *arguments)
        weights, assign = self._weights(), metadata.get("assign_to_params_buffers", False)
        unfold_weights(state_dict, [prefix + name for name in weights])
        states = {}
        for name in weights:
            try:
                states[name] = self._check_state(state_dict, prefix, name, assign)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load {prefix}{name}: {error}")
                return

        # Module loads the rest. To it the weights look like missing keys.
        keys = {f"{prefix}{name}_{part}" for name in weights for part in PARTS}
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        errors, self._load_state_dict_pre_hooks = len(error_msgs), {}
        try:
            super()._load_from_state_dict(rest, *arguments)
        finally:
            self._load_state_dict_pre_hooks = hooks
        for name, stored in states.items():
            weight = weights[name]
            if prefix + name in missing_keys:
                missing_keys.remove(prefix + name)
            if stored is None:
                missing_keys += [f"{prefix}{name}_{part}" for part in part_names(weight)]
            elif len(error_msgs) > errors:
                continue
            elif assign:
                self._set_weight(name, stored.to_weight(weight.dtype, stored.packed.codes.device))
            else:
                overwrite(weight, stored.source(weight.device))

    def _check_state(
        self, state: dict[str, Any], prefix: str, name: str, assign: bool
    ) -> Stored | None:
        """Returns None if the state lacks this weight."""
        key, weight, bias = prefix + name, self._weights()[name], self._BIAS_OF[name]
        former = vars(self)[ORIGIN].parameters if ORIGIN in vars(self) else ()  # as of experts
        if any(prefix + dense in state for dense in {name, *former} - {*self._BIAS_OF.values()}):
            raise ValueError("the state has a dense layer's key; load it before quantizing")
        if not any(f"{key}_{part}" in state for part in PARTS):
            return None
        stored = Stored.parse(state, f"{key}_")
        # Assignment replaces the weight, so only the layer's shape binds it.
        if not assign or stored.header.shape != weight.shape:
            check_same_kind(weight, stored.header)
        if getattr(self, bias) is None and prefix + bias in state:
            raise ValueError("the state has a bias, and the layer has none")
        if stored.packed.codes.is_meta and not (assign or weight.is_meta):
            raise ValueError("the state is on the meta device, so it has no data")
        if not assign:
            check_kernel_stays(weight._cell, partial(stored.source, weight.device))
        return stored


class Origin(NamedTuple):
    """Keeps what a dense module loses when it is converted, so that it can be made again.

    Pickles of models name this class, so it cannot be moved or renamed.
    """

    kind: type[torch.nn.Module]
    parameters: tuple[str, ...]
    modules: dict[str, torch.nn.Module | None]
    added: tuple[str, ...]  # the attributes that the conversion sets
    members: dict[str, Any]  # the values that some of those had


def unfold_weights(state: dict[str, Any], keys: Collection[str]) -> None:
    """Puts the stored form in place of each `Weight` under these keys, as from `load_weights`."""
    for key in keys:
        if isinstance(weight := state.get(key), Weight):
            del state[key]
            state |= {f"{key}_{name}": t.to(weight.device) for name, t in to_state(weight).items()}


def keep_origin(module: torch.nn.Module, added: Collection[str] = ()) -> None:
    members = {name: vars(module)[name] for name in added if name in vars(module)}
    tables = tuple(module._parameters), dict(module._modules)
    vars(module)[ORIGIN] = Origin(type(module), *tables, tuple(added), members)


def has_packed_weights(model: torch.nn.Module) -> bool:
    return any(isinstance(values, Weight) for values in model.parameters())


def check_gathered(model: torch.nn.Module, action: str) -> None:
    """Raises if FSDP manages any of the model's packed weights."""
    for module in model.modules():
        if isinstance(module, QuantizedModule) and module.under_fsdp:
            raise ValueError(
                f"FSDP has sharded the model's packed weights, so it cannot be {action}; save its "
                "adapter, and put that on a model that is loaded anew"
            )


def change_class(module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    """Changes a module's class, which unlike a new module keeps hooks and every reference."""
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate has wrapped the former class's method
        vars(module)["_old_forward"] = MethodType(kind.forward, module)


def is_observed(module: torch.nn.Module) -> bool:
    """Tells whether a hook or a wrapper expects the module's call, so that nothing may skip it."""
    return has_hooks(module) or bool(has_any_global_hook()) or "forward" in module.__dict__


def bias_for(weight: Weight, name: str, bias: Tensor | None) -> Parameter | None:
    """Checks that there is a value for each row, and makes them a parameter."""
    if bias is None:
        return None
    check_operand(name, bias, list(weight.shape[:-1]), weight.device)
    return bias if isinstance(bias, Parameter) else Parameter(bias, bias.requires_grad)


def copy_of(bias: Tensor | None) -> Parameter | None:
    return None if bias is None else Parameter(bias.detach().clone(), bias.requires_grad)
