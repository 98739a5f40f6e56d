"""Describes traced.cuh and partials.cuh: the epilogue of a traced function."""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from packmul.epilogues.graph import Extent
from packmul.epilogues.source import Formula
from packmul.kernels.epilogue import VECTOR_CHANNELS, Epilogue
from packmul.kernels.gemm.config import Config
from packmul.layouts.tiles import MMA_CHANNELS

_AHEAD_REGISTERS = 16  # as in traced.cuh
_DECODER_REGISTERS = 8  # the fewest that come free when the main loop ends
# Operations in a thread's code: 64 nodes on 128 sums. Three times as many take minutes to compile.
_MAX_UNROLLED = 64 * 128
_MODEST_TOKENS = 64  # such a tile stays allowed, so that some kernel always fits
MAX_UNIT = 32 * 4 // MMA_CHANNELS  # a warp's channels, over those of the narrowest segment


class Partials(NamedTuple):
    """One reduction's part of the workspace. All but `rows` is `Partials` in matrix.cuh."""

    rows: int
    token_step: int
    channel_step: int
    row_cells: int
    unit: int = MAX_UNIT


@dataclass(frozen=True)
class FusedEpilogue(Epilogue):
    """Evaluates a formula on the sums. `out` is the call's `out_dtype`."""

    formula: Formula = field(kw_only=True)
    releases_early: bool = False  # the next kernel may start as soon as the previous one has ended

    def objection(self, config: Config) -> str | None:
        graph = self.formula.graph
        if config.channels % graph.group_span:
            return f"a tile must hold whole groups, which span {graph.group_span} channels"
        if self._rows(config) % 1:
            return "the epilogue needs the math threads to cover whole tokens"
        sums = config.tokens / (self._rows(config) * config.storing_ctas) * graph.vector_channels
        if config.tokens > _MODEST_TOKENS and sums * len(graph.tile_nodes) > _MAX_UNROLLED:
            return "the epilogue is too long to unroll over so many tokens"
        return None

    def takes_fragments(self) -> bool:
        """Operands that vary by token are read faster in the long rows of shared memory."""
        graph = self.formula.graph
        is_local = graph.vector_channels == VECTOR_CHANNELS >= graph.group_span
        reduces = graph.reductions or graph.tile_rows
        return is_local and not reduces and not self.formula.load_registers(by_token=True)

    def needs_empty_tiles(self) -> bool:
        return any(extent.over_tokens for extent in self._extents)

    def registers(self, config: Config) -> int:
        """Some operands are requested before the sums have made room for them."""
        fixed, vector = map(self.formula.load_registers, (False, True))
        if config.persistent and config.math_warps <= 8 and config.occupancy == 1:  # kEarly
            return fixed + (vector and -(-_AHEAD_REGISTERS // vector) * vector)
        return max(0, fixed + 2 * vector - _DECODER_REGISTERS)

    def shared_bytes(self, config: Config) -> int:
        """Operands' rows leave a number for each token, and reductions over tokens pass one vector
        of each thread through shared memory."""
        vectors = int(self._rows(config)) * config.channels if self.needs_empty_tiles() else 0
        return 4 * (len(self.formula.graph.tile_rows) * config.tokens + vectors)

    def source(self) -> str:
        formula = self.formula
        lines = [
            f"constexpr int kVectorChannels = {formula.graph.vector_channels};",
            f"constexpr int kOperandRows = {len(formula.graph.tile_rows)};",
            f"constexpr bool kReleasesEarly = {str(self.releases_early).lower()};",
            '#include "epilogue/matrix.cuh"',
            formula.arguments(),
            '#include "epilogue/partials.cuh"',
            formula.tile_source(),
            '#include "epilogue/traced.cuh"\n',
        ]
        return "\n".join(lines)

    def describe(self) -> str:
        graph = self.formula.graph
        second = "\nA second kernel finishes the reductions." if graph.reductions else ""
        return f"{graph}{second}"

    def partials(self, config: Config, m: int, n: int, m_tiles: int) -> list[Partials]:
        """Returns each reduction's matrix, as the table in partials.cuh has it."""
        vector = self.formula.graph.vector_channels
        lanes = math.gcd(config.channels // vector, 32)
        segments, sets = -(-n // (lanes * vector)), m_tiles * config.storing_ctas
        matrices = []
        for over_tokens, over_channels, span in self._extents:
            if not over_tokens:
                matrices.append(Partials(m, segments, 1, segments, unit=32 // lanes))
            elif over_channels:
                matrices.append(Partials(1, segments, 1, sets * segments))
            else:
                matrices.append(Partials(n // span, 1, sets, sets))
        return matrices

    @functools.cached_property
    def _extents(self) -> list[Extent]:
        graph = self.formula.graph
        return [Extent(*graph.nodes[i].numbers) for i in graph.reductions]

    def _rows(self, config: Config) -> float:
        """Counts the tokens that the math threads cover at once, with a vector each."""
        return 32 * config.math_warps * self.formula.graph.vector_channels / config.channels
