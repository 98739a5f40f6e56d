"""Chooses a device's layout, and does every write to packed storage."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from packmul import runtime
from packmul.formats import Quantized, Scheme, group_scales, group_zeros
from packmul.layouts.base import Layout
from packmul.layouts.factors import has_wide_scales
from packmul.layouts.panels import PanelLayout, native_width, suits_panels
from packmul.layouts.records import RecordLayout
from packmul.layouts.rows import RowLayout


def choose_layout(scheme: Scheme, n: int, k: int, device: torch.device) -> Layout:
    if device.type == "meta":
        return RowLayout(scheme, n, k)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is '{device}'; it must be the CPU or a CUDA device")
    if runtime.gpu_for(device) is not None:
        return RecordLayout(scheme, n, k)
    if suits_panels(scheme) and (width := native_width()):
        return PanelLayout(scheme, n, k, width)
    return RowLayout(scheme, n, k)


def store(
    scheme: Scheme, n: int, k: int, device: torch.device, blocks: Iterable[Quantized]
) -> tuple[Tensor, Layout]:
    """Lays out `n` rows, which may come from any device in blocks of any height."""
    layout = choose_layout(scheme, n, k, device)
    data = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
    return data, layout if data.is_meta else fill(data, layout, blocks)


def fill(data: Tensor, layout: Layout, blocks: Iterable[Quantized]) -> Layout:
    """Overwrites `data`. Returns `layout`, with `wide_scales` set if these rows need it.

    The flag is never cleared, so that a graph captured while it was set stays valid.
    """
    start, wide = 0, False
    for rows in _aligned(block.to(data.device) for block in blocks):
        layout.write(data, start, rows)
        wide = wide or _is_wide(layout, rows)
        start += len(rows.codes)
    assert start == layout.n
    publish(data, layout)
    return replace(layout, wide_scales=True) if wide else layout


def publish(data: Tensor, layout: Layout) -> None:
    """Ends a write. A dependent launch reads weights before it waits for the previous kernel."""
    if isinstance(layout, RecordLayout) and (gpu := runtime.gpu_for(data.device)) is not None:
        gpu.fence()


def _is_wide(layout: Layout, rows: Quantized) -> bool:
    scheme = layout.scheme
    if isinstance(layout, RecordLayout):
        return has_wide_scales(scheme, rows)
    # The CPU decodes to float32 unless a weight could overflow it.
    scale = float(group_scales(scheme, rows, torch.float64).abs().max())
    largest = scale * max(scheme.format.largest, 1)
    if (zeros := group_zeros(scheme, rows, torch.float64)) is not None:
        zero = float(zeros.abs().max()) * (1 if scheme.zero_kind == "offset" else scale)
        largest = scale * scheme.format.max_code + zero
    return largest > torch.finfo(torch.float32).max


def _aligned(blocks: Iterable[Quantized]) -> Iterator[Quantized]:
    """The same rows, in blocks that start at multiples of `Layout.ROW_ALIGNMENT`."""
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
