"""Weights in the layouts of compressed-tensors, which other engines read."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.checkpoints.readers.compressed_tensors import EXTENSION_VERSION
from packmul.formats import (
    ACTIVATION_GROUP,
    FLOAT_DTYPES,
    FORMATS,
    Activations,
    Outer,
    Quantized,
    Scheme,
)
from packmul.formats.bits import pack_bits
from packmul.weight import Weight

_VERSION = "0.21.0"  # whose layouts these are: from 0.18 on, odd widths straddle words
_FP8_BLOCK = 128
_INTEGERS = [FORMATS[f"int{bits}"] for bits in range(1, 9)]
_NVFP4 = Scheme(
    FORMATS["nvfp4"], 16, torch.float8_e4m3fn, False, outer=Outer(None, torch.float32, True)
)
_FIXED_LAYOUTS = {
    _NVFP4: "nvfp4-pack-quantized",
    Scheme(FORMATS["mxfp4"], 32, torch.float8_e8m0fnu, False): "mxfp4-pack-quantized",
    Scheme(FORMATS["mxfp8"], 32, torch.float8_e8m0fnu, False): "mxfp8-quantized",
}


def can_export(w: Weight, step: int = 1) -> bool:
    """Whether compressed-tensors holds each matrix exactly, and its present version reads it.

    With a `step` of 2, the even and the odd rows are matrices of their own.
    """
    scheme, k = replace(w._layout.scheme, activations=None), w.shape[-1]
    if w._order is not None or (_has_outer_activations(w) and not _has_input_divisor(w)):
        return False
    if scheme in _FIXED_LAYOUTS:
        return k % (scheme.group_size or k) == 0 and (scheme != _NVFP4 or _has_one_divisor(w, step))
    return (
        scheme.format in (*_INTEGERS, FORMATS["fp8"])
        and scheme.scale_dtype in FLOAT_DTYPES
        and (scheme.zero_kind, scheme.outer) == ("integer", None)
        and (scheme.group_size is None or k % w._layout.scheme.group_multiple == 0)
    )


def _has_outer_activations(w: Weight) -> bool:
    activations = w._layout.scheme.activations
    return activations is not None and activations.has_outer


def _has_input_divisor(w: Weight) -> bool:
    """NVFP4's second level must be static, and come back from its reciprocal."""
    return w._x_scale is not None and w._x_scale.reciprocal().reciprocal().equal(w._x_scale)


def _has_one_divisor(w: Weight, step: int) -> bool:
    for matrix in w._matrices():
        parts = [block.outer_scales for block in matrix if block.outer_scales is not None]
        divisors = torch.cat(parts).view(-1, step)
        if (divisors != divisors[0]).any():
            return False
    return True


class Exporter:
    """Converts weights one by one, and collects the config that describes them."""

    def __init__(self) -> None:
        self._targets: dict[str, list[str]] = defaultdict(list)  # by a config group's JSON
        self._group_sizes: dict[str, int] = {}

    def export(self, module: str, w: Weight) -> dict[str, Tensor]:
        scheme, (n, k) = replace(w._layout.scheme, activations=None), w.shape
        activations = w._layout.scheme.activations
        bits, width = scheme.format.bits, scheme.group_size
        whole = Quantized.cat(
            [
                block._replace(codes=pack_bits(block.codes, bits)).to(torch.device("cpu"))
                for block in w._blocks()
            ]
        )
        stream, scales, zeros, divisors = whole.codes, whole.scales, whole.zeros, whole.outer_scales
        if width is not None and k % width:
            # It has no short groups, so each is written as several that divide K.
            self._group_sizes[module], width = width, math.gcd(width, k)
            columns = torch.arange(0, k, width, device="cpu") // self._group_sizes[module]
            scales, zeros = scales[:, columns], None if zeros is None else zeros[:, columns]
        arguments: dict[str, Any] = {
            "num_bits": bits,
            "type": "int" if scheme.format in _INTEGERS else "float",
            "symmetric": zeros is None,
            "strategy": "channel" if width is None else "group",
            "group_size": width,
            "dynamic": False,
        }
        if scheme.format == FORMATS["int8"] and activations is not None:
            # Engines look for their W8A8 kernels under this format alone.
            layout, parts = "int-quantized", {"": (stream ^ 0x80).view(torch.int8)}
        elif scheme.format in _INTEGERS:
            layout = "pack-quantized"
            parts = {"_packed": _words(stream), "_shape": torch.tensor([n, k], device="cpu")}
            if zeros is not None:
                parts["_zero_point"] = _words(pack_bits(zeros.T, bits)).T
        else:
            layout = _FIXED_LAYOUTS.get(scheme, "float-quantized")
            parts = {"": stream.view(torch.float8_e4m3fn)} if bits == 8 else {"_packed": stream}
        if divisors is not None:
            parts["_global_scale"] = divisors[0].clone()
            arguments |= {"strategy": "tensor_group", "scale_dtype": str(scales.dtype)}
        elif scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
            arguments["scale_dtype"] = str(scales.dtype)
        elif layout == "float-quantized":
            scales = _without_repeats(scales, arguments)
        group = {"weights": arguments, "format": layout}
        if activations is not None:
            group["input_activations"] = _input_arguments(activations)
        self._targets[json.dumps(group)].append(module)
        parts["_scale"] = scales
        tensors = {f"{module}.weight{suffix}": part.contiguous() for suffix, part in parts.items()}
        if w._x_scale is not None and _has_outer_activations(w):
            tensors[f"{module}.input_global_scale"] = w._x_scale.cpu().reciprocal()
        elif w._x_scale is not None:
            tensors[f"{module}.input_scale"] = w._x_scale.to("cpu", copy=True)
        return tensors

    def config(self, dense_layers: Iterable[str]) -> dict[str, Any]:
        groups = [
            {"targets": names if len(self._targets) > 1 else ["Linear"], **json.loads(text)}
            for text, names in self._targets.items()
        ]
        layouts = {group["format"] for group in groups}
        config = {
            "quant_method": "compressed-tensors",
            "version": _VERSION,
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": list(dense_layers),
        }
        if self._group_sizes:
            config["packmul"] = {"version": EXTENSION_VERSION, "group_sizes": self._group_sizes}
        return config


def _input_arguments(activations: Activations) -> dict[str, Any]:
    if activations.block:
        is_nvfp4 = activations.has_outer
        return {
            "num_bits": 8 if activations.dtype == torch.float8_e4m3fn else 4,
            "type": "float",
            "symmetric": True,
            "strategy": "tensor_group" if is_nvfp4 else "group",
            "group_size": activations.block,
            "dynamic": "local" if is_nvfp4 else True,
            "scale_dtype": str(torch.float8_e4m3fn if is_nvfp4 else torch.uint8),
        }
    is_static = activations.scaling == "static"
    return {
        "num_bits": 8,
        "type": "int" if activations.dtype == torch.int8 else "float",
        "symmetric": True,
        "strategy": "tensor" if is_static else activations.scaling,
        "group_size": ACTIVATION_GROUP if activations.scaling == "group" else None,
        "dynamic": not is_static,
    }


def _words(stream: Tensor) -> Tensor:
    padded = pad(stream, (0, -stream.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(stream), -1)


def _without_repeats(scales: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Restores FP8's scales for a tensor or a block, which engines have kernels for."""
    if arguments["group_size"] is None and (scales == scales[0]).all():
        arguments["strategy"] = "tensor"
        return scales[0].clone()
    first_rows = torch.arange(len(scales), device="cpu") // _FP8_BLOCK * _FP8_BLOCK
    if arguments["group_size"] == _FP8_BLOCK and scales.equal(scales[first_rows]):
        arguments |= {"strategy": "block", "group_size": None, "block_structure": [_FP8_BLOCK] * 2}
        return scales[::_FP8_BLOCK].clone()
    return scales
