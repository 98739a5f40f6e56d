"""Describes sm90.cuh: the `wgmma` pipeline."""

import contextlib

from packmul.kernels.gemm.base import Infeasible, Kernel, require
from packmul.kernels.gemm.shared_memory import SharedMemory
from packmul.layouts.tiles import TILE_K

_WGMMA = """\
template <>
DEVICE void wgmma<{tokens}, {adds}>(MmaSum* d, {a_type} a, u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}k{k}.{types}"
      " {{{d}}}, {a}, {b}, {adds}{options};"
      : {sums}
      : {a_values}, "l"(b));
}}
"""


class WarpgroupKernel(Kernel):
    """What the main loops share. Each sets its own parameters, and leaves the others'."""

    ENTRY, FUNCTION = "sm90.cuh", "packmul_wgmma"
    USES_TMA = True
    A_TYPE = "const u32*"  # operand A is four registers, or else the u64 of a descriptor

    def _configure(self) -> None:
        config = self.config
        require(self.hardware.has_wgmma, f"wgmma needs sm_90, and this is {self.hardware.arch}")
        require(config.tokens in range(8, 257, 8), "tokens must be a multiple of 8, up to 256")
        require(config.channels % (64 * config.strips) == 0, "channels must be 64 * strips or more")
        is_length = self.types.x_bits == 16 or config.tokens <= 32 or config.tokens % 16 == 0
        require(is_length, "past 32, tokens must be a multiple of 16")
        require(config.parts == 1 or not config.persistent, "a persistent CTA has one part")
        require(not self.types.is_block_scaled, "wgmma takes no block-scaled operands")
        require(not config.scale_sums, "only the mma pipeline has scale_sums")
        self.batch_steps, self.waits_each_k_tile = 1, False
        self.slice_tokens, self.reads_ahead = config.tokens, False

    def _may_store_by_tma(self) -> bool:
        """TMA could not leave out the rows of the next expert."""
        is_alone = self.config.parts == self.config.split == self.config.strips == 1
        return is_alone and not self.types.grouped and self.types.epilogue.takes_tma_stores()

    def _has_room(self, loop_registers: int) -> bool:
        """Tells whether a main loop that needs more registers than the leanest still fits."""
        more = loop_registers - self._loop_registers()
        return self.registers_needed + more <= self.registers_available

    def _check_length(self) -> None:
        """ptxas checks each instruction against what a thread has before any setmaxnreg."""
        require(
            self.slice_tokens // 2 + 32 <= self.registers_at_launch,
            f"{self.config.tokens} tokens are too many for a CTA of {self.threads} threads",
        )

    def _params(self) -> dict[str, int | str]:
        is_fp8 = self.types.x_bits == 8 and self.types.x.is_floating_point
        return super()._params() | {
            "kBatchSteps": self.batch_steps,
            "kWaitsEachKTile": self.waits_each_k_tile,
            "kSliceTokens": self.slice_tokens,
            "kReadsAhead": self.reads_ahead,
            "kCodesAreFragments": is_fp8 and self.weight_tile.scheme.format.bits == 8,
        }

    def _instruction_source(self) -> str:
        size = self.slice_tokens
        slices = {min(size, n - first) for n in self.lengths for first in range(0, n, size)}
        ways = (0, 1) if self.scales_sums else (1,)  # a group's first wgmma starts from zero
        head = "template <int kTokens, bool kAdds>\n"
        head += f"DEVICE void wgmma(MmaSum* d, {self.A_TYPE} a, u64 b);\n"
        return head + "".join(self._wgmma(n, adds) for n in sorted(slices) for adds in ways)

    def _wgmma(self, tokens: int, adds: int) -> str:
        count, types = tokens // 2, self._operand_types()
        constraint = ("+" if adds else "=") + ("f" if types[0] == "f32" else "r")
        a = ['"l"(a)'] if self.A_TYPE == "u64" else [f'"r"(a[{i}])' for i in range(4)]
        registers = ", ".join(f"%{count + i}" for i in range(len(a)))
        return _WGMMA.format(
            tokens=tokens,
            adds=adds,
            k=32 // self.types.x.itemsize,
            types=".".join(types),
            d=", ".join(f"%{i}" for i in range(count)),
            a_type=self.A_TYPE,
            a=f"{{{registers}}}" if len(a) > 1 else registers,
            a_values=", ".join(a),
            b=f"%{count + len(a)}",
            # Floats negate neither operand, and for 16 bits B must be said to be K-major.
            options=", 1, 1, 0" if self.types.x_bits == 16 else ", 1, 1" * (types[0] == "f32"),
            sums=", ".join(f'"{constraint}"(d[{i}])' for i in range(count)),
        )


class WgmmaKernel(WarpgroupKernel):
    """The kernel for 16-bit activations and for whole sums of 8 bits, which it never promotes."""

    def _configure(self) -> None:
        config = self.config
        super()._configure()
        self.waits_each_k_tile, self.scales_sums = len(self.lengths) > 1, False
        is_long = config.parts == 1 and config.tokens * config.occupancy >= 128
        if is_long and self.types.x_bits == 16:
            self.stage_k = TILE_K // 2  # or too few stages would fit

    def _plan_memory(self) -> SharedMemory:
        """TMA stores gain a persistent CTA 1 to 4% on an H100, unless too few stages are left.

        They gain nothing where sums are promoted, or where no other tile follows.
        """
        config, memory, stores = self.config, super()._plan_memory(), self.stores
        if self._may_store_by_tma() and config.persistent and config.occupancy == 1:
            self.stores = "tma"
            with contextlib.suppress(Infeasible):
                x, weights, *_ = staged = super()._plan_memory()
                if min(x.stages, weights.stages) >= 3 and x.depth >= 2 * TILE_K:
                    return staged
        self.stores = stores
        return memory

    def _loop_registers(self, batch_steps: int = 1) -> int:
        # As ptxas allocates them. Given fewer it does not spill, but serialises every wgmma.
        fragments = 8 * batch_steps if self.waits_each_k_tile else {1: 8, 2: 24, 4: 40}[batch_steps]
        m16_tile = self.config.tokens // 2 + self.decoder.registers + fragments
        return self.config.strips * m16_tile + (18 if self.waits_each_k_tile else 25)

    def _decodes_ahead(self, batch_steps: int) -> bool:
        """Where a stage of x takes four batches, ptxas keeps more sets of fragments than two."""
        is_four = self.stage_k // self.config.parts == 4 * 16 * batch_steps
        return is_four and self.waits_each_k_tile and self.types.x_bits == 16

    def _fits(self, batch_steps: int) -> bool:
        """Tells whether batches of so many steps compile cleanly."""
        # Decoding ahead takes 8, and ptxas puts no operand in the first 24 registers or the last 2.
        operands = self.config.strips * (self.config.tokens // 2 + 8 * batch_steps + 8)
        is_tight = self._decodes_ahead(batch_steps) and operands + 26 > self.registers_available
        return not is_tight and self._has_room(self._loop_registers(batch_steps))

    def _registers_wanted(self) -> int:
        # The largest tiles should not be left with batches of one step, nor long ones of experts.
        is_ahead = self._decodes_ahead(2) and self.config.tokens > 64
        steps = 2 if is_ahead or self.config.tokens > 192 else 1
        more = self._loop_registers(steps) - self._loop_registers() + 8 * is_ahead
        return self.registers_needed + more

    def _plan_registers(self) -> None:
        super()._plan_registers()
        # On an H100, 2 steps gain 3% over 1, and 4 another 2% at 64 tokens, but nothing below that.
        wanted = (1, 2, 4) if self.config.tokens > 32 and self.types.x_bits == 16 else (1, 2)
        fitting = [n for n in wanted if self._fits(n)]
        self.batch_steps, self.may_spill = max(fitting, default=1), not fitting
        self._check_length()


class Wgmma8Kernel(WarpgroupKernel):
    """The kernel for 8-bit activations, which promotes its sums after each group."""

    def _configure(self) -> None:
        tokens = self.config.tokens
        require(self.config.strips == 1, "with 8-bit activations strips must be 1")
        super()._configure()
        # Shorter slices than these cost more in waits than a longer tile gains.
        may_halve = tokens >= 128 and self.decoder.sum_groups == 1
        self._slicings = [tokens, 16 * -(-tokens // 32)] if may_halve else [tokens]

    def _loop_registers(self, slice_tokens: int = 0, ahead: bool = False) -> int:
        groups, bits = self.decoder.sum_groups, self.weight_tile.scheme.format.bits
        types, tokens, size = self.types, self.config.tokens, slice_tokens or min(self._slicings)
        buffers = min(2, groups)  # ptxas scales one group's sums under the next one's wgmma
        sums = (tokens + buffers * size) // 2
        # Codes that have been decoded leave their registers to the next ones.
        fragments = 16 * (ahead or bits < 8)
        if ahead and bits == 8:  # the loop is unrolled twice, as codes alternate between two sets
            fragments += 14 * types.grouped if size < tokens else 2 * (types.x_scales == "token")
        scales = 4 * (groups - 1) + 6 * (types.x_scales == "block")
        # A long tile's bookkeeping fits the uniform registers, and a short one's does not.
        others = (8 if bits == 8 else 13) + 6 * (tokens <= 32)
        return sums + self.decoder.registers + fragments + scales + others

    def _registers_wanted(self) -> int:
        most = self._loop_registers(self.config.tokens, ahead=True)
        return self.registers_needed + most - self._loop_registers()

    def _plan_registers(self) -> None:
        super()._plan_registers()
        fitting = (n for n in self._slicings if self._has_room(self._loop_registers(n)))
        self.slice_tokens = max(fitting)
        self.reads_ahead = self._has_room(self._loop_registers(self.slice_tokens, ahead=True))
        self._check_length()
        if (size := self.slice_tokens) > 64:  # ptxas then lays no shorter slice over the first
            rest = max((n % size for n in self.lengths if n > size), default=0)
            self.may_spill = not self._has_room(self._loop_registers(size) + rest // 2)
