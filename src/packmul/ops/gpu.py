"""A matmul on a GPU: weight and token count -> plan (cached) -> kernel (cached) -> launch."""

import torch
from torch import Tensor

from packmul.kernels import Epilogue
from packmul.kernels.epilogue import ARGUMENTS, VECTOR_CHANNELS
from packmul.ops import calls
from packmul.ops.inputs import Inputs
from packmul.ops.scratch import ScratchCall
from packmul.ops.strides import may_overlap, row_stride


def linear(inputs: Inputs, out: Tensor, batch_invariant: bool, config: str | None) -> Tensor:
    """Into any tensor of the right shape."""
    y_stride = row_stride(out, inputs.layout.n)
    read = inputs.x, inputs.bias, inputs.x_scales
    if y_stride and not any(each is not None and may_overlap(out, each) for each in read):
        return multiply(inputs, out, y_stride, batch_invariant, config)
    y = torch.empty(out.shape, dtype=out.dtype, device=out.device)
    return out.copy_(multiply(inputs, y, inputs.layout.n, batch_invariant, config))


def multiply(
    inputs: Inputs, y: Tensor, y_stride: int, batch_invariant: bool, config: str | None
) -> Tensor:
    """Into dense rows that overlap no input."""
    n, address = inputs.layout.n, y.data_ptr()
    call = call_for(inputs, y.dtype, address, y_stride, batch_invariant, config)
    if isinstance(call, calls.Call):
        inputs.launch(call, ARGUMENTS.pack(address, y_stride))
    else:
        m, x = inputs.m, inputs.x
        x = x.as_strided((m, inputs.layout.k), (inputs.x_pitch // x.itemsize, 1))
        call(x, inputs.data, inputs.bias, y.as_strided((m, n), (y_stride, 1)))
    return y


def call_for(
    inputs: Inputs,
    y_dtype: torch.dtype,
    y_address: int,
    y_stride: int,
    batch_invariant: bool,
    config: str | None,
) -> calls.Call | ScratchCall:
    """Plans and compiles it the first time. Of y's address only the alignment matters."""
    aligned = (inputs.layout.n | y_stride | y_address // y_dtype.itemsize) % VECTOR_CHANNELS == 0
    key = inputs.key((y_dtype, aligned), batch_invariant, config)
    if (call := calls.find(key)) is None:
        call = calls.keep(key, inputs.prepare(Epilogue(y_dtype, aligned), batch_invariant, config))
    return call
