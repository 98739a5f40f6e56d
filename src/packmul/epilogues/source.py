"""Generates the CUDA of a graph: one line a node, in the terms of vectors.cuh and matrix.cuh.

Every name in it is made from a node's or an output's number. None comes from the user.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from packmul.epilogues.graph import (
    GROUP_REDUCTIONS,
    REDUCTIONS,
    ROW_REDUCTIONS,
    TYPES,
    Access,
    Extent,
    Graph,
    Output,
    constant_value,
)

_FORMULA = """\
struct Formula {{
  static constexpr int kVectorRegisters = {vector_registers};
  static constexpr bool kPrefetches = {prefetches}, kPrefetchesRow = {prefetches_row};

  struct Loads {{{loads}}};
{members}
  static DEVICE void prefetch(const Arguments& a, const Place& place) {{{prefetch}}}

  static DEVICE void prefetch_row(const Arguments& a, const Place& place) {{{prefetch_row}}}

  DEVICE void reduce_rows(const Arguments& a, const Tile& tile) {{{reduce_rows}}}

  DEVICE void open_loads(const Arguments& a, const Place& place) {{{open_loads}}}

  DEVICE void load(const Arguments& a, const Place& place, Loads& loads) {{{load}}}

  DEVICE void open(const Arguments& a, const Place& place) {{{open}}}

  DEVICE void apply(const Arguments& a, int m, const Place& place, \
const Vector<kVectorChannels>& acc,
                    const Loads& loads) {{{apply}}}

  DEVICE void close(const Arguments& a, const Place& place) {{{close}}}
}};
"""


class Storage(NamedTuple):
    """Says how the tensor behind a load or an output lies in memory."""

    dtype: str | None  # None is a Python number, passed by value
    itemsize: int
    packed: bool  # every vector of it is whole, dense and aligned


@dataclass(frozen=True)
class Formula:
    """Holds a graph, and as much about its tensors as a kernel is compiled for."""

    graph: Graph
    loads: tuple[Storage, ...]  # in the order of `graph.loads`
    outputs: tuple[Storage, ...]

    def load_registers(self, by_token: bool) -> int:
        """Counts the registers of one vector's operands: those that vary by token, or the rest."""
        registers = 0
        for i in self._tile_loads(by_token):
            storage, count = self._storage[i], self.graph.vector_count(self.graph.loads[i].span)
            registers += -(-count * storage.itemsize // 4) if storage.packed else count
        return registers

    def arguments(self) -> str:
        """Writes the struct of run-time values. Each field opens with an address or a number."""
        fields = [
            f"{_matrix(storage, self.graph.loads[i]) if storage.dtype else 'double'} v{i};"
            for i, storage in self._storage.items()
        ]
        outputs = enumerate(zip(self.outputs, self.graph.outputs, strict=True))
        fields += [f"{_matrix(storage, output.access)} y{i};" for i, (storage, output) in outputs]
        fields += [f"Partials v{i};" for i in self.graph.reductions]
        return f"struct Arguments {{{_block(fields, depth=0)}}};\n"

    def tile_source(self) -> str:
        """Writes what traced.cuh runs in the matmul's kernel."""
        graph = self.graph
        fixed, moving = self._tile_loads(by_token=False), self._tile_loads(by_token=True)
        stores = [i for i, output in enumerate(graph.outputs) if not graph.is_total(output)]
        wide = [i for i in moving if graph.loads[i].channel_terms]

        members = [f"decltype(Arguments::v{i})::Raw raw{i};" for i in fixed]
        members += [f"Cursor v{i}_at;" for i in moving] + [f"Cursor y{i}_at;" for i in stores]
        members += [f"{self._reducer(i)} v{i};" for i in graph.reductions]
        members += [f"OperandRows<{place}> rows{i};" for place, i in enumerate(graph.tile_rows)]
        reduce_rows = [
            f"rows{i}.reduce(tile, [&](int token) {{ return {self._row(i, 'token')}; }});"
            for i in graph.tile_rows
        ]
        open_loads = [f"raw{i} = a.v{i}.load(place, a.v{i}.seek(place));" for i in fixed]
        open_loads += [f"v{i}_at = a.v{i}.seek(place);" for i in moving]
        opening = [f"y{i}_at = a.y{i}.seek(place);" for i in stores]
        opening += [f"v{i}.open(a.v{i}, place);" for i in graph.reductions]
        load = [
            f"loads.raw{i} = a.v{i}.load<{str(i in wide).lower()}>"
            f"(place, a.v{i}.next(v{i}_at, place));"
            for i in moving
        ]
        apply = [self._tile_statement(i) for i in graph.tile_nodes]
        apply += [self._store(i, f"a.y{i}.next(y{i}_at, place)") for i in stores]
        return _FORMULA.format(
            vector_registers=self.load_registers(by_token=True),
            prefetches=str(bool(wide)).lower(),
            prefetches_row=str(bool(fixed)).lower(),
            loads=_block(f"decltype(Arguments::v{i})::Raw raw{i};" for i in moving),
            members="".join(f"  {member}\n" for member in members),
            prefetch=_block(f"prefetch_global_l2(a.v{i}.seek(place));" for i in wide),
            prefetch_row=_block(f"prefetch_global_l2(a.v{i}.seek(place));" for i in fixed),
            reduce_rows=_block(reduce_rows),
            open_loads=_block(open_loads),
            load=_block(load),
            open=_block(opening),
            apply=_block(apply),
            close=_block(f"v{i}.close(a.v{i}, place);" for i in graph.reductions),
        )

    def gate_source(self) -> str:
        """Writes a graph that `is_gate` as a function, for rounded_gate.cuh."""
        lines = ["const Vector<2> acc = {even, odd};"]
        lines += map(self._tile_statement, self.graph.tile_nodes)
        lines.append(f"return v{self.graph.outputs[0].node}.values[0];")
        return f"DEVICE float gate(float even, float odd) {{{_block(lines, depth=0)}}}\n"

    def totals_source(self) -> str:
        """Writes what totals.cuh runs once the reductions' partials are in."""
        outputs = enumerate(self.graph.outputs)
        lines = [line for i, y in outputs if self.graph.is_total(y) for line in self._total(i, y)]
        parameters = "const Arguments& a, int m, u32 n, u32 index, bool wanted"
        return f"DEVICE void store_totals({parameters}) {{{_block(lines, depth=0)}}}\n"

    @cached_property
    def _storage(self) -> dict[int, Storage]:
        return dict(zip(self.graph.loads, self.loads, strict=True))

    def _tile_loads(self, by_token: bool) -> list[int]:
        return [
            i
            for i, access in self.graph.loads.items()
            if i in self.graph.tile_nodes
            and self._storage[i].dtype
            and access.by_token == by_token
            and i not in self.graph.tile_rows
        ]

    def _tile_statement(self, i: int) -> str:
        node = self.graph.nodes[i]
        if node.op in REDUCTIONS:
            return f"v{i}.add(a.v{i}, place, v{node.inputs[0]});"
        if node.op in ROW_REDUCTIONS:
            return f"const auto v{i} = rows{i}.at(place);"
        if node.access and self._storage[i].dtype:
            return f"const auto v{i} = {'loads.' if node.access.by_token else ''}raw{i}.values();"
        return f"const auto v{i} = {self._expression(i)};"

    def _total(self, index: int, output: Output) -> Iterator[str]:
        span = output.access.span
        if output.access.by_token:
            yield "if (index < m) {"
            yield "  const Place place = {int(index), 0, n, wanted};"
        else:
            yield f"if (index < {f'n / {span}' if span else 1}) {{"
            yield f"  const Place place = {{0, index * {span}, n, wanted}};"
        for i in self.graph.total_nodes(output):
            yield f"  const auto v{i} = {self._expression(i)};"
        yield f"  {self._store(index, f'a.y{index}.seek(place)')}"
        yield "}"

    def _expression(self, i: int) -> str:
        node = self.graph.nodes[i]
        inputs = ", ".join(f"v{each}" for each in node.inputs)
        numbers = ", ".join(map(str, node.numbers))
        match node.op:
            case "acc":
                return "acc"
            case "tokens":
                return "Vector<1>{float(m)}"
            case "load" if self._storage[i].dtype:
                return f"a.v{i}.load(place, a.v{i}.seek(place)).values()"
            case "load":
                return f"Vector<1>{{float(a.v{i})}}"
            case "constant" if math.isfinite(value := constant_value(node)):
                return f"Vector<1>{{{value:.8e}f}}"  # nine digits tell any two fp32 numbers apart
            case "constant":
                return f"Vector<1>{{__uint_as_float({node.numbers[0]:#x})}}"
            case "pick" | "half":
                return f"{node.op}<{numbers}>({inputs})"
            case "merge":
                return f"merge<{numbers}>(place, {inputs})"
            case op if op in GROUP_REDUCTIONS:
                return f"over_group<{op.removeprefix('group_').title()}, {numbers}>({inputs})"
            case op if op in ROW_REDUCTIONS:
                return f"Vector<1>{{{self._row(i, 'place.token')}}}"
            case op if op in REDUCTIONS:
                return f"total<{op.title()}>(a.v{i}, {_partials_row(Extent(*node.numbers))})"
            case op if op.startswith("to_"):
                return f"each<op::to<{TYPES[op.removeprefix('to_')]}>>({inputs})"
        return f"each<op::{node.op}>({inputs})"

    def _row(self, i: int, token: str) -> str:
        op, _, (length,), _ = self.graph.nodes[i]
        return f"a.v{i}.over_row<{op.removeprefix('row_').title()}, {length}>({token})"

    def _reducer(self, i: int) -> str:
        node = self.graph.nodes[i]
        over_tokens, over_channels, span = Extent(*node.numbers)
        if over_tokens:
            return f"OverTokens<{node.op.title()}, {span}, {str(bool(over_channels)).lower()}>"
        return f"OverChannels<{node.op.title()}, {span}>"

    def _store(self, index: int, cursor: str) -> str:
        value = self.graph.outputs[index].node
        # The store rounds, so it can take the place of a cast to its own type.
        if self.graph.nodes[value].op == f"to_{self.outputs[index].dtype}":
            (value,) = self.graph.nodes[value].inputs
        return f"a.y{index}.store(place, {cursor}, v{value});"


def _partials_row(extent: Extent) -> str:
    """Writes the row in the matrix of partials for the element at `place`."""
    if not extent.over_tokens:
        return "place.token"
    return "0" if extent.over_channels else f"place.channel / {extent.span}"


def _matrix(storage: Storage, access: Access) -> str:
    assert storage.dtype is not None
    terms = (f"Term<{s}, {size}>" if size else f"Term<{s}>" for s, size, *_ in access.channel_terms)
    return f"Matrix<{', '.join([TYPES[storage.dtype], str(storage.packed).lower(), *terms])}>"


def _block(lines: Iterable[str], depth: int = 1) -> str:
    """Indents lines to go between a pair of braces."""
    margin = "  " * depth
    body = "".join(f"\n{margin}  {line}" for line in lines)
    return body and f"{body}\n{margin}"
