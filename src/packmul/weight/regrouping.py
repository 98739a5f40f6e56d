"""Expresses the same values in another scheme, so that weights can be cut and joined anywhere."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from packmul.formats import FORMATS, Quantized, Scheme, group_scales, group_zeros
from packmul.formats.scheme import OUTER_MULTIPLE
from packmul.weight.create import assemble
from packmul.weight.streams import Resident
from packmul.weight.tensor import Weight

_USUAL_GROUP = 128


class CutError(ValueError):
    """No scheme has a boundary at that column, and holds the same values."""


def common_scheme(schemes: Sequence[Scheme], cuts: Sequence[int], situation: str) -> Scheme:
    """Finds a scheme that holds the values of all `schemes`, with a group boundary at each cut."""
    sizes = [scheme.group_size for scheme in schemes if scheme.group_size is not None]
    size = math.gcd(*(sizes or [_USUAL_GROUP]), *cuts) if sizes or cuts else None
    first, multiple = schemes[0], schemes[0].group_multiple
    if size is not None and size % multiple:
        raise CutError(
            f"{situation}, which cuts a group; it can only be cut at a multiple of {multiple}"
        )
    outers = [scheme.outer for scheme in schemes]
    outer_sizes = [outer.group_size for outer in outers if outer and outer.group_size]
    if first.outer is None or not outer_sizes:
        return replace(first, group_size=size)
    outer_size = math.gcd(*outer_sizes, *cuts)
    alike = all(outer and outer.dtype == first.outer.dtype for outer in outers)
    if alike and outer_size % OUTER_MULTIPLE == 0:
        return replace(first, group_size=size, outer=first.outer._replace(group_size=outer_size))
    if flattened(first) == first:
        raise CutError(
            f"{situation}, which cuts a group of float32 outer scales; "
            f"it can only be cut at a multiple of {OUTER_MULTIPLE}"
        )
    return replace(flattened(first), group_size=size)


def flattened(scheme: Scheme) -> Scheme:
    """Replaces int8 scales with one level of float32, if that holds the products exactly."""
    if scheme.scale_dtype == torch.int8 and scheme.outer and scheme.outer.dtype.itemsize == 2:
        return replace(scheme, scale_dtype=torch.float32, outer=None)
    return scheme


def regroup(block: Quantized, old: Scheme, new: Scheme, columns: range) -> Quantized:
    """Puts these columns into the groups of `new`, each of which lies inside one of `old`."""
    k = block.codes.shape[1]
    if old.outer is not None and new.outer is None:
        scales, zeros = group_scales(old, block, torch.float32), block.zeros
        if old.has_outer_offsets:
            zeros = group_zeros(old, block, torch.float32)
        block = Quantized(block.codes, scales, zeros)

    def pick(part: Tensor | None, old_size: int | None, new_size: int | None) -> Tensor | None:
        if part is None:
            return None
        step = new_size or len(columns)
        starts = torch.arange(columns.start, columns.stop, step, device=part.device)
        return part.index_select(1, starts // (old_size or k))

    inner = old.group_size, new.group_size
    outer = [None if scheme.outer is None else scheme.outer.group_size for scheme in (old, new)]
    return Quantized._make(
        [
            block.codes[:, columns.start : columns.stop],
            *(pick(part, *inner) for part in (block.scales, block.zeros)),
            *(pick(part, *outer) for part in (block.outer_scales, block.outer_offsets)),
        ]
    )


def widened(weights: Sequence[Weight]) -> list[Weight]:
    """Takes the smallest groups and the most bits. Weights that have no such scheme come back."""
    schemes = [*dict.fromkeys(w._layout.scheme for w in weights)]
    if len(schemes) == 1 or any(w._order is not None for w in weights):
        return list(weights)
    if all(map(_has_plain_integers, schemes)):
        dtypes = {scheme.scale_dtype for scheme in schemes}
        format = max((scheme.format for scheme in schemes), key=lambda each: each.bits)
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        has_zeros = any(scheme.has_zeros for scheme in schemes)
        schemes = [
            replace(scheme, format=format, scale_dtype=dtype, has_zeros=has_zeros)
            for scheme in schemes
        ]
    new = common_scheme(schemes, [], "")
    if any(replace(scheme, group_size=new.group_size) != new for scheme in schemes):
        return list(weights)
    return [w if w._layout.scheme == new else in_scheme(w, new) for w in weights]


def _has_plain_integers(scheme: Scheme) -> bool:
    is_integer = scheme.format == FORMATS.get(f"int{scheme.format.bits}")
    return is_integer and (scheme.zero_kind, scheme.outer) == ("integer", None)


def in_scheme(w: Weight, new: Scheme) -> Weight:
    matrices = [_blocks(matrix, new) for matrix in w._matrices()]
    return assemble(w._source()._replace(scheme=new, matrices=matrices), w.dtype, w.device)


def _blocks(matrix: Resident, new: Scheme) -> Iterator[Quantized]:
    old = matrix.layout.scheme
    middle = 1 << old.format.bits - 1
    for stored in matrix:
        block = regroup(stored, old, new, range(matrix.layout.k))
        if not new.has_zeros:
            block = block._replace(codes=block.codes + ((1 << new.format.bits - 1) - middle))
        elif block.zeros is None:
            block = block._replace(zeros=torch.full_like(block.scales, middle, dtype=torch.uint8))
        yield block._replace(scales=block.scales.to(new.scale_dtype))
