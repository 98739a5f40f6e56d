"""A matmul on a GPU: weight and token count -> plan (cached) -> kernel (cached) -> launch."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from packmul import planner, runtime
from packmul.kernels import Epilogue, Types
from packmul.kernels.epilogue import PROBLEM, RUN_CHANNELS
from packmul.kernels.kernel import Launch
from packmul.layouts.records import RecordLayout

_COPY_BYTES = 16  # asynchronous copies want this alignment, and move no less
_COPY_VALUES = _COPY_BYTES // 2
_MAX_CALLS = 1 << 14


class _Call(NamedTuple):
    """All of a launch that does not depend on addresses."""

    launch: Launch
    factors_offset: int
    padded_k: int


_calls: dict[tuple[object, ...], _Call] = {}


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
    if not x.is_contiguous() or x_address % _COPY_BYTES or k % _COPY_VALUES:
        x = _aligned_rows(x, m, k)
        x_address, x_stride = x.data_ptr(), x.stride(0)

    y_stride = n
    if out is not None:
        y_stride = _row_stride(out, n)
        if not y_stride or _may_overlap(out, x) or (bias is not None and _may_overlap(out, bias)):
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
    call = _calls.get(key)
    if call is None:
        assert gpu is not None
        epilogue = Epilogue(out_dtype, aligned)
        types = Types(layout.scheme, x_dtype, bias_dtype, epilogue, layout.wide_scales)
        call = _prepare(gpu, layout, m, types, batch_invariant, config)
        if len(_calls) >= _MAX_CALLS:
            _calls.clear()
        _calls[key] = call

    launch, factors_offset, k = call
    records = data.data_ptr()
    addresses = records, records + factors_offset, x_address, bias_address
    launch(PROBLEM.pack(*addresses, x_stride, m, n, k, y_address, y_stride), x_address, x_stride)
    return y


def _prepare(
    gpu: runtime.Gpu,
    layout: RecordLayout,
    m: int,
    types: Types,
    batch_invariant: bool,
    config: str | None,
) -> _Call:
    n, k = layout.n, _padded(layout.k)
    kernel = planner.plan(gpu.hardware, types, m, n, k, batch_invariant, config).kernel
    return _Call(kernel.launcher(gpu, m, n, k), layout.factors_offset, k)


def _padded(k: int) -> int:
    return k + -k % _COPY_VALUES


def _aligned_rows(x: Tensor, m: int, k: int) -> Tensor:
    """x as a matrix whose rows can be copied whole: a view if they can be already."""
    stride = _row_stride(x, k)
    if stride and (stride | k) % _COPY_VALUES == 0 and x.data_ptr() % _COPY_BYTES == 0:
        return x.as_strided((m, k), (stride, 1))
    rows = x.new_empty(m, _padded(k))
    rows[:, :k].view(x.shape).copy_(x)
    if k % _COPY_VALUES:
        rows[:, k:] = 0
    return rows


def _row_stride(tensor: Tensor, columns: int) -> int:
    """The distance between rows if they are dense, evenly spaced and apart; otherwise 0."""
    if tensor.is_contiguous():
        return columns
    *outer, (_, step) = zip(tensor.shape, tensor.stride(), strict=True)
    outer = [(size, stride) for size, stride in outer if size > 1]
    even = all(above == size * stride for (_, above), (size, stride) in pairwise(outer))
    if not outer or not even or (step != 1 and columns > 1) or outer[-1][1] < columns:
        return 0
    return outer[-1][1]


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)
