"""`Weight`: a quantized matrix, or a stack of them, that torch takes for a tensor."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from packmul._torch import (
    DisableTorchFunctionSubclass,
    has_compatible_shallow_copy_type,
    make_wrapper_subclass,
)
from packmul.formats import FLOAT_DTYPES, Codebook, Quantized
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text, layout_to_text
from packmul.weight.arguments import pack_arguments, public_format
from packmul.weight.hooks import install_hooks
from packmul.weight.order import Order
from packmul.weight.streams import Lead, Resident, Source, each_matrix

Handler = TypeVar("Handler", bound=Callable[..., Any])

aten = torch.ops.aten

_HANDLERS: dict[object, Callable[..., Any]] = {}
# Inference mode hands these over whole. The last one is part of assigning to `.data`.
_COMPOSITES = (aten.to, aten.contiguous, has_compatible_shallow_copy_type)


def implements(*operations: object) -> Callable[[Handler], Handler]:
    """Makes a function the meaning of these torch functions or ATen operators for a weight."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(operations, handler))
        return handler

    return register


class Place(NamedTuple):
    """Says where a slice lies in a larger weight, which consists of the tensors in `inner`."""

    inner: dict[str, Tensor]
    experts: range
    rows: range
    columns: range


class LayoutCell:
    """Holds a weight's present layout. Aliases share it, as a write can set `wide_scales`."""

    # Packed rows cannot be viewed, so a slice is a copy, and a write to it is repeated in each of
    # the weights that it comes from. It holds their cells weakly, and so keeps none of them alive.
    wholes: Mapping["LayoutCell", Place] = MappingProxyType({})
    is_window = False  # whether it is such a slice that stands in for a fused layer's weight

    def __init__(self, layout: Layout, k: int) -> None:
        install_hooks()
        self.k = k  # the weight's own, which act-order may pad to the layout's
        self.set(layout)

    def set(self, layout: Layout) -> None:
        self.layout, self.text = layout, layout_to_text(layout)


class _MeanSize(float):
    """This is a number of bytes an element. Times a count of elements, it gives whole bytes."""

    def __mul__(self, count: float) -> float:
        product = float(self) * count
        return round(product) if isinstance(count, int) else product

    __rmul__ = __mul__


class Weight(Tensor):
    """This is a quantized `[N, K]` matrix, or `[E, N, K]` experts, from `quantize` or `pack`.

    It supports `linear`, `embedding`, `dequantize`, `unpack`, `to`, slices, `torch.cat`,
    `torch.stack`, `clone`, `copy_` and pickling. Any other operation raises: a weight never
    dequantizes by itself. Its `dtype` is a label for the model around it, and does not affect its
    values.
    """

    _packed: Tensor  # uint8 [*lead, pitch]; each matrix's buffer is the start of its row
    _columns: Tensor | None  # those of its `Order`
    _x_scale: Tensor | None  # float32 [1]: the scale of static activations, for all experts
    _cell: LayoutCell

    @staticmethod
    def __new__(
        cls: type["Weight"],
        inner: "Mapping[str, Tensor] | Weight",
        cell: LayoutCell | None = None,
        dtype: torch.dtype | None = None,
        shape: Sequence[int] | None = None,
        requires_grad: bool = False,
    ) -> "Weight":
        if isinstance(inner, Weight):  # accelerate calls a parameter's class as it does Parameter
            return cast(Weight, torch.nn.Parameter(inner, requires_grad))
        assert cell is not None
        packed = inner["_packed"]
        shape = shape or (*packed.shape[:-1], cell.layout.n, cell.k)
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        self._hold(inner, cell)
        return self

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _hold(self, inner: Mapping[str, Tensor], cell: LayoutCell) -> None:
        self._packed, self._cell = inner["_packed"], cell
        self._columns, self._x_scale = inner.get("_columns"), inner.get("_x_scale")

    def _inner(self) -> dict[str, Tensor]:
        """Returns the plain tensors that the weight consists of, by attribute."""
        parts = {"_packed": self._packed, "_columns": self._columns, "_x_scale": self._x_scale}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def _layout(self) -> Layout:
        return self._cell.layout

    @property
    def _lead(self) -> Lead:
        return tuple(self._packed.shape[:-1])

    @property
    def _order(self) -> Order | None:
        return None if self._columns is None else Order(self._columns, self._cell.k)

    @property
    def format(self) -> str | Codebook:
        """Returns the name of the format, such as `"int4"`, or else its `Codebook`."""
        return public_format(self._layout.scheme.format)

    @property
    def group_size(self) -> int | None:
        """Returns how many columns share a stored scale, or None if a whole row does."""
        return self._layout.scheme.group_size

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Counts the bytes that the weight occupies, padding included."""
        return sum(part.numel() * part.itemsize for part in self._inner().values())

    def element_size(self) -> float:  # type: ignore[override]
        """Returns the mean, as transformers measures a model by `numel() * element_size()`."""
        return _MeanSize(self.nbytes / self.numel())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the dense tensor in `dtype` (default: the weight's)."""
        dtype = self.dtype if dtype is None else dtype
        check_dtype(dtype)
        if type(self._packed) is Tensor and not is_dynamo_compiling():  # nothing traces the call
            return self._decode(dtype)
        cell = self._cell
        return cast(Tensor, _dequantize(self._packed, self._columns, cell.text, cell.k, dtype))

    def _decode(self, dtype: torch.dtype) -> Tensor:
        layout, lead = self._layout, self._lead
        dense = torch.empty(*lead, layout.n, self._cell.k, dtype=dtype, device=self._packed.device)
        for matrix, out in zip(self._matrices(), each_matrix(dense, lead), strict=True):
            matrix.decode_into(out)
        return dense

    def unpack(self) -> dict[str, Any]:
        """Returns copies of the codes and scales, and whatever else `pack` needs to make it again.

        The keys are the names of `pack`'s arguments, so `pack(**w.unpack())` equals `w`.
        """
        return pack_arguments(self._source(), self.dtype)

    def __iter__(self) -> Iterator["Weight"]:
        """Slices one expert at a time."""
        if not self._lead:
            raise unsupported("iteration over its rows")
        return (cast(Weight, self[expert]) for expert in range(len(self)))

    def _matrix(self, index: int) -> Resident:
        lead = self._lead
        at = index if lead else slice(None)
        order = None if self._columns is None else Order(self._columns[at], self._cell.k)
        data = self._packed[at][: self._layout.nbytes]
        return Resident(self._layout, data, order, math.prod(lead))

    def _matrices(self) -> list[Resident]:
        return [self._matrix(index) for index in range(math.prod(self._lead))]

    def _source(self) -> Source:
        layout, contents = self._layout, (self._matrices(), self._order, self._x_scale)
        return Source(layout.scheme, self._lead, layout.n, layout.k, *contents)

    def _blocks(self) -> Iterator[Quantized]:
        """Yields the rows of one matrix after another, with their columns as they are stored."""
        return (block for matrix in self._matrices() for block in matrix)

    def _describe(self) -> str:
        return f"{self._layout.scheme}{'' if self._columns is None else ', act-order'}"

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"Weight({[*self._lead, self._layout.n, self._cell.k]}, {self._describe()}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, int, torch.dtype]]:
        return list(self._inner()), (self._cell.text, self._cell.k, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        context: tuple[str, int, torch.dtype],
        shape: Sequence[int] | None,
        strides: Sequence[int] | None,
    ) -> "Weight":
        text, k, dtype = context
        cell = LayoutCell(layout_from_text(text), k)
        return Weight(inner, cell, dtype, shape)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _HANDLERS:
            return _HANDLERS[func](*args, **(kwargs or {}))
        with DisableTorchFunctionSubclass():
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


# Decoding may put a table on the device and keep it, which must not happen in a CUDA graph's pool.
@torch.library.custom_op("packmul::dequantize", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _dequantize(
    packed: Tensor, columns: Tensor | None, layout: str, k: int, dtype: torch.dtype
) -> Tensor:
    """Stands for `dequantize` in a compiled graph, as a tracer cannot follow the decoding."""
    inner = {"_packed": packed} if columns is None else {"_packed": packed, "_columns": columns}
    return Weight(inner, LayoutCell(layout_from_text(layout), k), dtype)._decode(dtype)


@_dequantize.register_fake
def _(packed: Tensor, columns: Tensor | None, layout: str, k: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], layout_from_text(layout).n, k, dtype=dtype)


# These bypass the dispatcher and go straight to the tensor's own memory, which a wrapper lacks.
@implements(Tensor.apply_, Tensor.map_, Tensor.map2_)
@implements(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
def _refuse_raw_access(*_: object, **__: object) -> None:
    raise unsupported("direct access to its elements")


@implements(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(w: Weight, requires_grad: bool = True) -> Weight:
    """Only warns, as `model.requires_grad_()` is a way to train the norms and biases."""
    if requires_grad:
        warnings.warn(
            "a quantized weight cannot train, so its requires_grad stays False; add an adapter "
            "such as LoRA, or keep the layer dense with skip=",
            stacklevel=3,
        )
    return w


def check_dtype(dtype: object) -> None:
    if dtype not in (*FLOAT_DTYPES, torch.float64):
        raise TypeError(
            f"dtype is {dtype!r}; it must be torch.float16, bfloat16, float32 or float64"
        )


def unsupported(operation: object) -> NotImplementedError:
    return NotImplementedError(
        f"a packmul Weight does not support {operation}. It supports linear, embedding, to, "
        "w[a:b, c:d], torch.cat, torch.stack, clone and copy_; for anything else, call "
        "dequantize() first"
    )
