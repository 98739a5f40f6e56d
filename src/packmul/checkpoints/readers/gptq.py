"""GPTQ, from AutoGPTQ, GPTQModel and others.

qweight  [K * bits / 32, N]       a bit stream along K
qzeros   [groups, N * bits / 32]  a bit stream along N; version 1 stores one less
scales   [groups, N]
g_idx    [K]                      the group of each column
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Matrix, Packed
from packmul.checkpoints.readers import common, transforms
from packmul.checkpoints.readers.common import Grid, Overrides, ceil_div, unpack
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import Activations

BITS = (2, 3, 4, 8)
_WORDS = (torch.int32, torch.int16, torch.int8, torch.int64)
_NVFP4_SCALE = ".activation_global_scale_bits"


def check(settings: Settings) -> None:
    """Refuses the variants whose tensors mean something else."""
    if settings.flag("is_marlin_format", False):
        settings.lacks("is_marlin_format", "packmul implements the gptq and gptq_v2 layouts")
    transforms.check(settings)
    _layout(settings)


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    check(settings)
    overrides, kind = Overrides(settings, tensors), _activations(settings, tensors, contents)
    for module in tensors.modules_with(".qweight"):
        packed = weight(overrides.settings_of(module), tensors, module)
        contents.items[f"{module}.weight"] = replace(packed, activations=kind)


def _activations(settings: Settings, tensors: Tensors, contents: Contents) -> Activations | None:
    """GPTQModel's `activation` is the name of a mode, or an object that holds one."""
    if not settings.get("activation"):
        return None
    is_name = isinstance(settings.get("activation"), str)
    owner, key = (settings, "activation") if is_name else (settings.section("activation"), "mode")
    try:
        way_out = "With activations=None, they stay in 16 bits"
        owner.choice(key, among=["w4afp8"], way_out=way_out)
    except ValueError as error:
        contents.activation_refusal = str(error)
        tensors.drop(_NVFP4_SCALE)
        return None
    return Activations(torch.float8_e4m3fn, "token")


def _layout(settings: Settings) -> str:
    return settings.choice("checkpoint_format", "format", among=["gptq", "gptq_v2"], default="gptq")


def weight(
    settings: Settings, tensors: Tensors, module: str, widths: Iterable[int] = BITS
) -> Packed:
    """Takes the tensors of one module, whose codes may have any of these widths."""
    bits = settings.choice("bits", "w_bit", "wbits", among=widths)
    width = common.group_size(settings, "group_size", "q_group_size")
    qweight = tensors.take(f"{module}.qweight", *_WORDS, dims=2)
    word_bits = 8 * qweight.dtype.itemsize
    k, n = qweight.shape[0] * word_bits // bits, qweight.shape[1]
    g_idx = None
    if f"{module}.g_idx" in tensors or (settings.flag("desc_act", False) and width):
        g_idx = tensors.take(f"{module}.g_idx", torch.int32, torch.int64, dims=1)
        if ceil_div(g_idx.shape[0] * bits, word_bits) == qweight.shape[0]:
            k = g_idx.shape[0]  # the last word may be part empty
        g_idx.check_shape([k], cause=f"its qweight, with {bits} bits in the config,")
    grid = Grid(n, k, 1, width)
    groups = grid.shape[1]
    scales = tensors.take_float(f"{module}.scales").check_shape([groups, n])
    qzeros = tensors.take(f"{module}.qzeros", qweight.dtype)
    qzeros.check_shape([groups, ceil_div(n * bits, word_bits)])

    def open() -> Matrix:
        words = qweight.read().T
        zeros = zero_points(settings, qzeros.read(), bits, n, qzeros.path).T
        return common.integer_matrix(
            bits, grid, lambda span: unpack(words[span], bits, k), scales.read().T, zeros, g_idx
        )

    return Packed(qweight, open, embeds_by_column=True)


def zero_points(settings: Settings, words: Tensor, bits: int, n: int, origin: object) -> Tensor:
    """Returns `qzeros` as `[groups, n]`. An error names `origin`."""
    middle, top = 1 << bits - 1, (1 << bits) - 1
    fields, layout = unpack(words, bits, n), _layout(settings)
    mislabelled = middle if layout == "gptq" else middle - 1
    if settings.flag("sym", True) and (fields == mislabelled).all():
        warnings.warn(
            f"{settings.file} says that the checkpoint is symmetric {layout}, but its qzeros are "
            f"those of the other version; packmul takes every zero point to be {middle}",
            stacklevel=1,
        )
        return torch.full_like(fields, middle)
    if layout == "gptq_v2":
        return fields
    if 32 % bits:
        return (fields + 1) & top
    # GPTQModel takes 1 from every field at once, so a zero point of 0 borrows from the next field.
    ones = sum(1 << shift for shift in range(0, 8 * words.element_size(), bits))
    zeros = unpack(words + ones, bits, n)
    # Others wrap each field by itself, or overwrite the rest of the word.
    if "gptqmodel" not in settings.word("meta") and (zeros != (fields + 1) & top).any():
        raise ValueError(
            f"{origin} has zero points of 0, which the producers of GPTQ version 1 store in "
            f"different ways, and {settings.file} does not name its own. If that was GPTQModel, "
            'add "meta": {"quantizer": ["gptqmodel"]}'
        )
    return zeros
