"""Chooses a device's layout, and does every write to packed storage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeGuard

import torch
from torch import Tensor

from packmul import runtime
from packmul.formats import Quantized, Scheme
from packmul.layouts.base import Layout
from packmul.layouts.blocks import has_blocks, may_have_blocks, move, rows_fit
from packmul.layouts.panels import PanelLayout, native_width, suits_panels
from packmul.layouts.rows import RowLayout
from packmul.layouts.tiles import TiledLayout
from packmul.weight.streams import Lead, Resident, Source, each_matrix, naming_expert

EXPERT_ALIGNMENT = 128
"""Each expert's buffer starts at a multiple of this many bytes."""

before_gpu_layout: list[Callable[[runtime.Gpu, Scheme], None]] = []
"""A layout depends on the features that its GPU may use, which the self-check decides here."""


def choose_layout(scheme: Scheme, n: int, k: int, device: torch.device) -> Layout:
    if device.type == "meta":
        return RowLayout(scheme, n, k)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is '{device}'; it must be the CPU or a CUDA device")
    if (gpu := runtime.gpu_for(device)) is not None:
        for hook in before_gpu_layout:
            hook(gpu, scheme)
        return TiledLayout.on(gpu.hardware, scheme, n, k)
    if suits_panels(scheme) and (width := native_width()):
        return PanelLayout(scheme, n, k, width)
    return RowLayout(scheme, n, k)


def allocate(layout: Layout, lead: Lead, device: torch.device) -> Tensor:
    """Returns uint8 `[*lead, pitch]`, in which only the padding between experts is set."""
    padding = -layout.nbytes % EXPERT_ALIGNMENT if lead else 0
    packed = torch.empty(*lead, layout.nbytes + padding, dtype=torch.uint8, device=device)
    if padding:
        packed[..., layout.nbytes :] = 0
    return packed


def fill(packed: Tensor, layout: Layout, matrices: Sequence[Iterable[Quantized]]) -> Layout:
    """Overwrites `packed` with rows that may come from any device, in blocks of any height.

    Returns `layout`, with `wide_scales` set if any matrix needs it. The flag is never cleared, so
    that a graph captured while it was set stays valid.
    """
    if packed.is_meta:
        return layout
    lead, wide = packed.shape[:-1], False
    buffers = each_matrix(packed[..., : layout.nbytes], lead)
    for index, (data, blocks) in enumerate(zip(buffers, matrices, strict=True)):
        with naming_expert(index, lead):
            wide |= _fill_matrix(data, layout, blocks)
    publish(packed, layout)
    return replace(layout, wide_scales=True) if wide else layout


def compacted(packed: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    """Moves a new weight into a smaller buffer, if its scales turn out to come in blocks."""
    lead = packed.shape[:-1]
    if not isinstance(layout, TiledLayout) or not may_have_blocks(layout.scheme):
        return packed, layout
    matrices = each_matrix(packed, lead)
    if not has_blocks(layout, matrices):
        return packed, layout
    new = replace(layout, arrangement="blocks")
    smaller = allocate(new, lead, packed.device)
    for source, target in zip(matrices, each_matrix(smaller, lead), strict=True):
        move(layout, source, new, target)
    publish(smaller, new)
    return smaller, new


def has_room(layout: Layout, source: Source) -> bool:
    """Tells whether `fill` would keep all of these scales. It may use up the source."""
    if not isinstance(layout, TiledLayout) or layout.arrangement != "blocks":
        return True
    return all(
        _lies_in(matrix, layout) or rows_fit(source.scheme, _aligned(matrix))
        for matrix in source.matrices
    )


def _lies_in(matrix: Iterable[Quantized], layout: Layout) -> TypeGuard[Resident]:
    return isinstance(matrix, Resident) and matrix.layout == layout


def _fill_matrix(data: Tensor, layout: Layout, blocks: Iterable[Quantized]) -> bool:
    if _lies_in(blocks, layout):
        data.copy_(blocks.data)
        return layout.wide_scales
    start, wide = 0, False
    for rows in _aligned(block.to(data.device) for block in blocks):
        wide |= layout.write(data, start, rows)
        start += len(rows.codes)
    assert start == layout.n
    return wide


def publish(data: Tensor, layout: Layout) -> None:
    """Ends a write. With PDL, a kernel reads weights before it waits for the previous one."""
    if isinstance(layout, TiledLayout) and (gpu := runtime.gpu_for(data.device)) is not None:
        gpu.fence()


def _aligned(blocks: Iterable[Quantized]) -> Iterator[Quantized]:
    """Yields the same rows, in blocks that start at multiples of `Layout.ROW_ALIGNMENT`."""
    rest = None
    for block in blocks:
        rows = block if rest is None else Quantized.cat([rest, block])
        spare = len(rows.codes) % Layout.ROW_ALIGNMENT
        whole = len(rows.codes) - spare
        if whole:
            yield rows.take(slice(whole))
        rest = rows.take(slice(whole, None)) if spare else None
    if rest is not None:
        yield rest
