"""Layouts as text, which is how torch's operators and compile caches carry them.

The text holds every field, so it means the same in any process.
"""

from ast import literal_eval
from dataclasses import fields
from functools import cache

import torch

from packmul.formats import Scheme, dtype_name, get_format
from packmul.layouts.base import Layout
from packmul.layouts.panels import PanelLayout
from packmul.layouts.records import RecordLayout
from packmul.layouts.rows import RowLayout

_KINDS: dict[str, type[Layout]] = {k.__name__: k for k in (PanelLayout, RecordLayout, RowLayout)}


def layout_to_text(layout: Layout) -> str:
    """For example `RowLayout int4 float16 group_size=128 has_zeros=False n=64 k=256 ...`."""
    scheme = layout.scheme
    values = {"group_size": scheme.group_size, "has_zeros": scheme.has_zeros}
    values |= {f.name: getattr(layout, f.name) for f in fields(layout) if f.name != "scheme"}
    head = f"{type(layout).__name__} {scheme.format.name} {dtype_name(scheme.scale_dtype)}"
    return " ".join([head, *(f"{name}={value!r}" for name, value in values.items())])


@cache
def layout_from_text(text: str) -> Layout:
    kind, format, scale_dtype, *pairs = text.split()
    values = {name: literal_eval(value) for name, value in (pair.split("=") for pair in pairs)}
    group_size, has_zeros = values.pop("group_size"), values.pop("has_zeros")
    scheme = Scheme(get_format(format), group_size, getattr(torch, scale_dtype), has_zeros)
    return _KINDS[kind](scheme, **values)
