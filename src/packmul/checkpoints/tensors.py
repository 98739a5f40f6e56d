"""Tensors that stay in their files until they are read."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from packmul.checkpoints.source import Source
from packmul.formats import FLOAT_DTYPES, dtype_name

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES = 128 << 20

_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32,
    "U64": torch.uint64, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32,
    "I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu, "F16": torch.float16, "BF16": torch.bfloat16,
    "F32": torch.float32, "F64": torch.float64, "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
}  # fmt: skip


@dataclass(frozen=True)
class Entry:
    """A row-major tensor at an offset in a file."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def read(self, rows: slice | None = None) -> Tensor:
        """Returns the tensor, or a range of its first dimension.

        The file is not mapped, as its pages would stay resident until the whole model is read.
        """
        shape, offset = self.shape, self.offset
        if rows is not None:
            start, stop, _ = rows.indices(shape[0])
            offset += start * math.prod(shape[1:]) * self.dtype.itemsize
            shape = (stop - start, *shape[1:])
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        if count != tensor.nbytes:
            raise ValueError(f"{self.path} is truncated: it ends inside {self.name}")
        return tensor

    def expert(self, index: int) -> "Entry":
        """Returns one index of the first dimension, as a matrix."""
        rows, width = self.shape[1], math.prod(self.shape[2:])
        offset = self.offset + index * rows * width * self.dtype.itemsize
        return replace(self, name=f"{self.name}[{index}]", offset=offset, shape=(rows, width))

    def check_shape(self, *shapes: Sequence[int], cause: str = "the config") -> "Entry":
        if self.shape not in map(tuple, shapes):
            raise ValueError(
                f"{self} has shape {list(self.shape)}, but {cause} calls for {list(shapes[0])}"
            )
        return self


class Tensors:
    """The tensors that no reader has taken yet."""

    def __init__(self, place: str, entries: dict[str, Entry]) -> None:
        self.place, self.entries = place, entries

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def modules_with(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.entries if name.endswith(suffix)]

    def take(self, name: str, *dtypes: torch.dtype, dims: int | None = None) -> Entry:
        if name not in self.entries:
            raise ValueError(f"{self.place} lacks the tensor {name}")
        entry = self.entries.pop(name)
        if dtypes and entry.dtype not in dtypes:
            allowed = " or ".join(map(dtype_name, dtypes))
            raise ValueError(f"{entry} is {dtype_name(entry.dtype)}; it must be {allowed}")
        if dims is not None and (len(entry.shape) != dims or 0 in entry.shape):
            raise ValueError(
                f"{entry} has shape {list(entry.shape)}; it must have {dims} dimensions, none empty"
            )
        return entry

    def take_float(self, name: str) -> Entry:
        return self.take(name, *FLOAT_DTYPES)

    def take_number(self, name: str) -> Entry:
        return self.take_float(name).check_shape([1], [], [1, 1])

    def drop(self, *suffixes: str) -> bool:
        """Removes the tensors whose names end so, and says whether there were any."""
        return bool([self.take(name) for name in [*self.entries] if name.endswith(suffixes)])


def open_safetensors(source: Source, named: str | None = None) -> Tensors:
    """Opens the checkpoint's own files by name: a folder may hold other safetensors too.

    `named` is the file or the index that its config names in place of the usual ones. Our
    own checkpoints may name one that does not exist, to make transformers raise.
    """
    if source.file is not None:
        return _open_single(source.require(source.file))
    if named is not None and (path := source.find(named, rare=True)):
        return _open_shards(source, named) if named.endswith(".json") else _open_single(path)
    if path := source.find(WEIGHTS):
        return _open_single(path)
    if source.find(INDEX):
        return _open_shards(source, INDEX)
    if len(names := source.list("gptq_model*.safetensors")) == 1:  # AutoGPTQ's default name
        return _open_single(source.require(names[0]))
    raise FileNotFoundError(
        f"{source} has neither {WEIGHTS} nor {INDEX}; packmul reads only safetensors and GGUF"
    )


def _open_single(path: Path) -> Tensors:
    return Tensors(str(path), _read_header(path))


def _open_shards(source: Source, listing: str) -> Tensors:
    index = source.require(listing)
    files = source.read_json(listing, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ValueError(f"{index} has no weight_map")
    for file in files.values():
        if not isinstance(file, str) or is_outside(file):
            raise ValueError(f"{index} names the shard {file!r}, outside the folder")
    shards = {file: _read_header(source.require(file)) for file in sorted(set(files.values()))}
    entries = {name: entry for shard in shards.values() for name, entry in shard.items()}
    for name, file in files.items():
        if name not in shards[file]:
            raise ValueError(f"{source.require(file)} lacks {name}, which {listing} puts there")
        entries[name] = shards[file][name]
    return Tensors(str(index), entries)


def is_outside(file: str) -> bool:
    path = file.replace("\\", "/")
    return path.startswith("/") or Path(file).is_absolute() or ".." in path.split("/")


def _read_header(path: Path) -> dict[str, Entry]:
    # safetensors checks the header against the file. It gives no offsets, and without a mapping
    # it reads a whole tensor for every slice of it.
    try:
        with safe_open(path, "pt", backend="pread"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        if fields["dtype"] not in _DTYPES:
            raise ValueError(f"{name} in {path} is {fields['dtype']}, which packmul does not read")
        offset, dtype = 8 + size + fields["data_offsets"][0], _DTYPES[fields["dtype"]]
        shape = fields["shape"]
        if dtype == torch.float4_e2m1fn_x2:  # safetensors counts values, and torch their pairs
            shape[-1] //= 2
        entries[name] = Entry(name, path, offset, tuple(shape), dtype)
    return entries
