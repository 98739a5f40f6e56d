"""Launches that are planned, compiled and loaded, and lack only their addresses."""

from typing import NamedTuple

from packmul import planner
from packmul.kernels import Kernel, Types
from packmul.kernels.kernel import Launch
from packmul.layouts.records import RecordLayout
from packmul.ops.scratch import ScratchCall
from packmul.ops.strides import padded
from packmul.runtime import Gpu

_MAX_CALLS = 1 << 14


class Call(NamedTuple):
    kernel: Kernel
    launch: Launch
    factors_offset: int
    padded_k: int


Key = tuple[object, ...]
"""Whatever the arguments of `prepare` follow from, in a form that is quick to hash."""

_calls: dict[Key, Call | ScratchCall] = {}
find = _calls.get
forget = _calls.clear


def prepare(
    key: Key,
    gpu: Gpu,
    layout: RecordLayout,
    m: int,
    types: Types,
    batch_invariant: bool,
    config: str | None,
) -> Call | ScratchCall:
    """Makes a call, which `find` returns from then on."""
    n, k = layout.n, padded(layout.k)
    request = planner.Request(gpu.hardware, types, m, n, k, batch_invariant)
    kernel = planner.plan(request, config).kernel
    if len(_calls) >= _MAX_CALLS:
        forget()
    call = _calls[key] = (
        Call(kernel, kernel.launcher(gpu, m, n, k), layout.factors_offset, k)
        if isinstance(kernel, Kernel)
        else ScratchCall(kernel, gpu, layout)
    )
    return call
