"""The inputs of a matmul on a GPU, as its kernel takes them, whatever the epilogue."""

from collections.abc import Hashable
from typing import Literal

import torch
from torch import Tensor

from packmul import planner, runtime
from packmul.hardware import Hardware
from packmul.kernels import Epilogue, Types
from packmul.kernels.gemm.base import PRODUCT
from packmul.kernels.moe.routing import NO_ROUTING, Grouping
from packmul.layouts.base import Layout
from packmul.layouts.tiles import TiledLayout
from packmul.ops import block_scaled, calls
from packmul.ops.quantizing import quantize_rows
from packmul.ops.routing import Routing
from packmul.ops.scratch import ScratchCall
from packmul.ops.strides import COPY_BYTES, aligned_rows, padded

_NO_SCALES = 0, 0, 0


def request_for(
    hardware: Hardware,
    layout: Layout,
    m: int,
    x: torch.dtype,
    bias: torch.dtype | None,
    epilogue: Epilogue,
    batch_invariant: bool = False,
    grouping: Grouping | None = None,
    x_groups: int | None = None,
) -> planner.Request:
    """What to ask the planner. `x_groups` counts a token's scales, if x comes with its own."""
    x_scales: Literal["token", "block"] | None = None
    if (activations := layout.scheme.activations) is not None:
        x = activations.dtype
        x_scales = "block" if (x_groups or activations.groups(layout.k)) > 1 else "token"
    bias = bias or (torch.bfloat16 if x_scales else x)
    grouped = grouping is not None, grouping is not None and grouping.gathers
    types = Types(layout.scheme, x, bias, epilogue, layout.wide_scales, x_scales, *grouped)
    k = padded(layout.k, x.itemsize)
    if layout.scheme.is_block_scaled:
        types, k = _block_scaled(types, layout)
    return planner.Request(hardware, types, m, layout.n, k, batch_invariant, grouping)


def _block_scaled(types: Types, layout: Layout) -> tuple[Types, int]:
    """The types that the kernel sees, and its padded K."""
    activations = layout.scheme.activations
    assert activations is not None
    assert isinstance(layout, TiledLayout)
    types = types._replace(scheme=layout.weight_tile.scheme, x_outer=activations.has_outer)
    if layout.widens_x:
        return types._replace(x=torch.bfloat16, x_scales=None), padded(layout.k, 2)
    return types._replace(x_scales="block_scaled"), block_scaled.padded_k(activations, layout.k)


class Inputs:
    """Takes checked arguments, and an x with at least one row.

    Ordinary tensors get here and on without a view or a copy.
    """

    __slots__ = "bias", "data", "gpu", "layout", "m", "routing", "x", "x_pitch", "x_scales"

    def __init__(
        self,
        x: Tensor,
        data: Tensor,
        layout: TiledLayout,
        bias: Tensor | None,
        x_scales: Tensor | None = None,
        routing: Routing | None = None,
    ) -> None:
        """`x_scales` is as operators.py describes it."""
        gpu, k, itemsize = runtime.gpu_for(data.device), layout.k, x.itemsize
        assert gpu is not None
        if (activations := layout.scheme.activations) is not None and activations.block:
            x, x_scales = block_scaled.kernel_rows(gpu, x, layout, x_scales)
            rows, pitch = len(x), x.stride(0) * x.itemsize
        else:
            rows, pitch = x.numel() // k, k * itemsize
            if not x.is_contiguous() or (x.data_ptr() | pitch) % COPY_BYTES:
                x = aligned_rows(x, rows, k)
                pitch = x.stride(0) * itemsize
            if activations is not None and itemsize > 1:
                x, x_scales = quantize_rows(gpu, x, rows, k, pitch, activations, x_scales)
                pitch = x.stride(0)

        self.gpu, self.data, self.layout, self.routing = gpu, data, layout, routing
        self.x, self.x_pitch, self.x_scales = x, pitch, x_scales
        self.bias = None if bias is None else bias.contiguous()
        self.m = rows if routing is None else routing.rows

    def key(
        self, epilogue: Hashable, batch_invariant: bool, config: str | None
    ) -> tuple[object, ...]:
        """Of the call, for `calls.find`. `epilogue` is anything that stands for it."""
        bias, x_scales, routing = self.bias, self.x_scales, self.routing
        return (
            self.gpu,
            self.layout.key,
            self.m,
            self.x.dtype,
            bias is not None and bias.dtype,
            x_scales is not None and x_scales.shape[1],
            routing and routing.grouping,
            epilogue,
            batch_invariant,
            config,
        )

    def prepare(
        self, epilogue: Epilogue, batch_invariant: bool, config: str | None
    ) -> calls.Call | ScratchCall:
        bias, x_scales, routing = self.bias, self.x_scales, self.routing
        request = request_for(
            self.gpu.hardware,
            self.layout,
            self.m,
            self.x.dtype,
            None if bias is None else bias.dtype,
            epilogue,
            batch_invariant,
            None if routing is None else routing.grouping,
            None if x_scales is None else x_scales.shape[1],
        )
        return calls.matmul(self.gpu, self.layout, request, config)

    def launch(self, call: calls.Call, arguments: bytes) -> None:
        """Takes the epilogue's packed `Arguments`."""
        call.launch(self.problem(call) + arguments, self.x.data_ptr(), self.x_pitch)

    def problem(self, call: calls.Call) -> bytes:
        """`Problem`, up to the epilogue's arguments. A routing may launch its kernels for it."""
        bias, x_scales, routing = self.bias, self.x_scales, self.routing
        routes = NO_ROUTING if routing is None else routing.pack(self.gpu, call, self.data)
        records = self.data.data_ptr()
        product = PRODUCT.pack(
            records,
            records + call.row_scales_offset,
            self.x.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            self.x_pitch,
            self.m,
            self.layout.n,
            call.padded_k,
            *(_NO_SCALES if x_scales is None else (x_scales.data_ptr(), *x_scales.stride())),
        )
        return product + routes
