"""The stored form of a weight: plain CPU tensors that mean the same on every machine.

Files in this form outlive the code, so it only ever grows. A reader refuses a version, a header
field or a format that it does not know. docs/api.md is the specification.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packmul.formats import FLOAT_DTYPES, FORMATS, GROUP_SIZES, Quantized, Scheme, dtype_name
from packmul.formats.bits import pack_bits, stream_bytes, unpack_bits
from packmul.layouts.base import row_ranges
from packmul.weight import checks
from packmul.weight.create import from_blocks
from packmul.weight.tensor import Weight, implements

VERSION = 1
PARTS = ("header", "codes", "scales", "zeros")

_MAX_HEADER_BYTES = 1 << 16
_CHOICES: dict[str, list[object]] = {
    "version": [VERSION],  # first, as another version explains whatever else is amiss
    "format": [*FORMATS],
    "group_size": [*GROUP_SIZES, None],
    "scale_dtype": [*map(dtype_name, FLOAT_DTYPES)],
    "zeros": [None, "integer"],
}


def to_state(w: Weight) -> dict[str, Tensor]:
    """Copies `w` to the CPU a block at a time."""
    scheme, n, k = w._layout.scheme, w._layout.n, w._layout.k
    header = {
        "version": VERSION,
        "format": scheme.format.name,
        "shape": [n, k],
        "group_size": scheme.group_size,
        "scale_dtype": dtype_name(scheme.scale_dtype),
        "zeros": "integer" if scheme.has_zeros else None,
    }
    device = "meta" if w.is_meta else "cpu"
    state = {
        name: torch.empty(shape, dtype=dtype, device=device)
        for name, (shape, dtype) in _tensors(scheme, n, k).items()
    }
    for rows, block in () if w.is_meta else w._layout.blocks_of(w._packed):
        state["codes"][rows] = pack_bits(block.codes, scheme.format.bits)
        state["scales"][rows] = block.scales
        if block.zeros is not None:
            state["zeros"][rows] = block.zeros
    text = list(json.dumps(header).encode())
    return {"header": torch.tensor(text, dtype=torch.uint8, device="cpu"), **state}


@dataclass(frozen=True)
class Stored:
    """A state that has passed every check, so that writing it cannot fail half way."""

    scheme: Scheme
    n: int
    k: int
    packed: Quantized  # its codes are still a bit stream

    @staticmethod
    def parse(state: Mapping[str, object], prefix: str = "") -> "Stored":
        """Reads the entries of `state` whose names are `prefix` and a part's name."""

        def part(name: str) -> Tensor:
            if prefix + name not in state:
                raise ValueError(f"{prefix}{name} is missing")
            return checks.check_dense(prefix + name, state[prefix + name]).detach()

        scheme, n, k = _parse_header(f"{prefix}header", part("header"))
        for name, (shape, dtype) in _tensors(scheme, n, k).items():
            found = part(name)
            if (found.shape, found.dtype) != (shape, dtype):
                raise ValueError(
                    f"{prefix}{name} is {found.dtype} {list(found.shape)}; "
                    f"its header calls for {dtype} {list(shape)}"
                )
            if found.is_meta and not part("codes").is_meta:
                raise ValueError(f"{prefix}{name} is on the meta device, but the codes are not")
        if not scheme.has_zeros and f"{prefix}zeros" in state:
            raise ValueError(f"{prefix}zeros is present, but its header calls for none")
        packed = Quantized(
            part("codes"), part("scales"), part("zeros") if scheme.has_zeros else None
        )
        stored, first_row = Stored(scheme, n, k, packed), 0
        for block in () if packed.codes.is_meta else stored.blocks(packed.codes.device):
            checks.check_values(scheme, block, first_row, prefix)
            first_row += len(block.codes)
        return stored

    def blocks(self, device: torch.device) -> Iterator[Quantized]:
        for rows in row_ranges(self.n, self.k, device):
            stream, scales, zeros, *_ = self.packed.take(rows).to(device)
            yield Quantized(unpack_bits(stream, self.scheme.format.bits, self.k), scales, zeros)

    def to_weight(self, dtype: torch.dtype, device: torch.device) -> Weight:
        return from_blocks(self.scheme, self.n, self.k, self.blocks(device), dtype, device)


def _tensors(scheme: Scheme, n: int, k: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
    """The shape and dtype of each part that follows the header."""
    tensors = {
        "codes": ((n, stream_bytes(k, scheme.format.bits)), torch.uint8),
        "scales": ((n, scheme.groups(k)), scheme.scale_dtype),
    }
    if scheme.has_zeros:
        tensors["zeros"] = ((n, scheme.groups(k)), torch.uint8)
    return tensors


def _parse_header(name: str, header: Tensor) -> tuple[Scheme, int, int]:
    if header.dtype != torch.uint8 or header.dim() != 1 or len(header) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"{name} is {header.dtype} {list(header.shape)}; "
            f"it must be a torch.uint8 vector of at most {_MAX_HEADER_BYTES} bytes"
        )
    if header.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no data")
    try:
        return _parse_fields(json.loads(bytes(header.tolist())))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged, or from a newer packmul: {error}") from None


def _parse_fields(fields: object) -> tuple[Scheme, int, int]:
    if not isinstance(fields, dict):
        raise ValueError("it must hold a JSON object")
    for field, allowed in _CHOICES.items():
        value = fields.get(field, "missing")
        # To Python, though not to JSON, true and 1.0 equal 1.
        if not any(type(value) is type(choice) and value == choice for choice in allowed):
            raise ValueError(f"{field} is {value!r}; it must be one of {json.dumps(allowed)}")
    if unknown := sorted(fields.keys() - _CHOICES.keys() - {"shape"}):
        raise ValueError(f"it has the unknown fields {unknown}")
    shape = fields.get("shape")
    if not isinstance(shape, list) or any(type(size) is not int for size in shape):
        raise ValueError(f"shape is {shape!r}; it must be a list of integers")
    checks.check_matrix("the weight", tuple(shape))
    scale_dtype, has_zeros = getattr(torch, fields["scale_dtype"]), fields["zeros"] is not None
    scheme = Scheme(FORMATS[fields["format"]], fields["group_size"], scale_dtype, has_zeros)
    return scheme, shape[0], shape[1]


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
