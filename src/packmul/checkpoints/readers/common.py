"""Pieces of layout that several producers share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Matrix, Packed
from packmul.checkpoints.merging import is_expert
from packmul.checkpoints.settings import Patterns, Settings
from packmul.checkpoints.spellings import Rules
from packmul.checkpoints.tensors import Entry, Tensors
from packmul.formats import FORMATS, Activations, Format, Quantized, Scheme
from packmul.formats.bits import unpack_bits
from packmul.formats.scheme import GROUP_MULTIPLE

FP8_FORMATS = {torch.float8_e4m3fn: FORMATS["fp8"], torch.float8_e5m2: FORMATS["fp8_e5m2"]}
E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
MX_GROUP = 32

_INPUT_DIVISOR = ".input_global_scale"
_INPUT_SCALES = (
    ".input_scale", ".input_scale_2", ".activation_scale", ".qscale_act", _INPUT_DIVISOR,
)  # fmt: skip
_ACTIVATION_SCALES = (*_INPUT_SCALES, ".input_zero_point", ".output_scale", ".output_zero_point")
_CACHE_SCALES = (
    ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale",
    ".q_zero_point", ".k_zero_point", ".v_zero_point", ".k_proj.k_bias", ".v_proj.v_bias",
)  # fmt: skip


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def group_size(settings: Settings, *keys: str) -> int | None:
    size = settings.integer(*keys)
    if size != -1 and (size <= 0 or size % GROUP_MULTIPLE):
        key = next(key for key in keys if settings.get(key) is not None)
        settings.lacks(key, f"packmul implements multiples of {GROUP_MULTIPLE}, and -1")
    return None if size == -1 else size


class Overrides:
    """GPTQModel's `dynamic` gives some modules other settings, in any of its formats.

    The first pattern that matches a module wins. One that starts with `-:` leaves it dense.
    """

    def __init__(self, settings: Settings, tensors: Tensors) -> None:
        self._settings, self._place = settings, tensors.place
        self._overrides = settings.section("dynamic").sections()
        texts = {key: key[2:] if key.startswith(("+:", "-:")) else key for key in self._overrides}
        wanted = (key for key in texts if not key.startswith("-:"))
        self._rules = Rules(wanted, {}, Patterns(texts, settings.file), tensors)

    def settings_of(self, module: str) -> Settings:
        """Returns the settings of a module that is stored quantized."""
        if (key := self._rules.key_of(module)) is None:
            return self._settings
        if key.startswith("-:"):
            raise ValueError(
                f"{self._settings.file} leaves {module} unquantized ({key!r}), "
                f"but {self._place} has it quantized"
            )
        return self._overrides[key].over(self._settings)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns each row's first `count` fields, from little-endian words of any size."""
    stream = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return unpack_bits(stream, bits, count)


@dataclass(frozen=True)
class Grid:
    """The blocks of an `[n, k]` matrix that share a scale. None stands for a whole dimension."""

    n: int
    k: int
    height: int | None
    width: int | None

    @property
    def shape(self) -> tuple[int, int]:
        return ceil_div(self.n, self.height or self.n), ceil_div(self.k, self.width or self.k)

    def check(self, entry: Entry) -> Entry:
        rows, columns = self.shape
        flat = [[rows]] if columns == 1 else []
        return entry.check_shape(self.shape, *flat, *([[]] if rows == columns == 1 else []))

    def spread(self, values: Tensor) -> Tensor:
        """Repeats the value of each block, which gives `[n, groups]`."""
        values = values.reshape(self.shape)
        if self.height == 1:
            return values
        return values[torch.arange(self.n, device="cpu") // (self.height or self.n)]


def integer_matrix(
    bits: int,
    grid: Grid,
    codes: Callable[[slice], Tensor],
    scales: Tensor,
    zeros: Tensor | None,
    g_idx: Entry | None = None,
) -> Matrix:
    """Describes `(code - zero) * scale`, with scales and zeros as `[n, groups]`."""
    format = FORMATS[f"int{bits}"]
    if zeros is not None and (zeros == 1 << bits - 1).all():
        zeros = None  # symmetric kernels are faster
    scheme = Scheme(format, grid.width, scales.dtype, zeros is not None)

    def rows(span: slice) -> Quantized:
        return Quantized(codes(span), scales[span], None if zeros is None else zeros[span])

    groups = None if g_idx is None else column_groups(g_idx, grid)
    return Matrix(scheme, grid.n, grid.k, rows, groups)


def byte_weight(
    bits: int,
    codes: Entry,
    grid: Grid,
    scales: Entry,
    points: Entry | None = None,
    g_idx: Entry | None = None,
) -> Packed:
    """Describes signed integers and their zero points, stored a byte each."""
    grid.check(scales)
    if points is not None:
        grid.check(points)

    def open() -> Matrix:
        zeros = None if points is None else grid.spread(unsigned(points.read(), bits))
        steps = grid.spread(scales.read())
        return integer_matrix(
            bits, grid, lambda span: unsigned(codes.read(span), bits), steps, zeros, g_idx
        )

    return Packed(codes, open)


def unsigned(signed: Tensor, bits: int) -> Tensor:
    """Turns int8 values into codes."""
    return signed.view(torch.uint8) + (1 << bits - 1)


def column_groups(entry: Entry, grid: Grid) -> Tensor | None:
    """Returns None if the groups are consecutive, whatever the config says."""
    g_idx, groups = entry.read().long(), grid.shape[1]
    in_order = torch.arange(grid.k, device="cpu") // (grid.width or grid.k)
    if g_idx.equal(in_order):
        return None
    for extreme in (int(g_idx.min()), int(g_idx.max())):
        if not 0 <= extreme < groups:
            raise ValueError(f"{entry.name} holds {extreme}; it must be from 0 to {groups - 1}")
    found, expected = g_idx.bincount(minlength=groups), in_order.bincount()
    if not found.equal(expected):
        group = int((found != expected).nonzero()[0])
        raise ValueError(
            f"{entry.name} puts {found[group]} columns in group {group}; "
            f"it must be {expected[group]}"
        )
    return g_idx


def float_weight(
    format: Format,
    codes: Entry,
    grid: Grid,
    scales: Entry,
    outer: Entry | None = None,
    divides: bool = False,
    *,
    invert: bool = False,
) -> Packed:
    """Floats in a stream along K, under a grid of scales and perhaps one for the whole tensor.

    `divides` says that the latter is a divisor, and `invert` that the grid holds divisors.
    """
    grid.check(scales)
    # Bytes are E8M0, which safetensors had no name for when these layouts were made.
    dtype = torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype

    def open() -> Matrix:
        stored = scales.read().view(dtype)
        inner = grid.spread(stored.float().reciprocal() if invert else stored)

        def rows(span: slice) -> Quantized:
            return Quantized(unpack(codes.read(span), format.bits, grid.k), inner[span])

        matrix = Matrix(Scheme(format, grid.width, inner.dtype, False), grid.n, grid.k, rows)
        return matrix if outer is None else matrix.with_outer(outer.read(), divides)

    return Packed(codes, open)


def float_format(codes: Entry, grid: Grid, scales: Entry) -> Format:
    """Names FP8, or bytes of two FP4, by the MX format if they have its scales."""
    format = FP8_FORMATS.get(codes.dtype, FORMATS["fp4"])
    is_mx = scales.dtype in E8M0_DTYPES and (grid.height, grid.width) == (1, MX_GROUP)
    return FORMATS.get(f"mx{format.name}", format) if is_mx else format


def take_zeros(tensors: Tensors, name: str) -> bool:
    """Older writers kept zero points for symmetric schemes. Returns False if they are not 0."""
    if name in tensors and tensors.entries[name].read().float().any():
        return False
    tensors.entries.pop(name, None)
    return True


def drop_float_zeros(tensors: Tensors, module: str) -> None:
    if not take_zeros(tensors, points := f"{module}.weight_zero_point"):
        raise ValueError(f"{tensors.entries[points]} is not 0, but its codes are floats")


def add_weight(
    module: str, packed: Packed, kind: Activations | None, tensors: Tensors, contents: Contents
) -> None:
    """Records a module's weight and how its producer rounds the input, whose tensors it takes."""
    if kind is not None:
        scales = [tensors.take_float(module + s) for s in _INPUT_SCALES if module + s in tensors]
        if not take_zeros(tensors, f"{module}.input_zero_point"):
            contents.note_activations()
        # An expert that calibration never reached takes the scale of the others.
        elif kind.scaling != "static" or (not scales and is_expert(module)):
            packed = replace(packed, activations=kind)
        elif len(scales) != 1 or math.prod(scales[0].shape) != 1:
            contents.note_activations("are static, but not every layer has exactly one input_scale")
        else:
            divides = scales[0].name.endswith(_INPUT_DIVISOR)
            packed = replace(packed, activations=kind, x_scale=scales[0], x_scale_divides=divides)
    contents.items[f"{module}.weight"] = packed


def drop_runtime_scales(tensors: Tensors, contents: Contents) -> None:
    """Removes the scales of the KV cache and those left of activations, and makes a note."""
    if tensors.drop(*_ACTIVATION_SCALES):
        contents.note_activations()
    if tensors.drop(*_CACHE_SCALES):
        contents.note_cache()
