"""A weight that stands for some rows of another. Packed rows cannot be viewed, so it is a copy."""

from typing import Any

from packmul._torch import EnableTorchFunction, make_wrapper_subclass
from packmul.weight.tensor import Weight

_CONTENTS = ("_packed", "_columns", "_x_scale", "_cell")


def window(whole: Weight, rows: slice) -> Weight:
    """`whole[rows]` as a frozen parameter."""
    n, k = whole.shape
    shape = len(range(n)[rows]), k
    unread = make_wrapper_subclass(_Unread, shape, dtype=whole.dtype, device=whole.device)
    vars(unread).update(_is_param=True, _origin=(whole, rows))
    return unread


class _Unread(Weight):
    """Copies only once its contents are needed: PEFT asks each layer for its dtype many times."""

    def __getattr__(self, name: str) -> Any:
        if name not in _CONTENTS:
            raise AttributeError(name)
        whole, rows = self._origin
        with EnableTorchFunction():  # slices need it, and an operator has turned it off
            copy = whole[rows]
        copy._cell.is_window = True
        self._hold(copy._inner(), copy._cell)
        del self._origin
        self.__class__ = Weight  # type: ignore[assignment]
        return getattr(self, name)
