"""A quantization method for transformers' loader, which packs each layer as soon as it is read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.base import HfQuantizer

from packmul.checkpoints.heap import release_temporaries
from packmul.formats import get_format
from packmul.models.conversion.experts import Experts, adapt_blocks
from packmul.models.conversion.head import Heads
from packmul.models.conversion.recipe import Recipe, convert_layer, join, matrix_of
from packmul.models.hf.deferred import Deferred
from packmul.models.hf.placement import Placement


class Packer(HfQuantizer, ConversionOps):
    """A subclass calls `select` and `expect`, then `pack` for each tensor, then `install`."""

    is_trainable = True
    is_compileable = True
    placement: Placement | None = None

    def load_with_packmul(self, load: Callable[..., Any], state_dict: Any, load_config: Any) -> Any:
        """Runs transformers' loader, and keeps the offloading for `dispatch`."""
        if load_config.device_map is not None:
            offloading = load_config.disk_offload_folder, load_config.offload_buffers
            self.placement = Placement(load_config.device_map, *offloading)
            load_config = replace(load_config, device_map=self.placement.while_loading())
        return load(state_dict, load_config)

    def dispatch(self, model: Module) -> None:
        if self.placement is not None:
            self.placement.dispatch(model)

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtype = dtype
        return dtype

    def is_serializable(self) -> bool:
        return True

    def get_quantize_ops(self) -> ConversionOps:
        return self

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        return {
            name: self.take(name, value[0] if isinstance(value, list) else value)
            for name, value in input_dict.items()
        }

    def take(self, name: str, value: Any) -> Tensor:
        """Returns what the loader is to put into the model for this value."""
        raise NotImplementedError

    def select(self, model: Any, layers: dict[str, Module], mixtures: dict[str, Experts]) -> None:
        # The skeleton is not tied yet, so a recipe cannot see which weights will be shared.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.layers = {
            f"{name}.weight": layer
            for name, layer in layers.items()
            if f"{name}.weight" not in tied
        }
        self.mixtures = {
            name: experts
            for name, experts in mixtures.items()
            if tied.isdisjoint(join(name, own) for own in experts.weights)
        }
        self.weights: dict[str, Tensor] = {}
        self._waiting: dict[str, Tensor] = {}

    def is_selected(self, name: str) -> bool:
        path, _, own = name.rpartition(".")
        return name in self.layers or (path in self.mixtures and own in self.mixtures[path].weights)

    def expect(self, recipe: Recipe, layers: Iterable[str]) -> None:
        """Names the layers that `recipe` may get. Each waits for the others of its batch."""
        batches = [[f"{name}.weight" for name in names] for names in recipe.batches(layers)]
        self._batches = {name: names for names in batches for name in names}
        self._recipe = recipe

    def pack(self, name: str, value: Tensor | Deferred, device: torch.device) -> None:
        if name in self.layers:
            dense = value.read() if isinstance(value, Deferred) else value
            self.pack_matrix(name, matrix_of(self.layers[name], dense.to(device)))
        else:
            self.keep(name, self._recipe.quantize_experts(name, self._experts(name, value, device)))
            release_temporaries(self.weights[name].numel())

    def pack_matrix(self, name: str, matrix: Tensor) -> None:
        self._waiting[name] = matrix
        if all(other in self._waiting for other in self._batches[name]):
            self._pack_batch(name)

    def keep(self, name: str, weight: Tensor) -> None:
        self.weights[name] = weight if self.placement is None else self.placement.put(name, weight)

    def _pack_batch(self, name: str) -> None:
        batch = {n: self._waiting.pop(n) for n in self._batches[name] if n in self._waiting}
        for each, weight in self._recipe.quantize(batch).items():
            self.keep(each, weight)
        batch.clear()
        release_temporaries(self.weights[name].numel())

    def install(self, model: Module, batch_invariant: bool) -> None:
        """Until transformers has initialised the rest, the layers stay empty dense ones."""
        while self._waiting:  # for layers that turned out to stay dense
            self._pack_batch(next(iter(self._waiting)))
        weights = self.weights
        for name, layer in self.layers.items():
            if name in weights:
                convert_layer(layer, weights.pop(name), batch_invariant)
        for path, experts in self.mixtures.items():
            first, second = (join(path, own) for own in experts.weights)
            if first in weights and second in weights:
                experts.convert(weights.pop(first), weights.pop(second), batch_invariant)
        adapt_blocks(model)

    def pack_heads(self, heads: Heads, batch_invariant: bool, device: torch.device | None) -> None:
        """Follows `install`, as only then is the model tied. A `device_map` overrides `device`."""
        for head, path in heads.names.items():
            name, placement = f"{path}.weight", self.placement
            if (weight := self.weights.pop(name, None)) is None:  # unless calibration has made it
                weight = heads.quantize(head, placement.device_of(name) if placement else device)
                weight = placement.put(name, weight) if placement else weight
            heads.install(head, weight, batch_invariant)

    def packed_element_size(self, name: str) -> float:
        """Estimates bytes for `device_map="auto"`. One bit more allows for the scales."""
        return (get_format(self._recipe.format_of(name)).bits + 1) / 8

    def _experts(
        self, name: str, value: Tensor | Deferred, device: torch.device
    ) -> Iterator[tuple[Tensor, ...]]:
        path, _, own = name.rpartition(".")
        for index in range(value.shape[0]):
            expert = value.expert(index) if isinstance(value, Deferred) else value[index]
            yield self.mixtures[path].arrangement.matrices(own, expert.to(device))
