"""compressed-tensors, which llm-compressor writes.

A config group gives the scheme of the modules that it targets. A module has `weight_scale`, and
its codes in `weight_packed` (a bit stream along K) or in `weight` (a byte each). If it was
saved uncompressed, `weight` holds floats.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Matrix, Packed
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import Grid, ceil_div, unpack
from packmul.checkpoints.readers.rounding import Rounding
from packmul.checkpoints.settings import Patterns, Settings
from packmul.checkpoints.spellings import Rules, spellings
from packmul.checkpoints.tensors import Entry, Tensors
from packmul.formats import ACTIVATION_GROUP, FLOAT_DTYPES, FORMATS, Activations, Quantized

EXTENSION_VERSION = 1

_LAYOUTS = [
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "dense",
]  # fmt: skip
_STATUSES = ["frozen", "compressed", "decompressed"]  # before those, scales are not final
_STRATEGIES = ["tensor", "channel", "group", "tensor_group", "block"]
_FIRST_DENSE_PACKING = (0, 18)
# packmul 0.1.0 described MXFP4 activations with exactly this version and these fields, and meant
# scales that round up. The library writes all its fields, the empty ones too.
_ROUNDS_UP = (
    "0.21.0",
    {"num_bits", "type", "symmetric", "strategy", "group_size", "dynamic", "scale_dtype"},
)


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    # A dense "sparsity" only remarks that many weights are zero.
    if (sparsity := settings.section("sparsity_config")).fields:
        sparsity.choice("format", among=["dense"])
    if settings.get("kv_cache_scheme"):
        contents.note_cache()
    groups = list(settings.section("config_groups").sections().values())
    for group in groups:
        if (weights := group.section("weights")).get("dynamic"):
            weights.lacks("dynamic", "packmul reads only weights that are stored quantized")
        is_honoured = group.get("weights") and _activations(settings, group)
        if group.get("output_activations") or (group.get("input_activations") and not is_honoured):
            contents.note_activations()
    targets = _Targets([group for group in groups if group.get("weights")], settings, tensors)
    extension = settings.section("packmul")
    extension.choice(
        "version", among=[EXTENSION_VERSION], default=EXTENSION_VERSION, way_out="Upgrade packmul"
    )
    wider = extension.section("group_sizes")
    for module in tensors.modules_with(".weight_scale"):
        group = targets.group_of(module)
        packed = _Module(settings, group, tensors, module).weight()
        tensors.entries.pop(f"{module}.weight_shape", None)  # only packed integers need it
        if packed is None:
            if group.get("input_activations"):
                contents.note_activations("meet weights that are not quantized")
            continue
        if module in wider.fields:
            packed = packed.map(partial(_widened, size=wider.integer(module.lower())))
        common.add_weight(module, packed, _activations(settings, group), tensors, contents)
    common.drop_runtime_scales(tensors, contents)


def _activations(settings: Settings, group: Settings) -> Activations | None:
    """Returns None unless the group rounds its inputs in one of our ways."""
    inputs = group.section("input_activations")
    kind, size = inputs.word("type", "int"), inputs.get("group_size")
    dtype = {"int": torch.int8, "float": torch.float8_e4m3fn}.get(kind)
    if not inputs.fields or dtype is None or inputs.get("symmetric") not in (True, None):
        return None
    strategy = str(inputs.get("strategy") or ("tensor" if size is None else "group")).lower()
    if kind == "float" and (block_scaled := _block_scaled(settings, inputs, strategy)):
        return block_scaled
    if inputs.get("num_bits") not in (8, None):
        return None
    if not inputs.get("dynamic"):
        return Activations(dtype, "static") if strategy == "tensor" else None
    # A scale for each token is finer than one for the batch, and keeps tokens independent.
    if strategy in ("token", "tensor"):
        return Activations(dtype, "token")
    return Activations(dtype, "group") if (strategy, size) == ("group", ACTIVATION_GROUP) else None


def _block_scaled(settings: Settings, inputs: Settings, strategy: str) -> Activations | None:
    bits, size = inputs.get("num_bits") or 8, inputs.get("group_size")
    dynamic = inputs.get("dynamic")
    if (strategy, bits, size) == ("tensor_group", 4, 16) and dynamic:
        # With "local", only the blocks' scales are dynamic.
        return Activations.named("nvfp4", "static" if str(dynamic).lower() == "local" else "token")
    has_powers = str(inputs.get("scale_dtype")).endswith(("uint8", "e8m0fnu"))
    if (strategy, size) == ("group", 32) and bits in (4, 8) and dynamic and has_powers:
        # The library's rule for a scale gives our values in MXFP8, but not in MXFP4.
        rounds_up = bits == 8 or (settings.get("version"), {*inputs.fields}) == _ROUNDS_UP
        return Activations.named(f"mxfp{bits}", "group", None if rounds_up else "even")
    return None


class _Targets:
    """`ignore` wins; then an exact name, a pattern and a class, in this order."""

    def __init__(self, groups: list[Settings], settings: Settings, tensors: Tensors) -> None:
        self.file = settings.file
        self.exact: dict[str, Settings] = {}
        for group in groups:
            for target in group.names("targets"):
                self.exact.setdefault(target, group)
        # Its own matcher tries patterns in sorted order, not in the config's.
        patterns = self._patterns(sorted(self.exact))
        self.ignored = set(settings.names("ignore"))
        self.ignored_patterns = self._patterns(self.ignored)
        self.classes = {name.lower(): self.exact[name] for name in self.exact if "." not in name}
        keys = (name for name in self.exact if "." in name)
        self.rules = Rules(keys, {name: name for name in self.exact}, patterns, tensors)

    def _patterns(self, names: Iterable[str]) -> Patterns:
        return Patterns({name: name[3:] for name in names if name.startswith("re:")}, self.file)

    def group_of(self, module: str) -> Settings:
        if module in self.ignored or self.ignored_patterns.first_match(module) is not None:
            raise ValueError(f"{self.file} ignores {module}, but it has a weight_scale")
        if (target := self.rules.key_of(module)) is not None:
            return self.exact[target]
        # A checkpoint does not record a module's class.
        is_embedding = "embed" in module.rpartition(".")[2]
        for kind in ["embedding", "linear"] if is_embedding else ["linear", "conv1d"]:
            if kind in self.classes:
                return self.classes[kind]
        if target := next(filter(None, map(self.rules.find, spellings(module))), None):
            return self.exact[target]
        raise ValueError(f"no config group of {self.file} targets {module}, which is quantized")


@dataclass
class _Module:
    settings: Settings
    group: Settings
    tensors: Tensors
    name: str

    def __post_init__(self) -> None:
        self.arguments = self.group.section("weights")

    def weight(self) -> Packed | None:
        owner = self.group if self.group.get("format") else self.settings
        layout = owner.choice("format", among=_LAYOUTS)
        kind = self.arguments.choice("type", among=["int", "float"], default="int")
        stored = self.tensors.entries.get(self._key(""))
        is_frozen = self.settings.word("quantization_status") != "compressed"
        if layout == "dense" or (is_frozen and stored and stored.dtype in FLOAT_DTYPES):
            return self._uncompressed(kind)
        if layout.endswith("fp4-pack-quantized"):
            return self._fp4(layout.startswith("nv"))
        if kind == "float":
            return self._fp8()
        bits = self.arguments.choice("num_bits", among=range(1, 9), default=8)
        return self._packed_integers(bits) if layout == "pack-quantized" else self._bytes(bits)

    def _key(self, suffix: str) -> str:
        return f"{self.name}.weight{suffix}"

    def _grid(self, n: int, k: int) -> Grid:
        size = self.arguments.get("group_size")
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = self.arguments.choice("strategy", among=_STRATEGIES, default=implied)
        if strategy == "block":
            return Grid(n, k, *self.arguments.block("block_structure"))
        if strategy.endswith("group"):
            return Grid(n, k, 1, common.group_size(self.arguments, "group_size"))
        return Grid(n, k, None if strategy == "tensor" else 1, None)

    def _optional(self, suffix: str, required: bool, *dtypes: torch.dtype) -> Entry | None:
        present = required or self._key(suffix) in self.tensors
        return self.tensors.take(self._key(suffix), *dtypes) if present else None

    def _zero_points(self, *dtypes: torch.dtype) -> Entry | None:
        return self._optional("_zero_point", not self.arguments.flag("symmetric", True), *dtypes)

    def _g_idx(self, k: int) -> Entry | None:
        required = self.arguments.word("actorder") in ("group", "dynamic", "true")
        g_idx = self._optional("_g_idx", required, torch.int32, torch.int64)
        return g_idx and g_idx.check_shape([k], cause="its weight")

    def _check_float(self, bits: int) -> None:
        self.arguments.choice("num_bits", among=[bits], default=8)
        self.arguments.choice("symmetric", among=[True], default=True)
        common.drop_float_zeros(self.tensors, self.name)
        if self._key("_g_idx") in self.tensors:
            self.arguments.lacks("actorder", "packmul implements it for integers only")

    def _fp4(self, has_global_scale: bool) -> Packed:
        self._check_float(4)
        codes = self.tensors.take(self._key("_packed"), torch.uint8, dims=2)
        grid = self._grid(codes.shape[0], 2 * codes.shape[1])
        if not has_global_scale:
            scales = self.tensors.take(self._key("_scale"), *common.E8M0_DTYPES)
            return common.float_weight(FORMATS["mxfp4"], codes, grid, scales)
        scales = self.tensors.take(self._key("_scale"), torch.float8_e4m3fn)
        divisor = self.tensors.take_number(self._key("_global_scale"))
        return common.float_weight(FORMATS["nvfp4"], codes, grid, scales, divisor, divides=True)

    def _fp8(self) -> Packed:
        self._check_float(8)
        codes = self.tensors.take(self._key(""), torch.float8_e4m3fn, dims=2)
        scales = self.tensors.take(self._key("_scale"), *FLOAT_DTYPES, *common.E8M0_DTYPES)
        format = FORMATS["fp8" if scales.dtype in FLOAT_DTYPES else "mxfp8"]
        return common.float_weight(format, codes, self._grid(*codes.shape), scales)

    def _bytes(self, bits: int) -> Packed:
        """Reads signed integers that are stored a byte each."""
        weight = self.tensors.take(self._key(""), torch.int8, dims=2)
        grid, scales = self._grid(*weight.shape), self.tensors.take_float(self._key("_scale"))
        points, g_idx = self._zero_points(torch.int8), self._g_idx(grid.k)
        return common.byte_weight(bits, weight, grid, scales, points, g_idx)

    def _uncompressed(self, kind: str) -> Packed | None:
        """Returns None for a weight that its producer would use as it is stored, unrounded."""
        status = self.settings.choice("quantization_status", among=_STATUSES, default="frozen")
        dense = self.tensors.take(self._key(""), *FLOAT_DTYPES, dims=2)
        grid, points, divisor, g_idx = self._grid(*dense.shape), None, None, None
        if kind == "int":
            bits = self.arguments.choice("num_bits", among=range(1, 9), default=8)
            name, scales = f"int{bits}", self.tensors.take_float(self._key("_scale"))
            points, g_idx = self._zero_points(torch.int8), self._g_idx(grid.k)
            points = points and grid.check(points)
        else:
            self._check_float(bits := self.arguments.choice("num_bits", among=[4, 8], default=8))
            scales = self.tensors.take(
                self._key("_scale"), *FLOAT_DTYPES, torch.float8_e4m3fn, *common.E8M0_DTYPES
            )
            name = f"mxfp{bits}" if grid.width == common.MX_GROUP else f"fp{bits}"
            if self._key("_global_scale") in self.tensors:
                divisor = self.tensors.take_number(self._key("_global_scale"))
                name = "nvfp4" if bits == 4 else "fp8"
        parts = grid.check(scales), points, divisor, g_idx
        rounding = Rounding(FORMATS[name], dense, grid, *parts, is_pending=status == "frozen")
        try:
            if rounding.is_pending or rounding.changes_nothing():
                return rounding.packed()
        except ValueError as error:
            raise ValueError(f"cannot read {dense}: {error}") from None
        self.tensors.entries[dense.name] = dense
        return None

    def _packed_integers(self, bits: int) -> Packed:
        words = self.tensors.take(self._key("_packed"), torch.int32, dims=2)
        shape = self.tensors.take(self._key("_shape"), torch.int64, torch.int32).check_shape([2])
        n, k = shape.read().tolist()
        if min(n, k) < 1:
            raise ValueError(f"{shape} holds {[n, k]}; both must be positive")
        grid = self._grid(n, k)
        words.check_shape([n, _dense_words(k, bits)], [n, _padded_words(k, bits)])
        dense = words.shape[1] == _dense_words(k, bits)
        if _dense_words(k, bits) == _padded_words(k, bits):
            numbers = re.findall(r"[0-9]{1,9}", self.settings.word("version"))
            dense = tuple(map(int, numbers[:2])) >= _FIRST_DENSE_PACKING
        fields, count = (unpack, _dense_words) if dense else (_unpack_padded, _padded_words)
        scales = grid.check(self.tensors.take_float(self._key("_scale")))
        points, g_idx = self._zero_points(torch.int32, torch.int8), self._g_idx(k)
        if points is not None and points.dtype == torch.int32:
            points.check_shape([count(n, bits), grid.shape[1]])
        elif points is not None:
            grid.check(points)

        def open() -> Matrix:
            def codes(span: slice) -> Tensor:
                return fields(words.read(span), bits, k)

            zeros = None if points is None else points.read()
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = fields(zeros.T, bits, n).T
            elif zeros is not None:
                zeros = grid.spread(common.unsigned(zeros, bits))
            steps = grid.spread(scales.read())
            return common.integer_matrix(bits, grid, codes, steps, zeros, g_idx)

        return Packed(words, open)


def _dense_words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def _padded_words(count: int, bits: int) -> int:
    return ceil_div(count, 32 // bits)


def _unpack_padded(words: Tensor, bits: int, count: int) -> Tensor:
    """Before version 0.18, no field straddled two words."""
    if 32 % bits == 0:
        return unpack(words, bits, count)
    return unpack(words.reshape(-1, 1), bits, 32 // bits).reshape(len(words), -1)[:, :count]


def _widened(narrow: Matrix, size: int) -> Matrix:
    """Undoes the writer's splitting of groups, which it does where they do not divide K."""
    scheme, width = replace(narrow.scheme, group_size=size), narrow.scheme.group_size
    if width is None or size % width or narrow.g_idx is not None:
        raise ValueError(f"its groups cannot be joined into the config's groups of {size}")
    step = size // width

    def join(part: Tensor) -> Tensor:
        joined = part[:, ::step]
        if not part.equal(joined[:, torch.arange(part.shape[1], device="cpu") // step]):
            raise ValueError(f"its scales differ within the config's groups of {size}")
        return joined

    def widen(block: Quantized) -> Quantized:
        zeros = None if block.zeros is None else join(block.zeros)
        return block._replace(scales=join(block.scales), zeros=zeros)

    return narrow.map(scheme, widen)
