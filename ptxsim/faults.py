"""Everything that the simulator reports about a kernel."""


class Fault(Exception):
    """The kernel broke a rule. `place` names the CTA, the warp and the source line."""

    place = ""

    def __str__(self) -> str:
        return super().__str__() + (f"\n  {self.place}" if self.place else "")


class Unsupported(Fault):
    """PTX that the simulator does not know. It is never skipped or guessed at."""


class OutOfBounds(Fault):
    """An access outside mapped memory, to read-only memory, or to a CTA that may be gone."""


class Misaligned(Fault):
    """An address or a size that is not a multiple of what the instruction needs."""


class Race(Fault):
    """Two accesses to the same bytes, one of them a write, with nothing to order them."""


class RegisterHazard(Fault):
    """A register was touched while an asynchronous MMA owned it."""


class BarrierMisuse(Fault):
    """A barrier was used uninitialised, or got arrivals that it does not expect."""


class TensorMemoryMisuse(Fault):
    """Tensor memory was leaked, or used where it is unallocated, unwritten or out of reach."""


class Deadlock(Fault):
    """No warp can go on, or one never stops."""


class DependentLaunchViolation(Fault):
    """A dependent launch could have collided with the kernel before it."""


class IllegalOperation(Fault):
    """A trap, or an instruction executed in a way that PTX leaves undefined."""
