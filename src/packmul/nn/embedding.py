"""An embedding whose table is a quantized weight, which a head may share."""

from functools import cache
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import Module

from packmul.nn.base import QuantizedModule, change_class
from packmul.ops import embedding as _lookup  # noqa: F401  (it gives weights their lookup)
from packmul.weight import Weight


class PackedEmbedding(QuantizedModule):
    """Comes before an embedding's own class, whose `forward` stays, with any scale or norm."""

    weight: Weight
    bias = None
    dense_class: type[Module]
    _BIAS_OF: ClassVar = {"weight": "bias"}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.weight._describe()}"

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return new_embedding, (self.dense_class,), self.__getstate__()


def convert_embedding(embedding: torch.nn.Embedding, weight: Tensor) -> None:
    if not isinstance(embedding, PackedEmbedding):
        change_class(embedding, _packed_class(cast(type, type(embedding))))
    cast(PackedEmbedding, embedding)._set_weight("weight", weight)


def new_embedding(kind: type[Module]) -> Module:
    """Pickles of models name this function, so it cannot be moved or renamed."""
    return Module.__new__(_packed_class(cast(type, kind)))


@cache
def _packed_class(kind: type) -> type[Module]:
    return type(kind.__name__, (PackedEmbedding, kind), {"dense_class": kind})
