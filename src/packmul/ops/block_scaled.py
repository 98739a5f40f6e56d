"""Block-scaled activations: checks those that come quantized, and readies either kind for a GPU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import Activations
from packmul.formats.activations import FP4
from packmul.formats.block_scaled import OUTER_BYTES, with_outer
from packmul.kernels.quantize.blocks import WIDENING, block_program, widen_program
from packmul.kernels.quantize.rows import QUANTIZING, VECTOR_VALUES, quantize_shape
from packmul.layouts.tiles import TILE_K, TiledLayout
from packmul.ops import calls
from packmul.ops.strides import COPY_BYTES, aligned_rows, padded
from packmul.runtime import Gpu
from packmul.weight.checks import check_dense, check_operand
from packmul.weight.tensor import Weight

_WORD_BYTES = 4


def holds_codes(x: Tensor, activations: Activations | None) -> bool:
    """Whether x comes in these block-scaled activations. FP4 may come as its bytes."""
    if activations is None or not activations.block:
        return False
    return x.dtype == activations.dtype or (x.dtype, activations.dtype) == (torch.uint8, FP4)


def code_columns(activations: Activations, k: int) -> int:
    return -(-k // 2) if activations.dtype == FP4 else k


def padded_k(activations: Activations, k: int) -> int:
    """Values in a row of codes that is aligned."""
    return k + -k % (COPY_BYTES * (2 if activations.dtype == FP4 else 1))


def check_codes(x: Tensor, w: Weight, x_scales: object) -> Tensor:
    """Of an x that `holds_codes`. Returns its scales as in `BlockScaled`."""
    activations, k = w._cell.layout.scheme.activations, w._cell.k
    assert activations is not None
    name, columns = activations.name, code_columns(activations, k)
    if not x.dim() or x.shape[-1] != columns:
        raise ValueError(f"x has shape {list(x.shape)}; in {name} it must be [..., {columns}]")
    if w._columns is not None:
        raise ValueError(f"x is in {name}, but act-order regroups x; it must come in 16 bits")
    if x_scales is None:
        raise TypeError(f"x.dtype is {x.dtype}, so x_scales must hold the scales of its blocks")
    outer = w._x_scale
    if activations.has_outer and isinstance(x_scales, tuple) and len(x_scales) == 2:
        x_scales, outer = x_scales[0], check_dense("x_scales[1]", x_scales[1])
    scales = _check_blocks(check_dense("x_scales", x_scales), x, activations, k)
    if torch.is_grad_enabled() and (x.requires_grad or (outer is not None and outer.requires_grad)):
        raise ValueError(
            f"x or x_scales requires grad; for that, x must come in 16 bits, not {name}"
        )
    if not activations.has_outer:
        return scales

    lead, m = list(x.shape[:-1]), scales.shape[0]
    if outer is None:
        raise TypeError(
            "x_scales is one tensor, and the weight has no static scale; for nvfp4 it must be "
            "the pair (scales of the blocks, second level)"
        )
    check_operand("x_scales[1]", outer, shape := list(outer.shape), x.device)
    if shape not in ([], [1], [1, 1], lead, [*lead, 1]):
        raise ValueError(f"x_scales[1] has shape {shape}; it must be [] or {[*lead, 1]}")
    return with_outer(outer.detach().float().reshape(-1).expand(m), scales)


def _check_blocks(scales: Tensor, x: Tensor, activations: Activations, k: int) -> Tensor:
    dtype, shape = activations.block_scale_dtype, [*x.shape[:-1], activations.groups(k)]
    if scales.dtype not in (dtype, torch.uint8):
        raise TypeError(
            f"x_scales.dtype is {scales.dtype}; for {activations.name} it must be {dtype}, "
            "or its bytes as torch.uint8"
        )
    if list(scales.shape) != shape:
        raise ValueError(f"x_scales has shape {list(scales.shape)}; it must be {shape}")
    if scales.device != x.device:
        raise ValueError(f"x_scales is on {scales.device}; it must be with x, on {x.device}")
    return scales.view(torch.uint8).reshape(-1, shape[-1])


def kernel_rows(
    gpu: Gpu, x: Tensor, layout: TiledLayout, x_scales: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """x as a matrix of aligned rows, and its scales as `[M, word]`, for the matmul of `layout`.

    `x_scales` is as in `BlockScaled` for an x of codes, and otherwise the static scale, if any.
    """
    activations, k, columns = layout.scheme.activations, layout.k, x.shape[-1]
    assert activations is not None
    m = x.numel() // columns
    if not x.is_contiguous() or (x.data_ptr() | columns * x.itemsize) % COPY_BYTES:
        x = aligned_rows(x, m, columns)
    elif x.dim() != 2:
        x = x.view(m, columns)
    if x.itemsize > 1:
        return quantize_rows(gpu, x, k, activations, x_scales, layout.widens_x)
    assert x_scales is not None
    words = _as_words(x_scales, _words(activations, k))
    if not layout.widens_x:
        return x, words
    return _widen_rows(gpu, x, words, k, activations), words if activations.has_outer else None


def quantize_rows(
    gpu: Gpu, x: Tensor, k: int, activations: Activations, static: Tensor | None, widens: bool
) -> tuple[Tensor, Tensor | None]:
    """As in formats/block_scaled.py, for aligned rows. Those of the result are aligned too."""
    m, device = len(x), x.device
    key = gpu, activations, widens, x.dtype, m, k
    if (launch := calls.find(key)) is None:
        program = block_program(gpu.hardware, x.dtype, activations, widens)
        shape = quantize_shape(gpu.hardware, m, k)
        launch = calls.keep(key, calls.helper(gpu, program, shape))

    if widens:
        values, words = padded(k, 2), int(activations.has_outer)
        codes = torch.empty(m, values, dtype=torch.bfloat16, device=device)
    else:
        values, words = padded_k(activations, k), _words(activations, k)
        codes = torch.empty(m, code_columns(activations, values), dtype=torch.uint8, device=device)
    scales = None
    if words:  # the matmul fetches one word for many tokens at a time
        scales = torch.empty_strided((m, words), (1, m), dtype=torch.int32, device=device)
    addresses = (0 if each is None else each.data_ptr() for each in (x, codes, scales, static))
    pitches = 2 * x.stride(0), codes.stride(0) * codes.itemsize
    launch(QUANTIZING.pack(*addresses, *pitches, -(-k // VECTOR_VALUES), values // VECTOR_VALUES))
    return codes, scales


def _widen_rows(gpu: Gpu, codes: Tensor, words: Tensor, k: int, activations: Activations) -> Tensor:
    m, columns = len(codes), padded(k, 2)
    key = gpu, activations, m, k
    if (launch := calls.find(key)) is None:
        program, shape = widen_program(activations), quantize_shape(gpu.hardware, m, k)
        launch = calls.keep(key, calls.helper(gpu, program, shape))
    values = torch.empty(m, columns, dtype=torch.bfloat16, device=codes.device)
    addresses = codes.data_ptr(), words.data_ptr(), values.data_ptr()
    pitches = codes.stride(0), _WORD_BYTES * words.stride(0)
    launch(WIDENING.pack(*addresses, *pitches, columns // VECTOR_VALUES))
    return values


def _words(activations: Activations, k: int) -> int:
    """Of a token's scales, padded to whole blocks of K."""
    nbytes = activations.groups(k + -k % TILE_K) + OUTER_BYTES * activations.has_outer
    return nbytes // _WORD_BYTES


def _as_words(scales: Tensor, words: int) -> Tensor:
    if spare := _WORD_BYTES * words - scales.shape[1]:
        scales = pad(scales, (0, spare))
    if not scales.is_contiguous() or scales.storage_offset() % _WORD_BYTES:
        scales = scales.clone(memory_format=torch.contiguous_format)
    return scales.view(-1).view(torch.int32).view(-1, words)
