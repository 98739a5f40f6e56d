"""Compiles a few lines of CUDA or PTX, and runs them in ptxsim on NumPy arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import ptxsim
from packmul.runtime import Program, build
from packmul.runtime.compiler import _compile, find_compiler
from tests.ptxsim.probes.probe import kernel_around


def from_cuda(source: str, capability: tuple[int, int] = (9, 0)) -> ptxsim.Kernel:
    """`source` defines the function `kernel`. Reports call the file kernel.cu."""
    return ptxsim.parse(build(Program("kernel", source), capability).ptx)


def ptx_for(source: str, target: str, *options: str) -> str:
    """For a target with a suffix, such as sm_100a. It is assembled too, so ptxas accepts it."""
    find_compiler()
    options = (f"--gpu-architecture={target}", "--generate-line-info", "--no-cache", *options)
    return _compile(Program("kernel", source), list(options)).split(b"\0")[1].decode()


def run(
    kernel: ptxsim.Kernel, *arguments: Any, unseen: Iterable[np.ndarray] = (), **options: Any
) -> None:
    """An array is passed by its address, and anything else by its bytes. `unseen` arrays are
    reached in another way, such as a tensor map. Read-only arrays count as constant."""
    memory, parameters = ptxsim.Memory(), []
    for index, argument in enumerate([*arguments, *unseen]):
        if isinstance(argument, np.ndarray):
            address, fixed = argument.ctypes.data, not argument.flags.writeable
            memory.map(address, argument.nbytes, f"argument {index}", not fixed, constant=fixed)
            argument = np.uint64(address)
        parameters.append(argument if isinstance(argument, bytes) else argument.tobytes())
    options = {"grid": 1, "block": 32} | options
    ptxsim.launch(kernel, parameters[: len(arguments)], memory, **options)


def run_body(
    body: str, warps: int = 1, cluster: int = 1, target: str = "sm_90a", **options: Any
) -> np.ndarray:
    """Runs PTX statements in the probes' kernel, and returns the 256 words at %out, zero at first.

    %in holds 256 constant words that count from 0, and `%p6` and `%p7` are true in warps 0 and 1.
    """
    roles = "shr.u32 %r95, %t, 5; setp.eq.u32 %p6, %r95, 0; setp.eq.u32 %p7, %r95, 1;"
    source, output = np.arange(256, dtype=np.uint32), np.zeros(256, np.uint32)
    source.flags.writeable = False
    kernel = ptxsim.parse(kernel_around(roles + body, cluster, target))
    run(kernel, source, output, bytes(128), **{"grid": cluster, "block": 32 * warps} | options)
    return output
