"""Arguments of `pm.pack` for every kind of scheme, with values worked out apart from packmul."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

import packmul as pm
from packmul.formats import FORMATS

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
CODEBOOK = pm.Codebook([0.75, -2.0, 0.125, 1.5, -0.375])


def _signed(sizes):
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)


_BYTES = torch.arange(256).byte()
_E2M1 = _signed([0, 0.5, 1, 1.5, 2, 3, 4, 6])
NUMBERS = {
    **{f"int{bits}": torch.arange(2.0**bits).double() - 2 ** (bits - 1) for bits in range(1, 9)},
    "ternary": torch.tensor([-1, 0, 1]).double(),
    "fp8": _BYTES.view(E4M3).double(),
    "fp8_e5m2": _BYTES.view(torch.float8_e5m2).double(),
    "fp6": _signed(
        [m / 16 for m in range(4)] + [m * 2**e / 16 for e in range(7) for m in range(4, 8)]
    ),
    "fp4": _E2M1,
    "mxfp8": _BYTES.view(E4M3).double(),
    "mxfp4": _E2M1,
    "nvfp4": _E2M1,
    "nf4": torch.tensor(FORMATS["nf4"].values).double(),  # test_codes checks its recipe
    CODEBOOK: torch.tensor([0.75, -2.0, 0.125, 1.5, -0.375]).double(),
}

_RECIPES = {
    "int1": {"format": "int1", "size": 32},
    "int2-float-zeros": {"format": "int2", "size": 64, "dtype": F16, "zeros": "float"},
    "int3-zeros-48": {"format": "int3", "size": 48, "zeros": "integer"},
    "int4-16": {"format": "int4", "size": 16},
    "int4-96": {"format": "int4", "size": 96},
    "int5-offsets": {"format": "int5", "size": 32, "dtype": F32, "zeros": "offset"},
    "int7-row-offsets": {"format": "int7", "size": None, "zeros": "offset"},
    "q4_k": {"format": "int4", "size": 32, "dtype": torch.int8, "zeros": "offset", "outer": F16},
    "q6_k": {"format": "int6", "size": 16, "dtype": torch.int8, "outer": F16},
    "ternary-tensor": {"format": "ternary", "size": "tensor"},
    "fp8-blocks": {"format": "fp8", "size": (128, 128), "dtype": F32},
    "fp6": {"format": "fp6", "size": 256},
    "mxfp4": {"format": "mxfp4", "size": 32, "dtype": E8M0},
    "mxfp8-row": {"format": "mxfp8", "size": None, "dtype": E8M0},
    "nvfp4": {"format": "nvfp4", "size": 16, "dtype": E4M3, "outer": F32},
    "codebook": {"format": CODEBOOK, "size": 64},
    "act-order": {"format": "int4", "size": 32, "zeros": "integer", "shuffled": True},
}

each_variant = pytest.mark.parametrize("name", _RECIPES)


@dataclass(frozen=True)
class Variant:
    arguments: dict
    values: Tensor  # float64

    def pack(self, device: torch.device | str = "cpu", **changes) -> pm.Weight:
        arguments = self.arguments | changes
        moved = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in arguments.items()}
        return pm.pack(**moved)


def variant(name: str, n: int, k: int, seed: int = 0) -> Variant:
    return build(n, k, seed=seed, **_RECIPES[name])


def experts(name: str, count: int, n: int, k: int, seed: int = 0) -> Variant:
    """Expert `e` is the variant of `seed + e`. Each has its own order, whatever the seed."""
    v = stacked([variant(name, n, k, seed + expert) for expert in range(count)])
    for expert in range(count) if "g_idx" in v.arguments else ():
        for part in (v.arguments["g_idx"], v.arguments["codes"], v.values):
            part[expert] = part[expert].roll(expert, -1)
    return v


def stacked(variants: list[Variant]) -> Variant:
    arguments = {
        name: torch.stack([v.arguments[name] for v in variants]) if torch.is_tensor(one) else one
        for name, one in variants[0].arguments.items()
    }
    return Variant(arguments, torch.stack([v.values for v in variants]))


def build(
    n, k, format, size, dtype=BF16, zeros=None, outer=None, shuffled=False, seed=0
) -> Variant:
    """The order of shuffled columns does not depend on `seed`."""
    generator, numbers = torch.Generator().manual_seed(seed), NUMBERS[format]
    height, width = (n, k) if size == "tensor" else size if type(size) is tuple else (1, size or k)
    rows, groups = torch.arange(n) // height, torch.arange(k) // width
    shape = -(-n // height), -(-k // width)

    def draw(dtype, scale=1.0, shape=shape):
        sizes = 0.5 + torch.rand(shape, generator=generator)
        if dtype != E8M0:
            sizes *= 2 * torch.randint(2, shape, generator=generator) - 1
        return (sizes * (64 if dtype == torch.int8 else scale)).to(dtype)

    def spread(part):
        return part.double()[rows][:, groups]

    usable = numbers.isfinite().nonzero()[:, 0]
    codes = usable[torch.randperm(n * k, generator=generator) % len(usable)].view(n, k)
    unit = 1 / float(numbers[usable].abs().max())
    arguments = {"codes": codes.byte(), "format": format, "group_size": size}
    if shuffled:
        groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(k))]
        arguments["g_idx"] = groups.int()
    arguments["scales"] = draw(dtype, unit)
    scales = spread(arguments["scales"])

    def second_level(name):
        if dtype != torch.int8:
            arguments[name] = draw(outer, shape=())
            return arguments[name].double()
        arguments[name] = draw(outer, unit / 64, (n, -(-k // 256)))
        return arguments[name].double()[:, torch.arange(k) // 256]

    if outer is not None:
        scales = scales * second_level("outer_scales")
    if zeros is None:
        return Variant(arguments, numbers[codes] * scales)
    if zeros == "offset":
        arguments["offsets"] = draw(dtype)
        factor = 1 if outer is None else second_level("outer_offsets")
        return Variant(arguments, codes * scales + spread(arguments["offsets"]) * factor)
    whole = torch.randint(len(numbers), shape, generator=generator)
    arguments["zeros"] = whole if zeros == "integer" else draw(dtype, len(numbers) / 2)
    return Variant(arguments, (codes - spread(arguments["zeros"])) * scales)
