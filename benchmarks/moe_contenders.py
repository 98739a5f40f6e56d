"""Ways to compute a layer of experts, each from the same codes, tokens and routing."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import packmul as pm
from benchmarks import humming_peer
from benchmarks.moe_data import Batch, Layer, Model
from benchmarks.moe_glue import Glue, Sorted

HUMMING_SETTINGS = {
    "indexed": ("indexed", False),
    "indexed+pdl": ("indexed", True),
    "grouped": ("grouped_contiguous", False),
    "grouped+pdl": ("grouped_contiguous", True),
}


class Work(NamedTuple):
    timed: Callable[[], Tensor]
    finish: Callable[[Tensor], Tensor] = lambda y: y  # makes the layer's output of its result


Way = Callable[[Batch, int], Work]
"""Prepares a batch for one copy of the weights."""


def packmul(layer: Layer, copies: int) -> dict[str, Way]:
    first = layer.gate_up.pack(), layer.down.pack()
    weights = [[w.clone() for w in first] for _ in range(copies)]
    options = {"gate_up_bias": layer.gate_up_bias, "down_bias": layer.down_bias}
    moe = partial(pm.moe, epilogue=layer.model.epilogue, **options)

    def way(batch: Batch, copy: int) -> Work:
        return Work(partial(moe, batch.x, *weights[copy], batch.ids, batch.weights))

    return {"packmul": way}


def bf16(layer: Layer, copies: int) -> dict[str, Way]:
    """`torch._grouped_mm`, which takes no bias, so the next kernel adds it."""
    model, glue = layer.model, Glue(layer.model.experts, dependent=True)
    first = [
        torch.stack([w.expert(expert).dense().bfloat16() for expert in range(model.experts)])
        for w in (layer.gate_up, layer.down)
    ]
    weights = [[w.clone().mT for w in first] for _ in range(copies)]

    def whole(batch: Batch, gate_up: Tensor, down: Tensor) -> Tensor:
        order = glue.sort(batch.ids)
        ends = order.offsets[1:]
        y = torch._grouped_mm(glue.spread(batch.x, order), gate_up, ends)
        y = glue.gate(y, model.epilogue is pm.clamped_swiglu, layer.gate_up_bias, order)
        y = torch._grouped_mm(y, down, ends)
        return glue.combine(y, batch.ids, batch.weights, order, layer.down_bias)

    return {"bf16": lambda batch, copy: Work(partial(whole, batch, *weights[copy]))}


def humming_configs(model: Model) -> list[Any]:
    options = {"experts": model.experts, "bias": model.biased}
    return [humming_peer.layer_config(model.format, n, k, **options) for n, k in model.shapes]


def humming(layer: Layer, copies: int) -> dict[str, Way]:
    """The whole layer in each setting, and its two matmuls with all else done beforehand."""
    parts = (layer.gate_up, layer.gate_up_bias), (layer.down, layer.down_bias)
    matmuls = [
        humming_peer.Matmul(config, w, bias, copies)
        for config, (w, bias) in zip(humming_configs(layer.model), parts, strict=True)
    ]

    def way(kind: str, dependent: bool, whole: bool, batch: Batch, copy: int) -> Work:
        steps = _HummingSteps(layer.model, matmuls, kind, dependent, batch, copy)
        return Work(steps.whole) if whole else steps.matmuls()

    return {
        f"{name}/{setting}": partial(way, *choices, whole)
        for name, whole in (("humming", True), ("humming-matmuls", False))
        for setting, choices in HUMMING_SETTINGS.items()
    }


class _HummingSteps:
    """Indexed matmuls gather and scatter rows themselves. Grouped ones need them sorted."""

    def __init__(
        self,
        model: Model,
        matmuls: list[humming_peer.Matmul],
        kind: str,
        dependent: bool,
        batch: Batch,
        copy: int,
    ) -> None:
        self._batch, self._indexed = batch, kind == "indexed"
        self._glue = Glue(model.experts, dependent)
        self._gate = partial(self._glue.gate, clamped=model.epilogue is pm.clamped_swiglu)
        self._combine = partial(self._glue.combine, ids=batch.ids, weights=batch.weights)
        plans = [
            humming_peer.schedule(m.config, kind, batch.ids.numel(), dependent) for m in matmuls
        ]
        self._tiles = [plan.tile_rows for plan in plans]
        self._matmuls = [m.bind(plan, copy) for m, plan in zip(matmuls, plans, strict=True)]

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
        if self._indexed:
            gate_up, down = (
                partial(m, sorted_ids=t.pairs, expert_ids=t.experts, num_tokens_padded=t.length)
                for m, t in zip(self._matmuls, self._glue.align(ids, *self._tiles), strict=True)
            )
            return partial(gate_up, x, top_k=ids.shape[1]), down, None
        order = self._glue.sort(ids)
        gate_up, down = (partial(m, expert_layout=order.offsets) for m in self._matmuls)
        return partial(gate_up, self._glue.spread(x, order)), down, order


CONTENDERS = {"packmul": packmul, "humming": humming, "humming-matmuls": humming, "bf16": bf16}
