"""Generates the CUDA that reads a weight tile's scales, zero points and offsets."""

import math
from typing import NamedTuple

import torch

from packmul.kernels.decoder.floats import FLOAT_TYPES, pair
from packmul.layouts.row_scales import scale_unit
from packmul.layouts.tiles import Section, WeightTile


class Array(NamedTuple):
    """A member of the decoder, and the lines that fill it from `weight_tile`."""

    name: str
    words: int
    loads: list[str]


def load(name: str, nbytes: int, address: str, pitch: int = 16) -> Array:
    """Takes 16 bytes at a time, from places `pitch` apart."""
    size = min(nbytes, 16)
    loads = [
        f"ld_shared_b{8 * size}({name} + {4 * i}, weight_tile + {i * pitch} + {address});"
        for i in range(nbytes // size)
    ]
    return Array(name, -(-nbytes // 4), loads)


def load_section(name: str, section: Section, groups: int | None = None, first: str = "0") -> Array:
    """Loads both of a lane's channels, for all groups or for so many from the `first`."""
    entry_bytes = 2 * section.dtype.itemsize
    pair = f"lane / 4 * {section.groups}" if section.pairs > 1 else "0"
    address = f"{section.offset} + ({pair} + {first}) * {entry_bytes}"
    return load(name, (groups or section.groups) * entry_bytes, address)


def widened(name: str, section: Section, group: str) -> str:
    """Returns the entry for `channel` in a group of the array `name`, as a float."""
    size, index = section.dtype.itemsize, f"(2 * {group} + channel)"
    bits = f"{name}[{index} / {4 // size}] >> {8 * size} * ({index} % {4 // size})"
    struct = {torch.float8_e4m3fn: "E4M3", torch.float8_e8m0fnu: "E8M0", torch.int8: "I8"}
    return f"{struct.get(section.dtype) or FLOAT_TYPES[section.dtype].cuda}::widen({bits})"


def two_level(tile: WeightTile, name: str, outer: str, group: str) -> str:
    """Returns a widened entry, times its outer entry if the weight tile has one."""
    value = widened(name, tile.sections[name], group)
    if (unit := scale_unit(tile.scheme)) != 1:
        return f"{value} * {1 / unit}f"
    if outer in tile.sections:
        return f"{value} * {widened(outer, tile.sections[outer], '0')}"
    return value


def scale_pair(tile: WeightTile, x_dtype: torch.dtype) -> str:
    """Returns the scales of `group` for a lane's two channels, in x's type."""
    stored, x = tile.scheme.scale_dtype, FLOAT_TYPES[x_dtype]
    if stored == x_dtype:
        return "scales[group]"
    if stored == torch.float8_e8m0fnu and x_dtype == torch.bfloat16:
        return "spread_bytes(scales[group / 2], group % 2) << 7"
    if stored == torch.float8_e4m3fn:  # like any small float: see `Floats` in values.py
        lowest = x.mantissa_bits - 3
        bits = f"spread_signed_bytes(scales[group / 2], group % 2) << {lowest}"
        rebias = pair(x.power_of_two(x.exponent_bias - 7 - int(math.log2(scale_unit(tile.scheme)))))
        return f"Input::mul({bits} & {pair(0x8000 | 0x7F << lowest)}, {rebias})"
    return "Input::pack(scale(step, 0), scale(step, 1))"
