"""Picks one kernel for a call."""

from typing import NamedTuple

from packmul.hardware import Hardware
from packmul.kernels import Config, Infeasible, Kernel, Types, describe
from packmul.layouts.records import BLOCK_K
from packmul.planner.candidates import candidates, token_tiles


class Plan(NamedTuple):
    kernel: Kernel


def plan(
    hardware: Hardware,
    types: Types,
    m: int,
    n: int,
    k: int,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Plan:
    if config is not None:
        try:
            return Plan(describe(Config.parse(config), types, hardware))
        except Infeasible as reason:
            raise ValueError(f"config is {config!r}, which cannot run here: {reason}") from None
    kernels = [
        kernel
        for tokens in token_tiles(m)
        for kernel in candidates(hardware, types, tokens)
        if kernel.config.split * BLOCK_K < k + BLOCK_K
        and not (
            batch_invariant
            and (kernel.config.split, kernel.config.parts, kernel.NAME) != (1, 1, "mma")
        )
    ]
    return Plan(
        min(kernels, key=lambda kernel: (-(-m // kernel.config.tokens), kernel.config.channels))
    )
