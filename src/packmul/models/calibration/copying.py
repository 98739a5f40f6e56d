"""Copies a model for calibration to run, so that the model itself is never changed."""

import copy
from collections.abc import Container
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs multiply 16-bit matrices many times slower than they do float32."""
    is_half = dtype in (torch.float16, torch.bfloat16)
    return torch.float32 if is_half and device.type == "cpu" else dtype


def to_working(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, working_dtype(tensor.dtype, device))


def copy_without(model: Module, left_out: Container[Tensor], device: torch.device) -> Any:
    """Returns a copy for inference on `device`, in which the weights `left_out` are meta tensors.

    It shares the other parameters where it can.
    """
    memo: dict[int, object] = {}
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor in left_out:
            memo[id(tensor)] = Parameter(torch.empty_like(tensor, device="meta"), False)
        elif tensor.is_meta:
            raise ValueError(f"cannot calibrate: {name} is on the meta device, so it has no data")
        elif isinstance(tensor, Parameter):
            memo[id(tensor)] = Parameter(to_working(tensor, device), False)
        else:
            memo[id(tensor)] = to_working(tensor, device).clone()
    for module in model.modules():
        for name, value in vars(module).items():
            if name in ("_hf_hook", "hf_quantizer"):
                memo[id(value)] = None
            elif isinstance(value, Tensor) and id(value) not in memo:  # deepcopy takes only leaves
                memo[id(value)] = to_working(value, device).clone()
    twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        own = vars(module)
        if "_hf_hook" in own:  # accelerate would move tensors back to where the model has them
            for name in ("_hf_hook", "forward", "_old_forward"):
                own.pop(name, None)
        own.pop("hf_quantizer", None)
        if getattr(own.get("config"), "use_cache", False):
            own["config"].use_cache = False
    return twin.eval()
