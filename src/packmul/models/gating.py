"""Finds the epilogue that computes what a transformers module does between its two projections.

Each family writes its gate as code of its own. So the candidates are compared with that code on
numbers of every size, and a gate that matches none is not converted.
"""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from packmul.epilogues import clamped_swiglu, geglu, swiglu
from packmul.epilogues.gates import fixed
from packmul.epilogues.matching import Function


def find_epilogue(experts: Any) -> Function | None:
    """Finds the gate of `experts`, as a function of rows in which gate and up alternate."""
    # From 2^-6 to 2^20, which is far above any limit that a gate clamps at.
    sizes = torch.logspace(-6, 20, 53, base=2, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="xy")
    acc = torch.stack([gate, up], -1).flatten(1)
    try:
        with torch.no_grad():
            if not experts.has_gate:
                expected = experts.act_fn(acc.clone())
            else:
                own = torch.cat([gate, up], -1) if experts.is_concatenated else acc.clone()
                expected = experts._apply_gate(own)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # it depends on more than values
        return None
    for candidate in _gates(experts) if experts.has_gate else (relu, squared_relu, silu, gelu):
        found = candidate(acc)
        # The two forms of GELU differ by 5e-4, and the ways of writing one form by 1e-6.
        noise = 1e-5 * (found.abs() + (up.abs() if experts.has_gate else 1))
        if found.shape == expected.shape and ((found - expected).abs() <= noise).all():
            return candidate
    return None


def find_gate(function: Any) -> Function | None:
    """Finds the epilogue for `function(gate) * up`."""
    if any(True for _ in function.parameters()):
        return None

    def apply(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        gated: Tensor = function.forward(gate) * up
        return gated

    return find_epilogue(SimpleNamespace(has_gate=True, is_concatenated=True, _apply_gate=apply))


def _gates(experts: Any) -> Iterator[Function]:
    yield from (swiglu, geglu, clamped_swiglu, tanh_geglu, reglu)
    if (limit := _number(experts, "limit", "swiglu_limit")) is not None:
        yield partial(limited_swiglu, limit=limit)
        if (alpha := _number(experts, "alpha", "swiglu_alpha")) is not None:
            yield partial(shifted_swiglu, limit=limit, alpha=alpha)
    function = getattr(experts, "act_fn", None)
    caps = [_number(getattr(function, f"{of}_softcap", None), "softcap") for of in ("gate", "up")]
    if caps[0] and caps[1]:
        yield partial(capped_swiglu, gate_cap=caps[0], up_cap=caps[1])


def _number(owner: object, *names: str) -> float | None:
    values = (getattr(owner, name, None) for name in names)
    return next((float(value) for value in values if isinstance(value, int | float)), None)


# Pickles of models name the functions below, so they cannot be moved or renamed.


@fixed
def tanh_geglu(acc: Tensor) -> Tensor:
    return gelu(acc[..., 0::2], approximate="tanh") * acc[..., 1::2]


@fixed
def reglu(acc: Tensor) -> Tensor:
    return relu(acc[..., 0::2]) * acc[..., 1::2]


def limited_swiglu(acc: Tensor, limit: float) -> Tensor:
    return silu(acc[..., 0::2].clamp(max=limit)) * acc[..., 1::2].clamp(-limit, limit)


def shifted_swiglu(acc: Tensor, limit: float, alpha: float) -> Tensor:
    """Computes `clamped_swiglu` with other constants."""
    gate, up = acc[..., 0::2].clamp(max=limit), acc[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(gate * alpha) * (up + 1)


def capped_swiglu(acc: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    """Soft caps bound both linear factors, but not what the sigmoid takes."""
    gate, up = acc[..., 0::2], acc[..., 1::2]
    capped_gate, capped_up = (gate / gate_cap).tanh() * gate_cap, (up / up_cap).tanh() * up_cap
    return capped_gate * torch.sigmoid(gate) * capped_up


@fixed
def squared_relu(acc: Tensor) -> Tensor:
    return relu(acc).square()
