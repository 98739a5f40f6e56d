"""Describes wgmma.cuh."""

import functools
from collections.abc import Callable

from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.kernel import LOADER_WARPS, Kernel, Launch, require
from packmul.kernels.memory_map import Ring
from packmul.layouts.records import BLOCK_K
from packmul.runtime import Gpu

_BOX_K = 64  # the 128 bytes that the swizzle spans
_LOADER_REGISTERS = 32
_PARAMETERS_ALIGNMENT = 64  # the tensor map's, which pads the whole struct


class WgmmaKernel(Kernel):
    NAME = "wgmma"
    BULK_ACTIVATIONS = True

    @property
    def threads(self) -> int:
        return 32 * (self.math_warps + (4 if self._donates_registers else LOADER_WARPS))

    def _loop_registers(self, batch_steps: int = 1) -> int:
        # As ptxas allocates them. Given fewer it does not spill, but serialises every wgmma.
        fragments = {1: 8, 2: 24, 4: 40}[batch_steps]
        strip = self.config.tokens // 2 + self.decoder.registers + fragments
        return self.config.strips * strip + 25

    @property
    def registers_available(self) -> int:
        if not self._donates_registers:
            return super().registers_available
        share = (self._register_pool - _LOADER_REGISTERS) // (self.math_warps // 4)
        return min(232, share // 8 * 8)

    @property
    def batch_steps(self) -> int:
        """As many as there are registers for. On an H100, 2 gain 3% over 1, and 4 another 2% at
        64 tokens, but nothing below that."""
        spare = self.registers_available - self.registers_needed
        wanted = (1, 2, 4) if self.config.tokens > 32 else (1, 2)
        return max(n for n in wanted if self._loop_registers(n) - self._loop_registers() <= spare)

    @property
    def _register_pool(self) -> int:
        """The registers of one thread from each warpgroup."""
        return self.threads // 128 * self._register_limit(self.threads)

    def _bind(self, gpu: Gpu, launch: Callable[[bytes], None], m: int, k: int) -> Launch:
        box = self.config.tokens, _BOX_K

        @functools.lru_cache(maxsize=32)  # torch's allocator cycles through a few addresses
        def x_map(x: int, x_stride: int) -> bytes:
            return gpu.tensor_map(x, (m, k), 2 * x_stride, box)

        return lambda problem, x, x_stride: launch(
            x_map(x, x_stride) + problem + bytes(-len(problem) % _PARAMETERS_ALIGNMENT)
        )

    @functools.cached_property
    def _donates_registers(self) -> bool:
        wanted = self.registers_needed
        if (
            self.config.tokens > 192
        ):  # the largest tiles should not be left with batches of one step
            wanted += self._loop_registers(2) - self._loop_registers()
        return wanted > self._register_limit(32 * (self.math_warps + LOADER_WARPS))

    def _check_pipeline(self) -> None:
        config = self.config
        require(self.hardware.has_wgmma, f"wgmma needs sm_90, and this is {self.hardware.arch}")
        require(config.tokens in range(8, 257, 8), "tokens must be a multiple of 8, up to 256")
        require(config.channels % (64 * config.strips) == 0, "channels must be 64 * strips or more")
        require(config.parts == 1 or not config.persistent, "a persistent block has one part")
        require(not config.scale_sums, "only the mma pipeline has scale_sums")
        # ptxas checks each instruction against the share that a thread has before any donation.
        require(
            config.tokens // 2 + 32 <= self._register_limit(self.threads),
            f"{config.tokens} tokens are too many for a block of {self.threads} threads",
        )

    def _activation_ring(self) -> Ring:
        config = self.config
        # Large tiles take half a block at a time, or too few slots would fit.
        halves = config.parts == 1 and config.tokens * config.occupancy >= 128
        slot_k = _BOX_K if halves else config.parts * BLOCK_K
        return Ring(config.tokens * 2 * slot_k, slot_k)

    def _instruction_source(self) -> str:
        x, count = FLOAT_TYPES[self.types.x].ptx, self.config.tokens // 2
        d, a = (
            ", ".join(f"%{i}" for i in span) for span in (range(count), range(count, count + 4))
        )
        sums = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        # The trailing constants: add to d, negate neither operand, B is K-major.
        return (
            f"DEVICE void wgmma(float (&d)[{count}], const u32 (&a)[4], u64 b) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{x}.{x}"\n'
            f'      " {{{d}}}, {{{a}}}, %{count + 4}, 1, 1, 1, 0;"\n'
            f"      : {sums}\n"
            '      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));\n'
            "}\n"
        )

    def _constants(self) -> dict[str, int | bool]:
        return {
            **super()._constants(),
            "kBatchSteps": self.batch_steps,
            "kMathRegisters": self.registers_available,
            "kLoaderRegisters": self._register_pool
            - self.math_warps // 4 * self.registers_available,
        }
