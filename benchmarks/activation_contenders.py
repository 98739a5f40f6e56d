"""Ways to multiply bf16 tokens by the same codes. Those that round the tokens do so in the call."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import packmul as pm
from benchmarks import humming_peer
from benchmarks.fp8_rows import quantize_rows
from benchmarks.race import cold_copies
from benchmarks.weights import Coded
from packmul.formats import FORMATS, ActivationScale, GroupSize

# Against tokens that were never rounded. Rounding to e4m3 alone leaves an RMS error of 0.027.
_TOLERANCES = {None: 0.05, "int8": 0.1, "fp8": 0.2}
_FAST_TOLERANCE = 0.5  # the error of fast accumulation grows with K

HUMMING_SETTINGS = {  # dependent launch of its quantizer, and of its matmul
    "plain": (False, False),
    "pdl-matmul": (False, True),
    "pdl": (True, True),
}


class Mode(NamedTuple):
    format: str
    group_size: GroupSize
    activations: str
    activation_scale: ActivationScale = "token"
    peers: tuple[str, ...] = ("cublas",)
    tokens: tuple[int, ...] = (1, 64, 512, 4096)


class Way(NamedTuple):
    bind: Callable[[Tensor, int], Callable[[], Tensor]]
    """The call for these tokens and this copy of the weight."""
    copies: int
    nbytes: int  # of one copy
    tolerance: float


def packmul(w: Coded, mode: Mode) -> dict[str, Way]:
    first = w.pack(activations=mode.activations, activation_scale=mode.activation_scale)
    way = _way(pm.linear, first, _nbytes(w), mode.activations)
    return {"packmul": way}


def packmul_bf16(w: Coded, mode: Mode) -> dict[str, Way]:
    return {"packmul-bf16": _way(pm.linear, w.pack(), _nbytes(w), None)}


def cublas(w: Coded, mode: Mode) -> dict[str, Way]:
    dense = w.dense().bfloat16()
    return {"cublas": _way(torch.nn.functional.linear, dense, dense.nbytes, None)}


def scaled_mm(w: Coded, mode: Mode) -> dict[str, Way]:
    """With fast accumulation, partial sums stay in the tensor cores' narrow accumulator."""
    scales = w.scales.float().view(1, -1)

    def linear(fast: bool, x: Tensor, codes: Tensor) -> Tensor:
        x, x_scales = quantize_rows(x)
        return torch._scaled_mm(
            x, codes.T, x_scales, scales, out_dtype=torch.bfloat16, use_fast_accum=fast
        )

    codes = w.codes.view(torch.float8_e4m3fn)
    usual, fast = (_way(partial(linear, f), codes, codes.nbytes, "fp8") for f in (False, True))
    return {"scaled_mm": usual, "scaled_mm-fast": fast._replace(tolerance=_FAST_TOLERANCE)}


def humming(w: Coded, mode: Mode) -> dict[str, Way]:
    config = humming_peer.layer_config(w.format, *w.codes.shape, fp8=True)
    copies = cold_copies(_nbytes(w))
    matmul = humming_peer.Matmul(config, w, None, copies)

    def bind(quantizer: bool, dependent: bool, x: Tensor, copy: int) -> Callable[[], Tensor]:
        plan = humming_peer.schedule(config, "dense", len(x), dependent)
        return partial(matmul.bind(plan, copy), x, use_pdl=quantizer)

    return {
        f"humming/{name}": Way(partial(bind, *setting), copies, _nbytes(w), _TOLERANCES["fp8"])
        for name, setting in HUMMING_SETTINGS.items()
    }


def _nbytes(w: Coded) -> int:
    return w.codes.numel() * FORMATS[w.format].bits // 8


def _way(linear: Callable[..., Tensor], w: Tensor, nbytes: int, rounding: str | None) -> Way:
    copies = [w.clone() for _ in range(cold_copies(nbytes))]
    return Way(
        lambda x, copy: partial(linear, x, copies[copy]), len(copies), nbytes, _TOLERANCES[rounding]
    )


CONTENDERS = {
    "packmul": packmul,
    "humming": humming,
    "scaled_mm": scaled_mm,
    "scaled_mm-fast": scaled_mm,
    "cublas": cublas,
    "packmul-bf16": packmul_bf16,
}
