"""Reads the header of a GGUF file.

The `gguf` package's reader makes several array objects for every word of the vocabulary: 470 MB
and 23 s for 150,000 words and their merges. This one skips the arrays that a model does not need,
and checks every length.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from packmul.checkpoints.limits import MAX_LAYERS, MAX_SIZE

MAX_ENTRIES = 1 << 16  # metadata keys, and tensors
# This limits the strings and the short arrays' numbers together, and each long array that is kept.
MAX_ITEMS = 1 << 22
MAX_STRING_BYTES = 128 << 20

TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"

_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class TensorInfo:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]  # outermost first, as in torch
    type: int

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def check_rows(self, multiple: int, heads: int) -> None:
        if (rows := self.shape[0]) % multiple:
            raise ValueError(
                f"{self} has {rows} rows, which do not make the {heads} heads of its metadata"
            )


def read_header(path: Path) -> tuple[dict[str, Any], list[TensorInfo]]:
    """Returns the metadata, and where the tensors lie.

    It keeps the arrays `TOKENS`, `TOKEN_TYPES` and `SUPPRESSED`, and arrays of numbers that are
    short enough to have one for each layer. Any other array is replaced by a description.
    """
    with path.open("rb") as file:
        try:
            return _Parser(file, path).parse()
        except ValueError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None


class _Parser:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file, self.path, self.left = file, path, path.stat().st_size
        self.items = 0

    def parse(self) -> tuple[dict[str, Any], list[TensorInfo]]:
        if self.bytes(4) != b"GGUF":
            raise ValueError("it does not start as a GGUF file does")
        if (version := self.number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}; packmul reads little-endian 2 and 3")
        tensor_count, key_count = self.number("Q"), self.number("Q")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES:,} tensors or keys")
        metadata = dict(self.pair() for _ in range(key_count))
        listed = [
            (self.string(), self.shape(), self.number("I"), self.number("Q"))
            for _ in range(tensor_count)
        ]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0:
            raise ValueError(f"general.alignment is {alignment!r}")
        start = self.file.tell() + -self.file.tell() % alignment
        return metadata, [
            TensorInfo(name, self.path, start + offset, shape, kind)
            for name, shape, kind, offset in listed
        ]

    def expect(self, count: int) -> None:
        if count > self.left:
            raise ValueError("it ends inside its header")

    def bytes(self, count: int) -> bytes:
        self.expect(count)
        self.left -= count
        return self.file.read(count)

    def skip(self, count: int) -> None:
        self.expect(count)
        self.left -= count
        self.file.seek(count, 1)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.bytes(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        self.expect(size := self.number("Q"))
        if size > MAX_STRING_BYTES:
            raise ValueError(f"it has a string of more than {MAX_STRING_BYTES:,} bytes")
        return self.bytes(size).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        if not 1 <= (count := self.number("I")) <= _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {count} dimensions")
        sizes = [self.number("Q") for _ in range(count)]
        if max(sizes) > MAX_SIZE:
            raise ValueError(f"a tensor has a dimension of {max(sizes):,}, past {MAX_SIZE:,}")
        return tuple(reversed(sizes))

    def pair(self) -> tuple[str, Any]:
        key, kind = self.string(), self.number("I")
        if kind == _ARRAY:
            return key, self.array(key)
        return key, self.string() if kind == _STRING else self.number(_scalar(kind))

    def array(self, key: str) -> list[Any] | str:
        kind, count = self.number("I"), self.number("Q")
        size = 8 if kind == _STRING else struct.calcsize(f"<{_scalar(kind)}")
        self.expect(size * count)
        is_short = kind != _STRING and count <= MAX_LAYERS
        is_kept = is_short or key in (TOKENS, TOKEN_TYPES, SUPPRESSED)
        self.items += count if kind == _STRING or is_short else 0
        if self.items > MAX_ITEMS or (is_kept and count > MAX_ITEMS):
            raise ValueError(f"{key} takes its arrays past {MAX_ITEMS:,} items")
        if is_kept and kind == _STRING:
            return [self.string() for _ in range(count)]
        if is_kept:
            return list(struct.unpack(f"<{count}{_scalar(kind)}", self.bytes(size * count)))
        if kind == _STRING:
            for _ in range(count):
                self.skip(self.number("Q"))
        else:
            self.skip(size * count)
        return f"an array of {count}"


def _scalar(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"a value has the unknown type {kind}")
    return _SCALARS[kind]
