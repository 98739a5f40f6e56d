"""The contenders, each given the same weights and bf16 activations."""

import contextlib
import copy
import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.formats import FORMATS, FloatFormat, Format, Quantized, Scheme
from packmul.formats.bits import pack_bits
from packmul.ops.linear import linear
from packmul.weight import Weight

GROUP_SIZE = 128
OURS, DENSE = "packmul", "dense bf16"
_TINYGEMM_MAX_TOKENS = 16  # its time grows in proportion
_HUMMING_SCALES = {torch.float8_e4m3fn: "float8e4m3", torch.float8_e8m0fnu: "float8e8m0"}
_VLLM_UINT4B8 = 1125899907892224  # vLLM's name for 4-bit codes with a zero point of 8

Layer = Callable[[Tensor], Tensor]


class Problem(NamedTuple):
    weight: Weight
    rows: Quantized
    tokens: Sequence[int]

    @property
    def scheme(self) -> Scheme:
        return self.weight._layout.scheme

    def words(self) -> Tensor:
        """int32 `[N, K * bits / 32]`, with the first code in the lowest bits."""
        return pack_bits(self.rows.codes, self.scheme.format.bits).contiguous().view(torch.int32)


class Contender(NamedTuple):
    make: Callable[[Problem], Callable[[], Layer]]
    """Prepares a problem. Each call of the result gives a layer with weights of its own."""
    max_tokens: float = float("inf")


def installed(device: torch.device, scheme: Scheme) -> dict[str, Contender]:
    """Those that take this scheme."""
    found = {OURS: Contender(_packmul), DENSE: Contender(_dense)}
    if device.type != "cuda" or scheme.has_zeros:
        return found
    if importlib.util.find_spec("humming") and _humming_type(scheme.format):
        found["Humming"] = Contender(_humming)
    if scheme == Scheme(FORMATS["int4"], GROUP_SIZE, torch.bfloat16, False):
        found["tinygemm"] = Contender(_tinygemm, _TINYGEMM_MAX_TOKENS)
        with contextlib.suppress(ImportError):
            importlib.import_module("vllm._custom_ops")  # which registers these operators
        if hasattr(torch.ops._C, "marlin_gemm"):
            found["Marlin"] = Contender(_marlin)
        if hasattr(torch.ops._C, "machete_mm"):
            found["Machete"] = Contender(_machete)
    return found


def _packmul(problem: Problem) -> Callable[[], Layer]:
    return lambda: _bound(linear, problem.weight.clone())


def _dense(problem: Problem) -> Callable[[], Layer]:
    w = problem.weight.dequantize(torch.bfloat16)
    return lambda: _bound(torch.nn.functional.linear, w.clone())


def _tinygemm(problem: Problem) -> Callable[[], Layer]:
    nibbles = problem.words().view(torch.uint8)
    w = torch._convert_weight_to_int4pack(nibbles << 4 | nibbles >> 4, 8)
    scales_and_offsets = torch.nn.functional.pad(
        problem.rows.scales.T[..., None], (0, 1)
    ).contiguous()
    return lambda: _bound(
        torch._weight_int4pack_mm, w.clone(), GROUP_SIZE, scales_and_offsets.clone()
    )


def _humming_type(format: Format) -> str | None:
    if isinstance(format, FloatFormat):
        return f"float{format.bits}e{format.bits - 1 - format.mantissa_bits}m{format.mantissa_bits}"
    return f"u{format.name}" if format.name.startswith("int") else None


def _humming(problem: Problem) -> Callable[[], Layer]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    n, k = problem.weight.shape
    scheme, outer = problem.scheme, problem.rows.outer_scales
    config = {"dtype": _humming_type(scheme.format), "group_size": scheme.group_size or 0}
    tensors = {"weight": problem.words(), "weight_scale": problem.rows.scales}
    if scheme.scale_dtype in _HUMMING_SCALES:
        config["scale_dtype"] = _HUMMING_SCALES[scheme.scale_dtype]
    if scheme.outer is not None and outer is not None:
        config["scale_2_type"] = "tensor"
        tensors["weight_scale_2"] = 1 / outer[0] if scheme.outer.divides else outer[0]
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16)
    layer.to(problem.weight.device).load_from_tensors(tensors)
    layer.transform()
    # Its own choices, with dependent launch switched on. Rows that no call needs would be compiled.
    dependent = torch.cuda.get_device_capability(problem.weight.device) >= (9, 0)
    rows = [
        (above, most, choice | {"use_pdl": dependent})
        for above, most, choice in get_heuristics_config(layer.humming_config)
        if any(above < m <= most for m in problem.tokens)
    ]

    def another() -> Layer:
        twin = copy.copy(layer)
        twin._parameters, twin._buffers = copy.deepcopy((layer._parameters, layer._buffers))
        return partial(twin, tuning_config=json.dumps(rows))

    return another


def _marlin(problem: Problem) -> Callable[[], Layer]:
    (n, k), device = problem.weight.shape, problem.weight.device
    w = torch.ops._C.gptq_marlin_repack(problem.words().T.contiguous(), k, n, 4)
    # Within each 64 channels, its scales lie as an 8 x 8 transpose.
    scales = problem.rows.scales.T.unflatten(1, (-1, 8, 8)).mT.flatten(1).contiguous()
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    locks = torch.zeros(sms, dtype=torch.int32, device=device)

    def multiply(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
        tensors = x, None, w, None, scales, None, None, locks
        y: Tensor = torch.ops._C.marlin_gemm(
            *tensors, _VLLM_UINT4B8, len(x), n, k, False, True, False
        )
        return y

    return lambda: _bound(multiply, w.clone(), scales.clone())


def _machete(problem: Problem) -> Callable[[], Layer]:
    dtype, scales = torch.bfloat16, problem.rows.scales.T.contiguous()
    w = torch.ops._C.machete_prepack_B(problem.words().T, dtype, _VLLM_UINT4B8, dtype)
    rest = None, GROUP_SIZE, None, None, None
    return lambda: _bound(
        torch.ops._C.machete_mm, w.clone(), _VLLM_UINT4B8, None, scales.clone(), *rest
    )


def _bound(function: Callable[..., Tensor], *arguments: object) -> Layer:
    return lambda x: function(x, *arguments)
