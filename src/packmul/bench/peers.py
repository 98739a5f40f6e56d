"""The contenders, each given the same symmetric weights in groups of 128, and bf16 activations."""

import contextlib
import copy
import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.ops.linear import linear
from packmul.weight import pack

GROUP_SIZE = 128
OURS, DENSE = "packmul", "dense bf16"
_TINYGEMM_MAX_TOKENS = 16  # its time grows in proportion
_VLLM_UINT4B8 = 1125899907892224  # vLLM's name for 4-bit codes with a zero point of 8

Layer = Callable[[Tensor], Tensor]


class Problem(NamedTuple):
    codes: Tensor
    scales: Tensor
    bits: int
    tokens: Sequence[int]

    def dense(self) -> Tensor:
        scales = self.scales.repeat_interleave(GROUP_SIZE, 1)[:, : self.codes.shape[1]]
        return self.codes.to(scales.dtype).sub_(2 ** (self.bits - 1)).mul_(scales)

    def words(self) -> Tensor:
        """int32 `[N, K * bits / 32]`, with the first code in the lowest bits."""
        if self.bits == 8:
            return self.codes.view(torch.int32)
        low, high = self.codes.view(len(self.codes), -1, 2).unbind(2)
        return (high << 4 | low).view(torch.int32)


class Contender(NamedTuple):
    make: Callable[[Problem], Callable[[], Layer]]
    """Prepares a problem. Each call of the result gives a layer with weights of its own."""
    max_tokens: float = float("inf")


def installed(device: torch.device, bits: int) -> dict[str, Contender]:
    found = {OURS: Contender(_packmul), DENSE: Contender(_dense)}
    if device.type != "cuda":
        return found
    if importlib.util.find_spec("humming"):
        found["Humming"] = Contender(_humming)
    if bits == 4:
        found["tinygemm"] = Contender(_tinygemm, _TINYGEMM_MAX_TOKENS)
        with contextlib.suppress(ImportError):
            importlib.import_module("vllm._custom_ops")  # which registers these operators
        if hasattr(torch.ops._C, "marlin_gemm"):
            found["Marlin"] = Contender(_marlin)
        if hasattr(torch.ops._C, "machete_mm"):
            found["Machete"] = Contender(_machete)
    return found


def _packmul(problem: Problem) -> Callable[[], Layer]:
    w = pack(problem.codes, f"int{problem.bits}", scales=problem.scales, group_size=GROUP_SIZE)
    return lambda: _bound(linear, w.clone())


def _dense(problem: Problem) -> Callable[[], Layer]:
    w = problem.dense()
    return lambda: _bound(torch.nn.functional.linear, w.clone())


def _tinygemm(problem: Problem) -> Callable[[], Layer]:
    nibbles = problem.words().view(torch.uint8)
    w = torch._convert_weight_to_int4pack(nibbles << 4 | nibbles >> 4, 8)
    scales_and_offsets = torch.nn.functional.pad(problem.scales.T[..., None], (0, 1)).contiguous()
    return lambda: _bound(
        torch._weight_int4pack_mm, w.clone(), GROUP_SIZE, scales_and_offsets.clone()
    )


def _humming(problem: Problem) -> Callable[[], Layer]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    n, k = problem.codes.shape
    scheme = {"dtype": f"uint{problem.bits}", "group_size": GROUP_SIZE}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=scheme, torch_dtype=torch.bfloat16)
    layer.to(problem.codes.device)
    layer.load_from_tensors({"weight": problem.words(), "weight_scale": problem.scales})
    layer.transform()
    # Its own choices, with dependent launch switched on. Rows that no call needs would be compiled.
    dependent = torch.cuda.get_device_capability(problem.codes.device) >= (9, 0)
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
    (n, k), device = problem.codes.shape, problem.codes.device
    w = torch.ops._C.gptq_marlin_repack(problem.words().T.contiguous(), k, n, 4)
    # Within each 64 channels, its scales lie as an 8 x 8 transpose.
    scales = problem.scales.T.unflatten(1, (-1, 8, 8)).mT.flatten(1).contiguous()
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
    dtype, scales = torch.bfloat16, problem.scales.T.contiguous()
    w = torch.ops._C.machete_prepack_B(problem.words().T, dtype, _VLLM_UINT4B8, dtype)
    rest = None, GROUP_SIZE, None, None, None
    return lambda: _bound(
        torch.ops._C.machete_mm, w.clone(), _VLLM_UINT4B8, None, scales.clone(), *rest
    )


def _bound(function: Callable[..., Tensor], *arguments: object) -> Layer:
    return lambda x: function(x, *arguments)
