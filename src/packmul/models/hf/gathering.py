"""Gives a checkpoint's experts the names and the layout that the model has for them.

transformers converts only the layout that a family's dense model is published in. Quantizers also
write a layer for each expert, with gate and up apart or together, and stacks either way round.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from packmul.checkpoints.contents import Packed, PackedExperts, Plain
from packmul.checkpoints.stacks import expert_of, is_k_by_n
from packmul.models.conversion.experts import DOWN, Arrangement
from packmul.models.hf.configs import empty_model
from packmul.models.hf.renaming import Conversions
from packmul.nn import MoE
from packmul.ops.interleave import interleave

Item = Plain | Packed | PackedExperts
Parts = list[tuple[Item, ...]]  # for each expert one tensor, or those of gate and up

_ONE_EXPERT = (
    re.compile(r"(?P<path>.*\bexperts)\.(?P<e>[0-9]{1,9})\.(?P<own>\w+)\.(?P<kind>weight|bias)"),
    re.compile(r"(?P<path>.*\bexperts)\.(?P<own>\w+)s\.(?P<e>[0-9]{1,9})\.(?P<kind>weight|bias)"),
)
_SOURCES = {
    "gate_up_proj": (("gate_up_proj",), ("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    DOWN: ((DOWN,), ("w2",)),
}


@dataclass(frozen=True, kw_only=True)
class GatheredDense(Plain):
    """Stands for a parameter of experts. Its `origin` only names it and gives its shape."""

    parts: Parts
    arrangement: Arrangement

    def read(self) -> Tensor:
        whole = torch.empty(self.origin.shape, dtype=self.origin.dtype, device="cpu")
        for index in range(len(whole)):
            whole[index] = self.expert(index)
        return whole

    def expert(self, index: int) -> Tensor:
        rows = [cast(Plain, part).read() for part in self.parts[index]]
        is_alternating = len(rows) == 2 and not self.arrangement.is_concatenated
        joined = interleave(*rows) if is_alternating else torch.cat(rows)
        return joined.t() if self.arrangement.is_transposed else joined


@dataclass(frozen=True)
class GatheredPacked(PackedExperts):
    """Stands for experts of which some or all are quantized, with rows in the model's order."""

    parts: Parts


class _Skeleton:
    """Tells where transformers' loader would put a stored name."""

    def __init__(self, model: Any) -> None:
        self.model, self.places = model, model.state_dict()
        self.conversions = Conversions(model)

    def place(self, name: str) -> str | None:
        target, _ = self.conversions.rename(name, self.places)
        return next((each for each in (target, name) if each in self.places), None)

    def arrangement(self, path: str) -> Arrangement | None:
        if (place := self.place(f"{path}.{DOWN}")) is None:
            return None
        return Arrangement.of(self.model.get_submodule(place.rpartition(".")[0]))


def gather_experts(items: dict[str, Item], kind: Any, config: Any) -> dict[str, Item]:
    """Whatever fits no layout keeps its name, under which the loader will refuse it."""

    @cache
    def skeleton() -> _Skeleton:
        return _Skeleton(empty_model(kind, config))

    items = dict(items)
    _rename_our_own(items, skeleton)
    _turn_stacks(items, skeleton)
    layers: dict[str, dict[tuple[str, str], dict[int, str]]] = defaultdict(dict)
    for name in items:
        if match := next(filter(None, (each.fullmatch(name) for each in _ONE_EXPERT)), None):
            found = layers[match["path"]].setdefault((match["own"], match["kind"]), {})
            found[int(match["e"])] = name
    for path, tensors in layers.items():
        if not all(skeleton().place(min(names.values())) for names in tensors.values()):
            _gather_layer(items, path, tensors, skeleton())
    return items


def _rename_our_own(items: dict[str, Item], skeleton: Callable[[], _Skeleton]) -> None:
    """`save_pretrained` writes the state dict of each `MoE`, whose names and order are its own."""
    packed = [name for name, item in items.items() if isinstance(item, Packed)]
    if not (paths := [name.removesuffix(".down") for name in packed if name.endswith(".down")]):
        return
    arrangements = {*map(Arrangement.of, skeleton().model.modules())} - {None}
    if len(arrangements) != 1:
        return
    arrangement = cast(Arrangement, arrangements.pop())
    for path in paths:
        for (ours, our_bias), own in zip(MoE._BIAS_OF.items(), arrangement.names, strict=True):
            if weight := items.pop(f"{path}.{ours}", None):
                items[f"{path}.{own}"] = weight
            if bias := items.pop(f"{path}.{our_bias}", None):
                items[f"{path}.{own}_bias"] = Plain(bias.origin, partial(arrangement.restore, own))


def _turn_stacks(items: dict[str, Item], skeleton: Callable[[], _Skeleton]) -> None:
    for first in [name for name in items if name.endswith("experts.gate_up_proj")]:
        path = first.rpartition(".")[0]
        pair = {name: items.get(name) for name in (first, f"{path}.{DOWN}")}
        entries = [i.origin for i in pair.values() if type(i) is Plain and i.adjust is None]
        if [len(entry.shape) for entry in entries] != [3, 3]:
            continue
        is_turned, arrangement = is_k_by_n(*entries), skeleton().arrangement(path)
        if (
            not arrangement
            or arrangement.is_transposed == is_turned
            or skeleton().conversions.operations(first)
        ):
            continue
        for name, entry in zip(pair, entries, strict=True):
            count, rows, columns = entry.shape
            if count == len(skeleton().places[cast(str, skeleton().place(f"{path}.{DOWN}"))]):
                parts: Parts = [(Plain(expert_of(entry, e, is_turned)),) for e in range(count)]
                origin = replace(entry, shape=(count, columns, rows))
                items[name] = GatheredDense(origin, parts=parts, arrangement=arrangement)


def _gather_layer(
    items: dict[str, Item],
    path: str,
    tensors: dict[tuple[str, str], dict[int, str]],
    skeleton: _Skeleton,
) -> None:
    if (arrangement := skeleton.arrangement(path)) is None:
        return
    for own in arrangement.names:
        for kind, name in (("weight", f"{path}.{own}"), ("bias", f"{path}.{own}_bias")):
            sources = next((s for s in _SOURCES[own] if (s[0], kind) in tensors), ())
            # Only a transposition that checks the shape leaves the model's own layout alone.
            is_kept = all(
                getattr(op, "check_dims", False) for op in skeleton.conversions.operations(name)
            )
            place = skeleton.place(name)
            if not sources or name in items or place is None or not is_kept:
                continue
            count = len(skeleton.places[place])
            columns = [tensors.get((source, kind), {}) for source in sources]
            for source, names in zip(sources, columns, strict=True):
                if absent := [e for e in range(count) if e not in names]:
                    file = items[min(columns[0].values())].origin.path
                    raise ValueError(f"{file} lacks {path}.{absent[0]}.{source}.{kind}")
            parts = [tuple(items.pop(names[e]) for names in columns) for e in range(count)]
            items[name] = _gathered(parts, arrangement)


def _gathered(parts: Parts, arrangement: Arrangement) -> Item:
    members = [item for each in parts for item in each]
    if packed := [item for item in members if isinstance(item, Packed)]:
        origin = packed[0].origin
        return GatheredPacked(replace(origin, shape=(len(parts), *origin.shape)), packed, parts)
    first = members[0].origin
    for item in members:
        item.origin.check_shape(first.shape or (1,), cause=first.name)
    shape = (len(parts[0]) * first.shape[0], *first.shape[1:])
    origin = replace(first, shape=(len(parts), *shape[:: -1 if arrangement.is_transposed else 1]))
    return GatheredDense(origin, parts=parts, arrangement=arrangement)
