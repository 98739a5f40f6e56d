"""bitsandbytes. For NF4 and FP4 the matrix is flattened, so a block may cross rows.

weight                  two codes a byte, the first in the high nibble
weight.quant_map        float32 [16]
weight.absmax           a scale for each block: float32, or a code of nested_quant_map
weight.quant_state.*    JSON: the shape and the block sizes

In 8 bits, `weight` is int8 [N, K], and `SCB` holds the magnitude that 127 stands for in each row.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Matrix, Packed
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import ceil_div, unpack
from packmul.checkpoints.settings import WAY_OUT, Settings
from packmul.checkpoints.source import MAX_CONFIG_BYTES, parse_json
from packmul.checkpoints.tensors import Tensors
from packmul.formats import Activations, Quantized, Scheme, table_format
from packmul.formats.scheme import GROUP_MULTIPLE


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    if settings.flag("load_in_8bit", False):
        _read_bytes(settings, tensors, contents)
        return
    for kind in ("nf4", "fp4"):
        suffix = f".quant_state.bitsandbytes__{kind}"
        for name in tensors.modules_with(suffix):
            entry = tensors.take(name + suffix, torch.uint8, dims=1)
            text = entry.read(slice(MAX_CONFIG_BYTES)).numpy().tobytes()
            state = Settings(parse_json(str(entry), text), str(entry))
            contents.items[name] = _weight(state, tensors, name)


def _read_bytes(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    if settings.flag("llm_int8_has_fp16_weight", False):
        settings.lacks("llm_int8_has_fp16_weight", "packmul reads weights that are stored in int8")
    # LLM.int8() leaves in 16 bits each column in which any token of the batch passes the threshold.
    kind = Activations.named("int8", "token") if settings.get("llm_int8_threshold") == 0 else None
    if kind is None:
        contents.note_activations()
    for module in tensors.modules_with(".SCB"):
        if not common.take_zeros(tensors, tiling := f"{module}.weight_format"):
            raise ValueError(
                f"{tensors.entries[tiling]} names a GPU's tiled layout, and packmul reads only "
                f"rows. {WAY_OUT}"
            )
        contents.items[f"{module}.weight"] = replace(_bytes(tensors, module), activations=kind)


def _bytes(tensors: Tensors, module: str) -> Packed:
    codes = tensors.take(f"{module}.weight", torch.int8, dims=2)
    grid = common.Grid(codes.shape[0], codes.shape[1], 1, None)
    peaks = grid.check(tensors.take_float(f"{module}.SCB"))

    def open() -> Matrix:
        scales = grid.spread(peaks.read().float() / 127)
        return common.integer_matrix(
            8, grid, lambda span: common.unsigned(codes.read(span), 8), scales, None
        )

    return Packed(codes, open)


def _weight(state: Settings, tensors: Tensors, name: str) -> Packed:
    (n, k), block = state.block("shape"), state.integer("blocksize")
    if block <= 0:
        state.refuse("blocksize", "it must be positive")
    # Every group of this size lies within one block, wherever its row starts.
    width = math.gcd(block, k)
    if width % GROUP_MULTIPLE and (block % k or k % 2):
        state.lacks("shape", f"packmul needs K and the blocksize, {block}, to share a factor of 16")
    stored = tensors.take(name)  # of any dtype: the bytes are the same
    stored.check_shape([n * k // 2 // stored.dtype.itemsize, 1], cause="its quant_state")
    stream = replace(stored, shape=(n, k // 2), dtype=torch.uint8)
    table = tensors.take(f"{name}.quant_map", torch.float32).check_shape([16], cause="4 bits")
    read_scales = _scales(state, tensors, name, ceil_div(n * k, block))

    def open() -> Matrix:
        size = None if width % GROUP_MULTIPLE else width
        scheme = Scheme(table_format(table.read()), size, torch.float32, False)
        scales = read_scales()

        def rows(span: slice) -> Quantized:
            pairs = stream.read(span)
            starts = torch.arange(span.start * k, span.stop * k, width, device="cpu")
            codes = unpack(pairs << 4 | pairs >> 4, 4, k)
            return Quantized(codes, scales[starts // block].view(len(pairs), -1))

        return Matrix(scheme, n, k, rows)

    return Packed(stored, open)


def _scales(state: Settings, tensors: Tensors, name: str, count: int) -> Callable[[], Tensor]:
    cause = "its quant_state"
    if state.get("nested_blocksize") is None:
        return tensors.take(f"{name}.absmax", torch.float32).check_shape([count], cause=cause).read
    block, offset = state.integer("nested_blocksize"), state.get("nested_offset")
    if block <= 0:
        state.refuse("nested_blocksize", "it must be positive")
    if type(offset) not in (int, float):
        state.refuse("nested_offset", "it must be a number")
    codes = tensors.take(f"{name}.absmax", torch.uint8).check_shape([count], cause=cause)
    table = tensors.take(f"{name}.nested_quant_map", torch.float32).check_shape([256], cause=cause)
    outer = tensors.take(f"{name}.nested_absmax", torch.float32)
    outer.check_shape([ceil_div(count, block)], cause=cause)

    def expand() -> Tensor:
        blocks = torch.arange(count, device="cpu") // block
        return table.read()[codes.read().int()].mul_(outer.read()[blocks]).add_(offset)

    return expand
