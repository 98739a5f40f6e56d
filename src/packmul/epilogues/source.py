"""Generates the CUDA of a graph: one line a node, in the terms of kernels/runs.cuh.

Every name in it is made from a node's or an output's number. None comes from the user.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from packmul.epilogues.dtypes import TYPES
from packmul.epilogues.graph import REDUCTIONS, Access, Extent, Graph, Output, constant_value

_FORMULA = """\
struct Formula {{
  static constexpr int kTileRegisters = {tile_registers}, kRunRegisters = {run_registers};
  static constexpr bool kPrefetches = {prefetches};

  struct TileLoads {{  // the same for every token
{tile_loads}
  }};

  struct RunLoads {{
{run_loads}
  }};
{reductions}
  static DEVICE void prefetch(const Arguments& a, const Place& place) {{
{prefetch}
  }}

  DEVICE void apply(const Arguments& a, int m, const Place& place, const Run<kRunChannels>& acc,
                    const TileLoads& tile, const RunLoads& run) {{
{apply}
  }}

  DEVICE void close(const Arguments& a, const Place& place, int slot) {{
{close}
  }}
}};
"""


class Storage(NamedTuple):
    """How the tensor behind a load or an output lies in memory."""

    dtype: str | None  # None is a Python number, passed by value
    itemsize: int
    packed: bool  # every run of it is whole, dense and aligned


@dataclass(frozen=True)
class Formula:
    """A graph, and as much about its tensors as a kernel is compiled for."""

    graph: Graph
    loads: tuple[Storage, ...]  # in the order of `graph.loads`
    outputs: tuple[Storage, ...]

    def load_registers(self, by_token: bool) -> int:
        """That the operands of one run take, those that vary by token or those that do not."""
        registers = 0
        for i in self._tile_loads(by_token):
            storage, count = self._storage[i], self.graph.run_count(self.graph.loads[i].span)
            registers += -(-count * storage.itemsize // 4) if storage.packed else count
        return registers

    def arguments(self) -> str:
        """The struct of run-time values: eight bytes each, and those that change by call first."""
        graph = self.graph
        fields = [
            f"const {TYPES[storage.dtype]}::Bits* v{i};" if storage.dtype else f"double v{i};"
            for i, storage in self._storage.items()
        ]
        fields += [f"{_type(storage)}::Bits* y{i};" for i, storage in enumerate(self.outputs)]
        fields += [f"float* v{i};" for i in graph.reductions]
        accesses = {f"v{i}": access for i, access in graph.loads.items()}
        accesses |= {f"y{i}": output.access for i, output in enumerate(graph.outputs)}
        fields += [
            f"i64 {name}_steps[{len(at.terms)}];" for name, at in accesses.items() if at.terms
        ]
        lines = [
            "struct Grid {  // of the partials",
            "  i64 segments, slots, unit;",
            "};",
            "struct Arguments {",
            _indent([*fields, "Grid grid;"], 2),
            "};\n",
        ]
        return "\n".join(lines)

    def tile_source(self) -> str:
        """What fused.cuh runs in the matmul's kernel."""
        graph = self.graph
        apply = [self._tile_statement(i) for i in graph.tile_nodes]
        apply += [self._store(i) for i, y in enumerate(graph.outputs) if not graph.is_total(y)]
        prefetch = [
            f"prefetch_global_l2({self._address(f'v{i}', graph.loads[i], 'place.channel')});"
            for i in self._tile_loads(by_token=True)
            if graph.loads[i].channel_terms
        ]
        members = [f"{self._reducer(i)} v{i};" for i in graph.reductions]
        return _FORMULA.format(
            tile_registers=self.load_registers(by_token=False),
            run_registers=self.load_registers(by_token=True),
            prefetches=str(bool(prefetch)).lower(),
            tile_loads=_indent(self._loader(by_token=False)),
            run_loads=_indent(self._loader(by_token=True)),
            reductions=f"\n{_indent(members, 2)}\n" if members else "",
            prefetch=_indent(prefetch),
            apply=_indent(apply),
            close=_indent(f"v{i}.close(place, slot, a.v{i}, a.grid);" for i in graph.reductions),
        ).replace("{\n\n  }", "{}")

    def totals_source(self) -> str:
        """What totals.cuh runs once the reductions' partials are in."""
        lines = [
            "DEVICE void store_totals(const Arguments& a, int m, u32 n, u32 index, bool wanted) {"
        ]
        for i, output in enumerate(self.graph.outputs):
            if self.graph.is_total(output):
                lines += ["  " + line for line in self._total(i, output)]
        return "\n".join([*lines, "}\n"])

    @cached_property
    def _storage(self) -> dict[int, Storage]:
        return dict(zip(self.graph.loads, self.loads, strict=True))

    def _tile_loads(self, by_token: bool) -> list[int]:
        return [
            i
            for i, access in self.graph.loads.items()
            if i in self.graph.tile_nodes and self._storage[i].dtype and access.by_token == by_token
        ]

    def _loader(self, by_token: bool) -> list[str]:
        loads = self._tile_loads(by_token)
        members = [f"{_stored(self._storage[i], self.graph.loads[i])} v{i};" for i in loads]
        body = [f"  {self._load(f'v{i}', i)}" for i in loads]
        return [*members, "DEVICE void load(const Arguments& a, const Place& place) {", *body, "}"]

    def _tile_statement(self, i: int) -> str:
        node = self.graph.nodes[i]
        if node.op in REDUCTIONS:
            return f"v{i}.add(place, v{node.inputs[0]}, a.v{i}, a.grid);"
        if node.access and self._storage[i].dtype:
            return f"const auto v{i} = {'run' if node.access.by_token else 'tile'}.v{i}.values();"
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
            node = self.graph.nodes[i]
            if node.access and self._storage[i].dtype:
                yield f"  {_stored(self._storage[i], node.access)} bits{i};"
                yield f"  {self._load(f'bits{i}', i)}"
                yield f"  const auto v{i} = bits{i}.values();"
            else:
                yield f"  const auto v{i} = {self._expression(i)};"
        yield f"  {self._store(index)}"
        yield "}"

    def _expression(self, i: int) -> str:
        node = self.graph.nodes[i]
        inputs = ", ".join(f"v{each}" for each in node.inputs)
        match node.op:
            case "acc":
                return "acc"
            case "tokens":
                return "Run<1>{float(m)}"
            case "load":
                return f"Run<1>{{float(a.v{i})}}"
            case "constant" if math.isfinite(value := constant_value(node)):
                return f"Run<1>{{{value:.8e}f}}"  # nine digits tell any two fp32 numbers apart
            case "constant":
                return f"Run<1>{{__uint_as_float({node.numbers[0]:#x})}}"
            case "pick" | "group_amax":
                return f"{node.op}<{', '.join(map(str, node.numbers))}>({inputs})"
            case op if op in REDUCTIONS:
                return f"total<{op.title()}>({_row(f'a.v{i}', Extent(*node.numbers))})"
            case op if op.startswith("to_"):
                return f"each<op::to<{TYPES[op.removeprefix('to_')]}>>({inputs})"
        return f"each<op::{node.op}>({inputs})"

    def _reducer(self, i: int) -> str:
        node = self.graph.nodes[i]
        over_tokens, over_channels, span = Extent(*node.numbers)
        if over_tokens:
            return f"OverTokens<{node.op.title()}, {span}, {str(bool(over_channels)).lower()}>"
        return f"OverChannels<{node.op.title()}, {span}>"

    def _load(self, name: str, i: int) -> str:
        return f"{name}.load(place, {self._locator(f'v{i}', self.graph.loads[i])});"

    def _store(self, index: int) -> str:
        output, storage = self.graph.outputs[index], self.outputs[index]
        node = self.graph.nodes[output.node]
        # The store rounds, so it can take the place of a cast to its own type.
        is_cast = node.op == f"to_{storage.dtype}"
        value = f"v{node.inputs[0] if is_cast else output.node}"
        address = self._locator(f"y{index}", output.access)
        return f"{_stored(storage, output.access)}::store(place, {value}, {address});"

    def _locator(self, name: str, access: Access) -> str:
        return f"[&](u32 channel) {{ return {self._address(name, access, 'channel')}; }}"

    def _address(self, name: str, access: Access, channel: str) -> str:
        parts = [f"a.{name}"]
        for i, (span, size, _, _) in enumerate(access.terms):
            index = channel if span else "place.token"
            index += (f" / {span}" if span > 1 else "") + (f" % {size}" if size else "")
            parts.append(f"{index} * a.{name}_steps[{i}]")
        return " + ".join(parts)


def _row(cells: str, extent: Extent) -> str:
    """The arguments of `total`. partials.cuh has the three arrangements."""
    if not extent.over_tokens:
        return f"{cells} + place.token * a.grid.segments, a.grid.segments, a.grid.unit"
    if extent.over_channels:
        return f"{cells}, a.grid.segments * a.grid.slots"
    return f"{cells} + place.channel / {extent.span} * a.grid.slots, a.grid.slots"


def _type(storage: Storage) -> str:
    assert storage.dtype is not None
    return TYPES[storage.dtype]


def _stored(storage: Storage, access: Access) -> str:
    return f"Stored<{_type(storage)}, {access.span}, {str(storage.packed).lower()}>"


def _indent(lines: Iterable[str], spaces: int = 4) -> str:
    return "\n".join(" " * spaces + line for line in lines)
