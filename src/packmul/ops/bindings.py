"""An epilogue's graph, bound to the shapes and strides of a call. It lacks only their addresses."""

import math
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.epilogues.graph import Access, Graph, Output, parse
from packmul.epilogues.matching import Operand, Reading, fold
from packmul.epilogues.source import Formula, Storage
from packmul.epilogues.views import resolve
from packmul.formats.scheme import dtype_name
from packmul.kernels.epilogue.traced import TOTALS, FusedEpilogue
from packmul.ops import calls
from packmul.ops.inputs import Inputs
from packmul.ops.strides import may_overlap
from packmul.runtime import Gpu
from packmul.weight.checks import MAX_DIMENSION

_MAX_BINDINGS = 1 << 14
_WIDEST_ACCESS = 16  # bytes


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Tail(NamedTuple):
    """The part of a call that depends on its kernel's configuration."""

    fields: list[float | bytes]  # of `Arguments`: a gap for an address, its constants, and so on
    pack: Callable[..., bytes]
    cells: int  # of the workspace
    offsets: list[int]  # of each reduction in it, in bytes
    finish: Callable[[bytes], None] | None


class Binding:
    def __init__(
        self,
        graph: Graph,
        n: int,
        lead: Sequence[int],
        operands: Sequence[Operand],
        readings: Sequence[Reading],
        out_dtype: torch.dtype,
    ) -> None:
        self.graph, self._n, self._lead, self._m = graph, n, lead, math.prod(lead)
        if self._m > MAX_DIMENSION:
            raise ValueError(f"x has {self._m} tokens; it may hold at most {MAX_DIMENSION}")
        folded = [fold(operand, how, lead) for operand, how in zip(operands, readings, strict=True)]
        is_copy = [_address(a) != _address(b) for a, b in zip(operands, folded, strict=True)]
        self._readings = readings if any(is_copy) else None

        self._steps: list[Sequence[int]] = []  # for each load, then each output
        self._sources: list[tuple[int, float]] = []  # for each load, the operand and a byte offset
        loads = [self._add_load(at, folded[at.tensor]) for at in graph.loads.values()]
        self._buffers: list[Buffer] = []
        outputs = [self._add_output(output, out_dtype) for output in graph.outputs]
        self.epilogue = FusedEpilogue(out_dtype, formula=Formula(graph, (*loads,), (*outputs,)))

    def run(
        self,
        inputs: Inputs,
        operands: Sequence[Operand],
        out: Tensor | None,
        batch_invariant: bool,
        config: str | None,
    ) -> list[Tensor]:
        """Takes operands with the keys of those that the binding was made for."""
        device = inputs.data.device
        if out is None:
            results = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device)
                for shape, strides, dtype in self._buffers
            ]
        elif self._can_write(out, [inputs.x, inputs.bias, inputs.x_scales], operands):
            results = [out]
            torch.autograd.graph.increment_version(out)
        else:
            check_fit(out, self._buffers)
            (y,) = self.run(inputs, operands, None, batch_invariant, config)
            return [out.copy_(y)]

        if self._readings is not None:
            pairs = zip(operands, self._readings, strict=True)
            operands = [fold(operand, how, self._lead) for operand, how in pairs]

        key = inputs.key(self, batch_invariant, config)
        if (prepared := calls.find(key)) is None:
            check_invariance(self.graph.keeps_tokens_apart, batch_invariant)
            call = inputs.prepare(self.epilogue, batch_invariant, config)
            assert isinstance(call, calls.Call)  # scratch takes no epilogue
            prepared = calls.keep(key, (call, self._tail(inputs.gpu, call)))
        call, tail = prepared

        words = [_address(operands[i]) + offset for i, offset in self._sources]
        words += [y.data_ptr() for y in results]
        if tail.finish:
            workspace = torch.empty(tail.cells, dtype=torch.float32, device=device)
            start = workspace.data_ptr()
            words += [start + offset for offset in tail.offsets]
        fields = tail.fields.copy()
        fields[::2] = words
        arguments = tail.pack(*fields)
        inputs.launch(call, arguments)
        if tail.finish:
            tail.finish(TOTALS.pack(self._m, self._n) + arguments)
        return results

    def _add_load(self, access: Access, operand: Operand) -> Storage:
        if not isinstance(operand, Tensor):
            self._sources.append((access.tensor, -0.0))  # adding it keeps the sign of a zero
            self._steps.append(())
            return Storage(None, 0, packed=False)
        strides = operand.stride()
        offset = operand.itemsize * sum(
            resolve(start, self._m) * stride
            for start, stride in zip(access.starts, strides, strict=True)
        )
        self._sources.append((access.tensor, offset))
        return self._add_steps(access, strides, operand.dtype, operand.data_ptr() + offset)

    def _add_output(self, output: Output, out_dtype: torch.dtype) -> Storage:
        shape, strides, dtype = buffer = output_buffer(output, self._m, out_dtype)
        if output.leads_with_tokens:
            lead = self._lead
            outer = [strides[0] * math.prod(lead[i + 1 :]) for i in range(len(lead))]
            buffer = Buffer((*lead, *shape[1:]), (*outer, *strides[1:]), dtype)
        self._buffers.append(buffer)
        return self._add_steps(output.access, strides, dtype, address=0)

    def _add_steps(
        self, access: Access, strides: Sequence[int], dtype: torch.dtype, address: int
    ) -> Storage:
        steps = {term: resolve(term.step, self._m) * strides[term.axis] for term in access.terms}
        self._steps.append([*([] if access.by_token else [0]), *steps.values()])
        # A run is packed if the innermost term is dense, and no other splits or misaligns it.
        count, run = self.graph.run_count(access.span), self.graph.run_channels
        inner = access.channel_terms[0] if count > 1 else None
        alignment = min(count * dtype.itemsize, _WIDEST_ACCESS)
        packed = inner is None or (
            (inner.span * count, steps[inner]) == (run, 1)
            and (self._n % run, inner.size % count, address % alignment) == (0, 0, 0)
            and all(
                term.span % run == 0 and step * dtype.itemsize % alignment == 0
                for term, step in steps.items()
                if term != inner
            )
        )
        return Storage(dtype_name(dtype), dtype.itemsize, packed)

    def _tail(self, gpu: Gpu, call: calls.Call) -> _Tail:
        epilogue, graph, hardware = self.epilogue, self.graph, gpu.hardware
        finish = None
        for program in epilogue.programs():
            totals = zip(self._buffers, graph.outputs, strict=True)
            longest = max(math.prod(buffer.shape) for buffer, y in totals if graph.is_total(y))
            finish = calls.helper(gpu, program, epilogue.totals_shape(hardware, longest))

        partials = epilogue.partials(call.kernel.config, self._m, self._n, call.m_tiles)
        sizes = [matrix.rows * matrix.row_cells for matrix in partials]
        offsets = [4 * sum(sizes[:i]) for i in range(len(sizes))]
        fields: list[float | bytes] = []
        codes = ""
        for steps in (*self._steps, *(matrix[1:] for matrix in partials)):
            fields += 0, struct.pack(f"{len(steps)}q", *steps)
            codes += f"Q{8 * len(steps)}s" if steps else "d0s"
        return _Tail(fields, struct.Struct(codes).pack, sum(sizes), offsets, finish)

    def _can_write(
        self, out: Tensor, inputs: Sequence[Tensor | None], operands: Sequence[Operand]
    ) -> bool:
        """Whether the kernel can store straight to `out`."""
        if [(out.shape, out.stride(), out.dtype)] != self._buffers:
            return False
        if out.data_ptr() % _WIDEST_ACCESS:
            return False
        if any(tensor is not None and may_overlap(out, tensor) for tensor in inputs):
            return False
        # `out=residual` is safe, since a thread loads an element before it stores that very one.
        stored = self.graph.outputs[0].access
        for access in self.graph.loads.values():
            operand = operands[access.tensor]
            if isinstance(operand, Tensor) and may_overlap(out, operand):
                same = operand.is_set_to(out) and operand.dtype == out.dtype
                if not same or access[1:] != stored[1:]:
                    return False
        return True


_bindings: dict[Hashable, Binding] = {}
find = _bindings.get


def keep(key: Hashable, binding: Binding) -> None:
    """`find` returns the binding from then on."""
    if len(_bindings) >= _MAX_BINDINGS:
        _bindings.clear()
    _bindings[key] = binding


def of_text(
    graph: str, n: int, m: int, operands: Sequence[Operand], out_dtype: torch.dtype
) -> Binding:
    """For an `[M, N]` result, and operands that have been folded to suit it."""
    key = graph, n, m, out_dtype, *map(operand_key, operands)
    if (binding := find(key)) is None:
        binding = Binding(parse(graph), n, (m,), operands, [Reading()] * len(operands), out_dtype)
        keep(key, binding)
    return binding


def operand_key(operand: Operand) -> object:
    """All that a binding, or a check, knows of an operand."""
    kind = type(operand)
    if not isinstance(operand, Tensor) or operand.layout != torch.strided or operand.is_nested:
        return kind
    place = operand.device, operand.data_ptr() % _WIDEST_ACCESS
    return kind, operand.shape, operand.stride(), operand.dtype, operand.requires_grad, place


def output_buffer(output: Output, m: int, out_dtype: torch.dtype) -> Buffer:
    """`m` may be symbolic."""
    shape = tuple(resolve(size, m) for size in output.shape)
    strides, stride = [0] * len(shape), 1
    for dim in reversed(output.order):
        strides[dim], stride = stride, stride * shape[dim]
    return Buffer(
        shape, tuple(strides), getattr(torch, output.dtype) if output.dtype else out_dtype
    )


def check_invariance(keeps_tokens_apart: bool, batch_invariant: bool) -> None:
    if batch_invariant and not keeps_tokens_apart:
        raise ValueError(
            "batch_invariant is True, so each output of the epilogue must have a row for each "
            "token, which depends on that token alone"
        )


def check_fit(out: Tensor, results: Sequence[Tensor | Buffer]) -> None:
    if len(results) != 1:
        raise ValueError(f"out is given, but the epilogue has {len(results)} outputs; omit out")
    (y,) = results
    if out.shape != y.shape:
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(y.shape)}")
    if out.dtype != y.dtype:
        raise TypeError(f"out.dtype is {out.dtype}; the epilogue gives {y.dtype} (see out_dtype)")


def _address(operand: Operand) -> float:
    """A number stands for itself."""
    return operand.data_ptr() if isinstance(operand, Tensor) else operand
