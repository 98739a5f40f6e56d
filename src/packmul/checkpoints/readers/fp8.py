"""FP8 under the labels `mxfp8`, `fbgemm_fp8` and `fp8`. Two families of producers use the last.

As DeepSeek and Qwen publish it, `weight` is multiplied by a `weight_scale_inv` for each block.
Their experts may be FP4 instead, two to a byte, with a scale for each 32 columns.
GPTQModel's is divided by that tensor, may have one for each row, and leaves activations alone.
"""

import torch

from packmul.checkpoints.contents import Contents, Packed
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import Grid, Overrides
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import ACTIVATION_GROUP, FLOAT_DTYPES, FORMATS, Activations
from packmul.formats.activations import Scaling

# The last two are Mistral's and DeepSeek's own names.
_SCALES = (".weight_scale_inv", ".weight_scale", ".qscale_weight", ".scale")
_FP4_PAIRS = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
_CODES = (*common.FP8_FORMATS, *_FP4_PAIRS)
_USUAL_BOUND = 1200.0  # transformers' default for fbgemm_fp8's activations


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    settings.choice("expert_dtype", "store_dtype", among=["fp8", "fp4", "mxfp4"], default="fp8")
    if settings.get("weight_scale_semantics", "weight_scale_method") is not None:
        overrides = Overrides(settings, tensors)
        for module in tensors.modules_with(".weight_scale_inv"):
            packed = _divided(overrides.settings_of(module), tensors, module)
            contents.items[f"{module}.weight"] = packed
    else:
        _read_multiplied(settings, tensors, contents)
    common.drop_runtime_scales(tensors, contents)


def read_mx(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    """Reads the label `mxfp8`, under which a block is 32 columns of a row."""
    usual = Settings({"weight_block_size": [1, common.MX_GROUP]}, settings.file)
    read(settings.over(usual), tensors, contents)


def read_fbgemm(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    """Reads Meta's `fbgemm_fp8`, with a scale for each row of a weight and for each token."""
    bound = settings.get("activation_scale_ub")
    bound = _USUAL_BOUND if bound is None else bound
    if type(bound) not in (int, float) or not 2.0**-126 <= bound <= torch.finfo(torch.float32).max:
        settings.refuse("activation_scale_ub", "it must be a positive number")
    kind = Activations.named("fp8", "token", bound=bound)
    tensors.drop(".input_scale_ub")
    for module in tensors.modules_with(".weight_scale"):
        codes = tensors.take(f"{module}.weight", torch.float8_e4m3fn, dims=2)
        scales = tensors.take_float(f"{module}.weight_scale")
        grid = Grid(codes.shape[0], codes.shape[1], 1, None)
        packed = common.float_weight(FORMATS["fp8"], codes, grid, scales)
        common.add_weight(module, packed, kind, tensors, contents)


def _read_multiplied(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    # Edge blocks may be partial, so their size cannot be told from the shapes.
    block = settings.block("weight_block_size") if settings.get("weight_block_size") else None
    kind = _activations(settings, block, contents)
    tables = tuple(settings.names("modules_to_convert"))  # embeddings, which have one scale
    for suffix in _SCALES:
        for module in tensors.modules_with(suffix):
            stored = tensors.entries.get(f"{module}.weight")
            if suffix == ".scale" and (stored is None or stored.dtype not in _CODES):
                continue  # norms and routers have parameters of that name too
            codes = tensors.take(f"{module}.weight", *_CODES, dims=2)
            scales = tensors.take(module + suffix, *FLOAT_DTYPES, *common.E8M0_DTYPES)
            n, k = codes.shape
            if codes.dtype in _FP4_PAIRS:
                grid = Grid(n, 2 * k, 1, common.MX_GROUP)
            elif block is None or (module.endswith(tables) and scales.shape in ((), (1,))):
                grid = Grid(n, k, None, None)
            else:
                grid = Grid(n, k, *block)
            format = common.float_format(codes, grid, scales)
            packed = common.float_weight(format, codes, grid, scales)
            common.add_weight(module, packed, kind, tensors, contents)


def _divided(settings: Settings, tensors: Tensors, module: str) -> Packed:
    settings.choice("weight_scale_semantics", among=["inverse"], default="inverse")
    implied = "block" if settings.get("weight_block_size") else "row"
    span = settings.choice("weight_scale_method", among=["tensor", "row", "block"], default=implied)
    codes = tensors.take(f"{module}.weight", *common.FP8_FORMATS, dims=2)
    divisors = tensors.take_float(f"{module}.weight_scale_inv")
    n, k = codes.shape
    if span == "block":
        grid = Grid(n, k, *settings.block("weight_block_size"))
    else:
        grid = Grid(n, k, 1 if span == "row" else None, None)
    return common.float_weight(common.FP8_FORMATS[codes.dtype], codes, grid, divisors, invert=True)


def _activations(
    settings: Settings, block: tuple[int, int] | None, contents: Contents
) -> Activations | None:
    """Dynamic ones share a scale over the width of a block."""
    scheme = settings.word("activation_scheme", "dynamic")
    if scheme == "static":
        return Activations(torch.float8_e4m3fn, "static")
    if scheme == "dynamic" and block == (1, common.MX_GROUP):
        return Activations.named("mxfp8", "group")
    if scheme == "dynamic" and (block is None or block[1] == ACTIVATION_GROUP):
        has_powers = settings.word("scale_fmt") == "ue8m0"
        scaling: Scaling = "token" if block is None else "group"
        return Activations.named("fp8", scaling, "rceil" if has_powers else None)
    contents.note_activations()
    return None
