"""Moves a model's packed weights into a few large allocations, once all have been packed.

While vLLM loads a model, torch's allocator splits no block of over 20 MiB. So it rounds such a
weight up to a multiple of 2 MiB, or gives it a cached block that is up to 20 MiB too large. Codes
alone tend to be such a multiple, and with their scales they are just over one: a layer of
Llama-3-8B in block FP8 would take 216 MiB for 209.8. Smaller weights keep alive the segments that
they shared with the temporaries of packing.
"""

import functools
import weakref
from collections.abc import Iterator

import torch
from torch import UntypedStorage
from torch.nn import Module

from packmul.integrations.vllm import internals
from packmul.integrations.vllm.parameters import Home
from packmul.integrations.vllm.policy import Engine
from packmul.weight.storage import publish

SLAB_BYTES = 512 << 20
"""Rounding costs a full slab under 0.4%. While one is filled, its weights are held twice."""

_ALIGNMENT = 512  # that of torch's own blocks

Place = tuple[Module, Home]

_loose: weakref.WeakKeyDictionary[Module, list[Home]] = weakref.WeakKeyDictionary()


def admit(layer: Module, engine: Engine, *homes: Home) -> None:
    """These move when the layer's model has loaded, and never again: graphs know addresses."""
    # An offloaded weight would leave its slab and free nothing. The pool of sleep mode frees
    # nothing until loading has ended, so it would hold the whole model twice.
    if not engine.manages_memory:
        _watch()
        _loose[layer] = [*homes]


@functools.cache
def _watch() -> None:
    internals.after_packing(_gather)


def _gather(model: Module) -> None:
    places = [(layer, home) for layer in model.modules() for home in _loose.pop(layer, ())]
    for group in _groups(places):
        torch.accelerator.empty_cache()  # or the slab might get a cached block that is too large
        sizes, start = [*map(_size, group)], 0
        slab = torch.empty(sum(sizes), dtype=torch.uint8, device=_storage(group[0]).device)
        for place, size in zip(group, sizes, strict=True):
            # Unlike a tensor's slice, a storage's is a storage. vLLM takes all of one for its own.
            _move(place, slab.untyped_storage()[start : start + _storage(place).nbytes()])
            start += size


def _groups(places: list[Place]) -> Iterator[list[Place]]:
    group: list[Place] = []
    for place in places:
        if group and sum(map(_size, [*group, place])) > SLAB_BYTES:
            yield group
            group = []
        group.append(place)
    if group:
        yield group


def _move(place: Place, target: UntypedStorage) -> None:
    (layer, home), address = place, _storage(place).data_ptr()
    assert home.cell is not None
    target.copy_(_storage(place))
    for parameter in layer.parameters(recurse=False):
        if (old := parameter.data).untyped_storage().data_ptr() == address:
            new = old.new_empty(0).set_(target, old.storage_offset(), old.shape, old.stride())
            internals.rebind(parameter, new)
    publish(getattr(layer, home.codes).data, home.cell.layout)


def _storage(place: Place) -> UntypedStorage:
    layer, home = place
    storage: UntypedStorage = getattr(layer, home.codes).untyped_storage()
    return storage


def _size(place: Place) -> int:
    size = _storage(place).nbytes()
    return size + -size % _ALIGNMENT
