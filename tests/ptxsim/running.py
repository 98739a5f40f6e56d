"""Compiles a few lines of CUDA or PTX, and runs them in ptxsim on NumPy arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import ptxsim
from packmul.runtime import Program, build


def from_cuda(source: str, capability: tuple[int, int] = (9, 0)) -> ptxsim.Kernel:
    """`source` defines the function `kernel`. Reports call the file kernel.cu."""
    return ptxsim.parse(build(Program("kernel", source), capability).ptx)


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
