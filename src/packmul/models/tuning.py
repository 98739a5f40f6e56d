"""`tune`: checks and times the planner's best few kernels, and keeps the winners."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packmul import planner
from packmul.epilogues.matching import Function, Operand, promoted_dtype
from packmul.formats import decode
from packmul.models.progress import track
from packmul.models.sites import Site, check_tokens, find_sites
from packmul.models.warming import compile_all
from packmul.ops import calls
from packmul.ops.fused import Result
from packmul.ops.linear import linear
from packmul.ops.timing import Timer, cold_copies
from packmul.planner import table
from packmul.weight import Weight
from packmul.weight.order import gather

_CONTENDERS = 10
_HOPELESS = 1.5  # times the best estimate
_NOISE = 0.01  # a smaller gain does not unseat the estimate's choice
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)


class Tuned(NamedTuple):
    """Times are in seconds: the geometric mean of a chained and a spaced call."""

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

    counts = list({planner.bucket(m): m for m in sorted(counts)}.values())
    cases = [(site, m, site.request(m)) for site in sites for m in counts]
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
        calls.forget()
        n, k = site.weight.shape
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
    """The seconds of each kernel that gives the right result."""
    w, device, operands = site.weight, site.weight.device, site.operands_for(m)
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(m, w.shape[1], generator=generator, device=device, dtype=site.dtype)
    expected = _expected(site, x, operands)
    copies = [w, *(w.clone() for _ in range(cold_copies(w.nbytes, device) - 1))]
    # An epilogue may round to 8 bits or step at a threshold, which moves a few elements far.
    outliers = 0 if site.epilogue is None else 0.01
    timer, times = Timer(device), {}
    for kernel in kernels:
        call = functools.partial(
            linear,
            x,
            bias=site.bias,
            epilogue=site.epilogue,
            operands=operands,
            batch_invariant=site.batch_invariant,
            config=str(kernel.config),
        )
        if _agree(call(w), expected, outliers):
            chained, spaced = timer.time([functools.partial(call, copy) for copy in copies])
            times[kernel] = (chained * max(spaced, chained / 2)) ** 0.5
        else:
            warnings.warn(f"packmul: '{kernel.config}' is wrong for {w!r}, M = {m}", stacklevel=3)
    if not times:
        raise RuntimeError(f"no kernel gave the right result for {w!r}; see `packmul doctor`")
    return times


def _expected(site: Site, x: Tensor, operands: Sequence[Operand]) -> Result:
    scheme, tokens = site.weight._layout.scheme, x.float()
    if site.weight._order is not None:
        tokens = gather(tokens, *site.weight._order)
    blocks = site.weight._blocks()
    acc = torch.cat([tokens @ decode(scheme, rows, torch.float32).T for rows in blocks], 1)
    if site.bias is not None:
        acc += site.bias
    if site.epilogue is None:
        return acc
    promoted = [
        torch.as_tensor(each, dtype=promoted_dtype(each), device=x.device) for each in operands
    ]
    result: Result = site.epilogue(acc, *promoted)
    return result


def _agree(got: Result, expected: Result, outliers: float) -> bool:
    if not isinstance(got, Tensor):
        return all(_agree(*pair, outliers) for pair in zip(got, expected, strict=True))
    assert isinstance(expected, Tensor)
    ours, right = got.float().flatten(), expected.to(got.dtype).float().flatten()
    typical = float(right.nan_to_num(0, 0, 0).square().mean().sqrt())
    far = ~torch.isclose(ours, right, rtol=0.15, atol=0.05 * typical, equal_nan=True)
    return int(far.sum()) <= outliers * len(far)
