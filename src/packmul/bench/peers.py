"""The contenders, each of which is given the same weights and bf16 activations."""

import contextlib
import functools
import importlib.util
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul.formats import FORMATS, FloatFormat, Format, Quantized, Scheme
from packmul.formats.bits import pack_bits
from packmul.ops.linear import linear
from packmul.weight import Weight

OURS, DENSE = "packmul", "dense bf16"
_GROUP_SIZE = 128
_USUAL_INT4 = Scheme(FORMATS["int4"], _GROUP_SIZE, torch.bfloat16, False)
_HUMMING_SCALES = {torch.float8_e4m3fn: "float8e4m3", torch.float8_e8m0fnu: "float8e8m0"}
_VLLM_UINT4B8 = 1125899907892224  # vLLM's name for 4-bit codes with a zero point of 8


class Matmul(NamedTuple):
    """A contender's product is `multiply(x, *tensors)`. The tensors hold its weight."""

    multiply: Callable[..., Tensor]
    tensors: Sequence[Tensor]
    max_tokens: float = float("inf")


def installed(w: Weight) -> Mapping[str, Callable[[Weight], Matmul]]:
    """Finds the contenders that can take `w`."""
    scheme, (n, k) = w._layout.scheme, w.shape[-2:]
    found = {OURS: lambda w: Matmul(linear, [w]), DENSE: _dense}
    if w.device.type != "cuda" or scheme.has_zeros:
        return found
    if importlib.util.find_spec("humming") and _humming_type(scheme.format):
        found["Humming"] = lambda w: Humming(w).matmul()
    if scheme == _USUAL_INT4 and k % _GROUP_SIZE == 0:
        if n % 8 == 0:
            found["tinygemm"] = _tinygemm
        with contextlib.suppress(ImportError):
            importlib.import_module("vllm._custom_ops")  # which registers these operators
        # With a single group, Marlin wants its scales in another order.
        if hasattr(torch.ops._C, "marlin_gemm") and n % 64 == 0 and k > _GROUP_SIZE:
            found["Marlin"] = _marlin
        if hasattr(torch.ops._C, "machete_mm") and n % 128 == 0:
            found["Machete"] = _machete
    return found


class Humming:
    """Holds a weight or a stack of experts in Humming's layout. With `fp8`, it rounds x to FP8."""

    def __init__(self, w: Weight, bias: Tensor | None = None, fp8: bool = False) -> None:
        from humming.layer import HummingLayer

        (*experts, n, k), scheme, (words, rows) = w.shape, w._layout.scheme, _unpacked(w)
        config = {"dtype": _humming_type(scheme.format), "group_size": scheme.group_size or 0}
        tensors = {"weight": words, "weight_scale": rows.scales}
        tensors = {name: tensor.view(*experts, n, -1) for name, tensor in tensors.items()}
        if scheme.scale_dtype in _HUMMING_SCALES:
            config["scale_dtype"] = _HUMMING_SCALES[scheme.scale_dtype]
        if scheme.outer is not None and (outer := rows.outer_scales) is not None:
            config["scale_2_type"] = "tensor"
            tensors["weight_scale_2"] = 1 / outer[0] if scheme.outer.divides else outer[0]
        layer = HummingLayer(
            *(n, k, config, {"dtype": "float8e4m3" if fp8 else "bfloat16"}),
            pad_n_to_multiple=256,  # as vLLM pads. Inputs and outputs keep their own shapes.
            pad_k_to_multiple=128,
            num_experts=experts[0] if experts else None,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
        layer.to(w.device).load_from_tensors(tensors | ({} if bias is None else {"bias": bias}))
        layer.transform()
        self._config, self._tensors = layer.humming_config, layer.state_dict()

    def schedule(self, rows: int, kind: str) -> Any:
        """Returns the choice of its own heuristics. Given their whole table, it compiles all."""
        from humming.tune import get_heuristics_config

        return get_heuristics_config(self._config, shape_m=rows, gemm_type=kind)

    def matmul(self, kind: str = "dense", pdl: bool = True) -> Matmul:
        """Its `multiply` passes keywords on to Humming, such as those of a routing."""
        from humming.forward import humming_forward

        names, compute = list(self._tensors), json.dumps({"gemm_type": kind})
        launch = {"use_pdl": pdl and self._config.sm_version >= 90}
        tuning = functools.cache(lambda rows: json.dumps(self.schedule(rows, kind) | launch))

        def multiply(x: Tensor, *tensors: Tensor, **keywords: Any) -> Any:
            keywords |= zip(names, tensors, strict=True)
            keywords["tuning_config"] = tuning(len(x) * keywords.get("top_k", 1))
            return humming_forward(self._config, x, compute_config=compute, **keywords)

        return Matmul(multiply, list(self._tensors.values()))


def _humming_type(format: Format) -> str | None:
    if isinstance(format, FloatFormat):
        return f"float{format.bits}e{format.bits - 1 - format.mantissa_bits}m{format.mantissa_bits}"
    return f"u{format.name}" if format.name.startswith("int") else None


def _unpacked(w: Weight) -> tuple[Tensor, Quantized]:
    """Returns the codes as int32 words with the first code in the lowest bits, and the rows."""
    rows = Quantized.cat(list(w._blocks()))
    return pack_bits(rows.codes, w._layout.scheme.format.bits).contiguous().view(torch.int32), rows


def _dense(w: Weight) -> Matmul:
    return Matmul(torch.nn.functional.linear, [w.dequantize(torch.bfloat16)])


def _tinygemm(w: Weight) -> Matmul:
    words, rows = _unpacked(w)
    nibbles = words.view(torch.uint8)
    codes = torch._convert_weight_to_int4pack(nibbles << 4 | nibbles >> 4, 8)
    scales_and_offsets = torch.nn.functional.pad(rows.scales.T[..., None], (0, 1)).contiguous()
    return Matmul(
        lambda x, codes, scales: torch._weight_int4pack_mm(x, codes, _GROUP_SIZE, scales),
        [codes, scales_and_offsets],
        max_tokens=16,  # its time grows in proportion
    )


def _marlin(w: Weight) -> Matmul:
    (n, k), (words, rows) = w.shape, _unpacked(w)
    codes = torch.ops._C.gptq_marlin_repack(words.T.contiguous(), k, n, 4)
    # Within each 64 channels, its scales lie as an 8 x 8 transpose.
    scales = rows.scales.T.unflatten(1, (-1, 8, 8)).mT.flatten(1).contiguous()
    locks = words.new_zeros(torch.cuda.get_device_properties(w.device).multi_processor_count)

    def multiply(x: Tensor, codes: Tensor, scales: Tensor) -> Any:
        tensors = x, None, codes, None, scales, None, None, locks
        return torch.ops._C.marlin_gemm(*tensors, _VLLM_UINT4B8, len(x), n, k, False, True, False)

    return Matmul(multiply, [codes, scales])


def _machete(w: Weight) -> Matmul:
    words, rows = _unpacked(w)
    codes = torch.ops._C.machete_prepack_B(words.T, torch.bfloat16, _VLLM_UINT4B8, torch.bfloat16)
    machete, rest = torch.ops._C.machete_mm, (None, _GROUP_SIZE, None, None, None)
    return Matmul(
        lambda x, codes, scales: machete(x, codes, _VLLM_UINT4B8, None, scales, *rest),
        [codes, rows.scales.T.contiguous()],
    )
