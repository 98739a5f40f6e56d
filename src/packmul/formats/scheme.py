"""How a matrix is quantized, and its contents in a form that no kernel has touched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from packmul.formats.activations import FP4, Activations
from packmul.formats.numbers import FORMATS, FloatFormat, Format, IntegerFormat

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8)
GROUP_SIZES = (16, 32, 64, 128)  # the usual ones
GROUP_MULTIPLE = 16
BYTE_GROUP_MULTIPLE = 32  # with 8-bit activations, whose MMAs each sum 32 of K
OUTER_MULTIPLE = 128
MAX_GROUP_SIZE = 2**30
_ZERO_NAMES = {"integer": "zero points", "float": "float zero points", "offset": "offsets"}

GroupSize = int | tuple[int, int] | Literal["auto", "tensor"] | None
ZeroKind = Literal["integer", "float", "offset"]


class Outer(NamedTuple):
    """A second level of scales, which multiply those of the groups."""

    group_size: int | None  # in codes: a multiple of 128 and of the inner size, or a whole row
    dtype: torch.dtype  # float16, bfloat16 or float32
    divides: bool = False  # only for a whole row

    def groups(self, k: int) -> int:
        return 1 if self.group_size is None else -(-k // self.group_size)


@dataclass(frozen=True)
class Scheme:
    """Everything needed to read codes, apart from the matrix's shape.

    With `s` a group's scale times its outer scale, and `z` its entry in `zeros`, a weight is

        format.values[code] * s    without zeros
        (code - z) * s             with integer or float zero points
        code * s + z               with offsets; outer offsets multiply z

    If its activations fold the scales, that is then rounded to the four significant bits of e4m3.
    """

    format: Format
    group_size: int | None  # a multiple of 16; None is one group a row
    scale_dtype: torch.dtype  # one of SCALE_DTYPES
    has_zeros: bool
    zero_kind: ZeroKind = "integer"
    outer: Outer | None = None
    activations: Activations | None = None  # None: x is used as it comes

    def __post_init__(self) -> None:
        if not self.has_zeros:
            object.__setattr__(self, "zero_kind", "integer")  # so that equal schemes compare equal
        if self.group_size is not None and not _is_multiple(self.group_size, GROUP_MULTIPLE):
            raise ValueError(
                f"group_size is {self.group_size!r}; it must be a multiple of {GROUP_MULTIPLE}, "
                f"up to {MAX_GROUP_SIZE}"
            )
        if self.scale_dtype not in SCALE_DTYPES:
            names = ", ".join(map(dtype_name, SCALE_DTYPES))
            raise ValueError(f"the scales are {self.scale_dtype!r}; they must be one of {names}")
        if self.has_zeros:
            self._check_zeros()
        self._check_outer()
        if self.activations is not None and self.activations.block:
            self._check_block_scaled(self.activations)
        elif self.activations is not None:
            self._check_folding()
            self._check_activations(self.activations)

    def _check_zeros(self) -> None:
        kind = _ZERO_NAMES[self.zero_kind]
        if not isinstance(self.format, IntegerFormat):
            raise ValueError(f"{self.format.name} takes no {kind}; only integer formats do")
        allowed = (*FLOAT_DTYPES, torch.int8) if self.zero_kind == "offset" else FLOAT_DTYPES
        if self.zero_kind != "integer" and self.scale_dtype not in allowed:
            raise ValueError(
                f"the scales are {dtype_name(self.scale_dtype)}; with {kind} they must be one of "
                f"{', '.join(map(dtype_name, allowed))}"
            )
        if self.has_outer_offsets and self.scale_dtype != torch.int8:
            raise ValueError("offsets go with outer scales only if the scales are int8")

    def _check_outer(self) -> None:
        outer = self.outer
        size = None if outer is None else outer.group_size
        if (size is not None) != (self.scale_dtype == torch.int8):
            raise ValueError("int8 scales need outer scales in groups, and no others take them")
        if outer is None:
            return
        if outer.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"the outer scales are {outer.dtype!r}; they must be float16, bfloat16 or float32"
            )
        if size is None:
            return
        if not isinstance(self.format, IntegerFormat):
            raise ValueError(f"{self.format.name} takes no int8 scales; only integer formats do")
        if outer.divides or not _is_multiple(size, OUTER_MULTIPLE):
            raise ValueError(
                f"the outer scales are {outer}; in groups they must multiply, and their size must "
                f"be a multiple of {OUTER_MULTIPLE}"
            )
        if self.group_size is None or size % self.group_size:
            raise ValueError(
                f"group_size is {self.group_size}; with int8 scales it must divide {size}"
            )

    def _check_folding(self) -> None:
        is_int4 = self.format == FORMATS["int4"] and not self.has_zeros
        has_plain_scales = self.scale_dtype in FLOAT_DTYPES and self.outer is None
        if self.folds and not (is_int4 and has_plain_scales and self.group_size):
            weight = replace(self, activations=None)
            raise ValueError(
                f"activations is 'fp8_folded', but the weight is {weight}; it must be symmetric "
                "int4 in groups, with one level of 16- or 32-bit scales"
            )

    def _check_activations(self, activations: Activations) -> None:
        """Every `code - zero` must be exact in the MMA's 8-bit type, and scales apply to sums."""
        format, situation = self.format, f"activations is {activations.name!r}"
        if not _fits_byte(format, activations.dtype):
            fitting = {
                "fp8": "int1 to int4, ternary and the float formats",
                "int8": "int1 to int8 and ternary",
            }
            raise ValueError(
                f"{situation}, which cannot hold the values of {format.name}; "
                + "; ".join(f"{name!r} takes {names}" for name, names in fitting.items())
            )
        if self.has_zeros and self.zero_kind != "integer":
            raise ValueError(
                f"{situation}, which takes no {_ZERO_NAMES[self.zero_kind]}; "
                "the weight must be symmetric, or have integer zero points"
            )
        if self.has_zeros and format.bits == 8:
            raise ValueError(
                f"{situation}, which cannot hold int8 codes less a zero point; "
                "the weight must be symmetric, or have at most 7 bits"
            )
        if (self.group_size or 0) % BYTE_GROUP_MULTIPLE:
            raise ValueError(
                f"{situation} and group_size is {self.group_size}; with 8-bit activations it must "
                f"be a multiple of {BYTE_GROUP_MULTIPLE}{'' if self.folds else ', or None'}"
            )

    def _check_block_scaled(self, activations: Activations) -> None:
        """The MMA takes the same kind of scale, for the same columns, from both operands."""
        format, has_nibbles = self.format, activations.dtype == FP4
        found = self.group_size, self.scale_dtype
        wanted = activations.block, activations.block_scale_dtype
        fits = isinstance(format, FloatFormat) and (format.bits == 4 or not has_nibbles)
        if not fits or found != wanted:
            usual = repr(activations.name) if has_nibbles else "'mxfp8' and 'mxfp4'"
            raise ValueError(
                f"activations is {activations.name!r}, but the weight is {format.name} with "
                f"group_size={self.group_size} and {dtype_name(self.scale_dtype)} scales; it must "
                f"have {'4-bit ' * has_nibbles}floats, group_size={wanted[0]} and "
                f"{dtype_name(wanted[1])} scales, like {usual}"
            )

    @property
    def is_block_scaled(self) -> bool:
        """Says whether x is rounded to a format with the same groups and scales as the weight's."""
        return self.activations is not None and self.activations.block > 0

    @property
    def folds(self) -> bool:
        """Says whether each weight is rounded, so that FP8 can hold it with its scale."""
        return self.activations is not None and self.activations.folds

    @property
    def group_multiple(self) -> int:
        """Says what the size of a group must be a multiple of."""
        if self.activations is None:
            return GROUP_MULTIPLE
        return self.activations.block or BYTE_GROUP_MULTIPLE

    @property
    def zero_dtype(self) -> torch.dtype:
        return torch.uint8 if self.zero_kind == "integer" else self.scale_dtype

    @property
    def has_outer_offsets(self) -> bool:
        """Outer scales of a whole row never come with offsets; those of groups bring their own."""
        return self.has_zeros and self.zero_kind == "offset" and self.outer is not None

    @property
    def has_static_scale(self) -> bool:
        return self.activations is not None and self.activations.scaling == "static"

    def groups(self, k: int) -> int:
        """Groups in a row of `k` codes. The last one may be short."""
        return 1 if self.group_size is None else -(-k // self.group_size)

    def group_parts(self, k: int) -> dict[str, tuple[int, torch.dtype]]:
        """Returns the columns and dtype of each part of its `Quantized`, apart from the codes."""
        parts = {"scales": (self.groups(k), self.scale_dtype)}
        if self.has_zeros:
            parts["zeros"] = self.groups(k), self.zero_dtype
        if self.outer is not None:
            parts["outer_scales"] = self.outer.groups(k), self.outer.dtype
            if self.has_outer_offsets:
                parts["outer_offsets"] = parts["outer_scales"]
        return parts

    def __str__(self) -> str:
        groups = "one group a row" if self.group_size is None else f"groups of {self.group_size}"
        zeros = _ZERO_NAMES[self.zero_kind] if self.has_zeros else "symmetric"
        text = f"{self.format}, {groups}, {dtype_name(self.scale_dtype)} scales, {zeros}"
        if self.outer is not None:
            size, kind = self.outer.group_size, "divisor" if self.outer.divides else "scale"
            text += f", an outer {dtype_name(self.outer.dtype)} {kind} for each {size or 'row'}"
        return text if self.activations is None else f"{text}, {self.activations}"


class Quantized(NamedTuple):
    """Whole rows of a quantized matrix."""

    codes: Tensor  # uint8 [rows, K]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # [rows, groups]
    outer_scales: Tensor | None = None  # [rows, outer groups]
    outer_offsets: Tensor | None = None  # [rows, outer groups]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        return Quantized._make(None if part is None else function(part) for part in self)

    def take(self, rows: slice) -> "Quantized":
        return self.map(lambda part: part[rows])

    def to(self, device: torch.device) -> "Quantized":
        return self.map(lambda part: part.to(device))

    @staticmethod
    def cat(pieces: Sequence["Quantized"], dim: int = 0) -> "Quantized":
        return Quantized._make(
            None if parts[0] is None else torch.cat(parts, dim)
            for parts in zip(*pieces, strict=True)
        )


def get_group_shape(format: Format, group_size: object) -> tuple[int | None, int | None]:
    """Returns the rows and the columns that share a scale. None is all of them."""
    if group_size is None:
        return 1, None
    if isinstance(group_size, str) and group_size in ("auto", "tensor"):
        return (1, format.usual_group_size) if group_size == "auto" else (None, None)
    sides: Sequence[Any] = group_size if isinstance(group_size, tuple | list) else (1, group_size)
    if len(sides) == 2 and all(type(s) is not bool and isinstance(s, Integral) for s in sides):
        rows, columns = map(int, sides)
        if _is_multiple(rows, 1) and _is_multiple(columns, GROUP_MULTIPLE):
            return rows, columns
    raise ValueError(
        f"group_size is {group_size!r}; it must be a multiple of {GROUP_MULTIPLE} up to "
        f"{MAX_GROUP_SIZE}, (rows, such a multiple), None (one group a row), 'tensor' or 'auto'"
    )


def _fits_byte(format: Format, dtype: torch.dtype) -> bool:
    """Says whether an MMA with activations of `dtype` takes this format's values exactly."""
    if isinstance(format, IntegerFormat):
        return dtype == torch.int8 or format.bits <= 4  # e4m3 holds the integers up to 16
    if not isinstance(format, FloatFormat) or dtype == torch.int8:
        return False
    exponent, mantissa = format.bits - 1 - format.mantissa_bits, format.mantissa_bits
    return (exponent <= 4 and mantissa <= 3) or (exponent, mantissa) == (5, 2)


def _is_multiple(size: object, unit: int) -> bool:
    return type(size) is int and 0 < size <= MAX_GROUP_SIZE and size % unit == 0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
