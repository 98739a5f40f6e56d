"""Describes all_reduce.cuh and its two kernels: a matmul that sends its sums, and their adder."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from packmul.hardware import Hardware
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.epilogue import VECTOR_CHANNELS, Epilogue
from packmul.kernels.gemm.config import Config
from packmul.kernels.sources import headers
from packmul.runtime import LaunchShape, Program

SUMMING = struct.Struct("2Q q 2I")
"""`Summing`, up to its inboxes: y, the alarm; the patience in nanoseconds; m, n."""

MAX_RANKS = 16  # a thread holds a run of each in its registers
MAX_SUMS = 1 << 26  # of a slot, so that an inbox's runs can be counted in 32 bits
HEADER_WORDS = 32  # a cache line; all zero at first
EMPTY = -1  # every other word of an inbox between calls, as an int32

_THREADS = 128


@dataclass(frozen=True)
class SendingEpilogue(Epilogue):
    """Stores the sums into the inbox of every rank. Its `Arguments` are the packed inboxes."""

    out: torch.dtype = torch.float32
    ranks: int = field(kw_only=True)

    def takes_fragments(self) -> bool:
        """Staged sums leave in whole cache lines, which suit a link between GPUs."""
        return False

    def registers(self, config: Config) -> int:
        return 2  # the turn

    def source(self) -> str:
        return (
            f"{_inbox_source(self.ranks)}\n"
            "using Arguments = Inboxes;\n"
            '#include "all_reduce/send.cuh"\n'
        )

    def describe(self) -> str:
        return f"send the sums to {self.ranks} ranks"


def count_runs(m: int, n: int) -> int:
    return m * -(-n // VECTOR_CHANNELS)


def inbox_words(ranks: int, slot_runs: int) -> int:
    return HEADER_WORDS + 2 * ranks * slot_runs * VECTOR_CHANNELS


def pack_inboxes(addresses: Sequence[int], rank: int, slot_runs: int) -> bytes:
    """`Inboxes`, from their addresses in rank order."""
    own_first = *addresses[rank:], *addresses[:rank]
    return struct.pack(f"{len(addresses)}Q 2I", *own_first, rank, slot_runs)


def sum_program(hardware: Hardware, ranks: int, out: torch.dtype, n: int) -> Program:
    lines = [
        _inbox_source(ranks),
        f"using Output = {FLOAT_TYPES[out].cuda};",
        f"constexpr int kThreads = {_THREADS}, kSms = {hardware.sms};",
        f"constexpr bool kAlignedOutput = {str(n % VECTOR_CHANNELS == 0).lower()};",
        '#include "all_reduce/sum.cuh"\n',
    ]
    return Program("packmul_all_reduce", "\n".join(lines), headers())


def sum_shape(hardware: Hardware, m: int, n: int) -> LaunchShape:
    blocks = -(-count_runs(m, n) // _THREADS)
    return LaunchShape(blocks, _THREADS, dependent=hardware.has_tma)


def _inbox_source(ranks: int) -> str:
    return (
        f"constexpr int kRanks = {ranks}, kHeaderBytes = {4 * HEADER_WORDS};\n"
        '#include "all_reduce/inbox.cuh"'
    )
