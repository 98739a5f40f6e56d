"""`tune`: checks and times the planner's best few kernels, and keeps the winners."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packmul import planner
from packmul.epilogues.matching import Function, Operand
from packmul.models.generating import release
from packmul.models.sites import Site, check_tokens, find_sites, needs
from packmul.ops import prepared
from packmul.ops.epilogue import Result
from packmul.planner import table
from packmul.progress import track
from packmul.tuning.timer import Timer
from packmul.tuning.trials import trial
from packmul.tuning.warmup import compile_all
from packmul.weight import Weight

_CONTENDERS = 10
_HOPELESS = 1.5  # times the best estimate
_NOISE = 0.01  # a smaller gain does not unseat the estimate's choice
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)


class Tuned(NamedTuple):
    """Times are in seconds: the geometric mean of a chained and a spaced call.

    For a matmul of a `MoE`, they are those of the whole layer.
    """

    shape: tuple[int, int]
    tokens: int
    config: str
    seconds: float
    estimated_config: str
    estimated_seconds: float  # as measured


def tune(
    target: Weight | torch.nn.Module,
    tokens: Iterable[int] = TOKENS,
    *,
    dtype: torch.dtype | None = None,
    epilogue: Function | None = None,
    operands: Sequence[Operand] = (),
    batch_invariant: bool = False,
) -> list[Tuned]:
    """Measures the best few kernels for each token count, and stores the winners on disk.

    Later calls, in this process and in new ones, use them. A token count stands for its
    neighbours too, as `explain` shows. The other arguments are those of `warmup`.
    """
    if not isinstance(tokens, Iterable) or isinstance(tokens, str):
        raise TypeError(f"tokens is {tokens!r}; it must be a list of token counts")
    counts = list(tokens)
    for m in counts:
        check_tokens("a count in tokens", m)
    sites = find_sites(target, dtype, epilogue, operands, batch_invariant)
    if not sites:
        raise ValueError("target is not on a GPU; tuning chooses between GPU kernels")
    table.check_writable()
    if isinstance(target, torch.nn.Module):
        release(target)  # the graphs of `generate` would go on running the old choices

    cases = [
        (site, m, request)
        for site in sites
        for request, m in {needs(site, m).request: m for m in sorted(counts)}.items()
    ]
    compile_all(kernel for _, _, request in cases for kernel in _contenders(request))
    results = []
    for site, m, request in track(cases, "Tuning"):
        with torch.no_grad():
            times = _measure(site, m, _contenders(request))
        estimated = next(iter(times))
        best = min(times, key=lambda kernel: times[kernel] * (1 - _NOISE * (kernel is estimated)))
        # Stored one by one, so that an interrupted run keeps what it has found.
        entry = {table.entry_name(request): best.config}
        table.add(table.Table(table.gpu_name(request.hardware), entry))
        prepared.forget()
        *_, n, k = site.weight.shape
        results.append(
            Tuned((n, k), m, str(best.config), times[best], str(estimated.config), times[estimated])
        )
    return results


def _contenders(request: planner.Request) -> list[planner.Candidate]:
    best = planner.ranking(request)[:_CONTENDERS]
    worst_seconds = _HOPELESS * planner.estimate(best[0], request)
    return [kernel for kernel in best if planner.estimate(kernel, request) <= worst_seconds]


def _measure(
    site: Site, m: int, kernels: list[planner.Candidate]
) -> dict[planner.Candidate, float]:
    """Returns the seconds of each kernel that gives the right result."""
    w, (runs, expected, outliers) = site.weight, trial(site, m)
    timer, times = Timer(w.device), {}
    for kernel in kernels:
        configured = [functools.partial(run, config=str(kernel.config)) for run in runs]
        if _agree(configured[0](), expected, outliers):
            chained, spaced = timer.time(configured)
            times[kernel] = (chained * max(spaced, chained / 2)) ** 0.5
        else:
            warnings.warn(f"packmul: '{kernel.config}' is wrong for {w!r}, M = {m}", stacklevel=3)
    if not times:
        raise RuntimeError(f"no kernel gave the right result for {w!r}; see `packmul doctor`")
    return times


def _agree(got: Result, expected: Result, outliers: float) -> bool:
    if not isinstance(got, Tensor):
        return all(_agree(*pair, outliers) for pair in zip(got, expected, strict=True))
    assert isinstance(expected, Tensor)
    ours, right = got.float().flatten(), expected.to(got.dtype).float().flatten()
    typical = float(right.nan_to_num(0, 0, 0).square().mean().sqrt())
    far = ~torch.isclose(ours, right, rtol=0.15, atol=0.05 * typical, equal_nan=True)
    return int(far.sum()) <= outliers * len(far)
