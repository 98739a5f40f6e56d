"""The two kernels of the protocol in inbox.cuh: a matmul that sends its sums, and their adder."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from packmul.hardware import Hardware
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.epilogue import VECTOR_CHANNELS, Epilogue
from packmul.kernels.gemm.config import Config
from packmul.kernels.launch import (
    Arguments,
    Buffer,
    Parameters,
    Recipe,
    SmallKernel,
    Struct,
    pack,
    small_kernel,
)
from packmul.runtime import LaunchShape

MAX_RANKS = 16  # a thread holds a vector of each in its registers
MAX_SUMS = 1 << 26  # of a slot, so that an inbox's vectors can be counted in 32 bits
HEADER_WORDS = 32  # a cache line; all zero at first
EMPTY = -1  # every other word of an inbox between calls, as an int32

INBOXES = Struct("Inboxes", headers="Header*[kRanks]", rank="u32", slot_vectors="u32")
"""inbox.cuh declares it, since it has methods."""

_SUMMING = Struct(
    "Summing",
    y="Output::Bits*",
    alarm="u32*",  # in the host's memory; gets the failure
    patience="i64",  # in nanoseconds
    m="u32",
    n="u32",
    inboxes="Inboxes",
)
_THREADS = 128


@dataclass(frozen=True)
class SendingEpilogue(Epilogue):
    """Stores the sums into the inbox of every rank. Its `Arguments` are the packed inboxes."""

    out: torch.dtype = torch.float32
    ranks: int = field(kw_only=True)

    def objection(self, config: Config) -> str | None:
        """The first CTA ends the rank's turn, and with a workspace it may store nothing."""
        return "the fused all-reduce takes no workspace" if config.workspace else None

    def takes_fragments(self) -> bool:
        """Staged sums leave in whole cache lines, which suit a link between GPUs."""
        return False

    def registers(self, config: Config) -> int:
        return 2  # the turn

    def source(self) -> str:
        return (
            f"{_inbox_source(self.ranks)}"
            "using Arguments = Inboxes;\n"
            '#include "all_reduce/send.cuh"\n'
        )

    def describe(self) -> str:
        return f"send the sums to {self.ranks} ranks"


def count_vectors(m: int, n: int) -> int:
    return m * -(-n // VECTOR_CHANNELS)


def inbox_words(ranks: int, slot_vectors: int) -> int:
    return HEADER_WORDS + 2 * ranks * slot_vectors * VECTOR_CHANNELS


class Peers(NamedTuple):
    """What one rank's kernels know of an exchange."""

    inboxes: tuple[int, ...]  # their addresses, in rank order
    rank: int
    slot_vectors: int
    alarm: int  # its address
    patience: int

    def pack(self) -> Arguments:
        own_first = *self.inboxes[self.rank :], *self.inboxes[: self.rank]
        headers = pack(("Header*", address) for address in own_first)
        return INBOXES(headers=headers, rank=self.rank, slot_vectors=self.slot_vectors)


def add_sums(recipe: Recipe, peers: Peers, y: Buffer) -> None:
    """Follows a matmul with a `SendingEpilogue`."""
    hardware, m, n = recipe.hardware, y.rows, y.shape[-1]
    recipe.launch(
        sum_kernel(hardware, len(peers.inboxes), y.dtype, n),
        LaunchShape(-(-count_vectors(m, n) // _THREADS), _THREADS, dependent=hardware.has_tma),
        _SUMMING(y=y, alarm=peers.alarm, patience=peers.patience, m=m, n=n, inboxes=peers.pack()),
    )


def sum_kernel(hardware: Hardware, ranks: int, out: torch.dtype, n: int) -> SmallKernel:
    parameters: Parameters = {
        "Output": FLOAT_TYPES[out].cuda,
        "kThreads": _THREADS,
        "kSms": hardware.sms,
        "kAlignedOutput": n % VECTOR_CHANNELS == 0,
    }
    source = _inbox_source(ranks), parameters, _SUMMING, "all_reduce/sum.cuh"
    return small_kernel(hardware, "all_reduce", *source)


def _inbox_source(ranks: int) -> str:
    return (
        f"constexpr int kRanks = {ranks}, kHeaderBytes = {4 * HEADER_WORDS};\n"
        '#include "all_reduce/inbox.cuh"\n'
    )
