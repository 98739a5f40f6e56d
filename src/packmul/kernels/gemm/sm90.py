"""Describes sm90.cuh: the `wgmma` pipeline."""

import functools
from abc import abstractmethod

from packmul.kernels.gemm.base import Kernel, require
from packmul.layouts.tiles import TILE_K


class WarpgroupKernel(Kernel):
    """What the main loops for 16-bit and for 8-bit activations share."""

    NAME, ENTRY, FUNCTION = "wgmma", "sm90.cuh", "packmul_wgmma"
    USES_TMA = True

    @abstractmethod
    def _instructions(self) -> set[tuple[int, bool]]:
        """Returns the length of each wgmma that is needed, and whether it adds to its sums."""

    def _configure(self) -> None:
        config = self.config
        require(self.hardware.has_wgmma, f"wgmma needs sm_90, and this is {self.hardware.arch}")
        require(config.tokens in range(8, 257, 8), "tokens must be a multiple of 8, up to 256")
        require(config.channels % (64 * config.strips) == 0, "channels must be 64 * strips or more")
        require(config.parts == 1 or not config.persistent, "a persistent CTA has one part")
        require(not self.types.is_block_scaled, "wgmma takes no block-scaled operands")
        require(not config.scale_sums, "only the mma pipeline has scale_sums")

    def _plan_registers(self) -> None:
        super()._plan_registers()
        # ptxas checks each instruction against the share that a thread has before any setmaxnreg.
        require(
            max(self._instructions())[0] // 2 + 32 <= self.registers_at_launch,
            f"{self.config.tokens} tokens are too many for a CTA of {self.threads} threads",
        )

    def _params(self) -> dict[str, int | str]:
        """Each main loop sets its own. The other is parsed with these, and never runs."""
        return super()._params() | {
            "kBatchSteps": 1,
            "kWaitsEachKTile": False,
            "kSliceTokens": self.config.tokens,
            "kReadsAhead": False,
            "kCodesAreFragments": False,
        }

    def _instruction_source(self) -> str:
        head = "template <int kTokens, bool kAdds>\n"
        head += "DEVICE void wgmma(MmaSum* d, const u32* a, u64 b);\n"
        return head + "".join(self._instruction(*each) for each in sorted(self._instructions()))

    def _instruction(self, tokens: int, adds: bool) -> str:
        count, types = tokens // 2, self._operand_types()
        d, a = (
            ", ".join(f"%{i}" for i in span) for span in (range(count), range(count, count + 4))
        )
        constraint = ("+" if adds else "=") + ("f" if types[0] == "f32" else "r")
        sums = ", ".join(f'"{constraint}"(d[{i}])' for i in range(count))
        # Floats negate neither operand, and for 16 bits B must be said to be K-major.
        options = {"s8": "", "e4m3": ", 1, 1"}.get(types[2], ", 1, 1, 0")
        shape = f"m64n{tokens}k{32 // self.types.x.itemsize}"
        return (
            f"template <>\n"
            f"DEVICE void wgmma<{tokens}, {str(adds).lower()}>(MmaSum* d, const u32* a, u64 b) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.{shape}.{".".join(types)}"\n'
            f'      " {{{d}}}, {{{a}}}, %{count + 4}, {int(adds)}{options};"\n'
            f"      : {sums}\n"
            '      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));\n'
            "}\n"
        )


class WgmmaKernel(WarpgroupKernel):
    """The kernel for 16-bit activations."""

    def _configure(self) -> None:
        super()._configure()
        config = self.config
        self.waits_each_k_tile = len(self.lengths) > 1
        if config.parts == 1 and config.tokens * config.occupancy >= 128:
            self.stage_k = TILE_K // 2  # or too few stages would fit

    @functools.cached_property
    def batch_steps(self) -> int:
        """A batch has as many steps as there are registers for. On an H100, 2 gain 3% over 1, and
        4 another 2% at 64 tokens, but nothing below that."""
        spare = self.registers_available - self.registers_needed
        wanted = (1, 2, 4) if self.config.tokens > 32 else (1, 2)
        return max(n for n in wanted if self._loop_registers(n) - self._loop_registers() <= spare)

    def _loop_registers(self, batch_steps: int = 1) -> int:
        # As ptxas allocates them. Given fewer it does not spill, but serialises every wgmma.
        fragments = 8 * batch_steps if self.waits_each_k_tile else {1: 8, 2: 24, 4: 40}[batch_steps]
        m16_tile = self.config.tokens // 2 + self.decoder.registers + fragments
        return self.config.strips * m16_tile + (18 if self.waits_each_k_tile else 25)

    def _registers_wanted(self) -> int:
        # The largest tiles should not be left with batches of one step.
        steps = 2 if self.config.tokens > 192 else 1
        return self.registers_needed + self._loop_registers(steps) - self._loop_registers()

    def _instructions(self) -> set[tuple[int, bool]]:
        return {(tokens, True) for tokens in self.lengths}

    def _params(self) -> dict[str, int | str]:
        own = {"kBatchSteps": self.batch_steps, "kWaitsEachKTile": self.waits_each_k_tile}
        return super()._params() | own


class Wgmma8Kernel(WarpgroupKernel):
    """The kernel for 8-bit activations, which promotes its sums after each group."""

    @functools.cached_property
    def slice_tokens(self) -> int:
        """A slice is as long as there are registers for."""
        return max(size for size in self._slicings() if self._fits(size, ahead=False))

    @functools.cached_property
    def reads_ahead(self) -> bool:
        return self._fits(self.slice_tokens, ahead=True)

    def _slicings(self) -> list[int]:
        """Shorter slices than these cost more in waits than a longer tile gains."""
        tokens = self.config.tokens
        may_halve = tokens >= 128 and self.weight_tile.groups == 1
        return [tokens, 16 * -(-tokens // 32)] if may_halve else [tokens]

    def _fits(self, slice_tokens: int, ahead: bool) -> bool:
        more = self._loop_registers(slice_tokens, ahead) - self._loop_registers()
        return self.registers_needed + more <= self.registers_available

    def _loop_registers(self, slice_tokens: int = 0, ahead: bool = False) -> int:
        # ptxas scales one group's sums under the next one's wgmma.
        buffers = min(2, self.weight_tile.groups)
        sums = (self.config.tokens + buffers * (slice_tokens or min(self._slicings()))) // 2
        # Codes that have been decoded leave their registers to the next ones.
        bits = self.weight_tile.scheme.format.bits
        fragments = 16 * (ahead or bits < 8)
        scales = 4 * (self.weight_tile.groups - 1) + 6 * (self.types.x_scales == "block")
        # A long tile's bookkeeping fits the uniform registers, and a short one's does not.
        others = (8 if bits == 8 else 13) + 6 * (self.config.tokens <= 32)
        return sums + self.decoder.registers + fragments + scales + others

    def _registers_wanted(self) -> int:
        most = self._loop_registers(self.config.tokens, ahead=True)
        return self.registers_needed + most - self._loop_registers()

    def _instructions(self) -> set[tuple[int, bool]]:
        size = self.slice_tokens
        slices = {min(size, n - first) for n in self.lengths for first in range(0, n, size)}
        return {(tokens, adds) for tokens in slices for adds in (False, True)}

    def _configure(self) -> None:
        tokens = self.config.tokens
        require(self.config.strips == 1, "with 8-bit activations strips must be 1")
        require(tokens <= 32 or tokens % 16 == 0, "past 32, tokens must be a multiple of 16")
        super()._configure()

    def _params(self) -> dict[str, int | str]:
        is_byte = self.weight_tile.scheme.format.bits == 8
        return super()._params() | {
            "kSliceTokens": self.slice_tokens,
            "kReadsAhead": self.reads_ahead,
            "kCodesAreFragments": is_byte and self.types.x.is_floating_point,
        }
