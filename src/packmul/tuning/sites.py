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
from packmul.ops import prepared
from packmul.ops.epilogue import check_epilogue, check_invariance, trace
from packmul.ops.matmul import LinearCall
from packmul.ops.moe import MoECall, gate_graph, has_act_order
from packmul.planner.request import EXACT_ROWS, row_bucket
from packmul.weight import Weight
from packmul.weight.checks import HALF_DTYPES, MAX_DIMENSION, check_flag


class Needs(NamedTuple):
    """What a call would ask the planner, and what it would launch with the planner's favourites."""

    requests: list[planner.Request]
    kernels: list[Compilable]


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

    def needs(self, m: int) -> Needs:
        w, graph, operands = self.weight, None, self.operands_for(m)
        if self.epilogue is not None:
            outline, _, operands = trace(self.epilogue, w.shape[-2], (m,), operands)
            check_invariance(outline, self.batch_invariant)
            graph = outline.text
        out_dtype = self.out_dtype or self.dtype
        call = LinearCall(w._cell.text, graph, out_dtype, self.batch_invariant, None)
        offsets = _like(torch.int64, len(w)) if w.dim() == 3 else None
        x = _like(self.dtype, m, w._layout.k)
        return _needs(call, x, w._packed, self.bias, w._x_scale, offsets, *operands)

    def request(self, m: int) -> planner.Request:
        return self.needs(m).requests[0]

    def requests(self, max_tokens: int) -> Iterator[planner.Request]:
        # For one token, an operand with a value for each is a scalar, and needs its own kernel.
        yield self.request(1)
        several, m = self.request(2) if max_tokens > 1 else None, 1
        while several is not None and m < max_tokens:
            request = several._replace(m=m + 1).bucketed()
            m = request.m
            yield request

    def kernels(self, max_tokens: int) -> list[Compilable]:
        return [kernel for m in {1, min(2, max_tokens)} for kernel in self.needs(m).kernels]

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

    def needs(self, m: int, weights_dtype: torch.dtype) -> Needs:
        layer, dtype, top_k, invariant = self.layer, self.dtype, self.top_k, self.batch_invariant
        gate_up, down = layer.gate_up, layer.down
        if has_act_order(gate_up, down):
            first = MatmulSite(gate_up, layer.gate_up_bias, dtype, invariant, layer.epilogue)
            second = MatmulSite(down, layer.down_bias, dtype, invariant, out_dtype=torch.float32)
            one, other = first.needs(m * top_k), second.needs(m * top_k)
            return Needs(one.requests + other.requests, one.kernels + other.kernels)
        graph = gate_graph(layer.epilogue, (), gate_up, down, dtype)
        out_dtype = torch.float32 if isinstance(layer, MoEShard) else dtype
        return _needs(
            MoECall(
                (gate_up._cell.text, down._cell.text), (None, None), graph, out_dtype, invariant
            ),
            _like(dtype, m, gate_up.shape[-1]),
            *(gate_up._packed, layer.gate_up_bias, gate_up._x_scale),
            *(down._packed, layer.down_bias, down._x_scale),
            *(_like(torch.int64, m, top_k), _like(weights_dtype, m, top_k)),
        )

    def request(self, m: int) -> planner.Request:
        return self.needs(m, self.dtype).requests[self.stage]

    def requests(self, max_tokens: int) -> Iterator[planner.Request]:
        # How the rows are routed may change within a bucket, so both of its ends count.
        first = 1
        while first <= max_tokens:
            rows = first * self.top_k
            last = first if rows <= EXACT_ROWS else row_bucket(rows) // self.top_k
            yield from {self.request(first), self.request(min(last, max_tokens))}
            first = last + 1

    def kernels(self, max_tokens: int) -> list[Compilable]:
        """Few tokens and many take different kernels, as do a router's two usual dtypes."""
        calls = [
            self.needs(m, kind) for m in (1, max_tokens) for kind in (self.dtype, torch.float32)
        ]
        return [kernel for call in calls for kernel in call.kernels]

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
    """Returns those on a GPU. A module's layers bring their own bias and batch invariance."""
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


def resized_operands(
    w: Weight, epilogue: Function | None, operands: Sequence[Operand], m: int
) -> tuple[Operand, ...]:
    """Returns operands like these, which suit some token count or other, for an `[m, K]` x."""
    function = check_epilogue(epilogue, operands, device=None)
    shapes = [tuple(each.shape) for each in operands if isinstance(each, Tensor)]
    leads = [shape[:-1] for shape in shapes if len(shape) > 2]
    leads += [(size,) for shape in shapes for size in shape]
    failures = []
    for lead in dict.fromkeys([*leads, (m,)]):
        try:
            _, readings, folded = trace(function, w.shape[-2], lead, operands)
        except (ValueError, Unfusable) as failure:
            failures.append(failure)
        else:
            return tuple(_resized(*pair, m) for pair in zip(folded, readings, strict=True))
    raise failures[0]


def _resized(operand: Operand, reading: Reading, m: int) -> Operand:
    if not reading.stop or not isinstance(operand, Tensor):
        return operand
    shape = list(operand.shape)
    shape[reading.start] = resolve(reading.size, m)
    order = operand.dim_order()
    resized = torch.empty_permuted(shape, order, dtype=operand.dtype, device=operand.device)
    return resized.copy_(operand.detach().narrow(reading.start, 0, 1))


def _like(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _needs(call: prepared.Call, *inputs: Any) -> Needs:
    """Records the call as `prepare` does, but compiles nothing."""
    gpu, requests = runtime.gpu_for(inputs[1].device), []
    assert gpu is not None

    def choose(request: planner.Request, config: str | None) -> planner.Candidate:
        requests.append(request.bucketed())
        return planner.favourite(request)

    steps = prepared.record(call, gpu.hardware, choose, prepared.describe(inputs)).steps
    return Needs(requests, [step.kernel for step in steps if isinstance(step, Launch)])
