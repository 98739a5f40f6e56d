"""Checks and times several ways to do the same work."""

import contextlib
import timeit
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from packmul.bench.peers import DENSE, OURS, installed
from packmul.bench.results import Case, Cell
from packmul.tuning.timer import Call, Check, Timer, cold_copies
from packmul.weight import Weight, quantize

Entry = tuple[Sequence[Call], Check]  # the arguments of `Timer.time`

_timer = cache(Timer)


def describe(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {"device": name, "torch": str(torch.__version__)}


def normal(*shape: int, device: torch.device, seed: int = 0) -> Tensor:
    """Bell-shaped data matters, because a GPU's power, and so its clock, depends on the data."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)


def random_weight(n: int, k: int, format: str, device: torch.device, **options: Any) -> Weight:
    return quantize(normal(n, k, device=device).mul_(0.02), format, **options)


def copies(tensors: Sequence[Tensor], nbytes: int = 0) -> list[list[Tensor]]:
    """Makes enough copies to keep them cold. A call reads `nbytes` of the tensors, or else all."""
    nbytes, device = nbytes or sum(tensor.nbytes for tensor in tensors), tensors[0].device
    count = cold_copies(nbytes, device) if device.type == "cuda" else 1
    return [[tensor.clone() for tensor in tensors] for _ in range(count)]


def checked_rows(tokens: int) -> slice:
    """Picks up to 128 rows. An odd step visits every position within a tile."""
    return slice(None, None, -(-tokens // 128) | 1)


def check(expected: Tensor, y: Tensor, most: float = 0.03, rms: float = 0.01) -> None:
    """Compares the `checked_rows` of y. `most` is a share of an element plus the typical one, by
    default about four steps of bf16, and `rms` a share of the typical one."""
    errors, typical = y[checked_rows(len(y))] - expected, expected.square().mean().sqrt()
    near = (errors.abs() <= most * (expected.abs() + typical)).all()
    if not (near and errors.square().mean().sqrt() <= rms * typical and y.isfinite().all()):
        raise RuntimeError("its result is wrong; please report this to its maintainers")


@contextlib.contextmanager
def attempt(name: str, case: Case) -> Iterator[None]:
    """A peer may be of any version and refuse any shape, so its failure is only a warning."""
    try:
        yield
    except Exception as error:
        if name in (OURS, DENSE):
            raise RuntimeError(f"{name} failed for {case}: {error}") from error
        warnings.warn(f"{name} failed for {case}: {error}", stacklevel=1)


def race(case: Case, entries: Mapping[str, Entry], device: torch.device) -> list[Cell]:
    cells = []
    for name, (calls, verify) in entries.items():
        with attempt(name, case):
            if device.type == "cuda":
                seconds = _timer(device).time(calls, verify)._asdict()
            else:
                verify(calls[-1]())
                seconds = {"chained": min(timeit.repeat(calls[0], number=1, repeat=5))}
            cells.append(Cell(name, case, {key: round(1e6 * s, 3) for key, s in seconds.items()}))
    return cells


def measure(
    w: Weight, format: str, tokens: Sequence[int], only: Sequence[str] = ()
) -> Iterator[Cell]:
    """Races the installed contenders on one weight: all of them, or `only` these."""
    (n, k), dense, ready = w.shape, w.dequantize(torch.float32), {}
    case: Case = {"format": format, "shape": f"{n}x{k}"}
    for name, make in installed(w).items():
        if name in only or not only:
            with attempt(name, case):
                ready[name] = (matmul := make(w)), copies(matmul.tensors)
    for m in tokens:
        x = normal(m, k, device=w.device, seed=m)
        verify = partial(check, x[checked_rows(m)].float() @ dense.T)
        entries = {
            name: ([partial(matmul.multiply, x, *copy) for copy in weights], verify)
            for name, (matmul, weights) in ready.items()
            if m <= matmul.max_tokens
        }
        yield from race(case | {"m": m}, entries, w.device)
