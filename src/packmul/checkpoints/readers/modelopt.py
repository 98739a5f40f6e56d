"""NVIDIA's ModelOpt. `quant_algo` names one algorithm, or leaves that to `quantized_layers`.

weight          e4m3 or int8 [N, K], or two FP4 to a byte
weight_scale    a float for each tensor, row or block; e4m3 for NVFP4; E8M0 for MX
weight_scale_2  float32 []; NVFP4 only. It multiplies, where compressed-tensors' divides.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from packmul.checkpoints.contents import Contents, Packed
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import E8M0_DTYPES, Grid
from packmul.checkpoints.settings import WAY_OUT, Settings
from packmul.checkpoints.spellings import spellings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import FLOAT_DTYPES, FORMATS, Activations


class _Algorithm(NamedTuple):
    format: str
    span: Literal["tensor", "row", "group", "block"]  # of a scale
    activations: Activations | None = None


_STATIC_FP8 = Activations.named("fp8", "static")
_ALGORITHMS = {
    "nvfp4": _Algorithm("nvfp4", "group", Activations.named("nvfp4", "static")),
    "w4a16_nvfp4": _Algorithm("nvfp4", "group"),
    "w4a8_nvfp4_fp8": _Algorithm("nvfp4", "group", _STATIC_FP8),
    "fp8": _Algorithm("fp8", "tensor", _STATIC_FP8),
    "w8a16_fp8": _Algorithm("fp8", "tensor"),
    "fp8_per_channel_per_token": _Algorithm("fp8", "row", Activations.named("fp8", "token")),
    "fp8_pb_wo": _Algorithm("fp8", "block"),
    "fp8_block_scales": _Algorithm("fp8", "block", Activations.named("fp8", "group")),
    "mxfp8": _Algorithm("mxfp8", "group", Activations.named("mxfp8", "group")),
    "mxfp4": _Algorithm("mxfp4", "group", Activations.named("mxfp4", "group")),
    "w4a16_mxfp4": _Algorithm("mxfp4", "group"),
    "w4a8_mxfp4_fp8": _Algorithm("mxfp4", "group", _STATIC_FP8),
    "w8a16": _Algorithm("int8", "row"),
    "int8_pb_wo": _Algorithm("int8", "group"),
}
_MIXED = "mixed_precision"
# The dtypes of each format's codes and of its scales.
_STORAGE = {
    "nvfp4": (torch.uint8, (torch.float8_e4m3fn,)),
    "mxfp4": (torch.uint8, E8M0_DTYPES),
    "mxfp8": (torch.float8_e4m3fn, E8M0_DTYPES),
    "fp8": (torch.float8_e4m3fn, FLOAT_DTYPES),
    "int8": (torch.int8, FLOAT_DTYPES),
}
_USUAL_BLOCK = 128


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    if settings.get("quantization"):
        settings = settings.section("quantization")
    is_mixed = settings.choice("quant_algo", among=[*_ALGORITHMS, _MIXED]) == _MIXED
    layers = _Layers(settings) if is_mixed else None
    if smoothed := tensors.modules_with(".pre_quant_scale"):
        raise ValueError(
            f"{tensors.place} has {smoothed[0]}.pre_quant_scale, a scale for each input, "
            f"which packmul does not implement. {WAY_OUT}"
        )
    if settings.get("kv_cache_quant_algo", "kv_cache_scheme"):
        contents.note_cache()
    tensors.drop("_quantizer._amax")  # calibration's, and in the scales by now
    for suffix in (".weight_scale", ".weight_scale_inv"):
        for module in tensors.modules_with(suffix):
            own = layers.settings_of(module, module + suffix, tensors) if layers else settings
            packed = _weight(own, tensors, module, module + suffix)
            common.add_weight(module, packed, _algorithm(own).activations, tensors, contents)
    common.drop_runtime_scales(tensors, contents)


def _algorithm(settings: Settings) -> _Algorithm:
    return _ALGORITHMS[settings.choice("quant_algo", among=_ALGORITHMS)]


class _Layers:
    """An entry of `quantized_layers` names a module, or one that holds it, such as `experts`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._named = settings, settings.section("quantized_layers").sections()
        if not self._named:
            settings.refuse("quantized_layers", "mixed precision needs each layer's algorithm")
        self._kinds = {
            (_algorithm(own), own.integer("group_size", default=0)): own
            for own in self._named.values()
        }

    def settings_of(self, module: str, scale: str, tensors: Tensors) -> Settings:
        for owner in [module] if module in self._named else spellings(module):
            while owner:
                if owner in self._named:
                    return self._named[owner]
                owner = owner.rpartition(".")[0]
        # The exporter renames some models' experts, so only their dtypes may tell.
        codes, scales = tensors.entries.get(f"{module}.weight"), tensors.entries[scale]
        fitting = [
            own
            for (algorithm, _), own in self._kinds.items()
            if codes and codes.dtype == _STORAGE[algorithm.format][0]
            if scales.dtype in _STORAGE[algorithm.format][1]
        ]
        if len(fitting) != 1:
            raise ValueError(
                f"{self._settings.file}: quantized_layers lacks {module}, which is quantized; "
                "add its quant_algo under that name"
            )
        return fitting[0]


def _weight(settings: Settings, tensors: Tensors, module: str, scale: str) -> Packed:
    name, span, _ = _algorithm(settings)
    format, (code_dtype, scale_dtypes) = FORMATS[name], _STORAGE[name]
    codes = tensors.take(f"{module}.weight", code_dtype, dims=2)
    scales = tensors.take(scale, *scale_dtypes)
    n, k = codes.shape[0], codes.shape[1] * 8 // format.bits
    if span in ("tensor", "row"):
        grid = Grid(n, k, 1 if span == "row" else None, None)
    else:
        size = _USUAL_BLOCK if span == "block" else format.usual_group_size
        size = common.group_size(settings, "group_size") if settings.get("group_size") else size
        grid = Grid(n, k, size if span == "block" else 1, size)
    if scales.shape == (grid.shape[0], 1, grid.shape[1], 1):  # as its calibration leaves blocks
        scales = replace(scales, shape=grid.shape)
    if name == "int8":
        return common.byte_weight(8, codes, grid, scales)
    outer = None
    if name == "nvfp4":
        outer = tensors.take_number(f"{module}.weight_scale_2")
    return common.float_weight(format, codes, grid, scales, outer)
