"""Which tensors a kernel can take as they lie in memory."""

from itertools import pairwise

from torch import Tensor

COPY_BYTES = 16  # asynchronous copies want this alignment, and move no less
_MAX_PITCH = 2**32 - 1  # with 32 bits, one instruction finds a row


def padded(k: int, itemsize: int) -> int:
    return k + -k % (COPY_BYTES // itemsize)


def lies_aligned(x: Tensor, k: int) -> bool:
    """Whether a kernel can copy x's rows whole."""
    pitch = row_stride(x, k) * x.itemsize
    return 0 < pitch <= _MAX_PITCH and (pitch | k * x.itemsize | x.data_ptr()) % COPY_BYTES == 0


def aligned_rows(x: Tensor, m: int, k: int) -> Tensor:
    """x as a matrix whose rows can be copied whole: a view if they can be already."""
    if lies_aligned(x, k):
        return x.as_strided((m, k), (row_stride(x, k), 1))
    rows = x.new_empty(m, padded(k, x.itemsize))
    rows[:, :k].view(x.shape).copy_(x)
    if rows.shape[1] > k:
        rows[:, k:] = 0
    return rows


def row_stride(tensor: Tensor, columns: int) -> int:
    """The distance between rows if they are dense, evenly spaced and apart; otherwise 0."""
    if tensor.is_contiguous():
        return columns
    *outer, (_, step) = zip(tensor.shape, tensor.stride(), strict=True)
    outer = [(size, stride) for size, stride in outer if size > 1]
    even = all(above == size * stride for (_, above), (size, stride) in pairwise(outer))
    if not outer or not even or (step != 1 and columns > 1) or outer[-1][1] < columns:
        return 0
    return outer[-1][1]


def may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)
