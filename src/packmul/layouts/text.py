"""Layouts as text, which is how torch's operators and compile caches carry them.

The text holds every field, so it means the same in any process.
"""

from ast import literal_eval
from dataclasses import fields
from functools import cache

import torch

from packmul.formats import FORMATS, Activations, Outer, Scheme, TableFormat, dtype_name
from packmul.layouts.base import Layout
from packmul.layouts.panels import PanelLayout
from packmul.layouts.rows import RowLayout
from packmul.layouts.tiles import TiledLayout

# Exported programs hold these words, so they cannot follow the names of the classes.
_WORDS: dict[type[Layout], str] = {
    PanelLayout: "PanelLayout",
    TiledLayout: "RecordLayout",
    RowLayout: "RowLayout",
}
_KINDS = {word: kind for kind, word in _WORDS.items()}
_PLAIN_FIELDS = ("group_size", "has_zeros", "zero_kind")


def layout_to_text(layout: Layout) -> str:
    """Returns a text such as `RowLayout int4 float16 group_size=128 ... n=64 k=256 ...`."""
    scheme, format, outer = layout.scheme, layout.scheme.format, layout.scheme.outer
    values = {name: getattr(scheme, name) for name in _PLAIN_FIELDS}
    if outer is not None:
        values["outer"] = outer.group_size, dtype_name(outer.dtype), outer.divides
    if (kind := scheme.activations) is not None:
        values["activations"] = kind.name, kind.scaling, kind.rounding, kind.bound
    if FORMATS.get(format.name) != format:
        values["table"] = format.bits, format.usual_group_size, format.values
    values |= {f.name: getattr(layout, f.name) for f in fields(layout) if f.name != "scheme"}
    head = f"{_WORDS[type(layout)]} {format.name} {dtype_name(scheme.scale_dtype)}"
    return " ".join([head, *(f"{name}={v!r}".replace(" ", "") for name, v in values.items())])


@cache
def layout_from_text(text: str) -> Layout:
    kind, name, scale_dtype, *pairs = text.split()
    values = {key: literal_eval(value) for key, value in (pair.split("=") for pair in pairs)}
    format = TableFormat(name, *values.pop("table")) if "table" in values else FORMATS[name]
    plain = {key: values.pop(key) for key in _PLAIN_FIELDS}
    outer = None
    if "outer" in values:
        size, dtype, divides = values.pop("outer")
        outer = Outer(size, getattr(torch, dtype), divides)
    if "activations" in values:
        plain["activations"] = Activations.named(*values.pop("activations"))
    scheme = Scheme(format, scale_dtype=getattr(torch, scale_dtype), outer=outer, **plain)
    return _KINDS[kind](scheme, **values)
