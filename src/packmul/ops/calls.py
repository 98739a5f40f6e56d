"""Launches that are planned, compiled and loaded, and lack only their addresses."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from packmul import planner, runtime
from packmul.kernels import Kernel
from packmul.kernels.gemm.base import Launch
from packmul.kernels.moe.routing import max_m_tiles
from packmul.layouts.tiles import TiledLayout
from packmul.ops.scratch import ScratchCall
from packmul.runtime import Gpu, LaunchShape, Program

Prepared = TypeVar("Prepared")

_MAX_CALLS = 1 << 14

_build = functools.lru_cache(maxsize=256)(runtime.build)  # each token count asks again


class Call(NamedTuple):
    kernel: Kernel
    launch: Launch
    row_scales_offset: int
    padded_k: int
    m_tiles: int  # at most


_calls: dict[Hashable, Any] = {}
find = _calls.get
forget = _calls.clear


def keep(key: Hashable, call: Prepared) -> Prepared:
    """`find` returns the call from then on. The key is all that it follows from."""
    if len(_calls) >= _MAX_CALLS:
        forget()
    _calls[key] = call
    return call


def matmul(
    gpu: Gpu, layout: TiledLayout, request: planner.Request, config: str | None
) -> Call | ScratchCall:
    kernel, (_, _, m, n, k, _, grouping) = planner.plan(request, config).kernel, request
    if not isinstance(kernel, Kernel):
        return ScratchCall(kernel, gpu, layout)
    m_tiles = max_m_tiles(m, kernel.config.tokens, grouping)
    return Call(
        kernel, kernel.launcher(gpu, m, n, k, m_tiles), layout.row_scales_offset, k, m_tiles
    )


def helper(gpu: Gpu, program: Program, shape: LaunchShape) -> Callable[[bytes], None]:
    """The launch of one of the small kernels that come before or after a matmul."""
    return gpu.launcher(_build(program, gpu.hardware.capability), shape)
