"""Compares one unproven feature of a GPU with the mma pipeline. weight/vetting.py starts it.

    python -m packmul.ops.trial GPU_INDEX FEATURE GPU_NAME

It prints `running: ...` before each case and `passed: ...`, `failed: ...` or `undecided: ...` after
it, and `done` if all have passed.
"""

import faulthandler
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from packmul import runtime
from packmul.hardware import SCALED_MMA, SCALED_TCGEN05, TCGEN05
from packmul.kernels import Config
from packmul.kernels.routing import Grouping
from packmul.layouts.records import RecordLayout
from packmul.ops import calls
from packmul.ops.gpu import multiply as multiply_into
from packmul.ops.grouped import grouped_linear
from packmul.ops.inputs import Inputs
from packmul.ops.linear import linear
from packmul.ops.routing import route
from packmul.weight import Weight, quantize

LAUNCH_SECONDS = 20.0  # for a wait that the kernel cannot bound, such as that for tensor memory

_REFERENCE = "mma tokens=32 channels=64"
_N, _K = 3 * 128 - 20, 6 * 128 - 32  # ragged, and with a pair's odd block past the edge
_EXPERTS = 3
_REPEATS = 6  # back to back, so that each launch overlaps the last, as layers do
_TILES_EACH = 2.25  # of an SM, so that some come back to their first slot of sums
# Of the largest result. Both pipelines multiply the same operands, so only the order of their
# fp32 sums differs. One wrong weight of typical size is about 100 times this.
_TOLERANCE = 2.0**-14


class Case(NamedTuple):
    config: str
    format: str
    activations: str | None = None
    rows: Literal["dense", "grouped", "gathered"] = "dense"
    dtype: torch.dtype = torch.bfloat16
    group_size: Any = "auto"

    def __str__(self) -> str:
        x = self.activations or str(self.dtype).removeprefix("torch.")
        return f"{self.format} by {self.rows} {x} with '{self.config}'"


_TCGEN05 = "tcgen05 channels=128 strips=2"

CASES = {
    TCGEN05: (
        Case(f"{_TCGEN05} tokens=32 split=2", "int4"),
        Case(f"{_TCGEN05} tokens=192 persistent paired", "int4"),
        Case(f"{_TCGEN05} tokens=256 persistent", "int8", dtype=torch.float16),
        Case(f"{_TCGEN05} tokens=256 persistent paired", "int4"),
        Case(f"{_TCGEN05} tokens=64 persistent paired", "nf4", rows="gathered"),
        Case(f"{_TCGEN05} tokens=48 persistent", "fp8", "fp8", "grouped", group_size=None),
    ),
    SCALED_TCGEN05: (
        Case(f"{_TCGEN05} tokens=32 split=2", "mxfp4", "mxfp8"),
        Case(f"{_TCGEN05} tokens=160 persistent paired", "mxfp8", "mxfp8"),
        Case(f"{_TCGEN05} tokens=48 persistent", "mxfp4", "mxfp4", "gathered"),
        Case(f"{_TCGEN05} tokens=192 persistent paired", "nvfp4", "nvfp4"),
        Case(f"{_TCGEN05} tokens=256 persistent paired", "nvfp4", "nvfp4"),
    ),
    SCALED_MMA: (
        Case("mma_scaled tokens=8 channels=64 parts=2", "mxfp4", "mxfp8"),
        Case("mma_scaled tokens=64 channels=128 strips=2", "mxfp8", "mxfp8"),
        Case("mma_scaled tokens=32 channels=64", "mxfp4", "mxfp4", "gathered"),
        Case("mma_scaled tokens=64 channels=128 strips=2", "nvfp4", "nvfp4"),
        Case("mma_scaled tokens=16 channels=64 split=2 occupancy=2", "nvfp4", "nvfp4"),
        # Its loaders donate registers, as those of most kernels for many tokens do.
        Case("mma_scaled tokens=112 channels=256 strips=2 persistent", "nvfp4", "nvfp4"),
    ),
}


def run(cases: Iterable[Case], device: torch.device) -> Iterator[str]:
    """Yields the lines to print. Only for a process that does nothing else with this GPU."""
    gpu = runtime.gpu_for(device)
    assert gpu is not None
    for case in cases:
        _trust(gpu, True)  # which decides the weight's layout
        multiply = _problem(case, device, gpu.hardware.sms)
        _trust(gpu, False)  # so that the quantizer too does without the new instructions
        expected = multiply(_REFERENCE, 1).cpu()
        _trust(gpu, True)
        yield f"running: {case}"
        try:
            error = _error(multiply(case.config, _REPEATS), expected)
        except Exception as fault:  # a trap or a bad access, or a kernel that does not load
            lacks_memory = isinstance(fault, torch.OutOfMemoryError) or "OUT_OF_MEMORY" in str(
                fault
            )
            outcome = "undecided" if lacks_memory else "failed"
            yield f"{outcome}: {case}: {' '.join(str(fault).split())[:300]}"
            return
        finding = f"{case}: it differs from mma by {error:.1e} of the largest result"
        if not error <= _TOLERANCE:
            yield f"failed: {finding}"
            return
        yield f"passed: {finding}"
    yield "done"


def _trust(gpu: runtime.Gpu, trusted: bool) -> None:
    untrusted = frozenset(() if trusted else gpu.hardware.unproven)
    gpu.hardware = replace(gpu.hardware, untrusted=untrusted, bounds_waits=True)
    calls.forget()


def _problem(case: Case, device: torch.device, sms: int) -> Callable[[str, int], Tensor]:
    """Returns a function of the configuration, which stacks the results of so many launches."""
    config, generator = Config.parse(case.config), torch.Generator().manual_seed(0)
    tiles = _TILES_EACH * sms if config.persistent else sms / config.split
    m = int(max(1, tiles / 3) * config.tokens) - 3

    def random(*shape: int) -> Tensor:
        """Sizes vary along both dimensions, so that a scale in the wrong place shows."""
        powers = torch.randint(-2, 1, (*shape[:-1], _K // 32), generator=generator)
        values = torch.randn(shape, generator=generator) * 2.0 ** powers.repeat_interleave(32, -1)
        return values.to(case.dtype).to(device)

    dense = random(*[_EXPERTS] * (case.rows != "dense"), _N, _K)
    w = quantize(dense, case.format, group_size=case.group_size, activations=case.activations)
    x, ends = random(m, _K), torch.tensor([5, 5, m - 2], device=device)
    ids = torch.randint(_EXPERTS, (m, 1), generator=generator).to(device)

    def multiply(config: str, repeats: int) -> Tensor:
        results = torch.full((repeats, m, _N), torch.nan, device=device)
        for y in results:
            options: dict[str, Any] = {"out": y, "out_dtype": y.dtype, "config": config}
            if case.rows == "gathered":
                y.copy_(_gathered(x, w, ids, y, config))
            elif case.rows == "grouped":
                grouped_linear(x, w, ends, **options)
            else:
                linear(x, w, **options)
        return results

    return multiply


def _gathered(x: Tensor, w: Weight, ids: Tensor, y: Tensor, config: str) -> Tensor:
    """The first matmul of a layer of experts, which `moe` would round. In the order of the ids."""
    gpu, tile = runtime.gpu_for(x.device), Config.parse(config).tokens
    assert gpu is not None
    routing, _, places = route(gpu, ids, Grouping(len(w), gathers=True), (tile, tile))
    inputs = Inputs(x, w._packed, cast(RecordLayout, w._layout), None, None, routing)
    multiply_into(inputs, y, y.stride(0), False, config)
    words = cast(Tensor, routing.workspace)
    return y[words[(places - words.data_ptr()) // words.itemsize :][: len(ids)]]


def _error(y: Tensor, expected: Tensor) -> float:
    # The watchdog is a thread outside Python, and ends the process with a status of 1.
    faulthandler.dump_traceback_later(LAUNCH_SECONDS, exit=True, file=2)
    try:
        y = y.cpu()
    finally:
        faulthandler.cancel_dump_traceback_later()
    return float((y - expected).abs().max() / expected.abs().max())


def _obstacle(index: int, name: str) -> str | None:
    """Why this process must not try that GPU, if there is a reason."""
    from cuda.bindings import driver as cu  # a machine without a GPU may lack it

    if (found := torch.cuda.get_device_name(index)) != name:
        return f"CUDA_VISIBLE_DEVICES now makes GPU {index} a {found}"
    _, device = cu.cuDeviceGet(index)
    _, is_shared = cu.cuDeviceGetAttribute(
        cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device
    )
    return "under MPS, a fault could end the GPU's other processes" if is_shared else None


if __name__ == "__main__":
    torch.cuda.set_device(index := int(sys.argv[1]))
    if obstacle := _obstacle(index, sys.argv[3]):
        print(f"undecided: {obstacle}")
    else:
        for line in run(CASES[sys.argv[2]], torch.device("cuda", index)):
            print(line, flush=True)
