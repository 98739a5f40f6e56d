"""8-bit activations: how a weight wants `x` rounded, and the reference for that rounding."""

import math
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

ACTIVATION_GROUP = 128
"""Columns of `x` that share a scale, where scaling is by group."""

ACTIVATION_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
SMALLEST_SCALE = 2.0**-126
"""float32's smallest normal number, and the scale of a row of zeros."""

Scaling = Literal["token", "group", "static"]
SCALINGS: tuple[Scaling, ...] = get_args(Scaling)
ActivationScale = Literal["token", "group"] | float | Tensor


class Activations(NamedTuple):
    """What `x` is rounded to before it meets a weight. A static scale is the weight's data."""

    dtype: torch.dtype  # float8_e4m3fn or int8
    scaling: Scaling

    @property
    def name(self) -> str:
        return "int8" if self.dtype == torch.int8 else "fp8"

    @property
    def largest(self) -> int:
        """The greatest magnitude of a code."""
        return 127 if self.dtype == torch.int8 else 448

    def groups(self, k: int) -> int:
        """Scales in a row of `k` columns."""
        return -(-k // ACTIVATION_GROUP) if self.scaling == "group" else 1

    def __str__(self) -> str:
        scales = {
            "token": "a scale for each token",
            "group": f"a scale for each {ACTIVATION_GROUP}",
            "static": "a static scale",
        }
        return f"{self.name} activations with {scales[self.scaling]}"


def get_activations(
    activations: object, activation_scale: object = "token"
) -> tuple[Activations | None, Tensor | None]:
    """What these two public keywords ask for: the kind, and its static scale as float32 `[1]`."""
    named = activation_scale if isinstance(activation_scale, str) else None
    if activations is None:
        if named != "token":
            raise ValueError(
                f"activation_scale is {activation_scale!r}, which needs activations='fp8' or 'int8'"
            )
        return None, None
    if not isinstance(activations, str) or activations not in ACTIVATION_DTYPES:
        raise ValueError(f"activations is {activations!r}; it must be None, 'fp8' or 'int8'")
    dtype = ACTIVATION_DTYPES[activations]
    if named in ("token", "group"):
        return Activations(dtype, "token" if named == "token" else "group"), None
    allowed = "'token', 'group', a number, or a tensor of one element"
    return Activations(dtype, "static"), get_static_scale(
        "activation_scale", activation_scale, allowed
    )


def get_static_scale(
    name: str, value: Any, allowed: str = "a number, or a tensor of one element"
) -> Tensor:
    """A checked copy as float32 `[1]`: on the CPU, unless `value` is on the meta device."""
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

        scale = max(amax / largest, 2**-126), or the static one
        code  = round(clamp(x / scale, -largest, largest)), ties to even, and 0 for NaN

    int8 has no NaN, so the scale carries it: that of a row or group which holds one is NaN.
    """
    if (static_scale is not None) != (activations.scaling == "static"):
        state = "None" if static_scale is None else "given"
        raise ValueError(f"static_scale is {state}, but these are {activations}")
    k, largest = x.shape[1], activations.largest
    groups = _by_group(x.float(), activations.groups(k))
    amax = groups.abs().amax(2)
    if static_scale is None:
        # By a Python number, CUDA would multiply with the reciprocal and round twice.
        scales = (amax / amax.new_full((), largest)).clamp(min=SMALLEST_SCALE)
    else:
        scales = static_scale.expand_as(amax).masked_fill(amax.isnan(), math.nan)
    steps = (groups / scales[..., None]).clamp(-largest, largest).nan_to_num(0.0)
    if activations.dtype == torch.int8:
        steps = steps.round()
    return steps.flatten(1)[:, :k].to(activations.dtype).contiguous(), scales


def widen_rows(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`codes * scales`, multiplied in float32 (float64 if that is `dtype`) and then rounded."""
    working = torch.promote_types(dtype, torch.float32)
    values = _by_group(codes.to(working), scales.shape[1]) * scales.to(working)[..., None]
    return values.flatten(1)[:, : codes.shape[1]].to(dtype).contiguous()


def _by_group(values: Tensor, groups: int) -> Tensor:
    """`[M, K]` -> `[M, groups, element]`, with zeros after a short last group."""
    if groups == 1:
        return values[:, None]
    spare = groups * ACTIVATION_GROUP - values.shape[1]
    return pad(values, (0, spare)).reshape(-1, groups, ACTIVATION_GROUP)
