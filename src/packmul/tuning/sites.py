"""The distinct matmuls of a weight or a model: what there is to compile or to tune."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul import planner, runtime
from packmul.epilogues.matching import Function, Operand
from packmul.kernels.moe.combine import combine_program
from packmul.kernels.moe.routing import Grouping, sort_program, spread_program
from packmul.kernels.quantize.blocks import block_program
from packmul.kernels.quantize.rows import quantize_program
from packmul.layouts.tiles import TiledLayout
from packmul.models.fusion import Gated
from packmul.nn import MoE
from packmul.nn.joint import Joint, Part
from packmul.nn.parallel import MoEShard, QuantizedRowShard
from packmul.ops import moe_gpu
from packmul.ops.explain import request_of
from packmul.ops.fused import fused_epilogue, resized_operands
from packmul.ops.moe import has_act_order
from packmul.planner.buckets import EXACT_ROWS, row_bucket
from packmul.runtime import Program
from packmul.weight import Weight
from packmul.weight.checks import HALF_DTYPES, MAX_DIMENSION, check_flag


class MatmulSite(NamedTuple):
    """A call of `linear` or `grouped_linear`, apart from its tokens."""

    weight: Weight
    bias: Tensor | None
    dtype: torch.dtype
    batch_invariant: bool
    epilogue: Function | None = None
    operands: Sequence[Operand] = ()
    out_dtype: torch.dtype | None = None

    def operands_for(self, m: int) -> Sequence[Operand]:
        if self.epilogue is None and not len(self.operands):
            return ()
        return resized_operands(self.weight, self.epilogue, self.operands, m)

    def request(self, m: int) -> planner.Request:
        x = torch.empty(m, self.weight.shape[-1], dtype=self.dtype, device="meta")
        call = x, self.weight, self.bias, self.epilogue, self.operands_for(m), self.out_dtype
        card = _gpu(self).hardware
        return request_of(card, *call, batch_invariant=self.batch_invariant).bucketed()

    def requests(self, max_tokens: int) -> Iterator[planner.Request]:
        # For one token, an operand with a value for each is a scalar, and needs its own kernel.
        yield self.request(1)
        several, m = self.request(2) if max_tokens > 1 else None, 1
        while several is not None and m < max_tokens:
            request = several._replace(m=m + 1).bucketed()
            m = request.m
            yield request

    def programs(self) -> list[Program]:
        """The small kernels that come before the matmul."""
        return [*_quantizer(self), *([sort_program()] if self.weight.dim() == 3 else [])]

    def identity(self) -> tuple[object, ...]:
        bias_dtype = self.dtype if self.bias is None else self.bias.dtype
        return self.weight._layout, self.weight._lead, bias_dtype, self.epilogue, self.out_dtype


class LayerSite(NamedTuple):
    """One of the two matmuls in a call of `moe`."""

    layer: MoE
    stage: int
    dtype: torch.dtype
    batch_invariant: bool

    @property
    def weight(self) -> Weight:
        return self.layer.down if self.stage else self.layer.gate_up

    @property
    def top_k(self) -> int:
        if self.layer.top_k is None:
            raise ValueError("a MoE's top_k is None; set it, since the kernels depend on it")
        return self.layer.top_k

    def request(self, m: int) -> planner.Request:
        layer, rows = self.layer, torch.empty(m * self.top_k, 1, device="meta")
        gate = fused_epilogue(rows, layer.gate_up.shape[1], layer.epilogue, (), self.dtype)
        first = moe_gpu.Matmul.of(layer.gate_up, layer.gate_up_bias)
        second = moe_gpu.Matmul.of(layer.down, layer.down_bias)
        call = m, self.top_k, first, second, self.dtype, gate, self.batch_invariant
        chained = Grouping(len(layer.down)) if has_act_order(layer.gate_up, layer.down) else None
        return moe_gpu.requests(_gpu(self).hardware, *call, chained)[self.stage].bucketed()

    def requests(self, max_tokens: int) -> Iterator[planner.Request]:
        # How the rows are routed may change within a bucket, so both of its ends count.
        first = 1
        while first <= max_tokens:
            rows = first * self.top_k
            last = first if rows <= EXACT_ROWS else row_bucket(rows) // self.top_k
            yield from {self.request(first), self.request(min(last, max_tokens))}
            first = last + 1

    def programs(self) -> list[Program]:
        n = self.layer.down.shape[1]
        out = torch.float32 if isinstance(self.layer, MoEShard) else self.dtype
        combiners = [combine_program(w, out, n, self.top_k) for w in (self.dtype, torch.float32)]
        return [*_quantizer(self), sort_program(), spread_program(), *combiners]

    def identity(self) -> tuple[object, ...]:
        layer = self.layer
        biases = [bias is not None and bias.dtype for bias in (layer.gate_up_bias, layer.down_bias)]
        weights = layer.gate_up._layout, layer.down._layout, len(layer.down)
        return (
            self.stage,
            *weights,
            has_act_order(layer.gate_up, layer.down),
            *biases,
            layer.epilogue,
            layer.top_k,
        )


Site = MatmulSite | LayerSite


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
    if dtype is not None and dtype not in HALF_DTYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, torch.bfloat16 or None")
    sites: list[Site]
    if isinstance(target, Weight):
        sites = [
            MatmulSite(target, None, dtype or target.dtype, batch_invariant, epilogue, operands)
        ]
    elif isinstance(target, torch.nn.Module):
        if epilogue is not None or operands:
            raise TypeError("epilogue and operands are for a bare weight; target is a module")
        mlps = [m for m in target.modules() if isinstance(m, Gated) and m.uses_epilogue()]
        gated = {module for mlp in mlps for module in mlp.children()}
        sites = [
            site
            for layer in target.modules()
            for site in _of(layer, dtype, batch_invariant, layer in gated)
        ]
        if not sites:
            raise ValueError("target has no quantized layer; see quantize_model")
    else:
        raise TypeError(
            f"target is a {type(target).__name__}; it must be a packmul Weight or a module"
        )

    distinct = {
        (gpu, site.dtype, site.batch_invariant, site.identity()): site
        for site in sites
        if (gpu := runtime.gpu_for(site.weight.device)) is not None
    }
    for site in distinct.values():
        if site.dtype not in HALF_DTYPES:
            raise TypeError(
                f"a weight's dtype is {site.dtype}; pass x's as dtype, float16 or bfloat16"
            )
    return list(distinct.values())


def check_tokens(name: str, m: object) -> None:
    if type(m) is not int or not 1 <= m <= MAX_DIMENSION:
        raise ValueError(f"{name} is {m!r}; it must be a whole number from 1 to {MAX_DIMENSION}")


def _of(layer: Any, dtype: torch.dtype | None, batch_invariant: bool, is_gated: bool) -> list[Site]:
    invariant = batch_invariant or getattr(layer, "batch_invariant", False)
    if isinstance(layer, MoE):
        return [LayerSite(layer, stage, dtype or layer.down.dtype, invariant) for stage in (0, 1)]
    if isinstance(layer, QuantizedRowShard):
        w = layer.weight
        return [MatmulSite(w, layer.bias, dtype or w.dtype, invariant, out_dtype=torch.float32)]
    if isinstance(layer, Part):
        whole, bias = layer.joint.weight, layer.joint.bias
        epilogue = layer.joint.epilogue if is_gated else None
        return [MatmulSite(whole, bias, dtype or whole.dtype, invariant, epilogue)]
    return [
        MatmulSite(weight, getattr(layer, "bias", None), dtype or weight.dtype, invariant)
        for weight in layer.parameters(recurse=False)
        if isinstance(weight, Weight) and not isinstance(layer, Joint)
    ]


def _gpu(site: Site) -> runtime.Gpu:
    gpu = runtime.gpu_for(site.weight.device)
    assert gpu is not None
    return gpu


def _quantizer(site: Site) -> list[Program]:
    layout = site.weight._layout
    assert isinstance(layout, TiledLayout)
    if (activations := layout.scheme.activations) is None:
        return []
    if activations.block:
        return [block_program(_gpu(site).hardware, site.dtype, activations, layout.widens_x)]
    return [quantize_program(site.dtype, activations)]
