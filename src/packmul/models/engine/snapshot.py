"""Tells whether a model is still the one that a CUDA graph was captured of."""

import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packmul.models.engine.eligibility import code_of, hooks_of
from packmul.models.families import family_of
from packmul.models.generating import DECODER
from packmul.weight import Weight
from packmul.weight.checks import PLAIN_TYPES

_LORA = "peft.tuners."
_OF_NO_ACCOUNT = (DECODER, "generation_config")


class Snapshot:
    """Is equal to another while the model has the same parts, code, attributes and addresses.

    It keeps no module or tensor alive. It ignores values, which a graph reads where they lie,
    except RoPE's frequencies, of which the fused step makes a table, and float16 gains, for whose
    size it chooses a scale.
    """

    def __init__(self, model: Any) -> None:
        self._objects: list[object] = [
            *_with_contents(vars(model.config).values()),
            *code_of(model),
        ]
        self._tensors: list[object] = []
        gains: list[Tensor] = []
        for module in model.modules():
            members: Iterable[Any] = vars(module).values()
            if module is model:
                members = (v for name, v in vars(model).items() if name not in _OF_NO_ACCOUNT)
            elif type(module).__module__.startswith(_LORA):
                members = _with_contents(members)
            self._objects += weakref.ref(module), type(module), *hooks_of(module)
            self._objects += (each for each in members if not isinstance(each, dict))
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                self._tensors.append(name if tensor is None else _describe(tensor))
            if family_of(type(module), "RotaryEmbedding").decodes:
                self._tensors += [x.tolist() for x in module.buffers() if not x.is_meta]
            elif family_of(type(module), "RMSNorm").layer:
                gains += (x for x in module.parameters() if x.dtype == torch.float16)
        self._tensors.append(_bytes_of(gains, model.device) if gains else None)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and len(self._objects) == len(other._objects)
            and all(map(operator.is_, self._objects, other._objects))
            and self._tensors == other._tensors
        )


def _with_contents(members: Iterable[Any]) -> Iterator[object]:
    """Lists and dictionaries change in place, as do a config's layers and an adapter's scales."""
    for member in members:
        if isinstance(member, dict | list):
            values = member.values() if isinstance(member, dict) else member
            yield from (each for each in values if not isinstance(each, Module | Tensor))
        else:
            yield member


def _bytes_of(tensors: list[Tensor], device: torch.device) -> bytes:
    """Reads them with one copy. A model that has some elsewhere gets no graph."""
    own = [x.flatten() for x in tensors if type(x) in PLAIN_TYPES and x.device == device]
    return torch.cat(own).numpy(force=True).tobytes() if own and device.type != "meta" else b""


def _describe(tensor: Tensor) -> tuple[object, ...]:
    if type(tensor) is Weight:
        return id(tensor), tensor._cell.text, *map(Tensor.data_ptr, tensor._inner().values())
    if type(tensor) not in PLAIN_TYPES:
        return (id(tensor),)
    return id(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape
