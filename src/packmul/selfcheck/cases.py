"""The problems that the self-check gives each feature of a GPU."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from packmul.hardware import SCALED_MMA, SCALED_TCGEN05, TCGEN05, TMA_MMA
from packmul.kernels import Config
from packmul.kernels.launch import Buffer, Recipe
from packmul.kernels.moe.routing import Grouping, sort_ids
from packmul.ops import prepared
from packmul.ops.linear import grouped_linear, linear
from packmul.ops.matmul import Matmul, Weights, plain_epilogue
from packmul.weight import Weight, quantize

WGMMA = "wgmma"
"""This feature is proven. Its cases show that the self-check itself works on real hardware."""

_N, _K = 3 * 128 - 20, 6 * 128 - 32  # ragged, and with a 2-CTA MMA's second CTA past the edge
_LONG_K = 4096
_LEADING_VALUE = 2.0**11  # of both operands: beside their product, 1 is float32's last bit but one
_EXPERTS = 3
_TILES_EACH = 2.25  # of an SM, so that some come back to their first stage of sums


class Case(NamedTuple):
    configs: tuple[str, ...]  # with the same arithmetic, so they must give the same bits
    format: str
    activations: str | None = None
    kind: Literal["dense", "grouped", "gathered", "epilogue", "long sums"] = "dense"
    dtype: torch.dtype = torch.bfloat16
    options: tuple[tuple[str, Any], ...] = ()  # of `quantize`

    def __str__(self) -> str:
        x = self.activations or str(self.dtype).removeprefix("torch.")
        return f"{self.format} by {x}, {self.kind}"

    def quantize(self, dense: Tensor) -> Weight:
        return quantize(dense, self.format, activations=self.activations, **dict(self.options))


def _configs(start: str) -> Callable[..., tuple[str, ...]]:
    return lambda *tiles: tuple(f"{start} tokens={tile}" for tile in tiles)


_tcgen05 = _configs("tcgen05 channels=128 strips=2")
_mma, _scaled, _wgmma = map(_configs, ("mma", "mma_scaled", "wgmma"))
_ROW_SCALES, _GROUP_SCALES = (("group_size", None),), (("activation_scale", "group"),)

CASES = {
    TCGEN05: (
        Case(_tcgen05("32 split=2"), "int4"),
        Case(_tcgen05("256 persistent paired", "192 persistent paired"), "int4"),
        Case(
            _tcgen05("256 persistent paired via_shared", "48 persistent"), "int4", kind="epilogue"
        ),
        Case(
            _tcgen05("256 persistent", "256 persistent via_shared"),
            "int8",
            kind="grouped",
            dtype=torch.float16,
        ),
        Case(_tcgen05("64 persistent paired"), "nf4", kind="gathered"),
        Case(_tcgen05("48 persistent"), "fp8", "fp8", "grouped", options=_ROW_SCALES),
        Case(
            _tcgen05("160 persistent paired", "32 persistent"),
            "mxfp4",
            "fp8",
            options=_GROUP_SCALES,
        ),
    ),
    SCALED_TCGEN05: (
        Case(_tcgen05("32 split=2"), "mxfp4", "mxfp8"),
        Case(_tcgen05("160 persistent paired", "48 persistent"), "mxfp8", "mxfp8", "epilogue"),
        Case(_tcgen05("48 persistent"), "mxfp4", "mxfp4", "gathered"),
        Case(_tcgen05("256 persistent paired", "192 persistent paired"), "nvfp4", "nvfp4"),
        Case(_tcgen05("32 persistent paired", "16 persistent"), "mxfp8", "mxfp8", "long sums"),
        Case(_tcgen05("16 persistent"), "mxfp4", "mxfp4", "long sums"),
    ),
    TMA_MMA: (
        Case(_mma("8 channels=32 parts=2 split=2 occupancy=2"), "int4"),
        Case(
            _mma("64 channels=128 strips=2 persistent", "16 channels=64"), "int4", kind="epilogue"
        ),
        Case(_mma("32 channels=64 persistent"), "int8", kind="grouped", dtype=torch.float16),
        Case(_mma("16 channels=64"), "nf4", kind="gathered"),
        Case(_mma("32 channels=64"), "fp8", "fp8", options=_ROW_SCALES),
    ),
    SCALED_MMA: (
        Case(_scaled("8 channels=64 parts=2"), "mxfp4", "mxfp8"),
        Case(_scaled("64 channels=128 strips=2"), "mxfp8", "mxfp8", "epilogue"),
        Case(_scaled("32 channels=64"), "mxfp4", "mxfp4", "gathered"),
        Case(_scaled("16 channels=64 split=2 occupancy=2"), "nvfp4", "nvfp4"),
        # The first one reallocates registers, as most kernels for many tokens do.
        Case(
            _scaled("112 channels=256 strips=2 persistent", "64 channels=128 strips=2"),
            "nvfp4",
            "nvfp4",
        ),
        Case(_scaled("16 channels=64"), "mxfp8", "mxfp8", "long sums"),
        Case(_scaled("16 channels=64"), "mxfp4", "mxfp4", "long sums"),
    ),
    WGMMA: (
        Case(_wgmma("32 channels=128 split=2"), "int4"),
        Case(_wgmma("96 channels=128 persistent", "16 channels=64"), "int4", kind="epilogue"),
        Case(_wgmma("32 channels=128 persistent"), "int4", kind="gathered"),
        Case(_wgmma("16 channels=64"), "int4", kind="grouped"),
        Case(_wgmma("16 channels=64"), "mxfp8", kind="long sums"),
    ),
}


class Problem:
    """A case's operands, with enough tokens to keep every SM busy in its first configuration."""

    def __init__(self, case: Case, device: torch.device, sms: int) -> None:
        config = Config.parse(case.configs[0])
        tiles = _TILES_EACH * sms if config.persistent else sms / config.split
        m = int(max(1, tiles / 3) * config.tokens) - 3
        self.kind, self._generator = case.kind, torch.Generator().manual_seed(0)

        experts = [_EXPERTS] * (case.kind in ("grouped", "gathered"))
        draw = self._long_rows if case.kind == "long sums" else self._random_rows
        dense, x = draw(*experts, _N), draw(m)
        self.exact = (x @ dense.T).to(device) if case.kind == "long sums" else None
        """This is the result, if nothing on the way to it may round."""

        self._w = case.quantize(dense.to(case.dtype).to(device))
        self._x = x.to(case.dtype).to(device)
        self._ends = torch.tensor([5, 5, m - 2], device=device)
        self._ids = torch.randint(_EXPERTS, (m, 1), generator=self._generator).to(device)
        self._residual = torch.randn(m, _N // 2, generator=self._generator).to(device, case.dtype)

    def outputs(self) -> Tensor:
        """Returns a buffer for `launch`, filled with NaN."""
        return self._x.new_full((len(self._x), _N), torch.nan, dtype=torch.float32)

    def launch(self, config: str, y: Tensor) -> tuple[Tensor, ...]:
        x, w = self._x, self._w
        options: dict[str, Any] = {"out_dtype": y.dtype, "config": config}
        if self.kind == "epilogue":
            return tuple(linear(x, w, epilogue=_gated, operands=(self._residual,), **options))
        if self.kind == "gathered":
            return (gathered(x, w, self._ids, y, config),)
        if self.kind == "grouped":
            return (grouped_linear(x, w, self._ends, out=y, **options),)
        return (linear(x, w, out=y, **options),)

    def _random_rows(self, *rows: int) -> Tensor:
        """Sizes vary along both dimensions, so that a scale in the wrong place shows."""
        powers = torch.randint(-2, 1, (*rows, _K // 32), generator=self._generator)
        values = torch.randn(*rows, _K, generator=self._generator)
        return values * torch.exp2(powers).repeat_interleave(32, -1)

    def _long_rows(self, *rows: int) -> Tensor:
        """Each row has one large value, then 0s and 1s past its group, which need 23-bit sums."""
        values = torch.randint(2, (*rows, _LONG_K), generator=self._generator).float()
        values[..., :32] = 0
        values[..., 0] = _LEADING_VALUE
        return values


def _gated(acc: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Has a gate, an operand, and a reduction whose order does not matter."""
    y = torch.maximum(acc[..., 0::2], acc[..., 1::2]) + residual
    return y, y.amax(-1)


def gathered(x: Tensor, w: Weight, ids: Tensor, y: Tensor, config: str) -> Tensor:
    """Returns the first matmul of an MoE layer, which `moe` would round, in the ids' order."""
    places: Tensor = prepared.run(_GatheredCall(w._cell.text, config), (x, w._packed, ids, y))
    return y[places]


class _GatheredCall(NamedTuple):
    """Multiplies into `y`, and returns the row that each id was given."""

    layout: str
    config: str

    def record(
        self,
        recipe: Recipe,
        choose: prepared.Choose,
        x: Buffer,
        data: Buffer,
        ids: Buffer,
        y: Buffer,
    ) -> None:
        weights = Weights(self.layout, data, None, False, self.config)
        grouping = Grouping(data.shape[0], gathers=True)
        matmul = Matmul(recipe, choose, weights, y.rows, x.dtype, plain_epilogue(y), grouping)
        routing, _, places = sort_ids(recipe, ids, grouping, [matmul.tile_tokens] * 2)
        assert places is not None
        matmul.read(x, None)
        matmul.launch_plain(y, routing)
        recipe.in_torch(Tensor.copy_, recipe.output(places.shape, places.dtype), places)
