"""Facts about a GPU: what it can do, and how fast."""

import re
from dataclasses import dataclass

OLDEST_CAPABILITY = (8, 0)
OLDEST_SM = 10 * OLDEST_CAPABILITY[0] + OLDEST_CAPABILITY[1]
MAX_CLUSTER = 8  # the largest size that every GPU with clusters accepts
RESERVED_SHARED_BYTES = 1024  # the driver keeps this much for itself in every CTA
SHARED_UNIT = 128  # the bytes in which shared memory is handed out

TCGEN05, SCALED_TCGEN05, SCALED_MMA = "tcgen05", "block-scaled tcgen05", "block-scaled mma.sync"
TMA_MMA = "mma.sync with TMA"
"""It stands for TMA, clusters and PDL. Without them, kernels take the form of sm80's."""

_BLACKWELL_FEATURES = {
    (10, 0): (TCGEN05, SCALED_TCGEN05),
    (10, 3): (TCGEN05, SCALED_TCGEN05),
    (12, 0): (TMA_MMA, SCALED_MMA),
    (12, 1): (TMA_MMA, SCALED_MMA),
}
BUILDS_ON = {SCALED_TCGEN05: TCGEN05, SCALED_MMA: TMA_MMA}
"""The features that only block-scaled weights use, and the feature that each of them needs."""

_MAX_THREADS = {
    **dict.fromkeys([(8, 0), (9, 0), (10, 0), (10, 3)], 2048),
    **dict.fromkeys([(8, 6), (8, 7), (8, 9), (11, 0), (12, 0), (12, 1)], 1536),
}


@dataclass(frozen=True)
class Hardware:
    name: str
    capability: tuple[int, int]
    sms: int
    shared_bytes: int  # of one SM, as far as a single CTA can have it
    clock_hz: float
    memory_bytes_per_s: float
    cluster_capacity: tuple[int, ...] = ()
    """Entry `i` is how many clusters of `i + 1` CTAs run at once, when a CTA fills an SM.

    A cluster cannot leave its GPC, and GPCs differ in size, so this is less than `sms // size`.
    """
    untrusted: frozenset[str] = frozenset()
    """These of the `unproven` features must not be used."""
    bounds_waits: bool = False
    """Kernels trap if a barrier keeps them waiting, which ruins the process's CUDA context."""

    def __post_init__(self) -> None:
        if self.capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                f"{self.name} is {self.arch}; packmul needs sm_80 (Ampere) or later, or the CPU"
            )

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def has_tma(self) -> bool:
        """TMA, clusters and PDL (programmatic dependent launch) arrived together."""
        return self.capability >= (9, 0) and TMA_MMA not in self.untrusted

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0)

    @property
    def unproven(self) -> tuple[str, ...]:
        """The features for which our code has only ever been simulated."""
        if self.capability <= (9, 0):
            return ()
        return _BLACKWELL_FEATURES.get(self.capability, (TMA_MMA,))

    def offers(self, feature: str) -> bool:
        needed = {feature, BUILDS_ON.get(feature)}
        return feature in self.unproven and not needed & self.untrusted

    @property
    def has_block_scaled_mma(self) -> bool:
        return self.offers(SCALED_MMA)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def max_threads(self) -> int:
        """The threads that one SM holds. Every GPU holds 1,024, and sm107 no more."""
        return _MAX_THREADS.get(self.capability, 1024)

    @property
    def tensor_rate(self) -> int:
        """The 16-bit multiply-adds that one SM's tensor cores finish in a clock."""
        if re.search(r"\bH20\b", self.name):  # 148 TFLOPS from 78 SMs
            return 512
        if self.capability[0] in (10, 11):
            return 4096
        return {(8, 0): 1024, (9, 0): 2048}.get(self.capability, 512)

    @property
    def halves_float_sums(self) -> bool:
        """Whether an MMA that has float32 sums and no block scales runs at half the rate."""
        return "GeForce" in self.name  # 165 TFLOPS from the 128 SMs of an RTX 4090

    @property
    def mma_rate(self) -> int:
        """The rate through mma.sync, which cannot keep the larger tensor cores busy."""
        return min(self.tensor_rate, 1280)

    def clusters(self, size: int) -> int:
        """How many clusters of `size` CTAs run at once, when a CTA fills an SM."""
        if size == 1:
            return self.sms
        is_possible = self.has_tma and size <= len(self.cluster_capacity)
        return self.cluster_capacity[size - 1] if is_possible else 0

    def usable_sms(self, cluster: int) -> int:
        """Counts the SMs that clusters of this size can occupy at once."""
        return self.clusters(cluster) * cluster


def named(arch: object) -> Hardware:
    if not isinstance(arch, str) or arch not in NAMED:
        raise ValueError(f"arch is {arch!r}; it must be one of {', '.join(NAMED)}")
    return NAMED[arch]


def _capacity(*gpc_sms: int) -> tuple[int, ...]:
    return tuple(sum(sms // size for sms in gpc_sms) for size in range(1, MAX_CLUSTER + 1))


# One well-known card of each architecture, for planning and compiling without a GPU. The sizes of
# the GPCs vary from card to card; a real one is always queried.
NAMED = {
    card.arch: card
    for card in (
        Hardware("A100 80GB", (8, 0), 108, 164 << 10, 1.41e9, 2.04e12),
        Hardware("A10", (8, 6), 72, 100 << 10, 1.70e9, 0.60e12),
        Hardware("L40S", (8, 9), 142, 100 << 10, 2.52e9, 0.86e12),
        Hardware(
            "H100", (9, 0), 132, 228 << 10, 1.98e9, 3.35e12, (132, 66, 39, 30, 22, 17, 15, 15)
        ),
        Hardware("B200", (10, 0), 148, 228 << 10, 1.97e9, 7.7e12, _capacity(*[18] * 6, 20, 20)),
        Hardware("B300", (10, 3), 148, 228 << 10, 2.03e9, 7.7e12, _capacity(*[18] * 6, 20, 20)),
        Hardware(
            "GeForce RTX 5090", (12, 0), 170, 100 << 10, 2.41e9, 1.79e12, _capacity(*[16] * 10, 10)
        ),
        Hardware("GB10", (12, 1), 48, 100 << 10, 2.42e9, 0.273e12, _capacity(*[12] * 4)),
    )
}
