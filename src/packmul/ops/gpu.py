"""A matmul on a GPU: weight and token count -> plan (cached) -> kernel (cached) -> launch."""

import torch
from torch import Tensor

from packmul import runtime
from packmul.kernels import Epilogue, Types
from packmul.kernels.epilogue import PROBLEM, RUN_CHANNELS
from packmul.layouts.records import RecordLayout
from packmul.ops import calls
from packmul.ops.strides import COPY_BYTES, COPY_VALUES, aligned_rows, may_overlap, row_stride


def linear(
    x: Tensor,
    data: Tensor,
    layout: RecordLayout,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
) -> Tensor:
    """Takes checked arguments. Ordinary tensors get here and on without a view or a copy."""
    n, k, device = layout.n, layout.k, data.device
    y = torch.empty(*x.shape[:-1], n, dtype=out_dtype, device=device) if out is None else out
    m = x.numel() // k
    if m == 0:
        return y

    x_address, x_stride = x.data_ptr(), k
    if not x.is_contiguous() or x_address % COPY_BYTES or k % COPY_VALUES:
        x = aligned_rows(x, m, k)
        x_address, x_stride = x.data_ptr(), x.stride(0)

    y_stride = n
    if out is not None:
        y_stride = row_stride(out, n)
        if not y_stride or may_overlap(out, x) or (bias is not None and may_overlap(out, bias)):
            result = linear(
                x[..., :k], data, layout, bias, None, out_dtype, batch_invariant, config
            )
            return out.copy_(result.view(out.shape))
    y_address = y.data_ptr()
    aligned = (n | y_stride | y_address // out_dtype.itemsize) % RUN_CHANNELS == 0

    x_dtype = bias_dtype = x.dtype
    bias_address = 0
    if bias is not None:
        bias = bias.contiguous()
        bias_address, bias_dtype = bias.data_ptr(), bias.dtype

    gpu = runtime.gpu_for(device)
    key = gpu, layout.key, m, x_dtype, bias_dtype, out_dtype, aligned, batch_invariant, config
    call = calls.find(key)
    if call is None:
        assert gpu is not None
        epilogue = Epilogue(out_dtype, aligned)
        types = Types(layout.scheme, x_dtype, bias_dtype, epilogue, layout.wide_scales)
        call = calls.prepare(key, gpu, layout, m, types, batch_invariant, config)

    if not isinstance(call, calls.Call):
        call(x.as_strided((m, k), (x_stride, 1)), data, bias, y.as_strided((m, n), (y_stride, 1)))
        return y

    _, launch, factors_offset, k = call
    records = data.data_ptr()
    addresses = records, records + factors_offset, x_address, bias_address
    launch(PROBLEM.pack(*addresses, x_stride, m, n, k, y_address, y_stride), x_address, x_stride)
    return y
