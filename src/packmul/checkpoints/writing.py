"""Writes tensors and weights as a checkpoint, holding one shard of them at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, starmap
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from packmul.checkpoints.engines import GUARD, LAYOUTS, transformers_reads, vllm_serves
from packmul.checkpoints.exporting import Exporter, has_plain_codes, survives_merging, traits_of
from packmul.checkpoints.readers import native
from packmul.checkpoints.reading import CONFIG
from packmul.checkpoints.tensors import INDEX, WEIGHTS, Entry
from packmul.weight import Weight
from packmul.weight.state import to_state

SHARD_BYTES = 2 << 30


class Piece(NamedTuple):
    """Some rows of a weight or of one expert, which are copied out only when they are written."""

    whole: Weight
    rows: slice
    expert: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        n, k = self.whole.shape[-2:]
        return len(range(n)[self.rows]), k

    def read(self) -> Weight:
        index = self.rows if self.expert is None else (self.expert, self.rows)
        return cast(Weight, self.whole[index])


@dataclass
class Listing:
    """A model as it is to be written."""

    tensors: dict[str, Tensor | Piece]  # by their names in the file
    dense_layers: set[str]  # the linear layers that an engine must not expect to be quantized
    config: dict[str, Any] = field(default_factory=dict)  # empty unless the model is transformers'
    aliases: dict[str, str] = field(default_factory=dict)  # of quantized modules, in the model
    has_published_names: bool = True
    # Those of compressed-tensors in which transformers can load this architecture.
    transformers_layouts: frozenset[str] = LAYOUTS
    # The quantized modules whose `weight` engines transpose, as they take it to be `[K, N]`.
    transposed: set[str] = field(default_factory=set)
    reordered: set[str] = field(default_factory=set)  # quantized modules, by vLLM's loader
    # The quantized modules that vLLM takes for several merged ones, with the rows of each.
    merged: Mapping[str, list[int]] = field(default_factory=dict)
    has_packed_embedding: bool = False  # which other readers would not tie a head to
    # Dense tensors of another checkpoint that the model has no place for, by the part they form.
    carried: Mapping[str, list[Entry]] = field(default_factory=dict)


class Written(NamedTuple):
    method: str | None  # the `quant_method`, or None if nothing is quantized
    size: int  # of the tensors, in bytes
    opens_in_transformers: bool  # without packmul, as does the next
    opens_in_vllm: bool


def write_checkpoint(folder: Path, listing: Listing, needs_index: bool) -> Written:
    """Writes compressed-tensors if that holds every weight, and otherwise packmul's own format."""
    weights = {name: w for name, w in listing.tensors.items() if isinstance(w, Weight | Piece)}
    exporter = None if listing.has_packed_embedding else _exporter(weights, listing)

    def parts(name: str, tensor: Tensor | Piece) -> dict[str, Tensor]:
        tensor = tensor.read() if isinstance(tensor, Piece) else tensor
        if not isinstance(tensor, Weight):
            # A copy, as safetensors refuses tensors that share memory.
            layout = torch.contiguous_format
            return {name: tensor.detach().to("cpu", copy=True, memory_format=layout)}
        if exporter is not None:
            return exporter.export(name.removesuffix(".weight"), tensor)
        return {f"{name}_{part}": value for part, value in to_state(tensor).items()}

    carried = ({entry.name: entry.read()} for part in listing.carried.values() for entry in part)
    layers = chain(starmap(parts, listing.tensors.items()), carried)
    size = _write_shards(folder, layers, needs_index)
    if not weights:
        _write_json(folder / CONFIG, listing.config)
        return Written(None, size, True, True)
    settings, in_transformers, in_vllm = native.SETTINGS, False, False
    if exporter is not None:
        patterns = (rf"re:^{re.escape(part)}\..*" for part in listing.carried)
        settings = exporter.config([*sorted(listing.dense_layers), *patterns], listing.aliases)
        shapes = {name.removesuffix(".weight"): w.shape for name, w in weights.items()}
        columns = {module: k for module, (_, k) in shapes.items()}
        in_transformers = transformers_reads(exporter.groups, listing.transformers_layouts, columns)
        rows = {**{module: [n] for module, (n, _) in shapes.items()}, **listing.merged}
        is_served = vllm_serves(exporter.groups, listing.dense_layers, rows, listing.reordered)
        in_vllm = listing.has_published_names and is_served
    guard = GUARD if listing.config and not in_transformers else {}
    _write_json(folder / CONFIG, {**listing.config, "quantization_config": settings, **guard})
    return Written(str(settings["quant_method"]), size, in_transformers, in_vllm)


def _exporter(weights: Mapping[str, Weight | Piece], listing: Listing) -> Exporter | None:
    layers = {}
    for name, w in weights.items():
        module, _, own = name.rpartition(".")
        if not module or own != "weight" or len(w.shape) != 2:
            return None
        if (traits := traits_of(w.read() if isinstance(w, Piece) else w)) is None:
            return None
        if module in listing.transposed and has_plain_codes(traits.scheme):
            return None
        if module in listing.reordered and traits.scheme.has_zeros:
            return None
        layers[module] = traits
    return Exporter(layers) if survives_merging(layers) else None


def _write_shards(folder: Path, layers: Iterable[dict[str, Tensor]], needs_index: bool) -> int:
    shards: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _gather(layers):
        path = folder / f".shard-{len(shards)}"
        try:
            save_file(shard, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        shards.append((path, list(shard)))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files: dict[str, str] = {}
    for number, (path, names) in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        path.rename(folder / file)
        files |= dict.fromkeys(names, file)
    if needs_index or len(shards) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
    return total


def _gather(layers: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """A weight's parts stay in one shard."""
    shard: dict[str, Tensor] = {}
    size = 0
    for parts in layers:
        more = sum(tensor.nbytes for tensor in parts.values())
        if shard and size + more > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard |= parts
        size += more
    yield shard


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
