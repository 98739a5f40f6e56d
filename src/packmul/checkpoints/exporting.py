"""Weights in the layouts of compressed-tensors, which other engines read."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.checkpoints.engines import FP8_BLOCK, Group
from packmul.checkpoints.merging import is_expert, merged_layers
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
from packmul.formats.activations import FP4
from packmul.formats.bits import pack_bits
from packmul.weight import Weight

_VERSION = "0.21.0"  # whose layouts we write: from 0.18 on, odd widths straddle words
# vLLM puts a multimodal model's head under `language_model`, and renames no target without a dot.
_NESTED_HEAD = "language_model.lm_head"
_INTEGERS = [FORMATS[f"int{bits}"] for bits in range(1, 9)]
_NVFP4 = Scheme(
    FORMATS["nvfp4"], 16, torch.float8_e4m3fn, False, outer=Outer(None, torch.float32, True)
)
_FIXED_LAYOUTS = {
    _NVFP4: "nvfp4-pack-quantized",
    Scheme(FORMATS["mxfp4"], 32, torch.float8_e8m0fnu, False): "mxfp4-pack-quantized",
    Scheme(FORMATS["mxfp8"], 32, torch.float8_e8m0fnu, False): "mxfp8-quantized",
}


class Traits(NamedTuple):
    """What an engine takes to be the same for all the layers that it merges."""

    scheme: Scheme
    x_scale: float | None
    tensor_scale: float | None  # NVFP4's divisor, or FP8's scale, if all rows have the same


def traits_of(w: Weight) -> Traits | None:
    """Returns None unless compressed-tensors holds the matrix exactly, and still reads it."""
    scheme, k = replace(w._layout.scheme, activations=None), w.shape[-1]
    if w._order is not None or (_has_outer_activations(w) and not _has_input_divisor(w)):
        return None
    # It has no field for folding, for clipping, or for the rule that makes a scale a power of two.
    # For MXFP4, its readers do not even agree on a rule: the library rounds to even, and vLLM up.
    kind = w._layout.scheme.activations
    if kind and (kind.folds or kind.bound is not None or kind.rounding or kind.name == "mxfp4"):
        return None
    tensor_scale = _tensor_scale(w) if scheme == _NVFP4 or _is_fp8_by_row(scheme) else None
    if scheme in _FIXED_LAYOUTS:
        fits = k % (scheme.group_size or k) == 0 and (scheme != _NVFP4 or tensor_scale is not None)
    else:
        fits = (
            scheme.format in (*_INTEGERS, FORMATS["fp8"])
            and scheme.scale_dtype in FLOAT_DTYPES
            and (scheme.zero_kind, scheme.outer) == ("integer", None)
            and (scheme.group_size is None or k % w._layout.scheme.group_multiple == 0)
        )
    x_scale = None if w._x_scale is None else w._x_scale.item()
    return Traits(w._layout.scheme, x_scale, tensor_scale) if fits else None


def survives_merging(layers: Mapping[str, Traits]) -> bool:
    """Says whether an engine that merges these layers either keeps their values, or raises."""
    for across_experts in (False, True):
        for modules in merged_layers(layers, across_experts):
            seen: dict[object, object] = {}
            for scheme, x_scale, tensor_scale in map(layers.__getitem__, modules):
                # It reads all by the first one's scheme, and notices only another shape.
                shape = scheme.format.bits, scheme.group_size
                divisor = None if across_experts or scheme.outer is None else tensor_scale
                shared = scheme.format, scheme.has_zeros, scheme.activations, x_scale, divisor
                if seen.setdefault(shape, shared) != shared:
                    return False
    return True


def has_plain_codes(scheme: Scheme) -> bool:
    """Says whether the codes are written a byte each, under the dense weight's own name."""
    if scheme.format != FORMATS["int8"]:
        return scheme.format.bits == 8
    # Engines look for their W8A8 kernels under that layout alone, but take no groups there.
    activations = scheme.activations
    return activations is not None and activations.scaling != "group" and not scheme.group_size


def _with_one_scale(layers: Mapping[str, Traits]) -> set[str]:
    """Returns the FP8 layers to write with one scale. The others repeat it for each row.

    Were those of merged layers to differ, an engine would round their codes again for the largest.
    """
    found: set[str] = set()
    for experts in (False, True):
        kind = {
            module: traits
            for module, traits in layers.items()
            if _is_fp8_by_row(traits.scheme) and is_expert(module) == experts
        }
        scales = [{kind[m].tensor_scale for m in modules} for modules in merged_layers(kind)]
        # vLLM's experts take one scale for the tensor only if their inputs have one too.
        suits = not experts or all(traits.x_scale is not None for traits in kind.values())
        if suits and all(len(shared) == 1 and None not in shared for shared in scales):
            found |= kind.keys()
    return found


def _is_fp8_by_row(scheme: Scheme) -> bool:
    return scheme.format == FORMATS["fp8"] and scheme.group_size is None


def _has_outer_activations(w: Weight) -> bool:
    activations = w._layout.scheme.activations
    return activations is not None and activations.has_outer


def _has_input_divisor(w: Weight) -> bool:
    """NVFP4's second level must be static, and come back from its reciprocal."""
    return w._x_scale is not None and w._x_scale.reciprocal().reciprocal().equal(w._x_scale)


def _tensor_scale(w: Weight) -> float | None:
    found: set[float] = set()
    for block in w._blocks():
        scales = block.scales if block.outer_scales is None else block.outer_scales
        found |= {scales.min().item(), scales.max().item()}
        if len(found) > 1:
            return None
    return found.pop()


class Exporter:
    """Converts weights one by one, and collects the config that describes them."""

    def __init__(self, layers: Mapping[str, Traits]) -> None:
        self.groups: dict[str, Group] = {}  # by module
        self._with_one_scale = _with_one_scale(layers)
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
        if scheme.format in _INTEGERS and has_plain_codes(w._layout.scheme):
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
        elif module in self._with_one_scale:
            scales, arguments["strategy"] = scales[0].clone(), "tensor"
        elif layout == "float-quantized":
            scales = _in_blocks(scales, arguments)
        group = {"weights": arguments, "format": layout}
        if activations is not None:
            group["input_activations"] = _input_arguments(activations)
        self.groups[module] = group
        parts["_scale"] = scales
        tensors = {f"{module}.weight{suffix}": part.contiguous() for suffix, part in parts.items()}
        if w._x_scale is not None and _has_outer_activations(w):
            tensors[f"{module}.input_global_scale"] = w._x_scale.cpu().reciprocal()
        elif w._x_scale is not None:
            tensors[f"{module}.input_scale"] = w._x_scale.to("cpu", copy=True)
        return tensors

    def config(self, dense_layers: Iterable[str], aliases: Mapping[str, str]) -> dict[str, Any]:
        """`aliases` has the name in the model of each module that has another in the file."""
        targets: dict[str, list[str]] = defaultdict(list)
        aliases = {"lm_head": _NESTED_HEAD, **{k: v for k, v in aliases.items() if k != v}}
        # transformers decodes experts by the first group.
        for module in sorted(self.groups, key=is_expert, reverse=True):
            names = dict.fromkeys([module, aliases.get(module, module)])
            targets[json.dumps(self.groups[module])] += names
        # A class is safer than names, which an engine may spell otherwise. But to vLLM, a head is
        # no Linear.
        heads = {
            text: [n for n in names if n.endswith("lm_head")] for text, names in targets.items()
        }
        if len(bodies := [text for text in targets if targets[text] != heads[text]]) == 1:
            targets[bodies[0]] = ["Linear", *heads[bodies[0]]]
        groups = [{"targets": names, **json.loads(text)} for text, names in targets.items()]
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
    is_static, by_group = activations.scaling == "static", activations.scaling == "group"
    arguments = {
        "num_bits": 4 if activations.dtype == FP4 else 8,
        "type": "int" if activations.dtype == torch.int8 else "float",
        "symmetric": True,
        "strategy": "tensor" if is_static else activations.scaling,
        "group_size": activations.block or (ACTIVATION_GROUP if by_group else None),
        "dynamic": not is_static,
    }
    if activations.has_outer:
        arguments |= {"strategy": "tensor_group", "dynamic": "local"}
    if activations.block:
        arguments["scale_dtype"] = str(
            torch.float8_e4m3fn if activations.has_outer else torch.uint8
        )
    return arguments


def _words(stream: Tensor) -> Tensor:
    padded = pad(stream, (0, -stream.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(stream), -1)


def _in_blocks(scales: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Restores FP8's scales for a block, which engines have kernels for."""
    first_rows = torch.arange(len(scales), device="cpu") // FP8_BLOCK * FP8_BLOCK
    if arguments["group_size"] == FP8_BLOCK and scales.equal(scales[first_rows]):
        arguments |= {"strategy": "block", "group_size": None, "block_structure": [FP8_BLOCK] * 2}
        return scales[::FP8_BLOCK].clone()
    return scales
