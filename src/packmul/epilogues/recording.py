"""Writes down the ATen operators that run on fake tensors.

`make_fx` does this too, but it patches `torch.nn.Module` and sets flags for the whole process while
it runs, which makes calls in other threads fail.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx

from packmul._torch import (
    FakeTensorMode,
    LocalMode,
    local_scalar_dense,
    tree_map,
    unset_fake_temporarily,
)

SYMBOLIC = SymInt | SymFloat | SymBool
_NUMBERS = "formula", local_scalar_dense


class Fakes(FakeTensorMode, LocalMode):
    """Makes tensors that have shapes and no data."""

    avoid_device_init = False  # or, without a GPU, torch would put in a stand-in for CUDA


class Recorder(LocalMode):
    """Each node holds its result as `meta["val"]`.

    Beside operators, a node may be a `literal` tensor, or a `formula` for a Python number in M.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self._tensors: dict[int, tuple[Tensor, fx.Node]] = {}  # by id, which the tensor holds on to
        self._scalars: dict[object, fx.Node] = {}  # by their sympy expressions
        for i, tensor in enumerate(inputs):
            self._note(self.graph.placeholder(f"input_{i}"), tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a question, such as for the device
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # otherwise autograd has taken composites apart
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is torch.ops.aten.lift_fresh.default:  # the result of torch.tensor
            node = self.graph.create_node("get_attr", "literal")
            with unset_fake_temporarily():
                node.meta["number"] = args[0].item() if args[0].numel() == 1 else None
        else:
            node = self.graph.call_function(func, *tree_map(self.argument, (args, kwargs)))
        result = func(*args, **kwargs)
        self._note(node, result)
        return result

    def argument(self, value: Any) -> Any:
        """What stands for a value in the graph."""
        if isinstance(value, Tensor):
            return self._tensors[id(value)][1]
        if not isinstance(value, SYMBOLIC):
            return value
        if value.node.expr not in self._scalars:
            self._note(self.graph.create_node("get_attr", "formula"), value)
        return self._scalars[value.node.expr]

    def _note(self, node: fx.Node, result: Any) -> None:
        node.meta["val"] = result
        if isinstance(result, Tensor):
            node.meta["val"] = result.detach()  # which keeps its shape, if `unsqueeze_` follows
            self._tensors[id(result)] = result, node
        elif isinstance(result, tuple | list):
            parts = [
                self.graph.call_function(operator.getitem, (node, i)) for i in range(len(result))
            ]
            for part, value in zip(parts, result, strict=True):
                self._note(part, value)
            node.meta["val"] = [part.meta["val"] for part in parts]
        elif isinstance(result, SYMBOLIC) and node.target in _NUMBERS:
            self._scalars[result.node.expr] = node
