"""Picks one kernel for a call: the one that was named, or measured, or estimated to be best."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from packmul.hardware import TCGEN05
from packmul.kernels import Config, Epilogue, Infeasible, describe
from packmul.kernels.gemm import sm100
from packmul.kernels.gemm.base import require
from packmul.planner import table
from packmul.planner.candidates import Candidate, candidates
from packmul.planner.estimate import estimate
from packmul.planner.request import Request
from packmul.runtime.compiler import has_compiler

_INVARIANT_TOKENS = (1, 16, 64, 256, 1024, 4096)  # between which batch invariance compromises
_BUSY_ROWS = 128  # for each expert
_COMPILE_ATTEMPTS = 4


class Plan(NamedTuple):
    kernel: Candidate
    basis: Literal["config", "tuning", "estimate"]


class Arithmetic(NamedTuple):
    """All of a configuration that decides a token's bits. The size of a tile does not."""

    pipeline: str
    parts: int
    split: int
    scale_sums: bool
    workspace: bool

    @staticmethod
    def of(config: Config) -> "Arithmetic":
        return Arithmetic(*(getattr(config, name) for name in Arithmetic._fields))


def plan(request: Request, config: str | None = None) -> Plan:
    """Returns the kernel for a call. It may compile, to see that the estimated best is sound."""
    request = request.bucketed()
    if config is not None:
        try:
            return Plan(_checked(Config.parse(config), request), "config")
        except Infeasible as reason:
            raise ValueError(f"config is {config!r}, which cannot run here: {reason}") from None
    if tuned := _tuned(request):
        return Plan(tuned, "tuning")
    # Registers are only estimated, and another compiler or a large epilogue may need more.
    best = ranking(request)[:_COMPILE_ATTEMPTS]
    sound = (kernel for kernel in best if has_compiler() and kernel.binary().is_clean)
    return Plan(next(sound, best[0]), "estimate")


def favourite(request: Request, config: str | None = None) -> Candidate:
    """Returns what `plan` tries first, without compiling anything."""
    if config is not None:
        return plan(request, config).kernel
    request = request.bucketed()
    return _tuned(request) or ranking(request)[0]


@functools.lru_cache(maxsize=4096)
def ranking(request: Request) -> tuple[Candidate, ...]:
    """Returns the candidates, from the fastest on."""
    arithmetic = invariant_arithmetic(request) if request.batch_invariant else None
    for m in (request.m, 1):  # the shortest tiles are a last resort
        offered = dict.fromkeys(candidates(request._replace(m=m)))  # two tiles may round up to one
        if kernels := [k for k in offered if arithmetic in (None, Arithmetic.of(k.config))]:
            return tuple(sorted(kernels, key=lambda kernel: estimate(kernel, request)))
    raise ValueError(f"no kernel for {request.hardware.name} has room for this epilogue")


def invariant_arithmetic(request: Request) -> Arithmetic:
    """The result depends on the weight and the GPU alone, unless the epilogue rules tcgen05 out."""
    hardware = request.hardware
    if hardware.offers(TCGEN05) and request.types.epilogue.objection(sm100.SMALLEST):
        request = request._replace(
            hardware=replace(hardware, untrusted=frozenset(hardware.unproven))
        )
    dtype = torch.bfloat16
    types = request.types._replace(bias=dtype, epilogue=Epilogue(dtype), gathers=False)
    types = types._replace(whole_sums=False)  # which depends on how x is scaled
    if not types.is_block_scaled:
        types = types._replace(x_scales="block") if types.x_scales else types._replace(x=dtype)
    grouping = request.grouping and request.grouping._replace(sorted=True, gathers=False)
    typical = request._replace(types=types, m=0, batch_invariant=False, grouping=grouping)
    return _best_compromise(typical)


@functools.cache
def _best_compromise(request: Request) -> Arithmetic:
    """Returns the arithmetic that loses least at its worst token count."""
    losses = defaultdict(list)
    busy = () if request.grouping is None else (_BUSY_ROWS * request.grouping.experts,)
    for m in (*_INVARIANT_TOKENS, *busy):
        case = request._replace(m=m)
        seconds: dict[Arithmetic, float] = {}
        for kernel in reversed(ranking(case)):
            # cuBLAS chooses its own arithmetic, and a workspace would grow with the tokens.
            if kernel.config.pipeline != "cublas" and not kernel.config.workspace:
                seconds[Arithmetic.of(kernel.config)] = estimate(kernel, case)
        for arithmetic, own in seconds.items():
            losses[arithmetic].append(own / min(seconds.values()))
    return min(losses, key=lambda arithmetic: (-len(losses[arithmetic]), max(losses[arithmetic])))


def _tuned(request: Request) -> Candidate | None:
    if (config := table.lookup(request)) is not None:
        with contextlib.suppress(Infeasible):
            return _checked(config, request)
    return None


def _checked(config: Config, request: Request) -> Candidate:
    try:
        kernel = describe(config, request.types, request.hardware)
    except Infeasible:
        if not request.types.whole_sums or request.batch_invariant:
            raise
        # A few tiles have the registers only for the loop that promotes, whose bits may differ.
        kernel = describe(config, request.types._replace(whole_sums=False), request.hardware)
    require(
        config.split <= request.k_tiles,
        f"K has only {request.k_tiles} k-tiles of 128 to split {config.split} ways",
    )
    if request.batch_invariant:
        needed = invariant_arithmetic(request)
        require(Arithmetic.of(config) == needed, f"batch_invariant needs {needed} for this weight")
    return kernel
