"""Random problems for a site: calls to time, and the result that they must give."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.epilogues.matching import promoted_dtype
from packmul.formats import decode
from packmul.models.sites import LayerSite, MatmulSite, Site
from packmul.ops.cpu import expert_rows, rounded
from packmul.ops.epilogue import Result, as_tensor
from packmul.ops.linear import grouped_linear, linear
from packmul.ops.moe import combine_rows, moe, sort_rows
from packmul.planner.workload import SKEW
from packmul.tuning.timer import cold_copies
from packmul.weight import Weight
from packmul.weight.order import gather

_SKEWS = (0.0, SKEW)


class Trial(NamedTuple):
    calls: list[Callable[..., Result]]  # each takes `config`, and finds its weights cold
    expected: Result  # of the first
    outliers: float  # the share of elements that may be far off


def trial(site: Site, m: int) -> Trial:
    generator = torch.Generator(site.weight.device).manual_seed(0)
    if isinstance(site, LayerSite):
        return _layer_trial(site, m, generator)
    return _matmul_trial(site, m, generator)


def _matmul_trial(site: MatmulSite, m: int, generator: torch.Generator) -> Trial:
    w, operands = site.weight, site.operands_for(m, site.weight.device)
    x = torch.randn(m, w.shape[-1], generator=generator, device=w.device, dtype=site.dtype)
    copies = [w, *(w.clone() for _ in range(cold_copies(w.nbytes, w.device) - 1))]
    multiply: Callable[..., Result] = linear
    routings: list[tuple[Tensor, ...]] = [()]
    if w.dim() == 3:
        multiply = grouped_linear
        routings = [(sort_rows(x, ids, len(w))[1],) for ids in _ids(m, 1, len(w), 2, generator)]
    call = functools.partial(
        multiply,
        bias=site.bias,
        epilogue=site.epilogue,
        operands=operands,
        out_dtype=site.out_dtype,
        batch_invariant=site.batch_invariant,
    )
    calls = [functools.partial(call, x, copy, *offsets) for offsets in routings for copy in copies]
    expected = _product(x, w, site.bias, *routings[0])
    if site.epilogue is not None:
        promoted = [as_tensor(each, x).to(promoted_dtype(each)) for each in operands]
        expected = site.epilogue(expected, *promoted)
    # An epilogue may round to 8 bits or step at a threshold, which moves a few elements far.
    return Trial([*calls], expected, 0 if site.epilogue is None else 0.01)


def _layer_trial(site: LayerSite, m: int, generator: torch.Generator) -> Trial:
    layer, device, top_k = site.layer, site.weight.device, site.top_k
    gate_up, down, experts = layer.gate_up, layer.down, len(layer.down)
    x = torch.randn(m, gate_up.shape[-1], generator=generator, device=device, dtype=site.dtype)
    weights = torch.full((m, top_k), 1 / top_k, device=device)
    # Other routings stand in for copies of the weights, which may be large.
    touched_bytes = (gate_up.nbytes + down.nbytes) * min(experts, m * top_k) // experts
    routings = _ids(m, top_k, experts, max(2, cold_copies(touched_bytes, device)), generator)

    def call(ids: Tensor, config: str) -> Tensor:
        return moe(
            *(x, gate_up, down, ids, weights, layer.epilogue),
            gate_up_bias=layer.gate_up_bias,
            down_bias=layer.down_bias,
            round_products=layer.round_products,
            batch_invariant=site.batch_invariant,
            config=(None, config) if site.stage else (config, None),
        )

    rows, offsets, places = sort_rows(x, routings[0], experts)
    hidden = layer.epilogue(_product(rows, gate_up, layer.gate_up_bias, offsets)).to(site.dtype)
    results = _product(hidden, down, layer.down_bias, offsets)
    expected = combine_rows(results[places], routings[0], weights, experts)
    return Trial([functools.partial(call, ids) for ids in routings], expected, 0.01)


def _ids(m: int, top_k: int, experts: int, count: int, generator: torch.Generator) -> list[Tensor]:
    """Returns so many routings, even and skewed in turn."""
    routings = []
    for i in range(count):
        ranks = torch.randperm(experts, generator=generator, device=generator.device) + 1.0
        popularity = (ranks ** -_SKEWS[i % len(_SKEWS)]).expand(m, -1)
        routings.append(popularity.multinomial(top_k, top_k > experts, generator=generator))
    return routings


def _product(x: Tensor, w: Weight, bias: Tensor | None, offsets: Tensor | None = None) -> Tensor:
    """Multiplies in float32, without any of the kernels."""
    scheme, parts = w._layout.scheme, []
    spans = [slice(None)] if offsets is None else expert_rows(offsets, len(x))
    for i, (span, matrix) in enumerate(zip(spans, w._matrices(), strict=True)):
        if not len(rows := x[span]):
            continue
        if matrix.order is not None:
            rows = gather(rows, *matrix.order)
        rows = rounded(rows, w._layout, w._x_scale)
        blocks = (decode(scheme, block, torch.float32) for block in matrix)
        parts.append(torch.cat([rows.float() @ block.T for block in blocks], 1))
        if bias is not None:
            parts[-1] += bias if offsets is None else bias[i]
    return torch.cat(parts)
