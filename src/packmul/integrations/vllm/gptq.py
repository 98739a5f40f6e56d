"""The GPTQ checkpoints that vLLM refuses before it looks for a kernel.

Those have act-order, zero points, 2 or 3 bits, or a group size that Marlin lacks. All others keep
vLLM's own method, which also serves their experts.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.checkpoints.readers import gptq
from packmul.checkpoints.readers.common import ceil_div, group_size, unpack
from packmul.checkpoints.settings import Settings
from packmul.hardware import OLDEST_SM
from packmul.integrations.vllm.internals import (
    MARLIN_SUPPORTED_GROUP_SIZES,
    AutoGPTQConfig,
    ChannelQuantScaleParameter,
    LinearMethodBase,
    PackedColumnParameter,
    PackedvLLMParameter,
    RoutedExperts,
    ScalarType,
    WeightsMapper,
    get_linear_quant_method,
    register_weight_loader_v2_supported_method,
    set_weight_attrs,
)
from packmul.integrations.vllm.linear import Kernel
from packmul.integrations.vllm.rows import Rows

NAME = "packmul_gptq"

_QKV: dict[object, int] = {"q": 0, "k": 1, "v": 2}


class PackmulGptqConfig(AutoGPTQConfig):
    TYPE_MAP: ClassVar = {
        (bits, symmetric): ScalarType.uint(bits, 2 ** (bits - 1) if symmetric else 0)
        for bits in gptq.BITS
        for symmetric in (False, True)
    }

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_SM

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        asked = None if user_quant == NAME else user_quant
        if super().override_quantization_method(hf_quant_cfg, asked) is None:
            return None
        is_wanted = user_quant == NAME or not all(map(_suits_vllm, _variants(hf_quant_cfg)))
        return NAME if is_wanted else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        gptq.check(_settings(config))
        _settings(config).choice("pack_dtype", among=["int32"], default="int32")
        for variant in map(_settings, _variants(config)):
            variant.choice("bits", among=gptq.BITS)
            group_size(variant, "group_size")
        # The constructor refuses act-order, for which we need only each layer's g_idx.
        self = super().from_config(config | {"desc_act": False, "dynamic": {}})
        self.dynamic = config.get("dynamic") or {}
        return self

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        return WeightsMapper()  # the usual one drops g_idx

    def get_quant_method(self, layer: Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            raise NotImplementedError(
                f"{prefix} holds experts, for which vLLM takes only symmetric GPTQ of 4 or 8 bits "
                "without act-order"
            )
        return get_linear_quant_method(self, layer, prefix, PackmulGptqMethod)


@register_weight_loader_v2_supported_method
class PackmulGptqMethod(LinearMethodBase):
    def __init__(self, config: PackmulGptqConfig) -> None:
        self.quant_config, self.kernel = config, PackmulGptqKernel(config)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., None],
        **_: object,
    ) -> None:
        """With act-order a shard of K meets any group, so each rank loads all the scales."""
        k, n = input_size_per_partition, sum(output_partition_sizes)
        bits, size = self.quant_config.weight_bits, self.quant_config.group_size
        width = input_size if size == -1 else size
        for count in (k, *output_partition_sizes):
            if count * bits % 32:
                raise ValueError(
                    f"{layer.prefix} has a side of {count} on each rank; with {bits} bits, "
                    "that must fill whole 32-bit words"
                )
        groups = ceil_div(input_size, width)
        common = {"output_dim": 1, "weight_loader": weight_loader}
        packed = {"packed_factor": Fraction(32, bits), **common}
        codes = torch.empty(k * bits // 32, n, dtype=torch.int32)
        zeros = torch.empty(groups, n * bits // 32, dtype=torch.int32)
        scales = torch.empty(groups, n, dtype=params_dtype)
        layer.qweight = PackedvLLMParameter(data=codes, input_dim=0, packed_dim=0, **packed)
        layer.qzeros = PackedColumnParameter(data=zeros, packed_dim=1, **packed)
        layer.scales = ChannelQuantScaleParameter(data=scales, **common)
        first = 0 if k == input_size else layer.tp_rank * k
        layer.g_idx = _g_idx(len(output_partition_sizes), first, k, width)

    def process_weights_after_loading(self, layer: Module) -> None:
        self.kernel.process_weights_after_loading(layer)

    def apply(self, layer: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernel.apply_weights(layer, x, bias)


class PackmulGptqKernel(Kernel):
    # g_idx stays, since an update from an older checkpoint would not bring it back.
    codes_name, spent_names = "qweight", ("scales", "qzeros")

    def read(self, layer: Any) -> Rows:
        config, g_idx = self.config, layer.g_idx.data
        if not (g_idx == g_idx[0]).all():
            raise ValueError(
                f"the projections that vLLM merges into {layer.prefix} differ in their g_idx"
            )
        bits, n = config.weight_bits, layer.qweight.shape[1]
        codes = unpack(layer.qweight.data.T, bits, g_idx.shape[1])
        parts = {"codes": codes, "scales": layer.scales.data.T}
        if not config.is_sym:
            settings, words = _settings(config.full_config), layer.qzeros.data
            parts["zeros"] = gptq.zero_points(settings, words, bits, n, "the checkpoint").T
        size = None if config.group_size == -1 else config.group_size
        return Rows(f"int{bits}", parts, {"group_size": size, "g_idx": g_idx[0]})


def _g_idx(projections: int, first: int, k: int, width: int) -> Parameter:
    """Returns a row for each merged projection. Without one, the groups are in order."""

    def load(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
        shards = loaded_shard_id if isinstance(loaded_shard_id, tuple) else [loaded_shard_id]
        for shard in range(projections) if loaded_shard_id is None else shards:
            param.data[_QKV.get(shard, shard)].copy_(loaded_weight[first : first + k])

    in_order = torch.arange(first, first + k, dtype=torch.int32) // width
    parameter = Parameter(in_order.repeat(projections, 1), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": load})
    return parameter


def _settings(config: dict[str, Any]) -> Settings:
    return Settings(config, "the checkpoint's quantization_config")


def _variants(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the settings of ordinary layers, and those under each dynamic rule."""
    rules = config.get("dynamic") or {}
    return [config, *(config | rule for key, rule in rules.items() if not key.startswith("-:"))]


def _suits_vllm(config: dict[str, Any]) -> bool:
    size = config.get("group_size")
    return (
        (config.get("bits"), config.get("sym")) in AutoGPTQConfig.TYPE_MAP
        and size in MARLIN_SUPPORTED_GROUP_SIZES
        and (size == -1 or not config.get("desc_act"))
    )
