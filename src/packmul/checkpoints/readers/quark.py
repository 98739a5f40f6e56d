"""AMD's Quark. A module has `weight`, `weight_scale` and, for integers, `weight_zero_point`.

Floats lie along K, two FP4 to a byte. Integers in groups are transposed, with their scales and
zero points. Eight of 4 bits share an int32 along the last dimension, in AWQ's order unless
`pack_method` is "order". Signed ones are in two's complement. A second step of quantization adds
tensors whose names end in `_2`.
"""

import fnmatch
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Matrix, Packed
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import Grid, ceil_div
from packmul.checkpoints.settings import Patterns, Settings
from packmul.checkpoints.spellings import Rules
from packmul.checkpoints.tensors import Entry, Tensors
from packmul.formats import ACTIVATION_GROUP, FLOAT_DTYPES, FORMATS, Activations
from packmul.formats.activations import Rounding

_INTEGERS = {"int4": torch.int32, "uint4": torch.int32, "int8": torch.int8, "uint8": torch.uint8}
_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_SPANS = ["per_tensor", "per_channel", "per_group", "per_block"]


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    export = settings.section("export")
    export.choice("weight_format", among=["real_quantized"], default="real_quantized")
    order = export.choice("pack_method", among=["reorder", "order"], default="reorder")
    if settings.get("kv_cache_quant_config") or export.get("kv_cache_group"):
        contents.note_cache()
        tensors.drop(".k_proj.output_scale", ".v_proj.output_scale")
    if settings.get("softmax_quant_spec"):
        contents.note_activations()
    layers = _Layers(settings, tensors)
    for layer in layers.all:
        if layer.get("bias"):
            layer.lacks("bias", "packmul reads only biases that are not quantized")
        if layer.get("input_tensors") and not (layer.get("weight") and _activations(layer)):
            contents.note_activations()
    for module in tensors.modules_with(".weight_scale"):
        layer = layers.settings_of(module)
        if layer.get("output_tensors") and not module.endswith((".k_proj", ".v_proj")):
            contents.note_activations()
        packed = _Module(tensors, module, order == "reorder").weight(layer)
        common.add_weight(module, packed, _activations(layer), tensors, contents)
    common.drop_runtime_scales(tensors, contents)


class _Layers:
    """A module's settings go by its name, by the first pattern, by its class, or are global."""

    def __init__(self, settings: Settings, tensors: Tensors) -> None:
        self._named = settings.section("layer_quant_config").sections()
        globs = {key: fnmatch.translate(key) for key in self._named if {*key} & {*"*?["}}
        exact = {key: key for key in self._named}
        self._rules = Rules(self._named, exact, Patterns(globs, settings.file), tensors)
        classes = settings.section("layer_type_quant_config").sections()
        self._default = classes.get("Linear", settings.section("global_quant_config"))
        self._embedding = classes.get("Embedding", self._default)
        self.all = [self._default, self._embedding, *self._named.values()]

    def settings_of(self, module: str) -> Settings:
        if (key := self._rules.key_of(module)) is not None:
            return self._named[key]
        # A checkpoint does not record a module's class.
        return self._embedding if "embed" in module.rpartition(".")[2] else self._default


def _is_nvfp4(stages: list[Settings]) -> bool:
    """NVFP4 is FP4 in groups, and a second step that quantizes its scales."""
    kinds = [(stage.word("dtype"), stage.word("qscheme")) for stage in stages]
    is_two_level = kinds == [("fp4", "per_group"), ("fp8_e4m3", "per_tensor")]
    return is_two_level and stages[1].flag("is_scale_quant", False)


def _is_progressive(stages: list[Settings]) -> bool:
    """Says whether a second step rounds the FP8 codes of the first to integers."""
    first = stages[0].word("dtype") in _FP8 and stages[0].word("qscheme") == "per_tensor"
    return first and len(stages) == 2 and not stages[1].flag("is_scale_quant", False)


def _activations(layer: Settings) -> Activations | None:
    """Returns None unless the layer rounds its input in one of our ways."""
    if not layer.get("input_tensors"):
        return None
    spec, *later = stages = layer.steps("input_tensors")
    dtype, span, size = spec.word("dtype"), spec.word("qscheme"), spec.get("group_size")
    is_dynamic = spec.flag("is_dynamic", False)
    if later:
        if not (_is_nvfp4(stages) and is_dynamic and size == 16):
            return None
        return Activations.named("nvfp4", "token" if later[0].get("is_dynamic") else "static")
    if spec.word("scale_format") == "e8m0":
        name = {"fp4": "mxfp4", "fp8_e4m3": "mxfp8"}.get(dtype)
        is_mx = is_dynamic and (span, size) == ("per_group", 32)
        rules: list[Rounding] = ["even", "floor", "ceil"]
        rule = spec.choice("scale_calculation_mode", among=rules, default="even")
        return Activations.named(name, "group", rule) if name and is_mx else None
    name = {"fp8_e4m3": "fp8", "int8": "int8"}.get(dtype)
    if name is None or (name == "int8" and not spec.flag("symmetric", True)):
        return None
    if not is_dynamic:
        return Activations.named(name, "static") if span == "per_tensor" else None
    if span == "per_tensor" or (span == "per_channel" and spec.get("ch_axis") != -1):
        return Activations.named(name, "token")
    is_ours = (span, size) == ("per_group", ACTIVATION_GROUP)
    return Activations.named(name, "group") if is_ours else None


def _grid(spec: Settings, n: int, k: int) -> Grid:
    span = spec.choice("qscheme", among=_SPANS)
    if span == "per_block":
        return Grid(n, k, *spec.block("block_size"))
    if span == "per_group":
        spec.choice("ch_axis", among=[-1, 1], default=-1)
        return Grid(n, k, 1, common.group_size(spec, "group_size"))
    if span == "per_channel":
        spec.choice("ch_axis", among=[0, -2], default=0)
    return Grid(n, k, 1 if span == "per_channel" else None, None)


@dataclass(frozen=True)
class _Module:
    tensors: Tensors
    name: str
    is_reordered: bool

    def weight(self, layer: Settings) -> Packed:
        if not layer.get("weight"):
            layer.refuse("weight", f"but {self.tensors.place} has {self.name} quantized")
        spec, *later = stages = layer.steps("weight")
        for stage in stages:
            if stage.flag("is_dynamic", False):
                stage.lacks("is_dynamic", "packmul reads only weights that are stored quantized")
        if _is_progressive(stages):
            outer = self.tensors.take_number(f"{self.name}.weight_scale")
            return self._integers(later[0], "_2").map(lambda inner: inner.with_outer(outer.read()))
        if later and not _is_nvfp4(stages):
            known = "NVFP4, and integers of FP8 with one scale"
            layer.lacks("weight", f"of weights quantized in steps, packmul implements {known}")
        dtype = spec.choice("dtype", among=[*_FP8, "fp4", *_INTEGERS])
        if dtype in _INTEGERS:
            return self._integers(spec)
        common.drop_float_zeros(self.tensors, self.name)
        codes = self._take("", _FP8.get(dtype, torch.uint8), dims=2)
        grid = _grid(spec, codes.shape[0], codes.shape[1] * (2 if dtype == "fp4" else 1))
        if later:
            scales = self._take("_scale", torch.float8_e4m3fn)
            outer = self.tensors.take_number(f"{self.name}.weight_scale_2")
            return common.float_weight(FORMATS["nvfp4"], codes, grid, scales, outer)
        kinds = ["float32", "e8m0", "e4m3"]
        has_powers = spec.choice("scale_format", among=kinds, default="float32") == "e8m0"
        floats = (*FLOAT_DTYPES, torch.float8_e4m3fn)
        scales = self._take("_scale", *(common.E8M0_DTYPES if has_powers else floats))
        return common.float_weight(common.float_format(codes, grid, scales), codes, grid, scales)

    def _take(self, suffix: str, *dtypes: torch.dtype, dims: int | None = None) -> Entry:
        return self.tensors.take(f"{self.name}.weight{suffix}", *dtypes, dims=dims)

    def _integers(self, spec: Settings, step: str = "") -> Packed:
        """`step` ends the names of the scales and zero points of a later step."""
        dtype = spec.choice("dtype", among=_INTEGERS)
        spec.choice("zero_point_type", among=["int32"], default="int32")
        spec.choice("scale_format", among=["float32"], default="float32")
        is_grouped = spec.choice("qscheme", among=_SPANS[:3]) == "per_group"
        bits, is_signed = int(dtype[-1]), dtype.startswith("int")
        per_word = 8 if bits == 4 else 1
        words = self._take("", _INTEGERS[dtype], dims=2)
        scales = self._take(f"_scale{step}", *FLOAT_DTYPES)
        rows, columns = words.shape[0], words.shape[1] * per_word
        if is_grouped:
            n = scales.shape[-1] if scales.shape else columns  # the last word may be part empty
            grid = _grid(spec, n, rows)
            scales.check_shape(grid.shape[::-1])
            words.check_shape([grid.k, ceil_div(n, per_word)], cause="its weight_scale")
            shapes = [[grid.shape[1], words.shape[1]]]
        else:
            grid = _grid(spec, rows, columns)
            grid.check(scales)
            shapes = [[ceil_div(rows, per_word)]] if grid.height else [[], [1]]
        points = None
        needs_points = not is_signed or not spec.flag("symmetric", True)
        if needs_points or f"{self.name}.weight_zero_point{step}" in self.tensors:
            points = self._take(f"_zero_point{step}", _INTEGERS[dtype]).check_shape(*shapes)

        def unsigned(stored: Tensor) -> Tensor:
            fields = common.unpack(stored, bits, stored.shape[1] * per_word)
            if bits == 4 and self.is_reordered:
                fields = fields.unflatten(1, (-1, 2, 4)).mT.flatten(1)
            return fields ^ (1 << bits - 1) if is_signed else fields

        def open() -> Matrix:
            whole = words.read() if is_grouped else None

            def codes(span: slice) -> Tensor:
                if whole is None:
                    return unsigned(words.read(span))
                part = whole[:, span.start // per_word : ceil_div(span.stop, per_word)]
                return unsigned(part).T[: span.stop - span.start]

            zeros = None
            if points is not None:
                fields = unsigned(replace(points, shape=(1, 1, *points.shape)[-2:]).read())
                zeros = grid.spread(fields.T[: grid.shape[0]])
            steps = scales.read().T if is_grouped else grid.spread(scales.read())
            return common.integer_matrix(bits, grid, codes, steps, zeros)

        return Packed(words, open)
