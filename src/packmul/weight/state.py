"""The stored form of a weight: plain CPU tensors that mean the same on every machine.

Files in this form outlive the code, so it only ever grows. A reader refuses a version, a header
field or a format that it does not know. docs/api.md is the specification.
"""

import json
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packmul.formats import FLOAT_DTYPES, Quantized, Scheme, dtype_name
from packmul.formats.bits import pack_bits, stream_bytes, unpack_bits
from packmul.layouts.base import row_ranges
from packmul.weight import checks
from packmul.weight.create import from_blocks, make_scheme
from packmul.weight.tensor import Weight, implements

VERSION = 1
PARTS = ("header", "codes", "scales", "zeros")

_MAX_HEADER_BYTES = 1 << 16
_FIELDS = {"version", "format", "shape", "group_size", "scale_dtype", "zeros"}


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
    for rows, block in w._layout.blocks_of(w._packed):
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
        if not scheme.has_zeros and f"{prefix}zeros" in state:
            raise ValueError(f"{prefix}zeros is present, but its header calls for none")
        packed = Quantized(
            part("codes"), part("scales"), part("zeros") if scheme.has_zeros else None
        )
        checks.check_groups(scheme, n, k, packed, prefix)
        return Stored(scheme, n, k, packed)

    def blocks(self, device: torch.device) -> Iterator[Quantized]:
        for rows in row_ranges(self.n, self.k, device):
            stream, scales, zeros = self.packed.take(rows).to(device)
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
    try:
        fields = json.loads(bytes(header.tolist()))
        if fields["version"] != VERSION:
            raise ValueError(f"version is {fields['version']!r}; this packmul reads {VERSION}")
        if set(fields) != _FIELDS:
            raise ValueError(f"its fields are {sorted(fields)}; they must be {sorted(_FIELDS)}")
        if fields["zeros"] not in (None, "integer"):
            raise ValueError(f"zeros is {fields['zeros']!r}; it must be null or 'integer'")
        dtypes = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
        if (dtype := dtypes.get(fields["scale_dtype"])) is None:
            raise ValueError(f"scale_dtype is {fields['scale_dtype']!r}, not in {list(dtypes)}")
        n, k = map(operator.index, fields["shape"])
        checks.check_matrix("the weight", (n, k))
        scheme = make_scheme(fields["format"], fields["group_size"], dtype, not fields["zeros"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{name} is damaged, or from a newer packmul: {error}") from None
    return scheme, n, k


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
