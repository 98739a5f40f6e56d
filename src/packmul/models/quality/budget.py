"""Chooses an integer format for each layer, so that a given size loses the least."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor
from torch.nn import Module

from packmul.checkpoints.merging import merged_layers
from packmul.models.conversion.spared import language_heads
from packmul.models.quality.sensitivity import counterpart
from packmul.weight import Weight


@dataclass(frozen=True)
class Unit:
    """Describes weights that get one format, as engines merge them into one matmul."""

    weights: tuple[str, ...]  # the names of the dense parameters
    count: int  # of numbers
    scale_bits: int  # of all their scales and zero points
    is_head: bool

    def bits(self, width: int) -> int:
        return self.count * width + self.scale_bits

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.weights))


def find_units(probe: Module, dense: Module, has_short_groups: bool) -> list[Unit]:
    """Sorts the weights that are quantized in `probe`, a copy of `dense` in one format.

    `has_short_groups` says that the saved file will hold a row's short last group as it is.
    compressed-tensors cannot, and repeats the scales for smaller groups that divide the row.
    """
    by_module: dict[str, list[str]] = defaultdict(list)
    uses: dict[Tensor, list[str]] = defaultdict(list)  # a tied weight has several
    for name, parameter in dense.named_parameters(remove_duplicate=False):
        if isinstance(counterpart(probe, name), Weight):
            if parameter not in uses:
                by_module[name.rpartition(".")[0]].append(name)
            uses[parameter].append(name)
    heads, units = {head.weight for head in language_heads(dense)}, []
    for modules in merged_layers(by_module, across_experts=True):
        held = {dense.get_parameter(name): name for m in modules for name in by_module[m]}
        weights = [cast(Weight, counterpart(probe, name)) for name in held.values()]
        names = tuple(name for parameter in held for name in uses[parameter])
        count = sum(w.numel() for w in weights)
        scale_bits = sum(_scale_bits(w, has_short_groups) for w in weights)
        units.append(Unit(names, count, scale_bits, is_head=not heads.isdisjoint(held)))
    return units


def _scale_bits(w: Weight, has_short_groups: bool) -> int:
    scheme, k = w._layout.scheme, w.shape[-1]
    group_bits = 8 * (scheme.scale_dtype.itemsize + scheme.has_zeros * scheme.zero_dtype.itemsize)
    groups = scheme.groups(k) if has_short_groups else k // math.gcd(w.group_size or k, k)
    return w.numel() // k * groups * group_bits


def mean_bits(widths: Mapping[Unit, int]) -> float:
    return sum(unit.bits(width) for unit, width in widths.items()) / sum(u.count for u in widths)


def allocate(
    units: Sequence[Unit], costs: Mapping[str, float], widths: range, bits: float
) -> dict[Unit, int]:
    """Gives each unit one of `widths`, for a mean of at most `bits`, which the least must allow.

    `costs` are those of any one width. A further bit halves the rounding errors, and so leaves a
    quarter of the cost. Each goes where it saves the most for its size. A unit without a cost is
    one that text does not reach, such as an image encoder's, and gets the mean.
    """
    chosen = dict.fromkeys(units, widths[0])
    spare = bits * sum(unit.count for unit in units) - sum(unit.bits(widths[0]) for unit in units)
    queue = []
    for index, unit in enumerate(units):
        if cost := sum(costs[name] for name in unit.weights):
            queue.append((-cost / unit.count, index))
            continue
        while chosen[unit] < widths[-1] and unit.bits(chosen[unit] + 1) <= bits * unit.count:
            if unit.count > spare:
                break
            chosen[unit] += 1
            spare -= unit.count
    heapq.heapify(queue)
    while queue:
        gain, index = heapq.heappop(queue)
        if chosen[unit := units[index]] < widths[-1] and unit.count <= spare:
            chosen[unit] += 1
            spare -= unit.count
            heapq.heappush(queue, (gain / 4, index))
    return chosen
