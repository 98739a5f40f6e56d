"""`warmup`: compiles ahead of time, so that no call has to."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from packmul import planner
from packmul.epilogues.matching import Function, Operand
from packmul.kernels.launch import Compilable
from packmul.models.sites import Site, all_needs, check_tokens, find_sites
from packmul.progress import track
from packmul.weight import Weight

_MAX_COMPILERS = 16


def warmup(
    target: Weight | torch.nn.Module,
    max_tokens: int = 4096,
    *,
    dtype: torch.dtype | None = None,
    epilogue: Function | None = None,
    operands: Sequence[Operand] = (),
    batch_invariant: bool = False,
) -> None:
    """Compiles, in parallel, every kernel that calls of 1 to `max_tokens` tokens will need.

    Args:
        target: A weight, or a module with quantized layers. What is not on a GPU needs nothing.
            For bare experts, the tokens are the rows of `grouped_linear`.
        max_tokens: For decoding alone, the largest batch.
        dtype: x's. The default is each weight's.
        epilogue: For a bare weight, as in `linear`.
        operands: Examples, for any one token count.
        batch_invariant: As in `linear`. A layer's own setting counts too.
    """
    check_tokens("max_tokens", max_tokens)
    compile_sites(find_sites(target, dtype, epilogue, operands, batch_invariant), max_tokens)


def compile_sites(sites: Sequence[Site], max_tokens: int) -> None:
    requests: set[planner.Request] = set()

    def kernels() -> Iterator[Compilable]:
        for site in sites:
            for needs in all_needs(site, max_tokens):
                requests.update(needs.requests)
                yield from needs.kernels

    compile_all(kernels())
    for request in requests:  # a favourite that spills has a successor to compile
        planner.plan(request)


def compile_all(kernels: Iterable[Compilable]) -> None:
    """Compiling starts while `kernels` is still being worked out."""
    with ThreadPoolExecutor(min(_MAX_COMPILERS, os.cpu_count() or 1)) as pool:
        jobs = {}
        for kernel in kernels:
            if kernel not in jobs:
                jobs[kernel] = pool.submit(kernel.binary)
        try:
            for job in track(list(jobs.values()), "Compiling"):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
