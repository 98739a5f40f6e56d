"""The tensors inside an epilogue, and the rules by which they may be cut, combined and reduced.

A tensor that comes from `acc` has a *frame*: a view of the `[M, N]` result that says to which token
and channel each element belongs. One that comes from operands alone has none yet. Its loads carry
their own views until it meets a frame, which then tells each load what to fetch.

A frame may lack digits of the channel, and its value is then the same along them. Gates and groups
lack the lowest. Half of a head lacks one higher up, and must be concatenated before it is reduced
or stored.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from packmul.epilogues.graph import (
    MIN_VECTOR_CHANNELS,
    REDUCTIONS,
    ROW_REDUCTIONS,
    Access,
    Builder,
    Extent,
    Node,
    Output,
    Term,
)
from packmul.epilogues.views import TOKENS, Digit, Dim, Shape, Unfusable, View, merged, pair_digits

MAX_GROUP = 128
MAX_GROUP_SPAN = 256  # the channels that one warp can hold

_TOKEN_AXIS, _CHANNEL_AXIS = 0, 1
# A load that still has a view. Its numbers are the operand and that view; if it reduces rows, then
# also the reduction's place in REDUCTIONS, and the digit that it runs along.
_UNBOUND = "unbound"
_ONLY_ROWS = (
    "it reduces an operand, and a kernel can do that only to each token's row of it as it is, as "
    "in s.sum(-1, keepdim=True); do the rest outside the epilogue"
)

# How far a value is from the sums. A combination is as near as its nearest input.
ELEMENTS, GROUPS, TOTALS = range(3)


class Value(NamedTuple):
    node: int
    frame: View | None = None
    level: int = ELEMENTS


class Values:
    def __init__(self, n: int) -> None:
        self.builder = Builder()
        self._n = n
        self._views: dict[View, int] = {}

    def acc(self) -> Value:
        return Value(self.builder.add("acc"), View.whole((TOKENS, self._n)))

    def operand(self, index: int, shape: Shape) -> Value:
        return Value(self._unbound(index, View.whole(shape)))

    def constant(self, number: float) -> Value:
        return Value(self.builder.constant(number))

    def view(self, value: Value, change: Callable[[View], View]) -> Value:
        if value.frame is not None:
            return value._replace(frame=change(value.frame))
        return Value(self._each_load(value, lambda i, v, *row: self._unbound(i, change(v), *row)))

    def slice(self, value: Value, dim: int, start: int, size: int, step: int) -> Value:
        """Takes a proper part of a dimension."""
        if value.frame is None:
            return self.view(value, lambda view: view.slice(dim, start, size, step))
        whole, span = value.frame.shape[dim], self._span(value.frame)
        count = whole if size == 1 else step
        if (
            size * count == whole
            and count in (2, 4)
            and value.level == ELEMENTS
            and self._is_whole(value.frame)
        ):
            frame, dropped = value.frame.split_off(dim, count)
            if (
                dropped == (Digit(count, _CHANNEL_AXIS, span),)
                and count * span <= MIN_VECTOR_CHANNELS
            ):
                return Value(self.builder.add("pick", value.node, numbers=(count, start)), frame)
        is_half = 2 * size == whole and start % size == 0 and (step == 1 or size == 1)
        if is_half and value.level == ELEMENTS and len(value.frame.dims) > 2:
            frame, (_, axis, half) = value.frame.halve(dim)
            if axis == _CHANNEL_AXIS and half > span and _is_group(2 * half // span, span):
                node = self.builder.add("half", value.node, numbers=(2 * half, start // size))
                return Value(node, frame)
        raise Unfusable(
            "the only slices of acc take every second or fourth channel, as in acc[..., 0::2], "
            f"where 2 or 4 divides N, or half of each head of up to {MAX_GROUP} channels; to pair "
            "two weights, join them with interleave"
        )

    def concatenate(self, pieces: Sequence[Value], dim: int, shape: Shape) -> Value:
        """Joins pieces of one shape, which take the places that slicing has left free."""
        node, frame, level = self.combine("merge", pieces, shape)
        count, gaps = len(pieces), self._gaps(frame) if frame and level == ELEMENTS else {}
        free = [step for step, size in gaps.items() if size % count == 0]
        if frame is None or count not in (2, 4) or not free:
            raise Unfusable("it can only join 2 or 4 slices of acc, into no more than N channels")
        above = [digit.size * digit.step for digit in frame.dims[dim][:1]]
        step = next(each for each in (*above, *free) if each in free)
        digits = merged((Digit(count, _CHANNEL_AXIS, step), *frame.dims[dim]))
        node = self.builder.add("merge", *self.builder.nodes[node].inputs, numbers=[step])
        return Value(node, frame.with_dim(dim, digits))

    def combine(self, op: str, inputs: Sequence[Value], shape: Shape) -> Value:
        """Applies an element-wise function, with broadcasting."""
        inputs = [self.view(value, lambda view: view.expand(shape)) for value in inputs]
        frames = [value.frame for value in inputs if value.frame is not None]
        if not frames:
            return Value(self.builder.add(op, *(value.node for value in inputs)))
        level = min(value.level for value in inputs if value.frame is not None)
        frame = self._join(frames)
        axes = {digit.axis for digit in frame.digits if digit.step}
        nodes = []
        for value in inputs:
            if value.frame is None:
                nodes.append(self._bind(value, frame))
            elif value.level == TOTALS and (level != TOTALS or len(axes) == 2):
                nodes.append(self.builder.rewrite(value.node, REDUCTIONS, self._as_group))
            else:
                nodes.append(value.node)
        return Value(self.builder.add(op, *nodes), frame, level)

    def reduce(self, op: str, value: Value, dims: Sequence[int]) -> Value:
        """The reduced dimensions stay, with size 1."""
        if value.frame is None:
            return self._reduce_rows(op, value, dims)
        self._check_whole(value.frame)
        frame, span = value.frame, self._span(value.frame)
        digits = [digit for dim in dims for digit in frame.dims[dim]]
        for dim in dims:
            frame = frame.with_dim(dim, ())
        if any(digit.step == 0 for digit in digits):
            raise Unfusable("it reduces over a dimension that only repeats its elements")
        over_tokens = any(digit.axis == _TOKEN_AXIS for digit in digits)
        group = math.prod(digit.size for digit in digits if digit.axis == _CHANNEL_AXIS)
        over_channels = group > 1 and group * span == self._n

        if value.level == TOTALS and digits:
            inner = self.builder.nodes[value.node]
            if inner.op != op or (group > 1 and not over_channels):
                raise Unfusable("it reduces a reduction; reduce over both dimensions at once")
            both = Extent(1, 1, Extent(*inner.numbers).span)
            return Value(self.builder.add(op, *inner.inputs, numbers=both), frame, TOTALS)
        if group > 1 and not over_channels:
            if self._span(frame) != group * span or not _is_group(group, span):
                raise Unfusable(
                    "the only reductions over a part of the channels are over 2, 4, ... or "
                    f"{MAX_GROUP} adjacent ones"
                )
            value = Value(self._over_groups(op, value.node, group * span, span), frame, GROUPS)
            span *= group
        if not over_tokens and not over_channels:
            return Value(value.node, frame, max(value.level, GROUPS))
        extent = Extent(int(over_tokens), int(over_channels), span)
        return Value(self.builder.add(op, value.node, numbers=extent), frame, TOTALS)

    def output(self, index: int, value: Value, dtype: str | None, contiguous: bool) -> Output:
        """A result that torch would not make contiguous lies in memory as the sums do."""
        if (frame := value.frame) is None:
            raise Unfusable("it does not depend on acc")
        if any(digit.step == 0 for digit in frame.digits):
            raise Unfusable("it repeats elements; expand it outside the epilogue")
        self._check_whole(frame)
        order = list(range(len(frame.dims)))
        if not contiguous:
            order.sort(key=lambda i: [(digit.axis, -digit.step) for digit in frame.dims[i]])
        access = self._access(index, View.whole(frame.shape), frame)
        return Output(value.node, dtype, frame.shape, tuple(order), access)

    def _reduce_rows(self, op: str, value: Value, dims: Sequence[int]) -> Value:
        node = self.builder.nodes[value.node]
        if node.op == _UNBOUND and len(node.numbers) == 2:
            index, view = node.numbers[0], list(self._views)[node.numbers[1]]
            digits = merged(digit for dim in dims for digit in view.dims[dim])
            for dim in dims:
                view = view.with_dim(dim, ())
            if not digits:
                return value
            if len(digits) == 1 and digits[0].step and digits[0].size % TOKENS:
                return Value(self._unbound(index, view, REDUCTIONS.index(op), *digits[0]))
        raise Unfusable(_ONLY_ROWS)

    def _over_groups(self, op: str, node: int, group_span: int, span: int) -> int:
        numbers = (group_span, span) if op == "sum" else (group_span,)  # copies change only a sum
        return self.builder.add(f"group_{op}", node, numbers=numbers)

    def _unbound(self, index: int, view: View, *row: int) -> int:
        number = self._views.setdefault(view, len(self._views))
        return self.builder.add(_UNBOUND, numbers=(index, number, *row))

    def _each_load(self, value: Value, change: Callable[..., int]) -> int:
        views = list(self._views)

        def renew(load: Node) -> int:
            index, view, *row = load.numbers
            return change(index, views[view], *row)

        return self.builder.rewrite(value.node, [_UNBOUND], renew)

    def _bind(self, value: Value, frame: View) -> int:
        def load(index: int, view: View, *row: int) -> int:
            access = self._access(index, view, frame)
            if not row:
                return self.builder.add("load", access=access)
            if access.channel_terms or not access.by_token:
                raise Unfusable(_ONLY_ROWS)
            op, length, axis, step = row
            access = access._replace(terms=(*access.terms, Term(1, 0, axis, step)))
            return self.builder.add(ROW_REDUCTIONS[op], numbers=[length], access=access)

        return self._each_load(value, load)

    def _access(self, tensor: int, view: View, frame: View) -> Access:
        terms = []
        for ours, theirs in zip(frame.dims, view.dims, strict=True):
            for place, digit in pair_digits(ours, theirs):
                if digit.step == 0:
                    continue
                if place.step == 0:
                    raise Unfusable("an operand varies along a dimension that acc does not have")
                span = place.step if place.axis == _CHANNEL_AXIS else 0
                wraps = span and span * place.size < self._n
                terms.append(Term(span, place.size if wraps else 0, digit.axis, digit.step))
        return Access(tensor, view.starts, tuple(sorted(terms)))

    def _join(self, frames: Sequence[View]) -> View:
        """Finds the frame that all of these fit, some by broadcasting."""
        frame, *others = frames
        agree = True
        for other in others:
            dims: list[Dim] = []
            for ours, theirs in zip(frame.dims, other.dims, strict=True):
                pairs = list(pair_digits(ours, theirs))
                agree &= all(a == b or not a.step or not b.step for a, b in pairs)
                dims.append(merged(a if a.step else b for a, b in pairs))
            frame = replace(frame, dims=tuple(dims))
        # No digit of the token or the channel may occur twice, as it does in an outer product.
        real = sorted((d for d in frame.digits if d.step), key=lambda d: (d.axis, -d.step))
        overlap = (a.axis == b.axis and a.step % (b.size * b.step) for a, b in pairwise(real))
        if not agree or any(overlap):
            raise Unfusable("it combines elements of different tokens or distant channels")
        return frame

    def _span(self, frame: View) -> int:
        steps = (digit.step for digit in frame.digits if digit.axis == _CHANNEL_AXIS)
        return min(steps, default=self._n)

    def _gaps(self, frame: View) -> dict[int, int]:
        """Returns the step and the size of each digit of the channel that the frame lacks."""
        digits = sorted((d.step, d.size) for d in frame.digits if d.axis == _CHANNEL_AXIS)
        ends = [1, *(step * size for step, size in digits)]
        starts = [*(step for step, _ in digits), self._n]
        return {end: start // end for end, start in zip(ends, starts, strict=True) if start > end}

    def _is_whole(self, frame: View) -> bool:
        return self._gaps(frame).keys() <= {1}

    def _check_whole(self, frame: View) -> None:
        if not self._is_whole(frame):
            raise Unfusable("it has only a part of each head; join the parts with torch.cat first")

    def _as_group(self, reduction: Node) -> int:
        """A row that is short enough is a group like any other."""
        over_tokens, _, span = Extent(*reduction.numbers)
        if over_tokens or not _is_group(self._n // span, span):
            axis = "tokens" if over_tokens else "channels"
            raise Unfusable(
                f"it feeds {reduction.op} over all {axis} back into the elements, and only one "
                f"over groups of up to {MAX_GROUP} channels can; return it as an output instead"
            )
        return self._over_groups(reduction.op, reduction.inputs[0], self._n, span)


def _is_group(size: int, span: int) -> bool:
    return size.bit_count() == 1 and size <= MAX_GROUP and size * span <= MAX_GROUP_SPAN
