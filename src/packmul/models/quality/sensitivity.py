"""Estimates how much of a model's KL divergence from its dense original each weight causes.

To second order, changing the weights by D costs `E[(G . D)^2] / 2`, where G is the gradient of the
log-likelihood of tokens drawn from the dense model's own predictions. So one backward pass measures
every weight at once. The rounding errors of different rows are independent, so each row's product
is squared by itself, which keeps the mean and removes most of the noise.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.models.conversion.experts import DOWN, Arrangement
from packmul.models.conversion.layers import is_conv1d
from packmul.nn import MoE
from packmul.weight import Weight

BATCH_TOKENS = 512  # whose activations the backward pass holds
_NORM_TOLERANCE = 0.02  # a few roundings to bfloat16


def weight_costs(model: Module, dense: Any, batches: Iterable[Tensor]) -> dict[str, float]:
    """Returns nats a token for each quantized weight of `model`, by its name in `dense`."""
    check_comparable(model, dense)
    generator, tokens = torch.Generator(dense.device).manual_seed(0), 0
    names = (name for name, _ in dense.named_parameters(remove_duplicate=False))
    sums = {name: 0.0 for name in names if isinstance(counterpart(model, name), Weight)}

    def add(name: str, original: Tensor) -> None:
        """Frees each gradient as soon as it is made."""
        gradient, original.grad = cast(Tensor, original.grad), None
        values = _dequantized(model, dense, name).to(original.device)
        products = values.sub_(original.detach()).mul_(gradient)
        sums[name] += products.sum(_input_axis(dense, name)).square().sum().item()

    with _differentiating(dense, sums) as originals:
        for name, original in originals.items():
            original.register_post_accumulate_grad_hook(partial(add, name))
        for ids in batches:
            logits = dense(ids.to(dense.device), use_cache=False).logits.flatten(0, 1).float()
            drawn = logits.detach().softmax(1).multinomial(1, generator=generator)[:, 0]
            torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
            tokens += len(drawn)
    if not all(map(math.isfinite, sums.values())):
        raise ValueError(f"the dense model's gradients hold NaN or Inf in {dense.dtype}")
    return {name: total / (2 * tokens) for name, total in sums.items()}


def counterpart(model: Module, name: str) -> Tensor:
    """Returns what stands in a quantized model for the dense model's parameter of that name."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, MoE):
        own = ("down" if own.startswith(DOWN) else "gate_up") + "_bias" * own.endswith("_bias")
    return cast(Tensor, getattr(module, own))


def check_comparable(model: Module, dense: Module) -> None:
    """Raises unless the model's weights are the dense ones, each rounded by itself."""
    problem, quantized = "layers can only be compared with the dense ones that they came from", 0
    for name, original in dense.named_parameters(remove_duplicate=False):
        if isinstance(original, Weight):
            raise ValueError(f"{problem}, but the reference is quantized")
        try:
            found = counterpart(model, name)
        except AttributeError:
            raise ValueError(f"{problem}, but the model has no {name}") from None
        if found is None or found.numel() != original.numel():
            raise ValueError(f"{problem}, but {name} has another shape")
        quantized += isinstance(found, Weight)
        if original.dim() == 1:
            difference = found.detach().to(original).sub(original.detach()).float().norm()
            if difference > _NORM_TOLERANCE * original.detach().float().norm():
                raise ValueError(
                    f"{problem}, but {name} differs, as it does after AWQ, SmoothQuant, rotations "
                    "or fine-tuning"
                )
    if not quantized:
        raise ValueError("the model has no quantized layers to compare")


def _dequantized(model: Module, dense: Module, name: str) -> Tensor:
    """Returns a weight's values, laid out as the dense parameter is."""
    values = cast(Weight, counterpart(model, name)).dequantize(torch.float32)
    path, _, own = name.rpartition(".")
    owner = dense.get_submodule(path)
    if arrangement := Arrangement.of(owner):
        return arrangement.restore(own, values)
    return values.T if is_conv1d(owner) else values


def _input_axis(dense: Module, name: str) -> int:
    owner = dense.get_submodule(name.rpartition(".")[0])
    arrangement = Arrangement.of(owner)
    return -2 if is_conv1d(owner) or (arrangement and arrangement.is_transposed) else -1


@contextmanager
def _differentiating(dense: Module, names: Iterable[str]) -> Iterator[dict[str, Parameter]]:
    """Lets only these parameters get gradients for a while, and a tied one for each of its uses."""
    chosen, wanted = {}, set(names)
    with ExitStack() as stack, torch.enable_grad():
        for path, module in dense.named_modules():
            for own, held in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
                name = f"{path}.{own}".lstrip(".")
                stack.callback(module.register_parameter, own, held)
                module.register_parameter(own, alias := Parameter(held.detach(), name in wanted))
                if name in wanted:
                    chosen[name] = alias
        yield chosen
