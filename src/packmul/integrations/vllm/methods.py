"""The methods of `PackmulConfig`. vLLM sees a dense weight on the meta device until it is packed.

They descend from vLLM's online methods, so that it updates them a layer at a time.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from packmul.integrations.vllm import experts, internals, parameters, policy
from packmul.integrations.vllm.linear import Projection
from packmul.models.conversion.patterns import matches
from packmul.weight import Weight


class LinearMethod(internals.OnlineLinearBase):
    dense_device: str | None = "meta"

    def __init__(self) -> None:
        super().__init__()
        self.device = policy.Engine.current().device
        self.projection = Projection("PackmulLinear", parameters.Home("weight"))

    @abstractmethod
    def pack(self, layer: Any, interleaves: bool) -> Weight:
        """Returns the weight that has been loaded into the layer."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        layer.input_size_per_partition = k
        zeros = torch.zeros(n, k, dtype=params_dtype, device=self.dense_device)
        layer.weight = Parameter(zeros, False)
        internals.set_weight_attrs(layer.weight, {"input_dim": 1, "output_dim": 0, **attributes})

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.is_floating_point():  # vLLM asks a second time once all have loaded
            weight = self.pack(layer, self.projection.find_gate(layer))
            internals.replace_parameter(layer, "weight", weight._packed.new_empty(0))
            self.projection.store(layer, weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.projection(layer, x, bias)


class ExpertsMethod(experts.Method, internals.OnlineMoEMethodBase):
    bias_device: str | None = None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.device = policy.Engine.current().device
        self.experts = experts.PackmulExperts(config, "weight")

    @abstractmethod
    def pack(self, layer: Any, stage: str, interleaves: bool) -> Weight:
        """Returns the `w13` or `w2` that has been loaded into the layer."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        def add(name: str, device: str | None, *shape: int) -> None:
            zeros = torch.zeros(num_experts, *shape, dtype=params_dtype, device=device)
            layer.register_parameter(name, Parameter(zeros, False))
            internals.set_weight_attrs(getattr(layer, name), attributes)

        for stage, (n, k) in self.experts.shapes.items():
            add(f"{stage}_weight", "meta", n, k)
            if self.moe.has_bias:
                add(f"{stage}_bias", self.bias_device, n)

    def process_weights_after_loading(self, layer: Any) -> None:
        def pack(stage: str, interleaves: bool) -> Weight:
            weight = self.pack(layer, stage, interleaves)
            internals.replace_parameter(layer, f"{stage}_weight", weight._packed.new_empty(0))
            return weight

        if layer.w2_weight.is_floating_point():
            self.experts.store(layer, pack)


def must_be_dense(prefix: str) -> bool:
    """Says whether the model's own code needs the layer's weight as it is."""
    for pattern in internals.dense_layers(internals.get_current_vllm_config()):
        if matches(prefix, pattern):
            policy.log("PackmulLinear leaves %s dense: the model's code uses its weight", pattern)
            return True
    return False


def names_of(config: Any, prefix: str) -> list[str]:
    """Returns a layer's own name, and those of the projections that vLLM merges into it."""
    parent, dot, own = prefix.rpartition(".")
    parts = config.packed_modules_mapping.get(own, ())
    return [prefix, *(f"{parent}{dot}{part}" for part in parts)]
