"""The most common call of `linear`, once one like it has been checked and launched.

It runs for every layer of every token, and must cost the host less than a dense layer does.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from packmul import runtime
from packmul.kernels.epilogue import ARGUMENTS
from packmul.kernels.gemm.base import Launch
from packmul.layouts.tiles import TiledLayout
from packmul.ops import calls, gpu
from packmul.ops.inputs import Inputs
from packmul.ops.strides import COPY_BYTES
from packmul.weight import Weight
from packmul.weight.checks import PLAIN_TYPES

_ADDRESSES = struct.Struct("4Q")  # with which `PRODUCT` begins


class _Shortcut(NamedTuple):
    y_shape: tuple[int, ...]
    launch: Launch
    row_scales_offset: int
    x_pitch: int
    sizes: bytes  # from the addresses up to the epilogue's arguments


def suits(x: Tensor, w: Weight, bias: Tensor | None) -> bool:
    """Whether these need nothing but the matmul's own kernel, and torch has no need to see it."""
    if type(w) is not Weight or type(w._packed) is not Tensor or w._columns is not None:
        return False
    for tensor in (x,) if bias is None else (x, bias):
        if (
            type(tensor) not in PLAIN_TYPES
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            return False
        if not tensor.is_contiguous() or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
    return w._cell.layout.scheme.activations is None and not _is_any_autocast_enabled()


def linear(x: Tensor, w: Weight, bias: Tensor | None, batch_invariant: bool) -> Tensor | None:
    """Returns None unless it knows the way."""
    shortcut = calls.find(_key(x, w, bias, batch_invariant))
    if shortcut is None or (x_address := x.data_ptr()) % COPY_BYTES:
        return None
    y_shape, launch, row_scales_offset, x_pitch, sizes = shortcut
    y, records = x.new_empty(y_shape), w._packed.data_ptr()
    bias_address = 0 if bias is None else bias.data_ptr()
    addresses = _ADDRESSES.pack(records, records + row_scales_offset, x_address, bias_address)
    launch(addresses + sizes + ARGUMENTS.pack(y.data_ptr(), y_shape[-1]), x_address, x_pitch)
    return y


def learn(x: Tensor, w: Weight, bias: Tensor | None, batch_invariant: bool) -> None:
    """Follows a checked call with these arguments and no others."""
    layout = w._cell.layout
    is_aligned = (x.data_ptr() | layout.k * x.itemsize) % COPY_BYTES == 0
    if type(layout) is not TiledLayout or not is_aligned or not x.numel():
        return
    inputs, n = Inputs(x, w._packed, layout, bias), layout.n
    call = gpu.call_for(inputs, x.dtype, 0, n, batch_invariant, None)  # a new y is aligned
    if isinstance(call, calls.Call):
        constants = call.row_scales_offset, inputs.x_pitch, inputs.problem(call)[_ADDRESSES.size :]
        shortcut = _Shortcut((*x.shape[:-1], n), call.launch, *constants)
        calls.keep(_key(x, w, bias, batch_invariant), shortcut)


def _key(x: Tensor, w: Weight, bias: Tensor | None, batch_invariant: bool) -> tuple[object, ...]:
    """All that the checks and the plan look at."""
    data, device = w._packed, x.device
    weight = w._cell.text, data.dim(), data.device
    added = None if bias is None else (bias.shape, bias.dtype, bias.device)
    return runtime.gpu_for(device), device, x.shape, x.dtype, weight, added, batch_invariant
