"""What a call launches, written down before any address is known.

A `Recipe` lists a call's outputs, its workspace and its steps. Tensors appear in it as `Buffer`s.
Each kernel has a function that takes a recipe and buffers, and adds its launch; moe/combine.py is
a short example. ops/prepared.py compiles a recipe and runs it.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from packmul.hardware import RESERVED_SHARED_BYTES, SHARED_UNIT, Hardware
from packmul.kernels.sources import definitions, headers
from packmul.runtime import Binary, LaunchShape, Program, build
from packmul.runtime.gpu import TENSOR_MAP_BYTES

COPY_BYTES = 16  # cp.async and TMA want this alignment, and move no less
WORKSPACE = 1000  # the `base` of a temporary, which lies beyond any input's or output's
MAX_PITCH = 2**32 - 1  # with 32 bits, one instruction finds a row

_TEMPORARY_ALIGNMENT = 512  # as from torch's allocator
_NUMBER_CODES = {"int": "i", "u32": "I", "i64": "q", "float": "f"}

Shape = tuple[int, ...]


class Buffer(NamedTuple):
    """A tensor that lacks only its address."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    base: int = WORKSPACE  # which of the call's tensors it lies in: inputs count first
    offset: int = 0  # in bytes, from that tensor's address
    skew: int = 0  # that address modulo `COPY_BYTES`

    @staticmethod
    def of(tensor: Tensor, base: int) -> "Buffer":
        skew = tensor.data_ptr() % COPY_BYTES
        return Buffer(tensor.shape, tensor.stride(), tensor.dtype, base, 0, skew)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def pitch(self) -> int:
        """The bytes from one row of a matrix to the next."""
        return self.strides[0] * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes from the first element to the end of the last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in dims)

    @property
    def row_stride(self) -> int:
        """The elements between rows if they are dense, evenly spaced and apart; otherwise 0."""
        *outer, (columns, step) = zip(self.shape, self.strides, strict=True)
        if self.is_contiguous:
            return columns
        outer = [(size, stride) for size, stride in outer if size > 1]
        even = all(above == size * stride for (_, above), (size, stride) in pairwise(outer))
        if not outer or not even or (step != 1 and columns > 1) or outer[-1][1] < columns:
            return 0
        return outer[-1][1]

    @property
    def has_aligned_rows(self) -> bool:
        """Whether a kernel can copy its rows whole."""
        pitch, width = (self.dtype.itemsize * size for size in (self.row_stride, self.shape[-1]))
        return 0 < pitch <= MAX_PITCH and (pitch | width | self.skew) % COPY_BYTES == 0

    def at(self, offset: int) -> "Buffer":
        """Returns it moved on by `offset` bytes."""
        return self._replace(offset=self.offset + offset)

    def view_of(self, base: Tensor) -> Tensor:
        base = base.view(self.dtype)
        start = base.storage_offset() + self.offset // self.dtype.itemsize
        return base.as_strided(self.shape, self.strides, start)


class Number(NamedTuple):
    """An input that is a Python number. A kernel gets it as a double."""

    base: int


class TensorMap(NamedTuple):
    """The TMA descriptor of a matrix, which is encoded once its address is known."""

    matrix: Buffer
    box: tuple[int, int]


Parameters = dict[str, int | str]
Field = bytes | Buffer | Number | TensorMap


class Arguments(NamedTuple):
    """A C struct: bytes that are known, and between them what each call fills in."""

    fields: tuple[Field, ...]
    nbytes: int

    def packer(self) -> Callable[..., bytes]:
        """Returns a function that takes a value for each field, and joins them."""
        codes = {Buffer: "Q", Number: "d", TensorMap: f"{TENSOR_MAP_BYTES}s"}
        form = [f"{len(f)}s" if isinstance(f, bytes) else codes[type(f)] for f in self.fields]
        return struct.Struct("".join(form)).pack


Value = float | Buffer | Number | TensorMap | Arguments | None


def pack(members: Iterable[tuple[str, Value]], alignment: int = 8) -> Arguments:
    """Lays out values of these C types as a struct. A pointer may be a buffer, an address or None.

    Each of our structs holds a pointer or an i64, and so is aligned to at least 8 bytes.
    """
    fields: list[Field] = []
    known, size = b"", 0
    for kind, value in members:
        if value is None or isinstance(value, int | float):
            data = struct.pack("Q" if kind.endswith("*") else _NUMBER_CODES[kind], value or 0)
            value = Arguments((data,), len(data))
        elif not isinstance(value, Arguments):
            value = Arguments((value,), TENSOR_MAP_BYTES if isinstance(value, TensorMap) else 8)
        padding = -size % min(value.nbytes, 8)
        known, size = known + bytes(padding), size + padding + value.nbytes
        for field in value.fields:
            if isinstance(field, bytes):
                known += field
            else:
                fields += known, field
                known = b""
    padding = -size % alignment
    return Arguments((*filter(None, fields), known + bytes(padding)), size + padding)


class Struct:
    """One list of fields, each with its C type, which gives both the declaration and the packer."""

    def __init__(self, name: str, /, **fields: str) -> None:
        self.name, self.fields = name, fields

    def __call__(self, **values: Value) -> Arguments:
        if values.keys() != self.fields.keys():
            raise TypeError(f"{self.name} has the fields {[*self.fields]}, not {[*values]}")
        return pack((kind, values[name]) for name, kind in self.fields.items())

    def declaration(self) -> str:
        members = [(name, *kind.partition("[")) for name, kind in self.fields.items()]
        lines = [f"  {kind} {name}{bracket}{length};\n" for name, kind, bracket, length in members]
        return f"struct {self.name} {{\n{''.join(lines)}}};\n"


Source = str | Struct | Parameters
"""A part of a kernel's source: a header's name, plain C++, an argument struct, or parameters."""


class SmallKernel(NamedTuple):
    """A kernel that comes before or after a matmul."""

    name: str
    source: str
    capability: tuple[int, int]

    def program(self) -> Program:
        return Program(self.name, self.source, headers())

    @functools.lru_cache(maxsize=256)  # noqa: B019 (each token count asks again)
    def binary(self) -> Binary:
        return build(self.program(), self.capability)


def small_kernel(hardware: Hardware, name: str, *parts: Source) -> SmallKernel:
    def text(part: Source) -> str:
        if isinstance(part, str):
            return f'#include "{part}"\n' if part.endswith(".cuh") else part
        return part.declaration() if isinstance(part, Struct) else definitions(part)

    return SmallKernel(f"packmul_{name}", "".join(map(text, parts)), hardware.capability)


class Compilable(Protocol):
    def binary(self) -> Binary: ...


class Launch(NamedTuple):
    kernel: Compilable
    shape: LaunchShape
    arguments: Arguments

    @property
    def buffers(self) -> list[Buffer]:
        fields = [f.matrix if isinstance(f, TensorMap) else f for f in self.arguments.fields]
        return [field for field in fields if isinstance(field, Buffer)]


class TorchStep(NamedTuple):
    """Work that is left to torch. The function gets a view of each buffer."""

    function: Callable[..., object]
    buffers: tuple[Buffer, ...]


class Recipe:
    """The memory and the steps of a call with `inputs` inputs."""

    def __init__(self, hardware: Hardware, inputs: int, out: Buffer | None = None) -> None:
        self.hardware, self._inputs = hardware, inputs
        self.out = out
        """Where the caller wants the result. Kernels write there if the one output equals it."""
        self.in_place: set[int] = set()
        """The inputs that may be `out` itself. No other input that is read may overlap it."""
        self.returns_tuple = False
        self.outputs: list[Buffer] = []
        self.temporaries: list[Buffer] = []
        self.workspace_bytes = 0
        self.steps: list[Launch | TorchStep] = []

    def output(self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Buffer:
        base = self._inputs + len(self.outputs)
        self.outputs.append(Buffer(shape, strides or dense_strides(shape), dtype, base))
        return self.outputs[-1]

    def temporary(self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Buffer:
        """Returns room in the workspace, which each call gets anew and uninitialised."""
        room = Buffer(shape, strides or dense_strides(shape), dtype, offset=self.workspace_bytes)
        self.temporaries.append(room)
        self.workspace_bytes += room.nbytes + -room.nbytes % _TEMPORARY_ALIGNMENT
        return room

    def launch(self, kernel: Compilable, shape: LaunchShape, arguments: Arguments) -> None:
        self.steps.append(Launch(kernel, shape, arguments))

    def spread(self, kernel: object) -> None:
        """Gives each CTA of that kernel's launches an SM of its own, if there are enough.

        Under PDL, CTAs land wherever there is room while the kernel before them still runs. So they
        double up on the SMs that it has left, and all wait for those. Asking for just over half of
        the shared memory prevents that.
        """
        over_half = self.hardware.shared_bytes // 2 + SHARED_UNIT - RESERVED_SHARED_BYTES
        for i, step in enumerate(self.steps):
            if not (isinstance(step, Launch) and step.kernel is kernel):
                continue
            shape = step.shape
            if shape.dependent and shape.blocks <= self.hardware.usable_sms(shape.cluster):
                wider = shape._replace(shared_bytes=max(shape.shared_bytes, over_half))
                self.steps[i] = step._replace(shape=wider)

    def in_torch(self, function: Callable[..., object], *buffers: Buffer) -> None:
        self.steps.append(TorchStep(function, buffers))

    def contiguous(self, buffer: Buffer) -> Buffer:
        if buffer.is_contiguous:
            return buffer
        copy = self.temporary(buffer.shape, buffer.dtype)
        self.in_torch(Tensor.copy_, copy, buffer)
        return copy

    def aligned_rows(self, x: Buffer) -> Buffer:
        """Returns x as a matrix whose rows can be copied whole, which may take a padded copy."""
        if x.has_aligned_rows:
            return x._replace(shape=(x.rows, x.shape[-1]), strides=(x.row_stride, 1))
        return self.padded(x, padded_columns(x.shape[-1], x.dtype.itemsize))

    def padded(self, x: Buffer, columns: int) -> Buffer:
        """Returns a copy of x as a matrix of so many columns, of which the spare ones are zero."""
        matrix = self.temporary((x.rows, columns), x.dtype)
        self.in_torch(_copy_padded, matrix, x)
        return matrix


def padded_columns(k: int, itemsize: int) -> int:
    return k + -k % (COPY_BYTES // itemsize)


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(size or 1 for size in shape[i + 1 :]) for i in range(len(shape)))


def _copy_padded(matrix: Tensor, x: Tensor) -> None:
    k = x.shape[-1]
    matrix[:, :k].view(x.shape).copy_(x)
    if matrix.shape[1] > k:
        matrix[:, k:] = 0
