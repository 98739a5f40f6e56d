"""How a weight wants `x` rounded, and the reference for 8 bits. block_scaled.py has the other."""

import math
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

ACTIVATION_GROUP = 128
"""Columns of `x` that share a scale, where scaling is by group."""

FP4 = torch.float4_e2m1fn_x2
ACTIVATION_KINDS = {
    "fp8": (torch.float8_e4m3fn, 0, False),
    "int8": (torch.int8, 0, False),
    "mxfp8": (torch.float8_e4m3fn, 32, False),
    "mxfp4": (FP4, 32, False),
    "nvfp4": (FP4, 16, False),
    "fp8_folded": (torch.float8_e4m3fn, 0, True),
}
"""The dtype of their codes, their `block`, and their `folds`."""

_NAMES = {kind: name for name, kind in ACTIVATION_KINDS.items()}
_LARGEST = {torch.float8_e4m3fn: 448, torch.int8: 127, FP4: 6}
MANTISSA_BITS = 23  # of float32
SMALLEST_SCALE = 2.0**-126
"""float32's smallest normal number, and the scale of a row of zeros."""

Scaling = Literal["token", "group", "static"]
SCALINGS: tuple[Scaling, ...] = get_args(Scaling)
Rounding = Literal["rceil", "floor", "even", "ceil"]
"""A producer's rule for a scale that is a power of two. `exponent_offset` defines each."""
ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)
ActivationScale = Literal["token", "group"] | float | Tensor


class Activations(NamedTuple):
    """What `x` is rounded to before it meets a weight. A static scale is the weight's data."""

    dtype: torch.dtype  # float8_e4m3fn, int8 or float4_e2m1fn_x2
    scaling: Scaling  # for MX always "group"; for NVFP4, that of the second level
    block: int = 0  # columns under each of the one-byte scales that a block-scaled MMA applies
    rounding: Rounding | None = None  # None means "rceil" for MX, and float scales for the others
    bound: float | None = None  # at which x is clipped, so that an outlier cannot set its scale
    folds: bool = False  # the weights include their scales when they meet x, and are rounded too

    @staticmethod
    def named(
        name: str, scaling: Scaling, rounding: Rounding | None = None, bound: float | None = None
    ) -> "Activations":
        dtype, block, folds = ACTIVATION_KINDS[name]
        if bound is not None:
            bound = get_static_scale("the bound of activations", bound, "a number").item()
            if block or scaling == "static":
                raise ValueError(f"the bound is {bound}, which these {name} activations lack")
        if name.startswith("mx"):
            rounding = None if rounding == "rceil" else rounding
        elif rounding and ((name, rounding) != ("fp8", "rceil") or scaling == "static"):
            raise ValueError(f"rounding is {rounding!r}, which these {name} activations lack")
        activations = Activations(dtype, scaling, block, rounding, bound, folds)
        if (block or folds) and (scaling == "group") != name.startswith("mx"):
            raise ValueError(f"scaling is {scaling!r}, which {name} activations do not have")
        return activations

    @property
    def name(self) -> str:
        return _NAMES[self.dtype, self.block, self.folds]

    @property
    def has_outer(self) -> bool:
        """Says whether a float32 for each token multiplies the scales of its blocks."""
        return self.block == 16

    @property
    def block_scale_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.has_outer else torch.float8_e8m0fnu

    @property
    def largest(self) -> int:
        """Returns the greatest magnitude of a code."""
        return _LARGEST[self.dtype]

    @property
    def exponent_offset(self) -> int:
        """Returns what turns the bits of a float32 `amax` into its scale's, but for the mantissa.

        It takes off the exponent of `largest`. One carries back in if `amax`'s mantissa is:

            rceil  above that of `largest`, so that nothing is clipped
            floor  never, as in the OCP specification
            even   so near 2 that it would round up to it in a code
            ceil   above 1
        """
        fraction, exponent = math.frexp(self.largest)
        one, code_bits = 1 << MANTISSA_BITS, 1 if self.dtype == FP4 else 3
        carry = {
            "rceil": int((2 - 2 * fraction) * one) - 1,
            "floor": 0,
            "even": one >> code_bits + 1,
            "ceil": one - 1,
        }
        return carry[self.rounding or "rceil"] - (exponent - 1) * one

    def groups(self, k: int) -> int:
        """Scales in a row of `k` columns."""
        if self.block or self.scaling == "group":
            return -(-k // (self.block or ACTIVATION_GROUP))
        return 1

    def __str__(self) -> str:
        scales = {
            "token": "a scale for each token",
            "group": f"a scale for each {self.block or ACTIVATION_GROUP}",
            "static": "a static scale",
        }
        inner = f"a scale for each {self.block} under " if self.has_outer else ""
        power = f" (a power of two, by {self.rounding})" if self.rounding else ""
        clipped = f", clipped at {self.bound:g}" if self.bound else ""
        return f"{self.name} activations with {inner}{scales[self.scaling]}{power}{clipped}"


def get_activations(
    activations: object, activation_scale: object = "token"
) -> tuple[Activations | None, Tensor | None]:
    """Returns the kind that the public keywords ask for, and its static scale as float32 `[1]`."""
    named = activation_scale if isinstance(activation_scale, str) else None
    if activations is None:
        if named != "token":
            raise ValueError(
                f"activation_scale is {activation_scale!r}, "
                "which needs activations='fp8', 'int8' or 'nvfp4'"
            )
        return None, None
    if not isinstance(activations, str) or activations not in ACTIVATION_KINDS:
        names = ", ".join(map(repr, ACTIVATION_KINDS))
        raise ValueError(f"activations is {activations!r}; it must be None or one of {names}")
    if activations.startswith("mx"):
        if named not in ("token", "group"):
            raise ValueError(
                f"activation_scale is {activation_scale!r}; {activations} has only the scales of "
                "its blocks, so it must be left out"
            )
        return Activations.named(activations, "group"), None
    takes_groups = activations in ("fp8", "int8")
    scalings: tuple[Scaling, ...] = ("token", "group") if takes_groups else ("token",)
    for scaling in scalings:
        if named == scaling:
            return Activations.named(activations, scaling), None
    allowed = f"{', '.join(map(repr, scalings))}, a number, or a tensor of one element"
    scale = get_static_scale("activation_scale", activation_scale, allowed)
    return Activations.named(activations, "static"), scale


def get_static_scale(
    name: str, value: Any, allowed: str = "a number, or a tensor of one element"
) -> Tensor:
    """Returns a checked copy as float32 `[1]`: on the CPU, unless `value` is on the meta device."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex() or value.dtype == torch.bool:
            raise ValueError(f"{name} is {value.dtype} {list(value.shape)}; it must be {allowed}")
        if value.is_meta:
            return torch.empty(1, dtype=torch.float32, device="meta")
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {value!r}; it must be {allowed}")
    number: Any = value
    fits = 0 < number <= torch.finfo(torch.float32).max
    scale = torch.tensor([float(number) if fits else 0.0], dtype=torch.float32, device="cpu")
    if not scale.item():
        raise ValueError(f"{name} is {value}; it must be positive and finite in float32")
    return scale


def quantize_rows(
    x: Tensor, activations: Activations, static_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Rounds `[M, K]` to codes, with float32 scales `[M, activations.groups(K)]`.

    This is the definition, which kernels match bit for bit. Every step is in float32:

        amax  = min(amax, activations.bound), if that is set
        scale = max(amax / largest, 2**-126), or the static one
        scale = the next power of two, if `activations.rounding` is set
        code  = round(clamp(x / scale, -largest, largest)), ties to even, and 0 for NaN

    int8 has no NaN, so the scale carries it: that of a row or group which holds one is NaN.
    """
    if (static_scale is not None) != (activations.scaling == "static"):
        state = "None" if static_scale is None else "given"
        raise ValueError(f"static_scale is {state}, but these are {activations}")
    k, largest = x.shape[1], activations.largest
    groups = _by_group(x.float(), activations.groups(k))
    amax = groups.abs().amax(2).clamp(max=activations.bound or math.inf)
    if static_scale is None:
        # By a Python number, CUDA would multiply with the reciprocal and round twice.
        scales = (amax / amax.new_full((), largest)).clamp(min=SMALLEST_SCALE)
        if activations.rounding:
            mantissa = (1 << MANTISSA_BITS) - 1
            powers = (scales.view(torch.int32) + mantissa & ~mantissa).view(torch.float32)
            scales = powers.where(scales.isfinite(), scales)
    else:
        scales = static_scale.expand_as(amax).masked_fill(amax.isnan(), math.nan)
    steps = (groups / scales[..., None]).clamp(-largest, largest).nan_to_num(0.0)
    if activations.dtype == torch.int8:
        steps = steps.round()
    return steps.flatten(1)[:, :k].to(activations.dtype).contiguous(), scales


def widen_rows(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies codes by scales in float32 (float64 if that is `dtype`), and then rounds."""
    working = dtype if dtype == torch.float64 else torch.float32
    values = _by_group(codes.to(working), scales.shape[1]) * scales.to(working)[..., None]
    return values.flatten(1)[:, : codes.shape[1]].to(dtype).contiguous()


def _by_group(values: Tensor, groups: int) -> Tensor:
    """Turns `[M, K]` into `[M, groups, element]`, with zeros after a short last group."""
    if groups == 1:
        return values[:, None]
    spare = groups * ACTIVATION_GROUP - values.shape[1]
    return pad(values, (0, spare)).reshape(-1, groups, ACTIVATION_GROUP)
