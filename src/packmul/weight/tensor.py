"""`Weight`: a quantized matrix that torch takes for a tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from packmul.formats import FLOAT_DTYPES, Quantized, decode
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text, layout_to_text
from packmul.weight.order import Order

Handler = TypeVar("Handler", bound=Callable[..., Any])

aten = torch.ops.aten

_HANDLERS: dict[object, Callable[..., Any]] = {}
# Inference mode hands these over whole. The last one is part of assigning to `.data`.
_COMPOSITES = (aten.to, aten.contiguous, aten._has_compatible_shallow_copy_type)


def implements(*operations: object) -> Callable[[Handler], Handler]:
    """Makes a function the meaning of these torch functions or ATen operators for a weight."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(operations, handler))
        return handler

    return register


class LayoutCell:
    """The present layout of a buffer. Aliases share it, because a write can set `wide_scales`."""

    def __init__(self, layout: Layout, k: int) -> None:
        self.k = k  # the weight's own, which act-order may pad to the layout's
        self.set(layout)

    def set(self, layout: Layout) -> None:
        self.layout, self.text = layout, layout_to_text(layout)


class Weight(Tensor):
    """A quantized `[N, K]` matrix. Make one with `quantize` or `pack`.

    It supports `linear`, `dequantize`, `to`, slices, `torch.cat`, `clone`, `copy_` and pickling.
    Any other operation raises: a weight never dequantizes by itself. Its `dtype` is a label for
    the model around it, and does not affect its values.
    """

    _packed: Tensor  # flat uint8
    _columns: Tensor | None  # those of its `Order`
    _cell: LayoutCell

    @staticmethod
    def __new__(
        cls: type["Weight"],
        packed: Tensor,
        columns: Tensor | None,
        cell: LayoutCell,
        dtype: torch.dtype,
        shape: Sequence[int] | None = None,
    ) -> "Weight":
        shape = shape or (cell.layout.n, cell.k)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        self._packed, self._columns, self._cell = packed, columns, cell
        return self

    def __init__(self, *args: object) -> None:
        pass

    @property
    def _layout(self) -> Layout:
        return self._cell.layout

    @property
    def _order(self) -> Order | None:
        return None if self._columns is None else Order(self._columns, self._cell.k)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that the weight occupies, padding included."""
        return self._layout.nbytes + (0 if self._columns is None else self._columns.nbytes)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense matrix in `dtype` (default: the weight's)."""
        dtype = self.dtype if dtype is None else dtype
        check_dtype(dtype)
        layout, working = self._layout, torch.promote_types(dtype, torch.float32)
        dense = torch.empty(layout.n, self._cell.k, dtype=dtype, device=self._packed.device)
        places = None if self._order is None else self._order.places()
        for rows, block in layout.blocks_of(self._packed):
            values = decode(layout.scheme, block, working)
            dense[rows] = values if places is None else values.index_select(1, places)
        return dense

    def _blocks(self) -> Iterator[Quantized]:
        """The rows, with their columns as they are stored."""
        return (block for _, block in self._layout.blocks_of(self._packed))

    def _describe(self) -> str:
        return f"{self._layout.scheme}{'' if self._columns is None else ', act-order'}"

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"Weight([{self._layout.n}, {self._cell.k}], {self._describe()}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, int, torch.dtype]]:
        names = ["_packed"] if self._columns is None else ["_packed", "_columns"]
        return names, (self._cell.text, self._cell.k, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        context: tuple[str, int, torch.dtype],
        shape: Sequence[int] | None,
        strides: Sequence[int] | None,
    ) -> "Weight":
        text, k, dtype = context
        cell = LayoutCell(layout_from_text(text), k)
        return Weight(inner["_packed"], inner.get("_columns"), cell, dtype, shape)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _HANDLERS:
            return _HANDLERS[func](*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _HANDLERS:
            return _HANDLERS[func](*args, **(kwargs or {}))
        if func.overloadpacket in _COMPOSITES:
            return func.decompose(*args, **(kwargs or {}))
        raise unsupported(func)


# These bypass the dispatcher and go straight to the tensor's own memory, which a wrapper lacks.
@implements(Tensor.apply_, Tensor.map_, Tensor.map2_)
@implements(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
def _refuse_raw_access(*_: object, **__: object) -> None:
    raise unsupported("direct access to its elements")


def check_dtype(dtype: object) -> None:
    if dtype not in (*FLOAT_DTYPES, torch.float64):
        raise TypeError(
            f"dtype is {dtype!r}; it must be torch.float16, bfloat16, float32 or float64"
        )


def unsupported(operation: object) -> NotImplementedError:
    return NotImplementedError(
        f"a packmul Weight does not support {operation}. It supports linear, to, w[a:b, c:d], "
        "torch.cat, clone and copy_; for anything else, call dequantize() first"
    )
