"""Presents quantized experts that are stacked in one tensor as a layer each, for any reader."""

import math
import re
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from packmul.checkpoints.limits import MAX_EXPERTS
from packmul.checkpoints.tensors import Entry, Tensors
from packmul.formats import FLOAT_DTYPES

_PART = re.compile(r"(.*\bexperts)\.(gate_up_proj|down_proj)((?:[._]\w+)?)")
_CODES = ("weight", "weight_packed")


@dataclass(frozen=True)
class Turned(Entry):
    """A matrix whose transpose is what the file holds."""

    def read(self, rows: slice | None = None) -> Tensor:
        n, k = self.shape
        shape = (k, n, self.dtype.itemsize)
        stored = numpy.memmap(self.path, numpy.uint8, "r", self.offset, shape)
        columns = torch.from_numpy(numpy.array(stored[:, rows or slice(None)]))
        return columns.transpose(0, 1).contiguous().flatten(1).view(self.dtype)


def is_k_by_n(gate_up: Entry, down: Entry) -> bool:
    """Returns one matrix may be square, but not both. Several codes to a byte only widen the gap.

    The rows of both multiply to `2I * H` if they are channels, and to at most `H * I` if not.
    """
    return gate_up.shape[1] * down.shape[1] < gate_up.shape[2] * down.shape[2]


def expert_of(entry: Entry, index: int, is_turned: bool) -> Entry:
    """Returns one matrix of a 3-D tensor."""
    matrix = entry.expert(index)
    if not is_turned:
        return matrix
    return Turned(matrix.name, matrix.path, matrix.offset, matrix.shape[::-1], matrix.dtype)


def split_stacks(tensors: Tensors) -> None:
    """`experts.down_proj_scale` becomes `experts.0.down_proj.weight_scale`, and so on."""
    stacks: dict[tuple[str, str], dict[str, Entry]] = {}
    for name, entry in tensors.entries.items():
        if (match := _PART.fullmatch(name)) and (part := _part(match[3][1:])) != "weight_bias":
            stacks.setdefault((match[1], match[2]), {})[part] = entry
    codes = {
        key: parts[name]
        for key, parts in stacks.items()
        for name in _CODES
        if name in parts and len(parts[name].shape) == 3 and 0 not in parts[name].shape
    }
    for (path, own), whole in codes.items():
        pair = [codes.get((path, each)) for each in ("gate_up_proj", "down_proj")]
        parts, count = stacks[path, own], whole.shape[0]
        is_quantized = whole.dtype not in FLOAT_DTYPES and len(parts) > 1
        if not is_quantized or pair[0] is None or pair[1] is None or count > MAX_EXPERTS:
            continue
        is_turned = is_k_by_n(pair[0], pair[1])
        for part, entry in parts.items():
            del tensors.entries[entry.name]
            for index in range(count):
                if (name := f"{path}.{index}.{own}.{part}") in tensors:
                    raise ValueError(f"{entry} holds experts that are also stored one by one")
                tensors.entries[name] = replace(_share(entry, index, whole, is_turned), name=name)


def _part(suffix: str) -> str:
    """Returns the name that a linear layer has for the same tensor."""
    if suffix.startswith(("weight", "input_", "activation_")):
        return suffix
    return f"weight_{suffix}" if suffix else "weight"


def _share(entry: Entry, index: int, codes: Entry, is_turned: bool) -> Entry:
    if math.prod(entry.shape) == 1:
        return entry
    entry.check_shape([codes.shape[0], *entry.shape[1:3]], cause=codes.name)
    if len(entry.shape) == 3:
        # A scale for each channel lies the same in memory whichever way round its shape is.
        return expert_of(entry, index, is_turned and entry.shape[1:] != (codes.shape[2], 1))
    offset = entry.offset + index * math.prod(entry.shape[1:]) * entry.dtype.itemsize
    return replace(entry, offset=offset, shape=entry.shape[1:])
