"""Ways to compute a layer of experts, each from the same codes, tokens and routing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import packmul as pm
from benchmarks.moe_data import BLOCK, Batch, Layer, Model
from benchmarks.moe_glue import Glue, Sorted
from packmul.bench.peers import DENSE, OURS, Humming, Matmul

HUMMING_MATMULS, VLLM, ROUNDED = "Humming's matmuls", "vLLM", f"{OURS}-rounded"
HUMMING_SETTINGS = {  # the kind of matmul, and whether it uses PDL
    "indexed": ("indexed", False),
    "indexed+pdl": ("indexed", True),
    "grouped": ("grouped_contiguous", False),
    "grouped+pdl": ("grouped_contiguous", True),
}


class Work(NamedTuple):
    timed: Callable[[], Tensor]
    finish: Callable[[Tensor], Tensor] = lambda y: y  # makes the layer's output of its result


Way = Callable[[Batch, int], Work]
"""A way prepares a batch for one copy of the weights."""


def packmul(layer: Layer, copies: int, round_products: bool = False) -> dict[str, Way]:
    rounding = {"activations": "fp8", "activation_scale": "group"}
    packing = rounding if layer.model.is_block_fp8 else {}
    first = layer.gate_up.pack(**packing), layer.down.pack(**packing)
    weights = [[w.clone() for w in first] for _ in range(copies)]
    options = {"gate_up_bias": layer.gate_up_bias, "down_bias": layer.down_bias}
    moe = partial(pm.moe, epilogue=layer.model.epilogue, round_products=round_products, **options)

    def way(batch: Batch, copy: int) -> Work:
        return Work(partial(moe, batch.x, *weights[copy], batch.ids, batch.weights))

    return {ROUNDED if round_products else OURS: way}


def bf16(layer: Layer, copies: int) -> dict[str, Way]:
    """`torch._grouped_mm` takes no bias, so the next kernel adds it."""
    model, glue = layer.model, Glue(layer.model.experts, pdl=True)
    first = [
        torch.stack([w.expert(expert).dense().bfloat16() for expert in range(model.experts)])
        for w in (layer.gate_up, layer.down)
    ]
    weights = [[w.clone().mT for w in first] for _ in range(copies)]

    def whole(batch: Batch, gate_up: Tensor, down: Tensor) -> Tensor:
        order = glue.sort(batch.ids)
        ends = order.offsets[1:]
        y = torch._grouped_mm(glue.permute(batch.x, order), gate_up, ends)
        y = glue.gate(y, model.epilogue is pm.clamped_swiglu, layer.gate_up_bias, order)
        y = torch._grouped_mm(y, down, ends)
        return glue.combine(y, batch.ids, batch.weights, order, layer.down_bias)

    return {DENSE: lambda batch, copy: Work(partial(whole, batch, *weights[copy]))}


def vllm(layer: Layer, copies: int) -> dict[str, Way]:
    """Runs block FP8 in the Triton kernels that vLLM chooses for it on one Hopper card."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def gate_then_up(rows: Tensor) -> Tensor:
        return torch.cat([rows[:, 0::2], rows[:, 1::2]], 1)

    codes = gate_then_up(layer.gate_up.codes), layer.down.codes
    scales = gate_then_up(layer.gate_up.scales)[:, ::BLOCK].contiguous(), layer.down.scales
    weights = [[w.clone().view(torch.float8_e4m3fn) for w in codes] for _ in range(copies)]
    config = fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK])

    def way(batch: Batch, copy: int) -> Work:
        routing = batch.weights, batch.ids.int()  # as its router gives them
        return Work(partial(fused_experts, batch.x, *weights[copy], *routing, quant_config=config))

    return {VLLM: way}


def humming(whole: bool, layer: Layer, copies: int) -> dict[str, Way]:
    """Gives the whole layer in each setting, or its two matmuls with all else done beforehand."""
    parts = (layer.gate_up, layer.gate_up_bias), (layer.down, layer.down_bias)
    stacks = [Humming(w.pack(), bias) for w, bias in parts]
    weights = [[[t.clone() for t in s.matmul().tensors] for s in stacks] for _ in range(copies)]

    def way(kind: str, pdl: bool, matmuls: list[Matmul], batch: Batch, copy: int) -> Work:
        bound = [partial(_multiply, *pair) for pair in zip(matmuls, weights[copy], strict=True)]
        tiles = [stack.schedule(batch.ids.numel(), kind)["block_shape"][0] for stack in stacks]
        steps = _HummingSteps(layer.model, bound, tiles if kind == "indexed" else None, pdl, batch)
        return Work(steps.whole) if whole else steps.matmuls()

    name = "Humming" if whole else HUMMING_MATMULS
    return {
        f"{name}/{setting}": partial(way, *choice, [stack.matmul(*choice) for stack in stacks])
        for setting, choice in HUMMING_SETTINGS.items()
    }


def _multiply(matmul: Matmul, tensors: list[Tensor], x: Tensor, **routing: object) -> Tensor:
    return matmul.multiply(x, *tensors, **routing)


class _HummingSteps:
    """Indexed matmuls gather and scatter rows themselves, in M-tiles of `tiles` rows.

    Grouped ones, which have no `tiles`, need the rows sorted.
    """

    def __init__(
        self,
        model: Model,
        matmuls: list[Callable[..., Tensor]],
        tiles: list[int] | None,
        pdl: bool,
        batch: Batch,
    ) -> None:
        self._matmuls, self._tiles, self._batch = matmuls, tiles, batch
        self._glue = Glue(model.experts, pdl)
        self._gate = partial(self._glue.gate, clamped=model.epilogue is pm.clamped_swiglu)
        self._combine = partial(self._glue.combine, ids=batch.ids, weights=batch.weights)

    def whole(self) -> Tensor:
        gate_up, down, order = self._route()
        return self._combine(down(self._gate(gate_up())), order=order)

    def matmuls(self) -> Work:
        gate_up, down, order = self._route()
        gated = self._gate(gate_up())

        def both() -> Tensor:
            gate_up()
            return down(gated)

        return Work(both, partial(self._combine, order=order))

    def _route(self) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor], Sorted | None]:
        x, ids, _ = self._batch
        if self._tiles:
            gate_up, down = (
                partial(m, sorted_ids=t.pairs, expert_ids=t.experts, num_tokens_padded=t.length)
                for m, t in zip(self._matmuls, self._glue.align(ids, *self._tiles), strict=True)
            )
            return partial(gate_up, x, top_k=ids.shape[1]), down, None
        order = self._glue.sort(ids)
        gate_up, down = (partial(m, expert_layout=order.offsets) for m in self._matmuls)
        return partial(gate_up, self._glue.permute(x, order)), down, order


CONTENDERS: dict[str, Callable[[Layer, int], dict[str, Way]]] = {
    OURS: packmul,
    ROUNDED: partial(packmul, round_products=True),
    "Humming": partial(humming, True),
    HUMMING_MATMULS: partial(humming, False),
    VLLM: vllm,
    DENSE: bf16,
}


def contenders_for(model: Model) -> tuple[str, ...]:
    peers = (VLLM,) if model.is_block_fp8 else ("Humming", HUMMING_MATMULS)
    return OURS, ROUNDED, *peers, DENSE
