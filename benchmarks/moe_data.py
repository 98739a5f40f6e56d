"""Random layers of experts in the shapes of real models, routings for them, and their results."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import packmul as pm
from benchmarks.weights import Coded, random_coded
from packmul.formats import FORMATS

ZIPF_EXPONENTS = {"uniform": 0.0, "skewed": 1.0}
BLOCK = 128  # the rows and the columns that share a scale in block FP8


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: str
    epilogue: Callable[[Tensor], Tensor] = pm.swiglu
    biased: bool = False

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """These are N and K of gate_up, and of down."""
        return (2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)

    @property
    def expert_size(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def expert_bytes(self) -> int:
        return self.expert_size * FORMATS[self.format].bits // 8

    @property
    def is_block_fp8(self) -> bool:
        """Its weights have a scale for each block, and it rounds their inputs to FP8."""
        return self.format == "fp8"


MODELS = {
    "qwen3": Model(128, 8, 2048, 768, "int4"),  # Qwen3-30B-A3B
    "gpt-oss": Model(32, 4, 2880, 2880, "mxfp4", pm.clamped_swiglu, biased=True),  # 20b
    "mixtral": Model(8, 2, 4096, 14336, "int4"),  # 8x7B
    "qwen3-fp8": Model(128, 8, 2048, 768, "fp8"),  # Qwen3-30B-A3B-FP8
}


class Layer(NamedTuple):
    model: Model
    gate_up: Coded  # [E, 2I, H], with gate and up in alternate rows
    down: Coded  # [E, H, I]
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor  # int64 [tokens, top_k]
    weights: Tensor  # float32, likewise


def random_layer(model: Model, device: torch.device) -> Layer:
    generator = torch.Generator(device).manual_seed(0)
    options = ((BLOCK, BLOCK), torch.float32) if model.is_block_fp8 else ()
    weights = [
        random_coded(model.format, (model.experts, *shape), generator, *options)
        for shape in model.shapes
    ]
    if model.is_block_fp8:  # gate and up have blocks of their own, whose rows then alternate
        scales = weights[0].scales.repeat_interleave(BLOCK, 1)
        weights[0] = weights[0]._replace(
            scales=pm.interleave(*scales.chunk(2, 1)), group_size=BLOCK
        )
    biases = [
        torch.randn(model.experts, n, generator=generator, device=device).div_(4).bfloat16()
        if model.biased
        else None
        for n, _ in model.shapes
    ]
    return Layer(model, *weights, *biases)


def random_batch(model: Model, tokens: int, routing: str, device: torch.device, seed: int) -> Batch:
    """Each token draws `top_k` distinct experts, one after another, by their popularity.

    `"uniform"` makes all equally popular. `"skewed"` shuffles the experts and gives the r-th a
    popularity of 1 / r. The seed decides the shuffle too.
    """
    generator = torch.Generator(device).manual_seed(1 + seed)
    random = {"generator": generator, "device": device}
    popularity = (torch.randperm(model.experts, **random) + 1.0) ** -ZIPF_EXPONENTS[routing]
    # The first arrivals of exponential clocks are a draw without replacement.
    clocks = torch.empty(tokens, model.experts, device=device).exponential_(generator=generator)
    ids = (clocks / popularity).topk(model.top_k, largest=False).indices
    weights = torch.randn(tokens, model.top_k, **random).softmax(-1)
    return Batch(torch.randn(tokens, model.hidden, dtype=torch.bfloat16, **random), ids, weights)


def reference(layer: Layer, batch: Batch) -> Tensor:
    """Computes the layer's output in float32, an expert at a time."""

    def project(x: Tensor, w: Coded, bias: Tensor | None, expert: int) -> Tensor:
        y = x @ w.expert(expert).dense().T
        return y if bias is None else y + bias[expert]

    out = torch.zeros_like(batch.x, dtype=torch.float32)
    for expert in batch.ids.unique().tolist():
        token, choice = (batch.ids == expert).nonzero(as_tuple=True)
        y = project(batch.x[token].float(), layer.gate_up, layer.gate_up_bias, expert)
        y = project(layer.model.epilogue(y), layer.down, layer.down_bias, expert)
        out.index_add_(0, token, y * batch.weights[token, choice, None])
    return out
