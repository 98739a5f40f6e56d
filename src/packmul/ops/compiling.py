"""Traces an epilogue while Dynamo traces its caller."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from packmul.epilogues.gates import is_gate
from packmul.epilogues.matching import Function, find_outline
from packmul.epilogues.views import TOKENS, Shape, resolve

_SAMPLE_TOKENS = 2


def guarded_outline(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Any:
    outline = _constant_outline(function, n, shapes, dtypes)
    if not isinstance(outline, str) and not is_gate(function):
        # Dynamo cannot see what a constant depends on. Following the function itself once, on
        # tensors without data, makes it guard every global, cell and attribute that is read.
        inputs = [
            torch.empty(
                [resolve(size, _SAMPLE_TOKENS) for size in shape], dtype=dtype, device="meta"
            )
            for shape, dtype in zip([(TOKENS, n), *shapes], [torch.float32, *dtypes], strict=True)
        ]
        with _GuardNumbers():
            function(*inputs)
    return outline


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_outline(*signature: Any) -> Any:
    return find_outline(*signature)


class _GuardNumbers(TorchFunctionMode):
    """Dynamo may make a number an input of its graph, but in ours it is a constant."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for value in (*args, *kwargs.values()):
            if isinstance(value, float | int):
                guard_scalar(value)
        return func(*args, **kwargs)
