"""The distinct matmuls of a weight or a model: what there is to compile or to tune."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul import planner, runtime
from packmul.epilogues.matching import Function, Operand, Reading
from packmul.epilogues.views import Unfusable, resolve
from packmul.kernels.launch import Compilable, Launch
from packmul.models.fusion import Gated
from packmul.nn import MoE
from packmul.nn.joint import Joint, Part
from packmul.nn.parallel import MoEShard, QuantizedRowShard
from packmul.ops.epilogue import check_epilogue, check_invariance, trace
from packmul.ops.matmul import LinearCall
from packmul.ops.mlp import MlpCall
from packmul.ops.moe import MoECall, gate_graph, has_act_order
from packmul.ops.prepared import Call, Input, describe, record
from packmul.weight import Weight
from packmul.weight.checks import HALF_DTYPES, MAX_DIMENSION, check_flag

Recording = tuple[Call, tuple[Input, ...], int]
"""A call, its inputs, and which of its matmuls is the site's."""


class Needs(NamedTuple):
    """What a site would ask the planner, and the kernels of its call if the favourites win."""

    request: planner.Request
    kernels: list[Compilable]
    requests: list[planner.Request]  # of every matmul in the call


class MatmulSite(NamedTuple):
    """A call of `linear` or `grouped_linear`, apart from its tokens."""

    weight: Weight
    bias: Tensor | None
    dtype: torch.dtype
    batch_invariant: bool
    epilogue: Function | None = None
    operands: Sequence[Operand] = ()
    out_dtype: torch.dtype | None = None
    down: Weight | None = None  # with it the call is of `mlp`, and the site its first matmul
    down_bias: Tensor | None = None

    def operands_for(self, m: int, device: torch.device | str) -> Sequence[Operand]:
        if self.epilogue is None:
            return ()
        return resized_operands(self.weight, self.epilogue, self.operands, m, device)

    def call(self, m: int) -> Recording:
        w, graph, operands = self.weight, None, self.operands_for(m, "meta")
        if self.epilogue is not None:
            outline, _, operands = trace(self.epilogue, w.shape[-2], (m,), operands)
            check_invariance(outline, self.batch_invariant)
            graph = outline.text
        x, out_dtype = _like(self.dtype, m, w._layout.k), self.out_dtype or self.dtype
        if graph is not None and (down := self.down) is not None:
            call = MlpCall((w._cell.text, down._cell.text), graph, self.dtype, self.batch_invariant)
            second = down._packed, self.down_bias, down._x_scale
            return call, describe((x, w._packed, self.bias, w._x_scale, *second)), 0
        offsets = _like(torch.int64, len(w)) if w.dim() == 3 else None
        inputs = describe((x, w._packed, self.bias, w._x_scale, offsets, *operands))
        return LinearCall(w._cell.text, graph, out_dtype, self.batch_invariant, None), inputs, 0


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

    def call(self, m: int) -> Recording:
        (layer, stage, dtype, invariant), top_k = self, self.top_k
        gate_up, down = layer.gate_up, layer.down
        if has_act_order(gate_up, down):
            first = MatmulSite(gate_up, layer.gate_up_bias, dtype, invariant, layer.epilogue)
            second = MatmulSite(down, layer.down_bias, dtype, invariant, out_dtype=torch.float32)
            return (second if stage else first).call(m * top_k)
        # Routers give weights in x's dtype or in float32. Each of the two sites covers one.
        weights = _like(torch.float32 if stage else dtype, m, top_k)
        inputs = (
            _like(dtype, m, gate_up.shape[-1]),
            *(gate_up._packed, layer.gate_up_bias, gate_up._x_scale),
            *(down._packed, layer.down_bias, down._x_scale),
            *(_like(torch.int64, m, top_k), weights),
        )
        layouts = gate_up._cell.text, down._cell.text
        graph = gate_graph(layer.epilogue, (), gate_up, down, dtype)
        out_dtype = torch.float32 if isinstance(layer, MoEShard) else dtype
        call = MoECall(layouts, (None, None), graph, out_dtype, invariant, layer.round_products)
        return call, describe(inputs), stage


Site = MatmulSite | LayerSite


def needs(site: Site, m: int) -> Needs:
    """Records the site's call as `prepared.find` does, but compiles nothing."""
    gpu, (call, inputs, index), requests = runtime.gpu_for(site.weight.device), site.call(m), []
    assert gpu is not None

    def choose(request: planner.Request, config: str | None) -> planner.Candidate:
        requests.append(request.bucketed())
        return planner.favourite(request)

    steps = record(call, gpu.hardware, choose, inputs).steps
    kernels = [step.kernel for step in steps if isinstance(step, Launch)]
    return Needs(requests[index], kernels, requests)


def all_needs(site: Site, max_tokens: int) -> Iterator[Needs]:
    """Takes both ends of each bucket of token counts, as their kernels may differ.

    Rows may be routed in another way. And for one token, an operand by token is a scalar.
    """
    first, top_k = 1, site.top_k if isinstance(site, LayerSite) else 1
    while first <= max_tokens:
        yield (found := needs(site, first))
        yield needs(site, last := min(found.request.m // top_k, max_tokens))
        first = last + 1


def find_sites(
    target: Weight | torch.nn.Module,
    dtype: torch.dtype | None,
    epilogue: Function | None,
    operands: Sequence[Operand],
    batch_invariant: bool,
) -> list[Site]:
    """Returns those on a GPU. A module's layers bring their own bias and batch invariance."""
    check_flag("batch_invariant", batch_invariant)
    check_epilogue(epilogue, operands, device=None)
    if dtype is not None and dtype not in HALF_DTYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, torch.bfloat16 or None")
    sites: list[Site]
    if isinstance(target, Weight):
        sites = [
            MatmulSite(target, None, dtype or target.dtype, batch_invariant, epilogue, operands)
        ]
    elif isinstance(target, torch.nn.Module):
        if epilogue is not None:
            raise TypeError("epilogue and operands are for a bare weight; target is a module")
        sites = _of_layers(target, dtype, batch_invariant)
        if not sites:
            raise ValueError("target has no quantized layer; see quantize_model")
    else:
        raise TypeError(
            f"target is a {type(target).__name__}; it must be a packmul Weight or a module"
        )

    return _distinct(sites)


def module_sites(module: torch.nn.Module, dtype: torch.dtype) -> list[Site]:
    """Returns those of its sites on a GPU whose kernels can be known, which may be none."""
    sites = _of_layers(module, dtype, False)
    return _distinct([x for x in sites if isinstance(x, MatmulSite) or x.layer.top_k is not None])


def _of_layers(
    target: torch.nn.Module, dtype: torch.dtype | None, batch_invariant: bool
) -> list[Site]:
    mlps = [m for m in target.modules() if isinstance(m, Gated) and m.uses_epilogue()]
    owners = {module: mlp for mlp in mlps for module in mlp.children()}
    return [
        site
        for layer in target.modules()
        for site in _of(layer, dtype, batch_invariant, owners.get(layer))
    ]


def _distinct(sites: list[Site]) -> list[Site]:
    distinct = {}
    for site in sites:
        if runtime.gpu_for(site.weight.device) is None:
            continue
        if site.dtype not in HALF_DTYPES:
            raise TypeError(
                f"a weight's dtype is {site.dtype}; pass x's as dtype, float16 or bfloat16"
            )
        distinct[site.weight.device, site.call(1)] = site
    return list(distinct.values())


def check_tokens(name: str, m: object) -> None:
    if type(m) is not int or not 1 <= m <= MAX_DIMENSION:
        raise ValueError(f"{name} is {m!r}; it must be a whole number from 1 to {MAX_DIMENSION}")


def _of(layer: Any, dtype: torch.dtype | None, batch_invariant: bool, mlp: Any) -> list[Site]:
    """`mlp` is the `Gated` that the layer belongs to, if that uses its epilogue."""
    invariant = batch_invariant or getattr(layer, "batch_invariant", False)
    if isinstance(layer, MoE):
        return [LayerSite(layer, stage, dtype or layer.down.dtype, invariant) for stage in (0, 1)]
    if isinstance(layer, QuantizedRowShard):
        w = layer.weight
        return [MatmulSite(w, layer.bias, dtype or w.dtype, invariant, out_dtype=torch.float32)]
    if isinstance(layer, Part):
        whole, bias = layer.joint.weight, layer.joint.bias
        site = MatmulSite(
            whole, bias, dtype or whole.dtype, invariant, mlp and layer.joint.epilogue
        )
        if mlp and mlp.is_one_call():
            site = site._replace(down=mlp.down_proj.weight, down_bias=mlp.down_proj.bias)
        return [site]
    return [
        MatmulSite(weight, getattr(layer, "bias", None), dtype or weight.dtype, invariant)
        for weight in layer.parameters(recurse=False)
        if isinstance(weight, Weight) and not isinstance(layer, Joint | torch.nn.Embedding)
    ]


def resized_operands(
    w: Weight, epilogue: Function, operands: Sequence[Operand], m: int, device: torch.device | str
) -> tuple[Operand, ...]:
    """Returns operands like these, which suit some token count or other, for an `[m, K]` x."""
    shapes = [tuple(each.shape) for each in operands if isinstance(each, Tensor)]
    leads = [shape[:-1] for shape in shapes if len(shape) > 2]
    leads += [(size,) for shape in shapes for size in shape]
    failures = []
    for lead in dict.fromkeys([*leads, (m,)]):
        try:
            _, readings, folded = trace(epilogue, w.shape[-2], lead, operands)
        except (ValueError, Unfusable) as failure:
            failures.append(failure)
        else:
            return tuple(_resized(*pair, m, device) for pair in zip(folded, readings, strict=True))
    raise failures[0]


def _resized(operand: Operand, reading: Reading, m: int, device: torch.device | str) -> Operand:
    if not reading.stop or not isinstance(operand, Tensor):
        return operand
    shape = list(operand.shape)
    shape[reading.start] = resolve(reading.size, m)
    resized = torch.empty_permuted(shape, operand.dim_order(), dtype=operand.dtype, device=device)
    return resized.copy_(operand.detach().narrow(reading.start, 0, 1))


def _like(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
