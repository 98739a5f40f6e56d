"""One matmul of a prepared call, and the call that `linear` and `grouped_linear` make of it."""

import functools
from typing import NamedTuple, cast

import torch
from torch import Tensor

from packmul import planner, runtime
from packmul.epilogues.graph import parse
from packmul.hardware import Hardware
from packmul.kernels import Epilogue, Types, UnpackKernel
from packmul.kernels.epilogue import ARGUMENTS, VECTOR_CHANNELS
from packmul.kernels.epilogue.binding import Binding
from packmul.kernels.gemm.backward import takes_row_scales
from packmul.kernels.gemm.base import INPUT_SCALES, PROBLEM, InputScales
from packmul.kernels.launch import Arguments, Buffer, Number, Recipe, padded_columns
from packmul.kernels.moe.routing import NO_ROUTING, Grouping, Routing, cut_rows, max_m_tiles
from packmul.kernels.quantize.activations import matmul_input, padded_k
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout
from packmul.ops.epilogue import check_fit
from packmul.ops.prepared import Choose
from packmul.weight.checks import MAX_DIMENSION

_MAX_INT32_TERMS = (2**31 - 1) // 128**2


def request_for(
    hardware: Hardware,
    layout: TiledLayout,
    m: int,
    x: torch.dtype,
    bias: torch.dtype | None,
    epilogue: Epilogue,
    batch_invariant: bool = False,
    grouping: Grouping | None = None,
    x_groups: int | None = None,
) -> planner.Request:
    """Returns what to ask the planner. `x_groups` counts a token's scales, if x brings its own."""
    x_scales: InputScales | None = None
    x_outer = False
    if (activations := layout.scheme.activations) is not None:
        x, x_outer = activations.dtype, activations.has_outer
        x_scales = "block" if (x_groups or activations.groups(layout.k)) > 1 else "token"
    bias = bias or (torch.bfloat16 if x_scales else x)
    if layout.scheme.is_block_scaled:
        x, x_scales = (torch.bfloat16, None) if layout.widens_x else (x, "block_scaled")
    grouped = grouping is not None, grouping is not None and grouping.gathers
    scheme, wide = layout.weight_tile.scheme, layout.wide_scales
    types = Types(scheme, x, bias, epilogue, wide, x_scales, *grouped, x_outer, layout.arrangement)
    if x == torch.int8 and x_scales == "token" and scheme.group_size is None:
        types = types._replace(whole_sums=layout.k <= _MAX_INT32_TERMS)
    elif scheme.folds:
        types = types._replace(whole_sums=x_scales == "token" and not wide)
    return planner.Request(
        hardware, types, m, layout.n, padded_k(layout), batch_invariant, grouping
    )


def backward_request(
    hardware: Hardware,
    layout: TiledLayout,
    m: int,
    dy: torch.dtype,
    epilogue: Epilogue,
    grouping: Grouping | None = None,
) -> planner.Request:
    """Returns what to ask the planner for `dy @ W`, in which N and K trade places."""
    types = Types(
        layout.weight_tile.scheme,
        x=dy,
        bias=dy,
        epilogue=epilogue,
        wide_scales=layout.wide_scales,
        grouped=grouping is not None,
        x_outer=not takes_row_scales(dy),
        arrangement=layout.arrangement,
        backward=True,
    )
    summed = padded_columns(layout.n, dy.itemsize)
    return planner.Request(hardware, types, m, layout.k, summed, grouping=grouping)


def plain_epilogue(y: Buffer) -> Epilogue:
    """Returns the epilogue that stores the sums into these dense rows."""
    misfit = y.shape[-1] | y.row_stride | y.skew // y.dtype.itemsize
    return Epilogue(y.dtype, misfit % VECTOR_CHANNELS == 0, y.has_aligned_rows)


class Weights(NamedTuple):
    """The side of a matmul that is the same for every token."""

    text: str  # of the layout
    data: Buffer
    bias: Buffer | None
    batch_invariant: bool
    config: str | None
    backward: bool = False  # x is a gradient, which meets their transpose

    @property
    def layout(self) -> TiledLayout:
        return cast(TiledLayout, layout_from_text(self.text))


class Matmul:
    """A matmul of `m` rows, which is planned as it is made. `read` it, and then `launch` it."""

    def __init__(
        self,
        recipe: Recipe,
        choose: Choose,
        weights: Weights,
        m: int,
        x: torch.dtype,
        epilogue: Epilogue,
        grouping: Grouping | None = None,
        x_groups: int | None = None,
    ) -> None:
        _, self._data, bias, invariant, config, backward = weights
        self._recipe, self._layout, self._m = recipe, weights.layout, m
        problem = recipe.hardware, self._layout, m, x
        if backward:
            self._request = backward_request(*problem, epilogue, grouping)
        else:
            types = bias.dtype if bias else None, epilogue
            self._request = request_for(*problem, *types, invariant, grouping, x_groups)
        self.kernel, self._bias = choose(self._request, config), bias and recipe.contiguous(bias)
        self.tile_tokens = self.kernel.config.tokens
        self._m_tiles = max_m_tiles(m, self.tile_tokens, grouping)

    def read(self, x: Buffer, x_scales: Buffer | None) -> None:
        """Adds the steps that copy or quantize x, if it needs any."""
        if self._request.types.backward:
            self._x, self._x_scales = self._recipe.aligned_rows(x), x_scales
        else:
            self._x, self._x_scales = matmul_input(self._recipe, self._layout, x, x_scales)

    def launch(
        self, arguments: Arguments, routing: Routing | None = None, y: Buffer | None = None
    ) -> None:
        """Takes the epilogue's arguments, and the output of a plain one."""
        kernel, layout, x, scales = self.kernel, self._layout, self._x, self._x_scales
        assert not isinstance(kernel, UnpackKernel)  # cuBLAS takes no epilogue
        token_pitch, word_pitch = (4 * step for step in scales.strides) if scales else (0, 0)
        room = kernel.workspace_bytes(self._m_tiles, self._request.n)
        problem = PROBLEM(
            weights=self._data,
            row_scales=self._data.at(layout.row_scales_offset),
            x=x,
            bias=self._bias,
            x_pitch=x.pitch,
            m=self._m,
            n=self._request.n,
            k=self._request.k,
            x_scales=INPUT_SCALES(data=scales, word_pitch=word_pitch, token_pitch=token_pitch),
            routing=NO_ROUTING if routing is None else routing.pack(self._data),
            arguments=arguments,
            workspace=self._recipe.temporary((room,), torch.uint8) if room else None,
        )
        shape = kernel.launch_shape(self._m_tiles, self._request.n)
        self._recipe.launch(kernel, shape, kernel.parameters(x, y, problem))

    def launch_fused(self, binding: Binding, routing: Routing | None) -> None:
        arguments = binding.arguments(self._recipe, self.kernel.config, self._m_tiles)
        self.launch(arguments, routing)
        binding.finish(self._recipe, arguments)

    def launch_plain(self, y: Buffer, routing: Routing | None) -> None:
        if not isinstance(kernel := self.kernel, UnpackKernel):
            self.launch(ARGUMENTS(y=y, y_stride=y.row_stride), routing, y)
            return
        recipe, layout, data = self._recipe, self._layout, self._data
        step = min(kernel.config.channels, layout.m16_tiles * MMA_CHANNELS)
        dense = recipe.temporary((step, layout.k_tiles * TILE_K), self._x.dtype)
        x = self._x._replace(shape=(self._m, layout.k))
        y = y._replace(shape=(self._m, layout.n), strides=(y.row_stride, 1))
        row_scales = Buffer((layout.n,), (1,), torch.float32, data.base, layout.row_scales_offset)
        for first in range(0, layout.n, step):
            channels = slice(first, min(first + step, layout.n))
            m16_tiles = range(first // MMA_CHANNELS, -(-channels.stop // MMA_CHANNELS))
            kernel.dequantizer.launch(recipe, layout, data, dense, m16_tiles, range(layout.k_tiles))
            multiply = functools.partial(_by_cublas, self.tile_tokens, channels)
            recipe.in_torch(multiply, x, dense, y, row_scales, *filter(None, [self._bias]))


def _by_cublas(
    tokens: int, channels: slice, x: Tensor, dense: Tensor, y: Tensor, scales: Tensor, *bias: Tensor
) -> None:
    """Multiplies x by some decoded channels, so many tokens at a time.

    cuBLAS returns float32. With a 16-bit result it would be free to add partial sums in 16 bits,
    and the row scales and the bias would come after a rounding.
    """
    gpu, weights = runtime.gpu_for(x.device), dense[: channels.stop - channels.start, : x.shape[1]]
    assert gpu is not None
    for rows, out in zip(x.split(tokens), y[:, channels].split(tokens), strict=True):
        sums = gpu.matmul(rows, weights.T)
        if bias:
            torch.addcmul(bias[0][channels], sums, scales[channels], out=out)
        else:
            torch.mul(sums, scales[channels], out=out)


class LinearCall(NamedTuple):
    """The fields and the inputs are as operators.py describes them."""

    layout: str
    graph: str | None
    out_dtype: torch.dtype
    batch_invariant: bool
    config: str | None

    def record(
        self,
        recipe: Recipe,
        choose: Choose,
        x: Buffer,
        data: Buffer,
        bias: Buffer | None,
        x_scales: Buffer | None,
        offsets: Buffer | None,
        *operands: Buffer | Number,
    ) -> None:
        weights = Weights(self.layout, data, bias, self.batch_invariant, self.config)
        lead, m, n, out, binding = x.shape[:-1], x.rows, weights.layout.n, recipe.out, None
        check_tokens(x.shape, m)
        if self.graph is not None:
            graph = parse(self.graph)
            binding = Binding(graph, lead, n, operands, self.out_dtype, recipe.output)
            recipe.in_place, recipe.returns_tuple = binding.in_place_operands(), not graph.single
            if out is not None:
                check_fit(out, binding.outputs)
        elif out is not None and out.row_stride:
            recipe.outputs.append(out)
        else:
            recipe.output((*lead, n), self.out_dtype)
        if m == 0:
            if any(y.nbytes for y in recipe.outputs):
                raise ValueError("x has no tokens, and the compiled epilogue reduces over them")
            return

        epilogue = binding.epilogue if binding else plain_epilogue(recipe.outputs[0])
        grouping = Grouping(offsets.shape[0]) if offsets else None
        x_groups = x_scales.shape[1] if x_scales and x.dtype.itemsize == 1 else None
        matmul = Matmul(recipe, choose, weights, m, x.dtype, epilogue, grouping, x_groups)
        matmul.read(x, x_scales)
        routing = None
        if offsets is not None:
            offsets = recipe.contiguous(offsets)
            routing = cut_rows(recipe, offsets, m, matmul.tile_tokens, epilogue.needs_empty_tiles())
        if binding:
            matmul.launch_fused(binding, routing)
        else:
            matmul.launch_plain(recipe.outputs[0], routing)


def check_tokens(shape: tuple[int, ...], m: int) -> None:
    """Takes real sizes, so that a compiled graph needs no guard on its token count."""
    if m > MAX_DIMENSION:
        raise ValueError(f"x has shape {list(shape)}; it may hold at most {MAX_DIMENSION} tokens")
