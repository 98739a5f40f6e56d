"""The distinct matmuls of a weight or a model: what there is to compile or to tune."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packmul import planner, runtime
from packmul.epilogues.matching import Function, Operand
from packmul.ops.explain import request_of
from packmul.ops.fused import resized_operands
from packmul.weight import Weight
from packmul.weight.checks import MAX_DIMENSION, check_flag

_HALF_DTYPES = (torch.float16, torch.bfloat16)


class Site(NamedTuple):
    """A call of `linear`, apart from its tokens."""

    weight: Weight
    bias: Tensor | None
    dtype: torch.dtype
    batch_invariant: bool
    epilogue: Function | None = None
    operands: Sequence[Operand] = ()

    @property
    def gpu(self) -> runtime.Gpu | None:
        return runtime.gpu_for(self.weight.device)

    def operands_for(self, m: int) -> Sequence[Operand]:
        if self.epilogue is None and not len(self.operands):
            return ()
        return resized_operands(self.weight, self.epilogue, self.operands, m)

    def request(self, m: int) -> planner.Request:
        assert self.gpu is not None
        x = torch.empty(m, self.weight.shape[-1], dtype=self.dtype, device="meta")
        call = x, self.weight, self.bias, self.epilogue, self.operands_for(m)
        request = request_of(self.gpu.hardware, *call, batch_invariant=self.batch_invariant)
        return request._replace(m=planner.bucket(m))


def find_sites(
    target: Weight | torch.nn.Module,
    dtype: torch.dtype | None,
    epilogue: Function | None,
    operands: Sequence[Operand],
    batch_invariant: bool,
) -> list[Site]:
    """Those on a GPU. A module's layers bring their own bias and batch invariance."""
    check_flag("batch_invariant", batch_invariant)
    if not isinstance(operands, tuple | list):
        raise TypeError(f"operands is a {type(operands).__name__}; it must be a tuple")
    if dtype is not None and dtype not in _HALF_DTYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, torch.bfloat16 or None")
    if isinstance(target, Weight):
        sites = [Site(target, None, dtype or target.dtype, batch_invariant, epilogue, operands)]
    elif isinstance(target, torch.nn.Module):
        if epilogue is not None or operands:
            raise TypeError("epilogue and operands are for a bare weight; target is a module")
        sites = [
            Site(
                weight,
                getattr(layer, "bias", None),
                dtype or weight.dtype,
                batch_invariant or getattr(layer, "batch_invariant", False),
            )
            for layer in target.modules()
            for weight in layer.parameters(recurse=False)
            if isinstance(weight, Weight)
        ]
        if not sites:
            raise ValueError("target has no quantized layer; see quantize_model")
    else:
        raise TypeError(
            f"target is a {type(target).__name__}; it must be a packmul Weight or a module"
        )

    distinct = {_identity(site): site for site in sites if site.gpu is not None}
    for site in distinct.values():
        if site.dtype not in _HALF_DTYPES:
            raise TypeError(
                f"a weight's dtype is {site.dtype}; pass x's as dtype, float16 or bfloat16"
            )
    return list(distinct.values())


def check_tokens(name: str, m: object) -> None:
    if type(m) is not int or not 1 <= m <= MAX_DIMENSION:
        raise ValueError(f"{name} is {m!r}; it must be a whole number from 1 to {MAX_DIMENSION}")


def _identity(site: Site) -> tuple[object, ...]:
    bias_dtype = site.dtype if site.bias is None else site.bias.dtype
    return site.gpu, site.weight._layout, site.dtype, bias_dtype, site.batch_invariant
