"""Puts a model where a `device_map` says: on GPUs, in host memory and on disk."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import get_device

from packmul.runtime.cache import cache_dir
from packmul.weight import Weight

_STORES = ("cpu", "disk")


@dataclass(frozen=True)
class Placement:
    """Offloads in transformers' place.

    That would attach accelerate's hooks while the layers are still dense, and would read what is on
    "disk" from the checkpoint as it is stored.
    """

    device_map: dict[str, Any]
    folder: str | os.PathLike[str] | None = None
    offload_buffers: bool = False

    def while_loading(self) -> dict[str, Any]:
        return {key: "cpu" if place == "disk" else place for key, place in self.device_map.items()}

    @property
    def main(self) -> Any:
        """Names the device on which the offloaded layers run."""
        gpus = (place for place in self.device_map.values() if str(place) not in _STORES)
        return next(gpus, "cpu")

    def while_running(self) -> dict[str, Any]:
        places = self.device_map.items()
        return {key: self.main if str(place) in _STORES else place for key, place in places}

    def device_of(self, name: str) -> torch.device:
        return torch.device(get_device(self.device_map, name, valid_torch_device=True))

    def put(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return tensor
        if get_device(self.device_map, name) != "disk":
            return tensor.to(self.device_of(name))
        if not isinstance(tensor, Weight):
            return self._mapped(tensor)
        inner = {own: self._mapped(part) for own, part in tensor._inner().items()}
        return Weight(inner, tensor._cell, tensor.dtype, tensor.shape)

    def _mapped(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to a mapped file, which has no name, and so goes when the tensor does."""
        os.makedirs(folder := self.folder or cache_dir(), exist_ok=True)
        with NamedTemporaryFile(dir=folder) as file:
            file.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype)
        return mapped.view(tensor.shape)

    def dispatch(self, model: Any) -> None:
        """Attaches the hooks itself, as accelerate's `dispatch_model` would copy every weight."""
        places = {*map(str, self.device_map.values())}
        if len(places) == 1 and "disk" not in places:
            return
        for name, _ in model.named_parameters():
            if not any(_is_within(name, key) for key in self.device_map):
                raise ValueError(f"device_map gives {name} no place; the key '' takes all the rest")
        from accelerate.hooks import attach_align_device_hook_on_blocks
        from accelerate.utils import OffloadedWeightsLoader

        stores = {*_STORES} - {str(self.main)}
        tensors = chain(
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
        blocks, running = [*self._blocks(model)], self.while_running()
        offloaded = {n: t for n, t in tensors if str(get_device(self.device_map, n)) in stores}
        attach_align_device_hook_on_blocks(
            model,
            execution_device={name: get_device(running, name) for name in blocks} | {"": self.main},
            offload={name: str(get_device(self.device_map, name)) in stores for name in blocks},
            weights_map=OffloadedWeightsLoader(offloaded),
            offload_buffers=self.offload_buffers,
            skip_keys=model._skip_keys_device_placement,
        )
        model.hf_device_map = dict(self.device_map)

    def _blocks(self, module: torch.nn.Module, name: str = "") -> Iterator[str]:
        """Names the largest modules that lie in one place. A hook moves all that is under it."""
        inner = (key for key in self.device_map if key != name and _is_within(key, name))
        if not module._modules or not any(inner):
            yield name
            return
        for own, child in module.named_children():
            yield from self._blocks(child, f"{name}.{own}" if name else own)


def _is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def stored_element_sizes(model: Any, file_bytes: int) -> dict[str, float]:
    """Shares a checkpoint's bytes among the matrices, apart from the embeddings and the head."""
    tables = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    tables.append(model.get_output_embeddings())
    dense = {p for p in model.parameters() if p.dim() < 2}
    dense |= {table.weight for table in tables if hasattr(table, "weight")}
    named = dict(model.named_parameters())
    matrices = {name for name, values in named.items() if values not in dense}
    stored = (named[n] for n in named.keys() - matrices - {*model.all_tied_weights_keys})
    count = sum(named[name].numel() for name in matrices)
    size = max(file_bytes - sum(p.nbytes for p in stored), 1) / max(count, 1)
    return dict.fromkeys(matrices, size)
