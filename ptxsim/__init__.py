"""Runs PTX on the CPU, on a machine that is stricter than a GPU. See docs/simulator.md."""

from ptxsim.faults import (
    BarrierMisuse,
    Deadlock,
    DependentLaunchViolation,
    Fault,
    IllegalOperation,
    Misaligned,
    OutOfBounds,
    Race,
    RegisterHazard,
    TensorMemoryMisuse,
    Unsupported,
)
from ptxsim.kernel import Kernel, parse
from ptxsim.memory import Memory
from ptxsim.scheduler import launch
from ptxsim.tensor_map import encode_tensor_map

__all__ = [
    "BarrierMisuse",
    "Deadlock",
    "DependentLaunchViolation",
    "Fault",
    "IllegalOperation",
    "Kernel",
    "Memory",
    "Misaligned",
    "OutOfBounds",
    "Race",
    "RegisterHazard",
    "TensorMemoryMisuse",
    "Unsupported",
    "encode_tensor_map",
    "launch",
    "parse",
]
