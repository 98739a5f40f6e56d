"""The header of a weight's stored form: its scheme and shape, as JSON."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul.formats import (
    FLOAT_DTYPES,
    FORMATS,
    SCALE_DTYPES,
    Activations,
    Outer,
    Scheme,
    dtype_name,
    table_format,
)
from packmul.formats.activations import ACTIVATION_KINDS, ROUNDINGS, SCALINGS
from packmul.weight import checks

VERSION = 1

_MAX_BYTES = 1 << 16
_CHOICES: dict[str, list[object]] = {
    "version": [VERSION],  # first, as another version explains whatever else is amiss
    "format": [*FORMATS, "codebook"],
    "scale_dtype": [*map(dtype_name, SCALE_DTYPES)],
    "zeros": [None, "integer", "float", "offset"],
}
_OUTER_CHOICES: dict[str, list[object]] = {
    "dtype": [*map(dtype_name, FLOAT_DTYPES)],
    "divides": [False, True],
}
_ACTIVATION_CHOICES: dict[str, list[object]] = {
    "format": [*ACTIVATION_KINDS],
    "scaling": [*SCALINGS],
    "rounding": [None, *ROUNDINGS],
}


class Header(NamedTuple):
    scheme: Scheme
    shape: tuple[int, ...]
    ordered_k: int | None  # with act-order, the number of stored columns

    def __str__(self) -> str:
        order = f", act-order in {self.ordered_k} stored columns" if self.ordered_k else ""
        return f"{list(self.shape)}, {self.scheme}{order}"

    def to_tensor(self) -> Tensor:
        scheme = self.scheme
        fields: dict[str, object] = {
            "version": VERSION,
            "format": scheme.format.name,
            "shape": list(self.shape),
            "group_size": scheme.group_size,
            "scale_dtype": dtype_name(scheme.scale_dtype),
            "zeros": scheme.zero_kind if scheme.has_zeros else None,
        }
        if FORMATS.get(scheme.format.name) != scheme.format:
            fields |= {"format": "codebook", "values": scheme.format.values}
        if scheme.outer is not None:
            fields["outer"] = scheme.outer._asdict() | {"dtype": dtype_name(scheme.outer.dtype)}
        if self.ordered_k is not None:
            fields["columns"] = self.ordered_k
        if (activations := scheme.activations) is not None:
            kind = {"format": activations.name, "scaling": activations.scaling}
            rules = {"rounding": activations.rounding, "bound": activations.bound}
            fields["activations"] = kind | {name: rule for name, rule in rules.items() if rule}
        return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8, device="cpu")

    @staticmethod
    def parse(name: str, text: Tensor) -> "Header":
        if text.dtype != torch.uint8 or text.dim() != 1 or len(text) > _MAX_BYTES:
            raise ValueError(
                f"{name} is {text.dtype} {list(text.shape)}; "
                f"it must be a torch.uint8 vector of at most {_MAX_BYTES} bytes"
            )
        if text.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no data")
        try:
            return _parse_fields(json.loads(bytes(text.tolist())))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{name} is damaged, or from a newer packmul: {error}") from None


def _parse_fields(value: object) -> Header:
    others = {"shape", "group_size", "values", "outer", "columns", "activations"}
    fields = _object("it", value, _CHOICES, others)
    shape = fields.get("shape")
    if not isinstance(shape, list) or any(type(size) is not int for size in shape):
        raise ValueError(f"shape is {shape!r}; it must be a list of integers")
    checks.check_shape("the weight", shape)
    if ("values" in fields) != (fields["format"] == "codebook"):
        raise ValueError("a codebook has values, and no other format does")
    format = table_format(fields["values"]) if "values" in fields else FORMATS[fields["format"]]
    outer = activations = None
    if "outer" in fields:
        level = _object("outer", fields["outer"], _OUTER_CHOICES, {"group_size"})
        outer = Outer(_group_size(level), getattr(torch, level["dtype"]), level["divides"])
    if "activations" in fields:
        kind: Any = _object(
            "activations", fields["activations"], _ACTIVATION_CHOICES, {"bound"}, rounding=None
        )
        activations = Activations.named(*map(kind.get, ("format", "scaling", "rounding", "bound")))
    scale_dtype, zeros = getattr(torch, fields["scale_dtype"]), fields["zeros"]
    scheme = Scheme(
        format, _group_size(fields), scale_dtype, bool(zeros), zeros, outer, activations
    )
    k, columns = shape[-1], fields.get("columns")
    if "columns" in fields:
        if type(columns) is not int or not k <= columns <= checks.MAX_DIMENSION:
            raise ValueError(f"columns is {columns!r}; it must be an integer of at least {k}")
        checks.check_takes_order("it has columns", scheme)
    return Header(scheme, tuple(shape), columns)


def _object(
    name: str,
    fields: object,
    choices: dict[str, list[object]],
    others: set[str],
    **defaults: object,
) -> dict[str, Any]:
    """Returns a JSON object that has one of the choices for each field, and maybe `others`."""
    if not isinstance(fields, dict):
        raise ValueError(f"{name} must hold a JSON object")
    fields = defaults | fields
    for field, allowed in choices.items():
        value = fields.get(field, "missing")
        # To Python, though not to JSON, true and 1.0 equal 1.
        if not any(type(value) is type(choice) and value == choice for choice in allowed):
            raise ValueError(f"{field} is {value!r}; it must be one of {json.dumps(allowed)}")
    if unknown := sorted(fields.keys() - choices.keys() - others):
        raise ValueError(f"{name} has the unknown fields {unknown}")
    return fields


def _group_size(fields: dict[str, Any]) -> int | None:
    size = fields.get("group_size", "missing")
    if size is not None and type(size) is not int:
        raise ValueError(f"group_size is {size!r}; it must be an integer or null")
    return size
