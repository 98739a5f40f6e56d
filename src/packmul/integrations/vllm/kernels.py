"""A kernel for each of vLLM's lists of candidates.

Their names are public: users put them in `VLLM_DISABLED_KERNELS`.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from packmul.checkpoints.readers.common import unpack
from packmul.formats import ACTIVATION_GROUP, ActivationScale
from packmul.formats.scheme import BYTE_GROUP_MULTIPLE, GROUP_MULTIPLE
from packmul.integrations.vllm import internals, policy
from packmul.integrations.vllm.linear import Kernel
from packmul.integrations.vllm.rows import Rows, for_each_row


class PackmulIntKernel(Kernel):
    """Integers that are packed along K into int32: GPTQ, AWQ and compressed-tensors."""

    methods = None

    def __init__(
        self,
        config: Any,
        w_q_param_name: str,
        w_s_param_name: str,
        w_zp_param_name: str | None = None,
    ) -> None:
        self.codes_name, self.spent_names = w_q_param_name, (w_s_param_name, w_zp_param_name)
        self.w_s_name = w_s_param_name
        # vLLM deletes an unused parameter of this name, and could then not load an update.
        self.w_zp_name = w_zp_param_name if config.zero_points else None
        super().__init__(config)

    @classmethod
    def objection(cls, config: Any) -> str | None:
        kind, size, k = config.weight_type, config.group_size, config.partition_weight_shape[0]
        takes_fp8 = config.act_type == torch.float8_e4m3fn
        if config.act_type.itemsize != 2 and not takes_fp8:
            return f"the activations are {config.act_type}; they must have 16 bits, or be FP8"
        if not kind.is_integer() or kind.size_bits > (4 if takes_fp8 else 8):
            return f"the weights are {kind}; they must be integers of up to 8 bits, or 4 with FP8"
        # The W4A8 FP8 scheme calls its weights signed, but stores them as the others do.
        is_centred = kind.bias == 2 ** (kind.size_bits - 1) or (takes_fp8 and kind.is_signed())
        if not is_centred and not config.zero_points:
            return f"the weights are {kind}; without zero points they must be stored with a bias"
        if takes_fp8 and config.zero_points:
            return "vLLM loads no zero points for a layer with FP8 activations"
        multiple = BYTE_GROUP_MULTIPLE if takes_fp8 else GROUP_MULTIPLE
        if size != -1 and (size % multiple or k % size):
            return f"group_size is {size}; it must be a multiple of {multiple} that divides {k}"
        return policy.for_speed() if takes_fp8 else None

    def read(self, layer: Module) -> Rows:
        config = self.config
        (k, n), bits = config.partition_weight_shape, config.weight_type.size_bits
        parts = {
            "codes": unpack(_channels_first(getattr(layer, self.codes_name)), bits, k),
            "scales": _channels_first(getattr(layer, self.w_s_name)),
        }
        if config.zero_points:  # [N * bits / 32, groups], whichever way the others lie
            parts["zeros"] = unpack(getattr(layer, str(self.w_zp_name)).data.T, bits, n).T
        options = {
            "group_size": None if config.group_size == -1 else config.group_size,
            "activations": "fp8" if config.act_type == torch.float8_e4m3fn else None,
        }
        return Rows(f"int{bits}", parts, options)


class PackmulInt8Kernel(Kernel):
    """int8 weights and activations."""

    methods = ("compressed-tensors",)

    @classmethod
    def objection(cls, config: Any) -> str | None:
        if not config.input_symmetric:
            return "the activations have zero points"
        return None

    def read(self, layer: Any) -> Rows:
        scales = layer.weight_scale.data.reshape(-1, 1)
        if not self.config.is_channelwise:  # one for each of the merged projections
            scales = scales.repeat_interleave(scales.new_tensor(layer.logical_widths).long(), 0)
        parts = {"codes": layer.weight.data.view(torch.uint8) + 128, "scales": scales}
        rounding = {"activations": "int8", "activation_scale": _static_or_token(layer)}
        return Rows("int8", parts, {"group_size": None, **rounding})


class PackmulFp8A16Kernel(Kernel):
    """FP8 weights, with a scale for the tensor, each row or each block."""

    spent_names = ("weight_scale", "weight_scale_inv")

    @classmethod
    def objection(cls, config: Any) -> str | None:
        block = config.weight_quant_key.scale.group_shape
        if min(block) > 0 and block.col % BYTE_GROUP_MULTIPLE:
            return f"blocks are {block.col} wide; that must be a multiple of {BYTE_GROUP_MULTIPLE}"
        return None

    def read(self, layer: Any) -> Rows:
        codes = layer.weight.data.view(torch.uint8)
        name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
        scales = getattr(layer, name).data.float()
        height, width = getattr(layer, "weight_block_size", None) or (None, None)
        if width is None:  # vLLM has transposed it
            codes, scales = codes.T, scales.reshape(-1, 1)
        parts = {"codes": codes, "scales": for_each_row(scales, len(codes), height)}
        return Rows("fp8", parts, {"group_size": width, **self._rounding(layer)})

    def _rounding(self, layer: Any) -> dict[str, Any]:
        return {}


class PackmulFp8Kernel(PackmulFp8A16Kernel):
    """FP8 activations too, with a static scale or one for each token."""

    @classmethod
    def objection(cls, config: Any) -> str | None:
        engine = internals.get_current_vllm_config()
        if internals.envs.VLLM_BATCH_INVARIANT and engine.quant_config.get_name() == "fp8":
            return "with VLLM_BATCH_INVARIANT, the fp8 method multiplies by the weight itself"
        by_token = config.activation_quant_key == internals.kFp8DynamicTokenSym
        return super().objection(config) or policy.for_speed(keeps_up=by_token)

    @classmethod
    def executed_activation_key(cls, requested: Any) -> Any:
        is_for_tensor = requested == internals.kFp8DynamicTensorSym
        return internals.kFp8DynamicTokenSym if is_for_tensor else requested

    def _rounding(self, layer: Any) -> dict[str, Any]:
        return {"activations": "fp8", "activation_scale": _static_or_token(layer)}


class PackmulFp8BlockKernel(PackmulFp8A16Kernel):
    """FP8 activations too, with a scale for each group."""

    @classmethod
    def objection(cls, config: Any) -> str | None:
        if (size := config.activation_quant_key.scale.group_shape.col) != ACTIVATION_GROUP:
            return f"the activations are in groups of {size}; it must be {ACTIVATION_GROUP}"
        block = tuple(config.weight_quant_key.scale.group_shape)
        return super().objection(config) or policy.for_speed(keeps_up=block == policy.USUAL_BLOCK)

    def _rounding(self, layer: Any) -> dict[str, Any]:
        return {"activations": "fp8", "activation_scale": "group"}


class _BlockScaled(Kernel):
    """Rounds x to a block-scaled format only on GPUs where that gains speed, as vLLM does."""

    format: ClassVar[str]
    bits: ClassVar[int]

    @classmethod
    def executed_activation_key(cls, requested: Any) -> Any:
        return requested if policy.has_sm(policy.BLOCK_SCALED_SM) else None

    def read(self, layer: Any) -> Rows:
        codes = unpack(layer.weight.data, self.bits, layer.input_size_per_partition)
        parts = {"codes": codes, "scales": layer.weight_scale.data.view(torch.uint8)}
        return Rows(self.format, parts, self._rounding(layer))

    def _rounding(self, layer: Any) -> dict[str, Any]:
        key = self.executed_activation_key(self.config.activation_quant_key)
        if key is None:
            return {}
        return {"activations": "mxfp8" if key == internals.kMxfp8Dynamic else "mxfp4"}

    def fuse_input_hadamard(self, size: int) -> bool:
        return False


class PackmulMxfp4Kernel(_BlockScaled):
    format, bits = "mxfp4", 4

    @classmethod
    def objection(cls, config: Any) -> str | None:
        """On Hopper vLLM rounds x to FP8 for these, even where the checkpoint does not ask."""
        return policy.for_speed() if config.activation_quant_key else None

    @classmethod
    def _supports_quant_scheme(cls, weights: Any, inputs: Any) -> bool:
        roundings = None, internals.kMxfp4Dynamic, internals.kMxfp8Dynamic
        return weights == internals.kMxfp4Static and inputs in roundings


class PackmulMxfp8Kernel(_BlockScaled):
    format, bits = "mxfp8", 8

    @classmethod
    def _supports_quant_scheme(cls, weights: Any, inputs: Any) -> bool:
        return weights == internals.kMxfp8Static and inputs in (None, internals.kMxfp8Dynamic)


class PackmulNvfp4Kernel(_BlockScaled):
    format, bits = "nvfp4", 4

    def __init__(self, config: Any, rounds_x: bool = True) -> None:
        super().__init__(config)
        self._rounds_x = rounds_x and self.executed_activation_key(internals.kNvfp4Dynamic)

    def _rounding(self, layer: Any) -> dict[str, Any]:
        options = {"outer_scales": layer.weight_global_scale.data}
        if self._rounds_x:
            options |= {"activations": "nvfp4", "activation_scale": layer.input_global_scale.data}
        return options


def _channels_first(parameter: Any) -> Tensor:
    data: Tensor = parameter.data
    return data.T if parameter.output_dim else data


def _static_or_token(layer: Module) -> ActivationScale:
    scale = getattr(layer, "input_scale", None)
    return "token" if scale is None else scale.data
