"""Tells whether a CUDA graph can stand in for a model's Python, and whether it still does."""

import operator
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, cast

from torch import Tensor
from torch.nn import Module

from packmul.models.engine.stepping import can_step
from packmul.models.generating import DECODER
from packmul.nn.base import QuantizedModule
from packmul.weight import Weight
from packmul.weight.checks import PLAIN_TYPES

_LORA = "peft.tuners."
# Their modules compute the same whenever their attributes are the same.
_KNOWN_CODE = ("torch.nn.", "transformers.", "packmul.", f"{_LORA}lora.")
# transformers leaves its own hooks in place once anyone has asked for hidden states.
_KNOWN_HOOKS = ("packmul.", "transformers.utils.output_capturing")
_KNOWN_ATTENTION = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{i}" for i in (2, 3, 4)))
# An object's own function of such a name takes the place of its class's.
_METHODS = {"forward", "_compiled_call_impl", "_prefill", "prepare_inputs_for_generation"}
_METHODS |= {"_update_model_kwargs_for_generation"}
_OF_NO_ACCOUNT = (DECODER, "generation_config")


def is_plain(model: Any) -> bool:
    """Tells whether a `Stepper` runs the model, and no code in it would mind being skipped."""
    if not can_step(model) or model.config._attn_implementation not in _KNOWN_ATTENTION:
        return False
    tensors = [*model.parameters(), *model.buffers()]
    return (
        all(map(_is_plain_module, model.modules()))
        and all(type(t) in (*PLAIN_TYPES, Weight) for t in tensors)
        and {t.device for t in tensors} == {model.device}
        and not model.config.output_attentions
    )


def _is_plain_module(module: Module) -> bool:
    hooks = (getattr(hook, "func", hook) for hook in _hooks(module))
    return (
        (not module.training or isinstance(module, QuantizedModule))  # these are alike in any mode
        and _is_known(cast(type, type(module)))
        and all(vars(module).get(name) is None for name in _METHODS)
        and all(str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS) for hook in hooks)
    )


@cache
def _is_known(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if issubclass(base, Module))
    return all(base.__module__.startswith(_KNOWN_CODE) for base in bases)


def _hooks(module: Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


class Snapshot:
    """Is equal to another while the model has the same parts, attributes and addresses.

    It keeps no module or tensor alive, and ignores values, which a graph reads where they lie.
    """

    def __init__(self, model: Any) -> None:
        self._objects: list[object] = [*vars(model.config).values()]
        self._tensors: list[object] = []
        for module in model.modules():
            members: Iterable[Any] = vars(module).values()
            if module is model:
                members = (v for name, v in vars(model).items() if name not in _OF_NO_ACCOUNT)
            elif type(module).__module__.startswith(_LORA):
                members = _with_contents(members)
            self._objects += weakref.ref(module), type(module), *_hooks(module)
            self._objects += (each for each in members if not isinstance(each, dict))
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                self._tensors.append(name if tensor is None else _describe(tensor))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and len(self._objects) == len(other._objects)
            and all(map(operator.is_, self._objects, other._objects))
            and self._tensors == other._tensors
        )


def _with_contents(members: Iterable[Any]) -> Iterator[object]:
    """An adapter's scales, and the names of those that are active or merged, change in place."""
    for member in members:
        if isinstance(member, dict | list):
            values = member.values() if isinstance(member, dict) else member
            yield from (each for each in values if not isinstance(each, Module | Tensor))
        else:
            yield member


def _describe(tensor: Tensor) -> tuple[object, ...]:
    if type(tensor) is Weight:
        return id(tensor), tensor._cell.text, *map(Tensor.data_ptr, tensor._inner().values())
    if type(tensor) not in PLAIN_TYPES:
        return (id(tensor),)
    return id(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape
