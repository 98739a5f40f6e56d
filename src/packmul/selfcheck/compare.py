"""Compares one unproven feature of a GPU with sm80's mma pipeline. verdicts.py starts it.

    python -m packmul.selfcheck.compare GPU_INDEX FEATURE GPU_NAME

It prints `running: ...` before each configuration of each case, `passed: ...`, `failed: ...` or
`undecided: ...` after it, and `done` if all have passed.
"""

import faulthandler
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from packmul import runtime
from packmul._torch import cuda_sleep
from packmul.hardware import TMA_MMA
from packmul.ops import prepared
from packmul.selfcheck.cases import CASES, Case, Problem

LAUNCH_SECONDS = 20.0  # for a wait that the kernel cannot bound, such as that for tensor memory

_REFERENCE = "mma tokens=32 channels=64"
_REPEATS = 3  # on each of two streams; back to back, so that launches overlap as layers do
_HOLD_CLOCKS = 50_000_000  # for which both streams wait, while all their launches are queued
# Of the largest result. Both pipelines multiply the same operands, so only the order of their
# fp32 sums differs. One wrong weight of typical size is about 100 times this.
_TOLERANCE = 2.0**-14


def run(cases: Iterable[Case], device: torch.device) -> Iterator[str]:
    """Yields the lines to print. The process must do nothing else with this GPU."""
    gpu = runtime.gpu_for(device)
    assert gpu is not None
    for case in cases:
        _trust(gpu, True)  # which decides the weight's layout
        problem = Problem(case, device, gpu.hardware.sms)
        if (exact := problem.exact) is not None:
            expected, source, tolerance = exact.flatten(), "the exact sums", 0.0
        else:
            _trust(gpu, False)  # so that the quantizer too does without the new instructions
            outputs = problem.launch(_REFERENCE, problem.outputs())
            expected, source, tolerance = _joined(outputs, device), "mma", _TOLERANCE
            _trust(gpu, True)

        first = None
        for config in case.configs:
            name = f"{case}, with '{config}'"
            yield f"running: {name}"
            try:
                y, repeats = _try(problem, config, device)
            except Exception as fault:  # a trap or a bad access, or a kernel that does not load
                is_full = isinstance(fault, torch.OutOfMemoryError) or "OUT_OF_MEMORY" in str(fault)
                outcome = "undecided" if is_full else "failed"
                yield f"{outcome}: {name}: {' '.join(str(fault).split())[:300]}"
                return
            first = y if first is None else first
            error = float((y - expected).abs().max() / expected.abs().max())
            finding = f"{name}: it differs from {source} by {error:.1e} of the largest result"
            if not error <= tolerance:
                yield f"failed: {finding}"
            elif not repeats:
                yield f"failed: {name}: its bits change from one launch or stream to another"
            elif not y.equal(first):
                yield f"failed: {name}: its bits are not those of '{case.configs[0]}'"
            else:
                yield f"passed: {finding}"
                continue
            return
    yield "done"


def _trust(gpu: runtime.Gpu, trusted: bool) -> None:
    untrusted = frozenset(() if trusted else (*gpu.hardware.unproven, TMA_MMA))
    gpu.hardware = replace(gpu.hardware, untrusted=untrusted, bounds_waits=True)
    prepared.forget()


def _try(problem: Problem, config: str, device: torch.device) -> tuple[Tensor, bool]:
    """Returns the result of a launch alone, and whether those on two streams at once repeat it."""
    alone = _joined(problem.launch(config, problem.outputs()), device)
    backend = torch.get_device_module(device)
    streams = [backend.Stream(), backend.Stream()] * _REPEATS
    buffers = [problem.outputs() for _ in streams]
    if device.type == "cuda":
        cuda_sleep(_HOLD_CLOCKS)
    for stream in streams[:2]:
        stream.wait_stream(backend.current_stream())
    launched = []
    for stream, y in zip(streams, buffers, strict=True):
        with backend.stream(stream):
            launched.append(problem.launch(config, y))
    return alone, all(alone.equal(_joined(outputs, device)) for outputs in launched)


def _joined(outputs: tuple[Tensor, ...], device: torch.device) -> Tensor:
    """Waits for all streams, and returns a launch's outputs as one vector."""
    # The watchdog is a thread outside Python, and ends the process with a status of 1.
    faulthandler.dump_traceback_later(LAUNCH_SECONDS, exit=True, file=2)
    try:
        torch.get_device_module(device).synchronize(device)
    finally:
        faulthandler.cancel_dump_traceback_later()
    joined = torch.cat([output.flatten() for output in outputs])
    for output in outputs:
        output.fill_(torch.nan)  # or a later launch could be given memory that holds its answer
    return joined


def _obstacle(index: int, name: str) -> str | None:
    """Says why this process must not use that GPU, if there is a reason."""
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
