"""Intel's AutoRound under its own label. `extra_config` gives single modules other settings.

Integers are stored as GPTQ's or AWQ's, whichever `packing_format` names. Floats have
compressed-tensors' names, and only a module's `data_type` tells what they are.
"""

import math
import re
from dataclasses import replace

import torch

from packmul.checkpoints.contents import Contents, Packed
from packmul.checkpoints.readers import awq, common, gptq
from packmul.checkpoints.readers.common import Grid
from packmul.checkpoints.settings import Patterns, Settings
from packmul.checkpoints.spellings import Rules, spellings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import ACTIVATION_GROUP, FORMATS, Activations

_BITS = range(2, 9)
# The layout of integers, by the first word after "auto_round". Older releases named a kernel.
_PACKINGS = {
    "auto_gptq": "gptq", "gptq": "gptq", "auto": "gptq", "auto_awq": "awq", "awq": "awq",
    "": "gptq_v2", "gptqmodel": "gptq_v2", "exllamav2": "gptq_v2", "tritonv2": "gptq_v2",
}  # fmt: skip
_MX = re.compile(r"mx_fp(4|4e2m1|8|8e4m3)?(_rceil)?")
_NV = re.compile(r"nv_fp4?(_with_static_gs)?")
_FP8 = re.compile(r"(block_)?fp8?(_e4m3|_e5m2)?(_sym)?")


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    if _packing_word(settings) in ("fake", "mlx"):
        settings.lacks(_packing_key(settings), "packmul reads AutoRound's packed formats")
    layers = _Layers(settings, tensors)
    for module in tensors.modules_with(".qweight"):
        own = layers.settings_of(module)
        contents.items[f"{module}.weight"] = _integers(settings, own, tensors, module)
    for suffix in (".weight_scale", ".weight_scale_inv"):
        for module in tensors.modules_with(suffix):
            own = layers.settings_of(module)
            packed = _floats(own, tensors, module, module + suffix)
            common.add_weight(module, packed, _activations(own, contents), tensors, contents)
    common.drop_runtime_scales(tensors, contents)


class _Layers:
    """A module's own entry wins, and then the first pattern that is found in its name."""

    def __init__(self, settings: Settings, tensors: Tensors) -> None:
        self._settings = settings
        self._entries = settings.section("extra_config").sections()
        layers = {name.rpartition(".")[0] for name in tensors.entries}
        named = {key: key for key in self._entries if key in layers}
        texts = {}  # a key that names no layer is a pattern
        for key, entry in self._entries.items():
            if key in layers:
                continue
            if stored := layers.intersection(spellings(key)):
                named.setdefault(min(stored), key)
            elif entry.fields:
                texts[key] = key
        patterns = Patterns(texts, settings.file, anchored=False)
        self._rules = Rules(self._entries, named, patterns, tensors)

    def settings_of(self, module: str) -> Settings:
        key = self._rules.key_of(module)
        return self._settings if key is None else self._entries[key].over(self._settings)


def _packing_key(settings: Settings) -> str:
    return "backend" if settings.get("packing_format") is None else "packing_format"


def _packing_word(settings: Settings) -> str:
    packing = str(settings.get(_packing_key(settings)) or "auto").lower()
    return packing.removeprefix("auto_round").lstrip(":").partition(":")[0]


def _integers(settings: Settings, own: Settings, tensors: Tensors, module: str) -> Packed:
    if (layout := _PACKINGS.get(_packing_word(settings))) is None:
        settings.lacks(_packing_key(settings), "packmul reads integers in GPTQ's and AWQ's layouts")
    own.choice("data_type", among=["int", "int_sym", "int_asym"], default="int")
    own.choice("act_bits", among=[16, 32], default=16)
    if layout == "awq":
        return awq.weight(own, tensors, module)
    stated = Settings({"checkpoint_format": layout}, own.file, own.prefix)
    return gptq.weight(stated.over(own), tensors, module, _BITS)


def _floats(own: Settings, tensors: Tensors, module: str, scale: str) -> Packed:
    kind = own.word("data_type")
    if _FP8.fullmatch(kind):
        return _fp8(own, tensors, module, scale)
    is_mx = _MX.fullmatch(kind)
    if not is_mx and not _NV.fullmatch(kind):
        own.lacks("data_type", "packmul implements int, fp, mx_fp and nv_fp")
    bits = own.choice("bits", among=[4, 8] if is_mx else [4])
    width = common.group_size(own, "group_size")
    if bits == 8:
        codes = tensors.take(f"{module}.weight", torch.float8_e4m3fn, dims=2)
    else:
        codes = tensors.take(f"{module}.weight_packed", torch.uint8, dims=2)
    grid = Grid(codes.shape[0], codes.shape[1] * 8 // bits, 1, width)
    if is_mx:
        scales = tensors.take(scale, *common.E8M0_DTYPES)
        return common.float_weight(FORMATS[f"mxfp{bits}"], codes, grid, scales)
    scales = tensors.take(scale, torch.float8_e4m3fn)
    divisor = tensors.take_number(f"{module}.weight_global_scale")
    return common.float_weight(FORMATS["nvfp4"], codes, grid, scales, divisor, divides=True)


def _fp8(own: Settings, tensors: Tensors, module: str, scale: str) -> Packed:
    """`group_size` is a block's shape, 0 for the tensor, -1 for a row, or a number of columns."""
    own.choice("bits", among=[8])
    codes = tensors.take(f"{module}.weight", *common.FP8_FORMATS, dims=2)
    scales, (n, k) = tensors.take_float(scale), codes.shape
    if isinstance(own.get("group_size"), list):
        grid = Grid(n, k, *own.block("group_size"))
    elif own.integer("group_size") == 0:
        grid = Grid(n, k, None, None)
    else:
        grid = Grid(n, k, 1, common.group_size(own, "group_size"))
    count = math.prod(grid.shape)
    if scales.shape in ((count,), (count, 1)):
        scales = replace(scales, shape=grid.shape)
    return common.float_weight(common.FP8_FORMATS[codes.dtype], codes, grid, scales)


def _activations(own: Settings, contents: Contents) -> Activations | None:
    if (bits := own.integer("act_bits", default=16)) >= 16:
        return None
    kind, size = own.word("act_data_type"), own.get("act_group_size")
    if _MX.fullmatch(kind) and bits in (4, 8) and size == 32:
        return Activations.named(f"mxfp{bits}", "group", "rceil" if "rceil" in kind else "floor")
    if _NV.fullmatch(kind) and (bits, size) == (4, 16):
        return Activations.named("nvfp4", "static" if kind.endswith("_gs") else "token")
    if _FP8.fullmatch(kind) and bits == 8 and "e5m2" not in kind:
        if not own.flag("act_dynamic", True):
            return Activations.named("fp8", "static")
        if size in (0, -1, ACTIVATION_GROUP):
            return Activations.named("fp8", "group" if size == ACTIVATION_GROUP else "token")
    contents.note_activations()
    return None
