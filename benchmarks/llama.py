"""The same random Llama-3-8B, with dense layers, packmul's or Humming's."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, ParameterList
from transformers import LlamaConfig, LlamaForCausalLM

import packmul as pm
from packmul.bench.peers import Humming

SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}


def build(variant: str, layers: int, device: torch.device) -> Any:
    """Builds a layer at a time, so that all variants fit one card."""
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, num_hidden_layers=layers)
    with torch.device("meta"):
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    base = model.model
    base.rotary_emb = type(base.rotary_emb)(config).to(device)
    for part in (base.embed_tokens, base.norm, model.lm_head, *base.layers):
        for values in part.to_empty(device=device).parameters():
            values.normal_(std=config.initializer_range) if values.dim() > 1 else values.fill_(1)
        if part in base.layers:
            VARIANTS[variant](part)
    return model.eval()


class _Slice(Module):
    """A peer's layers are merged as packmul's are, and as vLLM merges them.

    The first slice computes the merged product, and the last one drops it.
    """

    def __init__(self, merged: Module, product: list[Tensor], start: int, stop: int) -> None:
        super().__init__()
        self.merged, self.product, self.start, self.stop = merged, product, start, stop

    def forward(self, x: Tensor) -> Tensor:
        if self.start == 0:
            self.product.append(self.merged(x))
        is_last = self.stop == self.product[-1].shape[-1]
        return (self.product.pop() if is_last else self.product[-1])[..., self.start : self.stop]


def _convert(layer: Any, make: Callable[[Tensor], Module]) -> None:
    for block, names, last in (
        (layer.self_attn, ("q_proj", "k_proj", "v_proj"), "o_proj"),
        (layer.mlp, ("gate_proj", "up_proj"), "down_proj"),
    ):
        weights, product = [getattr(block, name).weight for name in names], []
        merged, bounds = make(torch.cat(weights)), accumulate(map(len, weights), initial=0)
        for name, span in zip(names, pairwise(bounds), strict=True):
            setattr(block, name, _Slice(merged, product, *span))
        setattr(block, last, make(getattr(block, last).weight))


def _dense(weight: Tensor) -> Module:
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = Parameter(weight, requires_grad=False)
    return layer


class _Humming(Module):
    """Gives Humming the codes and scales that packmul's layers have."""

    def __init__(self, dense: Tensor, fp8: bool) -> None:
        super().__init__()
        self.n, self.fp8 = len(dense), fp8
        matmul = Humming(pm.quantize(dense, "int4"), fp8=fp8).matmul()
        self.tensors = ParameterList(Parameter(tensor, False) for tensor in matmul.tensors)
        _humming_calls.setdefault((*dense.shape, fp8), matmul.multiply)

    def forward(self, x: Tensor) -> Tensor:
        return _humming(x, list(self.tensors), self.n, self.fp8)


_humming_calls: dict[tuple[int, int, bool], Callable[..., Tensor]] = {}  # by N, K and fp8


@torch.library.custom_op("benchmarks::humming", mutates_args=())
def _humming(x: Tensor, tensors: list[Tensor], n: int, fp8: bool) -> Tensor:
    multiply = _humming_calls[n, x.shape[-1], fp8]
    return multiply(x.flatten(0, -2), *tensors).unflatten(0, x.shape[:-1])


@_humming.register_fake
def _(x: Tensor, tensors: list[Tensor], n: int, fp8: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


VARIANTS: dict[str, Callable[[Any], object]] = {
    "bf16": lambda layer: None,
    "bf16-merged": lambda layer: _convert(layer, _dense),
    "int4": lambda layer: pm.quantize_model(layer, "int4"),
    "int4-fp8": lambda layer: pm.quantize_model(layer, "int4", activations="fp8"),
    "humming": lambda layer: _convert(layer, lambda w: _Humming(w, fp8=False)),
    "humming-fp8": lambda layer: _convert(layer, lambda w: _Humming(w, fp8=True)),
}
