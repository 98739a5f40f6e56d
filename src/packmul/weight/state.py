"""The stored form of a weight: plain CPU tensors that mean the same on every machine.

Files in this form outlive the code, so it only ever grows. A reader refuses a version, a header
field or a format that it does not know. docs/api.md is the specification.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packmul.formats import Quantized, Scheme
from packmul.formats.activations import get_static_scale
from packmul.formats.bits import pack_bits, stream_bytes, unpack_bits
from packmul.layouts.base import row_ranges
from packmul.weight import checks
from packmul.weight.create import assemble
from packmul.weight.header import Header
from packmul.weight.order import Order, check_order
from packmul.weight.streams import Lead, Source, each_matrix, naming_expert
from packmul.weight.tensor import Weight, implements

PARTS = ("header", *Quantized._fields, "columns", "x_scale")


def header_of(w: Weight) -> Header:
    layout = w._layout
    return Header(layout.scheme, tuple(w.shape), None if w._order is None else layout.k)


def part_names(w: Weight) -> list[str]:
    """Names those of `PARTS` that this weight has."""
    return ["header", *_tensors(header_of(w))]


def to_state(w: Weight) -> dict[str, Tensor]:
    """Copies `w` to the CPU a block at a time."""
    header, device = header_of(w), "meta" if w.is_meta else "cpu"
    state = {
        name: torch.empty(shape, dtype=dtype, device=device)
        for name, (shape, dtype) in _tensors(header).items()
    }
    for index, matrix in enumerate(() if w.is_meta else w._matrices()):
        for rows in matrix.ranges():
            block, at = matrix.read(rows), (index, rows) if w._lead else rows
            block = block._replace(codes=pack_bits(block.codes, header.scheme.format.bits))
            for name, part in block._asdict().items():
                if part is not None:
                    state[name].view(part.dtype)[at] = part
    for name, part in {"columns": w._columns, "x_scale": w._x_scale}.items():
        if part is not None:
            state[name].copy_(part)
    return {"header": header.to_tensor(), **state}


@dataclass(frozen=True)
class Stored:
    """Holds a state that has passed every check, so that writing it cannot fail half way."""

    header: Header
    packed: Quantized  # `[*lead, N, ...]`; its codes are still a bit stream
    order: Order | None
    x_scale: Tensor | None

    @property
    def scheme(self) -> Scheme:
        return self.header.scheme

    @property
    def lead(self) -> Lead:
        return self.header.shape[:-2]

    @staticmethod
    def parse(state: Mapping[str, object], prefix: str = "") -> "Stored":
        """Reads the entries of `state` whose names are `prefix` and a part's name."""

        def part(name: str) -> Tensor:
            if prefix + name not in state:
                raise ValueError(f"{prefix}{name} is missing")
            return checks.check_dense(prefix + name, state[prefix + name]).detach()

        header = Header.parse(f"{prefix}header", part("header"))
        parts = {}
        for name, (shape, dtype) in _tensors(header).items():
            found = parts[name] = part(name)
            if (found.shape, found.dtype) != (shape, dtype):
                raise ValueError(
                    f"{prefix}{name} is {found.dtype} {list(found.shape)}; "
                    f"its header calls for {dtype} {list(shape)}"
                )
            if found.is_meta and not parts["codes"].is_meta:
                raise ValueError(f"{prefix}{name} is on the meta device, but the codes are not")
        for name in PARTS[1:]:
            if name not in parts and prefix + name in state:
                raise ValueError(f"{prefix}{name} is present, but its header calls for none")
        order = Order(parts.pop("columns"), header.shape[-1]) if "columns" in parts else None
        x_scale = parts.pop("x_scale", None)
        parts["scales"] = parts["scales"].view(header.scheme.scale_dtype)
        stored = Stored(header, Quantized(**parts), order, x_scale)
        if not stored.packed.codes.is_meta:
            stored._check_values(prefix)
        return stored

    def source(self, device: torch.device) -> Source:
        """Returns the contents, with each block unpacked on `device`."""
        matrices = [self._blocks(device, index) for index in range(math.prod(self.lead))]
        n, k = self.header.shape[-2:]
        shape = self.lead, n, self.header.ordered_k or k
        return Source(self.header.scheme, *shape, matrices, self.order, self.x_scale)

    def to_weight(self, dtype: torch.dtype, device: torch.device) -> Weight:
        return assemble(self.source(device), dtype, device)

    def _blocks(self, device: torch.device, index: int) -> Iterator[Quantized]:
        """Yields the rows of one matrix, with their columns as they are stored."""
        scheme, shape, ordered_k = self.header
        k, matrix = ordered_k or shape[-1], self._matrix(index)
        for rows in row_ranges(shape[-2], k, device, experts=math.prod(self.lead)):
            block = matrix.take(rows).to(device)
            yield block._replace(codes=unpack_bits(block.codes, scheme.format.bits, k))

    def _matrix(self, index: int) -> Quantized:
        return self.packed.map(lambda part: part[index]) if self.lead else self.packed

    def _check_values(self, prefix: str) -> None:
        scheme, shape, _ = self.header
        format, device = scheme.format, self.packed.codes.device
        if self.x_scale is not None:
            get_static_scale(f"{prefix}x_scale", self.x_scale)
        orders = [] if self.order is None else each_matrix(self.order.columns, self.lead)
        for index in range(math.prod(self.lead)):
            with naming_expert(index, self.lead):
                checks.check_scales(scheme, self._matrix(index), prefix=prefix)
                if orders:
                    check_order(f"{prefix}columns", Order(orders[index], shape[-1]))
                first_row = 0
                for block in () if format.uses_every_code else self._blocks(device, index):
                    checks.check_codes(f"{prefix}codes", block.codes, format, first_row)
                    first_row += len(block.codes)


def _tensors(header: Header) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Returns the shape and dtype of each part that follows the header."""
    scheme, rows, k = header.scheme, header.shape[:-1], header.ordered_k or header.shape[-1]
    tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "codes": ((*rows, stream_bytes(k, scheme.format.bits)), torch.uint8)
    }
    for name, (columns, dtype) in scheme.group_parts(k).items():
        # Neither pickle nor safetensors takes every 8-bit float, so those are stored as bytes.
        as_bytes = dtype.is_floating_point and dtype.itemsize == 1
        tensors[name] = (*rows, columns), torch.uint8 if as_bytes else dtype
    if header.ordered_k is not None:
        tensors["columns"] = (*rows[:-1], k), torch.int32
    if scheme.has_static_scale:
        tensors["x_scale"] = (1,), torch.float32
    return tensors


@implements(Tensor.__reduce_ex__)
def _pickle(w: Weight, protocol: int) -> tuple[Any, ...]:
    # A tensor carries the dtype and device, so that `torch.load(map_location=...)` applies.
    like = torch.zeros(1, dtype=w.dtype, device=w.device)
    return unpickle, (to_state(w), like, isinstance(w, torch.nn.Parameter))


def unpickle(state: dict[str, Tensor], like: Tensor, is_parameter: bool) -> Tensor:
    """Pickles name this function, so it cannot be moved or renamed."""
    w = Stored.parse(state).to_weight(like.dtype, like.device)
    return torch.nn.Parameter(w, requires_grad=False) if is_parameter else w


torch.serialization.add_safe_globals([unpickle])
