"""The peers for block FP8. Both follow vLLM's quantizer, and DeepGEMM is the copy in its wheel."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import ACTIVATION_GROUP

_ALIGNMENT = 4  # in tokens, of a column of x's scales


def deep_gemm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    y = x.new_empty(len(x), len(codes))
    fp8_gemm_nt(_quantize(x), (codes, scales), y, is_deep_gemm_e8m0_used=False)
    return y


def cublas(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """It takes only a multiple of four tokens, so padding the others is part of its time."""
    spare = -len(x) % _ALIGNMENT
    x_codes, x_scales = _quantize(pad(x, (0, 0, 0, spare)) if spare else x)
    return torch._scaled_mm(x_codes, codes.T, x_scales, scales.T, out_dtype=x.dtype)[: len(x)]


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    layout = {"column_major_scales": True, "tma_aligned_scales": True}
    return per_token_group_quant_fp8(x, ACTIVATION_GROUP, use_ue8m0=False, **layout)
