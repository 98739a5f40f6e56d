"""Adds up the weighted products of each token's experts: in a kernel, or in the down matmul."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from packmul.formats import dtype_name
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.launch import (
    COPY_BYTES,
    Arguments,
    Buffer,
    Parameters,
    Recipe,
    Struct,
    small_kernel,
)
from packmul.kernels.moe.routing import indices
from packmul.kernels.sources import definitions
from packmul.layouts.tiles import MMA_CHANNELS
from packmul.runtime import LaunchShape

MAX_FUSED_TOP_K = 16  # the arrivals that gemm/arrivals.cuh can count

_COMBINING = Struct(
    "Combining",
    products="Product::Bits*",
    places="const int*",  # for each id, its row or -1; or null if rows come in the ids' order
    counters="u64*",  # only for the epilogue: [token][m16 tile]
    ids="Indices",
    weights="const RouterWeight::Bits*",
    y="Output::Bits*",
    pitch="u32",  # of the products, in bytes
    n="int",
    experts="int",
)
_THREADS = 128
_SECTOR_BYTES = 32  # the L2 takes a store of less as a partial write


class WeightedSum(NamedTuple):
    """What weighted_sum.cuh is compiled for."""

    products: torch.dtype
    weights: torch.dtype
    y: torch.dtype
    top_k: int
    aligned: bool  # the channels of y fall into whole loads of products

    def source(self) -> str:
        parameters: Parameters = {
            "Product": FLOAT_TYPES[self.products].cuda,
            "RouterWeight": FLOAT_TYPES[self.weights].cuda,
            "Output": FLOAT_TYPES[self.y].cuda,
            "kTopK": self.top_k,
            "kAlignedOutput": self.aligned,
        }
        return f'#include "moe/routing.cuh"\n{definitions(parameters)}{_COMBINING.declaration()}'


@dataclass(frozen=True, kw_only=True)
class CombiningEpilogue(Epilogue):
    """Stores the product of an unsorted row, as `out`. The last of a token's then stores y."""

    sum: WeightedSum

    def follows_spread_kernel(self) -> bool:
        return True

    def source(self) -> str:
        return (
            f"{self.sum.source()}"
            "using Arguments = Combining;\n"
            '#include "moe/combining_epilogue.cuh"\n'
        )

    def describe(self) -> str:
        return f"add up each token's {self.sum.top_k} weighted products as {dtype_name(self.sum.y)}"


class Combine:
    """The weighted sum of one call. `ids`, `weights` and `y` are contiguous."""

    def __init__(
        self,
        recipe: Recipe,
        dtype: torch.dtype,
        ids: Buffer,
        weights: Buffer,
        y: Buffer,
        experts: int,
    ) -> None:
        self._recipe, self._ids, self._weights, self._y = recipe, ids, weights, y
        self._experts, n, top_k = experts, y.shape[-1], ids.shape[-1]
        self._load_channels = COPY_BYTES // dtype.itemsize
        self._sum = WeightedSum(dtype, weights.dtype, y.dtype, top_k, n % self._load_channels == 0)
        rows, stride = y.rows * top_k, n + -n % (_SECTOR_BYTES // dtype.itemsize)
        self.products = recipe.temporary((rows, stride), dtype)._replace(shape=(rows, n))
        """The down matmul stores them here. Each row begins a sector."""

    def launch(self, places: Buffer | None) -> None:
        """Follows a down matmul with a plain epilogue."""
        hardware, y = self._recipe.hardware, self._y
        source = self._sum.source(), "moe/combine.cuh"
        ctas = y.rows * -(-y.shape[-1] // (self._load_channels * _THREADS))
        self._recipe.launch(
            small_kernel(hardware, "combine", {"kThreads": _THREADS}, *source),
            LaunchShape(ctas, _THREADS, dependent=hardware.has_tma),
            self._arguments(places, None),
        )

    def epilogue(self) -> CombiningEpilogue:
        """Returns the down matmul's, with which nothing has to follow it."""
        return CombiningEpilogue(self.products.dtype, sum=self._sum)

    def epilogue_arguments(self) -> Arguments:
        counters = self._y.rows, -(-self._y.shape[-1] // MMA_CHANNELS)
        return self._arguments(None, self._recipe.temporary(counters, torch.int64))

    def _arguments(self, places: Buffer | None, counters: Buffer | None) -> Arguments:
        return _COMBINING(
            products=self.products,
            places=places,
            counters=counters,
            ids=indices(self._ids),
            weights=self._weights,
            y=self._y,
            pitch=self.products.pitch,
            n=self._y.shape[-1],
            experts=self._experts,
        )
