"""Turns a GGUF tensor into a plain tensor or a quantized matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor

from packmul.checkpoints.contents import Matrix, Packed, Plain
from packmul.checkpoints.gguf.blocks import BLOCK_FORMATS
from packmul.checkpoints.gguf.container import TensorInfo
from packmul.checkpoints.gguf.lattices import LATTICE_FORMATS
from packmul.checkpoints.tensors import Entry
from packmul.formats import Quantized, group_scales, group_zeros
from packmul.formats.scheme import OUTER_MULTIPLE

Reorder = Callable[[Tensor], Tensor]

# The keys are ggml's numbers for the types.
DENSE_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
PACKED_TYPES = BLOCK_FORMATS | LATTICE_FORMATS
_OTHER_TYPES = {
    9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 43: "F8_E4M3",
}  # fmt: skip


@dataclass(frozen=True)
class Restoration:
    """Undoes the changes that llama.cpp's converter made to a tensor."""

    rows: Reorder | None = None
    columns: Reorder | None = None  # it is given the transposed matrix
    adjacent_columns: int = 1  # how many columns move together
    values: Callable[[Tensor], Tensor] | None = None  # only for a tensor that is never quantized
    is_transposed: bool = False  # whether transformers' dense matrix is `[K, N]`

    def apply(self, dense: Tensor) -> Tensor:
        dense = dense if self.rows is None else self.rows(dense)
        dense = dense if self.columns is None else self.columns(dense.t()).t()
        dense = dense if self.values is None else self.values(dense)
        return (dense.t() if self.is_transposed else dense).contiguous()


def entry_of(info: TensorInfo) -> Entry:
    """Checks a tensor, and locates its bytes. A quantized matrix gets the shape `[N, bytes]`."""
    shape = info.shape
    if info.type in PACKED_TYPES:
        format = PACKED_TYPES[info.type]
        if len(shape) != 2 or 0 in shape or shape[1] % format.weights:
            raise ValueError(
                f"{info} has shape {list(shape)}; packmul reads {format.name} as a matrix whose "
                f"rows are a multiple of {format.weights} long"
            )
        shape = (shape[0], shape[1] // format.weights * format.bytes)
    elif info.type not in DENSE_TYPES:
        known = ", ".join(format.name for format in PACKED_TYPES.values())
        raise ValueError(
            f"{info} has type {_OTHER_TYPES.get(info.type, info.type)}; "
            f"packmul implements {known}, F16, BF16 and F32, to which llama-quantize can convert it"
        )
    if info.type in LATTICE_FORMATS and find_spec("gguf") is None:
        raise ImportError(
            f"{info} has type {PACKED_TYPES[info.type].name}, whose lattice is in the gguf "
            "package: pip install gguf"
        )
    dtype = DENSE_TYPES.get(info.type, torch.uint8)
    if info.offset + math.prod(shape) * dtype.itemsize > info.path.stat().st_size:
        raise ValueError(f"{info.path} is truncated: it ends before {info.name} does")
    return Entry(info.name, info.path, info.offset, shape, dtype)


def rows_of(info: TensorInfo, start: int, count: int) -> TensorInfo:
    """Returns a range of a tensor's first dimension, as if it were stored by itself."""
    entry = entry_of(info)
    offset = info.offset + start * math.prod(entry.shape[1:]) * entry.dtype.itemsize
    return replace(info, offset=offset, shape=(count, *info.shape[1:]))


def item_of(
    entry: Entry, kind: int, restoration: Restoration, factor: float | None
) -> Plain | Packed:
    """`kind` is ggml's number for the type, and `factor` multiplies the whole matrix."""
    if kind in DENSE_TYPES:

        def adjust(stored: Tensor) -> Tensor:
            values = restoration.apply(stored)
            return values if factor is None else values.float() * factor

        return Plain(entry, adjust)
    format, reorder = PACKED_TYPES[kind], restoration.rows
    if restoration.values is not None:
        raise ValueError(f"{entry} has type {format.name}; it must be F32, F16 or BF16")
    n, k = entry.shape[0], entry.shape[1] // format.bytes * format.weights

    def open() -> Matrix:
        stored = entry.read if reorder is None else reorder(entry.read()).__getitem__
        matrix = Matrix(format.scheme, n, k, lambda span: format.rows(stored(span)))
        if restoration.columns is not None:
            matrix = _with_columns(matrix, restoration.columns, restoration.adjacent_columns)
        if factor is None:
            return matrix
        if format.scheme.scale_dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu):
            return matrix.with_outer(torch.tensor(factor, dtype=torch.float32, device="cpu"))
        return _scaled(matrix, factor)

    return Packed(entry, open)


def _with_columns(matrix: Matrix, reorder: Reorder, adjacent: int) -> Matrix:
    """A group that the move would cut becomes several, each with a copy of its scale."""
    if matrix.scheme.outer is not None and adjacent % OUTER_MULTIPLE:
        matrix = _scaled(matrix, 1)
    old = matrix.scheme
    outer = old.outer and old.outer._replace(
        group_size=math.gcd(adjacent, old.outer.group_size or 0)
    )
    scheme = replace(old, group_size=math.gcd(adjacent, old.group_size or 0), outer=outer)
    widths = {name: count for name, (count, _) in scheme.group_parts(matrix.k).items()}

    def moved(name: str, part: Tensor) -> Tensor:
        width = widths.get(name, matrix.k)
        sources = reorder(torch.arange(width, device="cpu")) // (width // part.shape[1])
        return part[:, sources]

    def move(block: Quantized) -> Quantized:
        parts = block._asdict().items()
        return Quantized(**{name: moved(name, part) for name, part in parts if part is not None})

    return matrix.map(scheme, move)


def _scaled(matrix: Matrix, factor: float) -> Matrix:
    """Multiplies the scales, in float32. GGUF's zeros are offsets, so they are multiplied too."""
    old = matrix.scheme

    def multiply(block: Quantized) -> Quantized:
        offsets = group_zeros(old, block, torch.float32)
        scales = group_scales(old, block, torch.float32) * factor
        return Quantized(block.codes, scales, None if offsets is None else offsets * factor)

    return matrix.map(replace(old, scale_dtype=torch.float32, outer=None), multiply)
