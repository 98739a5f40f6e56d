"""The modifiers and operands that several `tcgen05` instructions share."""

from ptxsim.decoding import Instruction
from ptxsim.faults import IllegalOperation, Unsupported
from ptxsim.machine import Cta, Warp
from ptxsim.shared import RANK_SHIFT


def need_tensor_memory(i: Instruction) -> None:
    i.need_family(100, 110)


def take_whole_warp(i: Instruction) -> None:
    need_tensor_memory(i)
    i.need("sync")
    i.need("aligned")
    i.aligned()


def take_group(i: Instruction) -> int:
    """The number of CTAs that work together."""
    need_tensor_memory(i)
    group = int(i.need("cta_group::1", "cta_group::2")[-1])
    if i.symbols.cta_group not in (None, group):
        raise Unsupported("a kernel may not mix .cta_group::1 and .cta_group::2")
    i.symbols.cta_group = group
    return group


def ctas_of(warp: Warp, group: int) -> list[Cta]:
    """The warp's CTA, or its pair with the even rank first."""
    if group == 1:
        return [warp.cta]
    if len(warp.cluster.ctas) % 2:
        raise IllegalOperation(f".cta_group::2 in a cluster of {len(warp.cluster.ctas)}")
    even = warp.cta.rank & ~1
    return [warp.cluster.cta_at(rank << RANK_SHIFT) for rank in (even, even + 1)]


def check_descriptor(descriptor: int) -> int:
    """Checks the descriptor of a matrix in shared memory."""
    if descriptor >> 46 & 7 != 1:
        raise IllegalOperation(f"bits 48..46 of the matrix descriptor {descriptor:#x} must hold 1")
    if descriptor & 0x1FE0_0000_C000_C000:
        raise IllegalOperation(f"the matrix descriptor {descriptor:#x} has reserved bits set")
    if descriptor & (1 << 52 | 1 << 61):
        raise Unsupported("a matrix descriptor with an absolute offset or 32-byte atoms")
    return descriptor
