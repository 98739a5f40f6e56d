"""Keeps a weight in a vLLM layer's own parameters.

They stay plain tensors under the checkpoint's names, because vLLM rebinds, copies and offloads
parameters in ways that a `Weight` would refuse.

By default, an update writes the checkpoint's tensors back into the storage of those parameters. So
that this takes no second copy, they share one allocation, which holds either of these:

    between updates    | the packed weight                      |
    during one         | codes              | scales | zeros |
"""

import functools
import hashlib
import weakref
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import Module

from packmul.integrations.vllm import SWITCH, internals
from packmul.layouts.tiles import TiledLayout
from packmul.weight import Weight
from packmul.weight.storage import allocate, fill, has_room, publish
from packmul.weight.tensor import LayoutCell

_ALIGNMENT = 16

_graph_constants = hashlib.sha256()
_layers: weakref.WeakSet[Module] = weakref.WeakSet()


def digest() -> str:
    """Stands for every layout so far, in the key of vLLM's compile cache.

    A graph holds layouts as constants, and vLLM loads it without guards. They depend on the GPU
    and on the values of the scales, so the model's name does not determine them.
    """
    return _graph_constants.hexdigest()


def declare(*constants: object) -> None:
    """Adds to the digest what a compiled graph will take for granted."""
    _graph_constants.update(repr(constants).encode())
    internals.key_compiled_graphs(SWITCH, digest)


class Home:
    """Where one weight lives in a layer. It holds no tensor itself.

    Args:
        codes: The name of the parameter that becomes the packed buffer.
        spent: Those whose contents move into that buffer. A layer need not have all of them.
    """

    def __init__(self, codes: str, spent: Iterable[str | None] = ()) -> None:
        self.codes, self._spent = codes, [name for name in spent if name is not None]
        self.cell: LayoutCell | None = None
        self.companions: dict[str, str] = {}  # from a weight's attributes to the layer's
        self._starts: list[int] = []  # of each parameter's room, and where the last one ends

    def store(self, layer: Module, weight: Weight) -> None:
        companions = {part: f"{self.codes}{part}" for part in weight._inner() if part != "_packed"}
        if self.cell is None:
            self.cell, self.companions = weight._cell, companions
            declare(weight._cell.text, companions)
            _layers.add(layer)
            _forbid_saving()
        else:
            weight = _arranged_as(self.cell, weight)
            self._check_update(weight, self.cell, companions)
        for part, name in companions.items():
            internals.replace_parameter(layer, name, getattr(weight, part))
        self._move_in(layer, weight._packed)
        publish(weight._packed, weight._layout)

    def weight(self, layer: Module, dtype: torch.dtype) -> Weight:
        """Returns a view of the parameters as they are now."""
        assert self.cell is not None
        names = {"_packed": self.codes, **self.companions}
        inner = {part: getattr(layer, name).data for part, name in names.items()}
        return Weight(inner, self.cell, dtype)

    def _move_in(self, layer: Module, packed: Tensor) -> None:
        found = (getattr(layer, name, None) for name in (self.codes, *self._spent))
        everything = [*{id(p): p for p in found if p is not None}.values()]  # some have two names
        codes, *spent = everything
        is_update = bool(self._starts)
        if not is_update:
            self._starts = [0, *accumulate(map(_room, everything))]
        size = max(_aligned(packed.numel()), self._starts[-1])
        # Captured graphs know the old address. vLLM may have rebound some of the parameters.
        old = [p.untyped_storage() for p in everything if is_update and _room(p) == size]
        whole = packed.new_empty(0).set_(old[0]) if old else packed.new_empty(size)
        internals.rebind(codes, whole[: packed.numel()].view(packed.shape).copy_(packed))
        for parameter, start in zip(spent, self._starts[1:], strict=False):
            dtype = internals.reloaded_dtype(parameter) or parameter.dtype
            internals.rebind(parameter, whole[start:start].view(dtype))

    def _check_update(self, weight: Weight, cell: LayoutCell, companions: dict[str, str]) -> None:
        old, new = cell.layout, weight._layout
        widened = replace(new, wide_scales=new.wide_scales or old.wide_scales)
        if widened != old or companions != self.companions:
            raise ValueError(
                f"the new weights ({weight._describe()}) need another kernel than the one that "
                "vLLM has compiled and captured; restart the engine with them"
            )


@functools.cache
def _forbid_saving() -> None:
    def check(model: Module) -> None:
        if any(layer in _layers for layer in model.modules()):
            raise NotImplementedError(
                "packmul has packed this model's weights, and no engine could load them in that "
                f"form; save from one that runs without {SWITCH} and packmul's quantization"
            )

    internals.before_saving(check)


def _arranged_as(cell: LayoutCell, weight: Weight) -> Weight:
    """Whether FP8 lies in blocks depends on its scales, and placeholders may have had any."""
    old, new = cell.layout, weight._layout
    if not isinstance(old, TiledLayout) or not isinstance(new, TiledLayout):
        return weight
    if new.scheme != old.scheme or new.arrangement == old.arrangement:
        return weight
    if not has_room(layout := replace(new, arrangement=old.arrangement), weight._source()):
        return weight
    packed = allocate(layout, weight._lead, weight.device)
    cell = LayoutCell(fill(packed, layout, weight._matrices()), weight._cell.k)
    return Weight(weight._inner() | {"_packed": packed}, cell, weight.dtype)


def _room(parameter: Tensor) -> int:
    """Returns the bytes that an update needs. With LoRA or offloading, vLLM allocates anew."""
    is_reused = internals.reloaded_dtype(parameter) is not None
    return _aligned(parameter.untyped_storage().nbytes()) if is_reused else 0


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
