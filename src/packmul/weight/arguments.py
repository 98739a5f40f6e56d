"""Turns a weight's contents back into the arguments of `pack`."""

from typing import Any

import torch

from packmul.formats import FLOAT_DTYPES, FORMATS, Codebook, Format, Quantized, Scheme
from packmul.weight.streams import Source


def public_format(format: Format) -> str | Codebook:
    """Returns a format as `quantize` and `pack` take it."""
    return format.name if FORMATS.get(format.name) == format else Codebook(format.values)


def pack_arguments(source: Source, dtype: torch.dtype) -> dict[str, Any]:
    """Leaves out the options that the weight does not use. The tensors are copies."""
    scheme = source.scheme
    rows = Quantized.cat([block for matrix in source.matrices for block in matrix])
    whole = rows.map(lambda part: part.unflatten(0, (*source.lead, source.n)))
    found: dict[str, Any] = {
        "codes": whole.codes,
        "format": public_format(scheme.format),
        "scales": whole.scales,
        "offsets" if scheme.zero_kind == "offset" else "zeros": whole.zeros,
        "outer_offsets": whole.outer_offsets,
    }
    if scheme.zero_kind == "float":
        found["zero_kind"] = "float"
    if scheme.outer is not None:
        found["outer_divisors" if scheme.outer.divides else "outer_scales"] = whole.outer_scales
        found["outer_group_size"] = scheme.outer.group_size
    if source.order is not None:
        places = source.order.places()
        found["codes"] = whole.codes.take_along_dim(places.unsqueeze(-2), -1)
        found["g_idx"] = (places // (scheme.group_size or source.k)).int()
    if dtype != (scheme.scale_dtype if scheme.scale_dtype in FLOAT_DTYPES else torch.bfloat16):
        found["dtype"] = dtype
    found |= _activations(scheme, source.x_scale)
    given = {name: value for name, value in found.items() if value is not None}
    return given | {"group_size": scheme.group_size}


def _activations(scheme: Scheme, static_scale: torch.Tensor | None) -> dict[str, Any]:
    if (kind := scheme.activations) is None:
        return {}
    return {
        "activations": kind.name,
        "activation_scale": kind.scaling if static_scale is None else static_scale.clone(),
        "activation_rounding": kind.rounding,
        "activation_bound": kind.bound,
    }
