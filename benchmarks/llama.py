"""Random models shaped like Llama-3-8B and Qwen3-30B-A3B, with dense layers, ours or Humming's."""

import copy
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, ParameterList
from transformers import AutoConfig, AutoModelForCausalLM

import packmul as pm
from packmul.bench.peers import Humming

SIZES = {
    "llama": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
    },
    "qwen3_moe": {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}


def build(variant: str, layers: int | None, device: torch.device) -> Any:
    kind, convert = VARIANTS[variant]

    def prepare(model: Any) -> None:
        # With small embeddings, a random model gives all tokens much the same state and experts.
        model.model.embed_tokens.weight.normal_(std=10)
        convert(model)

    return build_with(kind, prepare, layers, device)


def build_with(
    kind: str, convert: Callable[[Any], object], layers: int | None, device: torch.device
) -> Any:
    """Converts one layer and copies it, which is quick, and lets all variants fit one card."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES[kind] | {"num_hidden_layers": 1}, eos_token_id=None)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    convert(model)
    config, stack = model.config, model.model.layers
    config.num_hidden_layers = layers or SIZES[kind]["num_hidden_layers"]
    for index in range(1, config.num_hidden_layers):
        stack.append(copy.deepcopy(stack[0], {id(config): config}))
        stack[index].self_attn.layer_idx = index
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


def _convert(model: Any, make: Callable[[Tensor], Module]) -> None:
    (layer,) = model.model.layers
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


VARIANTS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "bf16": ("llama", lambda model: _convert(model, _dense)),
    "int4": ("llama", lambda model: pm.quantize_model(model, "int4")),
    "int4-head": ("llama", lambda model: pm.quantize_model(model, "int4", head="int8")),
    "int4-fp8": ("llama", lambda model: pm.quantize_model(model, "int4", activations="fp8")),
    "humming": ("llama", lambda model: _convert(model, lambda w: _Humming(w, fp8=False))),
    "qwen3-int4": ("qwen3_moe", lambda model: pm.quantize_model(model, "int4")),
}
