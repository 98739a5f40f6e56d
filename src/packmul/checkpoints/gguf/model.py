"""A GGUF model's tensors, under Hugging Face's names and in its row order."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from packmul.checkpoints.contents import Contents, Packed, Plain
from packmul.checkpoints.gguf.architectures import ARCHITECTURES
from packmul.checkpoints.gguf.architectures.base import split_name
from packmul.checkpoints.gguf.container import SUPPRESSED, TensorInfo, read_header
from packmul.checkpoints.gguf.entries import DENSE_TYPES, Restoration, entry_of, item_of, rows_of
from packmul.checkpoints.gguf.hparams import Hparams
from packmul.checkpoints.gguf.lattices import LATTICE_FORMATS
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.source import Source

_MIXTURE = re.compile(r"blk\.([0-9]+)\.ffn_(gate_up|gate|up|down)_exps\.(weight|bias)")
# llama.cpp multiplies these matrices by their `.scale`, whatever their type.
_MATRIX = re.compile(
    r"output|blk\.[0-9]+\.(?:attn_(?:q|k|v|qkv|gate|output)|ssm_(?:in|out|alpha|beta)"
    r"|ffn_(?:gate|up|down)(?:_exps|_shexp)?)"
)
_SCALES = ("scale", "input_scale")
_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(\.gguf)$", re.IGNORECASE)


class GgufModel:
    """Reads the headers of a file, or of all the parts of a split one."""

    def __init__(self, source: Source, file: str) -> None:
        names = [file]
        if part := _PART.search(file):
            stem, numbers = file[: part.start()], range(1, max(int(part[2]), 1) + 1)
            names = [f"{stem}-{number:05}-of-{part[2]}{part[3]}" for number in numbers]
        self.file, self.path = names[0], source.require(names[0])
        headers = [read_header(source.require(name)) for name in names]
        general = Settings(headers[0][0], str(self.path))
        if general.integer("split.count", default=1) > len(names):
            general.refuse("split.count", "the parts must be named ...-00001-of-0000N.gguf")
        if general.get("prism.hadamard.version") is not None:
            general.refuse("prism.hadamard.version", "packmul does not rotate activations")
        kind = general.choice("general.architecture", among=ARCHITECTURES)
        self.metadata, self.hparams = general, Hparams(general, kind)
        self.tensors: dict[str, TensorInfo] = {}
        self.architecture = ARCHITECTURES[kind](self.hparams, self.tensors)
        for stored in (info for _, infos in headers for info in infos):
            for name, info in self._unmerged(stored.name, stored):
                if self.tensors.setdefault(name, info) is not info:
                    raise ValueError(f"{info.path} has a second tensor named {name}")

    @staticmethod
    def starts_a_model(file: str) -> bool:
        part = _PART.search(file)
        return not file.startswith("mmproj") and (part is None or int(part[1]) == 1)

    def contents(self) -> Contents:
        contents, architecture = Contents(), self.architecture
        for name, info in self.tensors.items():
            if self._is_scale(name) or architecture.is_unused(name):
                continue
            if match := self._as_mixture(name):
                contents.items |= self._experts(info, *match.groups())
                continue
            entry, (factor,) = entry_of(info), self._factors(name, 1)
            restoration = architecture.restoration(split_name(name)[1], info)
            # A name that Hugging Face has no word for stays as it is.
            target = architecture.translate(name) or name
            if other := contents.items.get(target):
                raise ValueError(f"{entry} and {other.origin.name} both stand for {target}")
            contents.items[target] = item_of(entry, info.type, restoration, factor)
        return contents

    def config(self) -> dict[str, Any]:
        """Returns transformers' config. Like llama.cpp, it refuses a tensor that has no place."""
        architecture = self.architecture
        config = architecture.config()
        for name, info in self.tensors.items():
            is_placed = architecture.translate(name) or self._as_mixture(name)
            is_applied = self._is_scale(name) or name in architecture.rope_tensors
            if not (is_placed or is_applied or architecture.is_unused(name)):
                raise ValueError(
                    f"{info} has no place in packmul's {config['model_type']}, "
                    "which would compute something else without it"
                )
        return config

    def suppressed_tokens(self) -> list[int]:
        """Returns the tokens that llama.cpp never generates."""
        known = range(self.architecture.vocabulary)
        return [i for i in self.metadata.items(SUPPRESSED) if type(i) is int and i in known]

    def describe_lattices(self) -> str | None:
        """Says what it costs to hold the file's lattice types as tables, if it has any."""
        stored = held = 0
        names: set[str] = set()
        for info in self.tensors.values():
            if format := LATTICE_FORMATS.get(info.type):
                blocks = math.prod(info.shape) // format.weights
                stored, held = stored + blocks * format.bytes, held + blocks * format.held_bytes
                names.add(format.name)
        if not names:
            return None
        return (
            f"{', '.join(sorted(names))} weights take {stored / 1e6:,.1f} MB in the file and "
            f"{held / 1e6:,.1f} MB in memory ({held / stored:.1f} times as much), as the kernels "
            "have no lattices. Q2_K, Q3_K and IQ4_XS keep close to their size."
        )

    def _unmerged(self, name: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
        """Splits a tensor that the converter merged from layers that transformers keeps apart."""
        block, rest = split_name(name)
        module, _, own = rest.rpartition(".")
        if block is None or not (slices := self.architecture.slices(module, block)):
            yield name, info
            return
        if own not in _SCALES and info.shape[0] != sum(slices.values()):
            raise ValueError(
                f"{info} has {info.shape[0]} rows; its metadata calls for {sum(slices.values())}"
            )
        start = 0
        for layer, count in slices.items():
            part = info if own in _SCALES else rows_of(info, start, count)
            yield f"blk.{block}.{layer}.{own}", part
            start += count

    def _as_mixture(self, name: str) -> re.Match[str] | None:
        return _MIXTURE.fullmatch(name) if self.architecture.experts else None

    def _is_scale(self, name: str) -> bool:
        """An `input_scale` is for NVFP4 activations, and packmul keeps a GGUF's in 16 bits."""
        module, _, own = name.rpartition(".")
        if own not in _SCALES or name.split(".", 2)[-1] in self.architecture.block_names:
            return False
        return bool(_MATRIX.fullmatch(module)) and f"{module}.weight" in self.tensors

    def _factors(self, name: str, count: int) -> list[float] | list[None]:
        """Returns the scale of a matrix, or of each expert."""
        module, _, own = name.rpartition(".")
        scale = self.tensors.get(f"{module}.scale")
        if own != "weight" or scale is None or not self._is_scale(f"{module}.scale"):
            return [None] * count
        entry = entry_of(scale).check_shape([count], cause=name)
        if scale.type not in DENSE_TYPES or not (factors := entry.read()).isfinite().all():
            raise ValueError(f"{entry} must hold finite floats")
        return factors.tolist()

    def _experts(
        self, info: TensorInfo, block: str, stored: str, own: str
    ) -> dict[str, Plain | Packed]:
        """Gives each projection of each expert a name of its own."""
        architecture, count = self.architecture, self.hparams.size("expert_count")
        names = dict(zip(("gate", "up", "down"), architecture.projections, strict=True))
        projections, dims = stored.split("_"), 3 if own == "weight" else 2
        shape = info.shape
        if len(shape) != dims or shape[0] != count or 0 in shape or shape[1] % len(projections):
            raise ValueError(
                f"{info} has shape {list(shape)}; "
                f"its metadata calls for {count} {'matrices' if dims == 3 else 'vectors'}"
            )
        rows, n = replace(info, shape=(count * shape[1], *shape[2:])), shape[1] // len(projections)
        items, prefix = {}, f"{architecture.blocks}.{block}.{architecture.experts}"
        for expert, factor in enumerate(self._factors(info.name, count)):
            for index, projection in enumerate(projections):
                part = rows_of(rows, expert * shape[1] + index * n, n)
                entry = replace(entry_of(part), name=f"{info.name}[{expert}]")
                item = item_of(entry, info.type, Restoration(), factor)
                items[f"{prefix}.{expert}.{names[projection]}.{own}"] = item
        return items
