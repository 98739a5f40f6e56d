"""Binds an epilogue's graph to the shapes and strides of a call, and launches totals.cuh."""

import math
from collections.abc import Callable, Sequence

import torch

from packmul.epilogues.graph import Access, Graph, Output
from packmul.epilogues.source import Formula, Storage
from packmul.epilogues.views import resolve
from packmul.formats.scheme import dtype_name
from packmul.hardware import Hardware
from packmul.kernels.epilogue.traced import MAX_UNIT, FusedEpilogue
from packmul.kernels.gemm.config import Config
from packmul.kernels.launch import (
    Arguments,
    Buffer,
    Number,
    Recipe,
    Shape,
    SmallKernel,
    Struct,
    dense_strides,
    pack,
    small_kernel,
)
from packmul.runtime import LaunchShape

_TOTALS = Struct("Totals", m="int", n="int", arguments="Arguments")
_TOTALS_WARPS = 8
_WIDEST_ACCESS = 16  # bytes


class Binding:
    """A graph on `[M, N]` sums, where M is the product of `lead`, with operands folded to suit.

    `allocate` is a recipe's `output` or `temporary`.
    """

    def __init__(
        self,
        graph: Graph,
        lead: Shape,
        n: int,
        operands: Sequence[Buffer | Number],
        out_dtype: torch.dtype,
        allocate: Callable[[Shape, torch.dtype, Shape], Buffer],
    ) -> None:
        self._graph, self._m, self._n, self._operands = graph, math.prod(lead), n, operands
        self._members: list[Arguments] = []  # of `Arguments`: the loads, and then the outputs
        loads = [self._load(access, operands[access.tensor]) for access in graph.loads.values()]
        self.outputs, stores = [], []
        for output in graph.outputs:
            shape, strides, dtype = output_form(output, self._m, out_dtype)
            if output.leads_with_tokens:
                outer = [strides[0] * stride for stride in dense_strides(lead)]
                y = allocate((*lead, *shape[1:]), dtype, (*outer, *strides[1:]))
            else:
                y = allocate(shape, dtype, strides)
            self.outputs.append(y)
            stores.append(self._matrix(output.access, y, strides))
        self.epilogue = FusedEpilogue(out_dtype, formula=Formula(graph, (*loads,), (*stores,)))

    def in_place_operands(self) -> set[int]:
        """Returns the bases of the operands that the first output may overwrite.

        `out=residual` is safe, since a thread loads an element before it stores that very one.
        """
        output = self._graph.outputs[0]
        form = output_form(output, self._m, self.epilogue.out)
        loads = self._graph.loads.items()
        others = {
            at.tensor
            for i, at in loads
            if at[1:] != output.access[1:] or i in self._graph.tile_rows
        }
        alike = [each for i, each in enumerate(self._operands) if i not in others]
        return {each.base for each in alike if each[:3] == form}

    def arguments(self, recipe: Recipe, config: Config, m_tiles: int) -> Arguments:
        """Makes room for the partial reductions of a matmul with that configuration."""
        members = self._members.copy()
        for partials in self.epilogue.partials(config, self._m, self._n, m_tiles):
            cells = recipe.temporary((partials.rows, partials.row_cells), torch.float32)
            members.append(_pointer_and_steps(cells, partials[1:]))
        return pack(("Member", member) for member in members)

    def finish(self, recipe: Recipe, arguments: Arguments) -> None:
        """Follows the matmul with the kernel that finishes its reductions, if there are any."""
        if not self._graph.reductions:
            return
        pairs = zip(self.outputs, self._graph.outputs, strict=True)
        longest = max(math.prod(y.shape) for y, output in pairs if self._graph.is_total(output))
        hardware, ctas = recipe.hardware, -(-longest // _TOTALS_WARPS)
        recipe.launch(
            totals_kernel(hardware, self.epilogue.formula),
            LaunchShape(ctas, 32 * _TOTALS_WARPS, dependent=hardware.has_tma),
            _TOTALS(m=self._m, n=self._n, arguments=arguments),
        )

    def _load(self, access: Access, operand: Buffer | Number) -> Storage:
        if isinstance(operand, Number):
            self._members.append(pack([("double", operand)]))
            return Storage(None, 0, packed=False)
        starts = zip(access.starts, operand.strides, strict=True)
        first = sum(resolve(start, self._m) * stride for start, stride in starts)
        return self._matrix(access, operand.at(first * operand.dtype.itemsize), operand.strides)

    def _matrix(self, access: Access, buffer: Buffer, strides: Shape) -> Storage:
        steps = {term: resolve(term.step, self._m) * strides[term.axis] for term in access.terms}
        token_step = [] if access.by_token else [0]
        self._members.append(_pointer_and_steps(buffer, [*token_step, *steps.values()]))
        # A vector is packed if the innermost term is dense, and no other splits or misaligns it.
        count, width = self._graph.vector_count(access.span), self._graph.vector_channels
        inner, itemsize = access.channel_terms[0] if count > 1 else None, buffer.dtype.itemsize
        alignment, address = min(count * itemsize, _WIDEST_ACCESS), buffer.skew + buffer.offset
        packed = inner is None or (
            (inner.span * count, steps[inner]) == (width, 1)
            and (self._n % width, inner.size % count, address % alignment) == (0, 0, 0)
            and all(
                term.span % width == 0 and step * itemsize % alignment == 0
                for term, step in steps.items()
                if term != inner
            )
        )
        return Storage(dtype_name(buffer.dtype), itemsize, packed)


def output_form(output: Output, m: int, out_dtype: torch.dtype) -> tuple[Shape, Shape, torch.dtype]:
    """Returns its shape, strides and dtype for `m` tokens, which may be symbolic."""
    shape = tuple(resolve(size, m) for size in output.shape)
    strides, stride = [0] * len(shape), 1
    for dim in reversed(output.order):
        strides[dim], stride = stride, stride * shape[dim]
    return shape, tuple(strides), getattr(torch, output.dtype) if output.dtype else out_dtype


def totals_kernel(hardware: Hardware, formula: Formula) -> SmallKernel:
    return small_kernel(
        hardware,
        "totals",
        {"kVectorChannels": 1, "kWarps": _TOTALS_WARPS, "kMaxUnit": MAX_UNIT},
        "epilogue/matrix.cuh",
        formula.arguments(),
        _TOTALS,
        "epilogue/totals.cuh",
        formula.totals_source(),
    )


def _pointer_and_steps(buffer: Buffer, steps: Sequence[int]) -> Arguments:
    """Packs a `Matrix` or a `Partials` of matrix.cuh."""
    return pack([("void*", buffer), *(("i64", step) for step in steps)])
