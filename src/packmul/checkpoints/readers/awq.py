"""AWQ's GEMM layout.

qweight  [K, N / 8]       int32; a word's nibbles hold columns 0, 2, 4, 6, 1, 3, 5, 7
qzeros   [groups, N / 8]  the same
scales   [groups, N]
"""

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Matrix, Packed
from packmul.checkpoints.readers.common import Grid, Overrides, group_size, integer_matrix, unpack
from packmul.checkpoints.settings import WAY_OUT, Settings
from packmul.checkpoints.tensors import Tensors


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    settings.choice("version", "format", "checkpoint_format", among=["gemm"], default="gemm")
    if settings.word("backend") == "llm-awq":
        settings.lacks("backend", "packmul implements AutoAWQ's GEMM layout")
    if scaled := tensors.modules_with(".act.scales"):
        raise ValueError(
            f"{tensors.place} scales the activation function of {scaled[0]}, "
            f"which packmul does not implement. {WAY_OUT}"
        )
    overrides = Overrides(settings, tensors)
    for module in tensors.modules_with(".qweight"):
        contents.items[f"{module}.weight"] = weight(overrides.settings_of(module), tensors, module)


def weight(settings: Settings, tensors: Tensors, module: str) -> Packed:
    """Takes the tensors of one module."""
    settings.choice("bits", "w_bit", among=[4], default=4)
    width = group_size(settings, "group_size", "q_group_size")
    qweight = tensors.take(f"{module}.qweight", torch.int32, dims=2)
    grid = Grid(8 * qweight.shape[1], qweight.shape[0], 1, width)
    groups = grid.shape[1]
    scales = tensors.take_float(f"{module}.scales").check_shape([groups, grid.n])
    qzeros = None
    if settings.flag("zero_point", True) or f"{module}.qzeros" in tensors:
        qzeros = tensors.take(f"{module}.qzeros", torch.int32).check_shape([groups, grid.n // 8])

    def open() -> Matrix:
        words, zeros = qweight.read(), None if qzeros is None else rows(qzeros.read())

        def codes(span: slice) -> Tensor:
            return rows(words[:, span.start // 8 : span.stop // 8])

        return integer_matrix(4, grid, codes, scales.read().T, zeros)

    return Packed(qweight, open)


def rows(words: Tensor) -> Tensor:
    """Unpacks `[count, N / 8]` into `[N, count]`."""
    nibbles: Tensor = unpack(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 2, 4))
    return nibbles.permute(1, 3, 2, 0).flatten(0, 2)
