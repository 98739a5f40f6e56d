"""Token counts that share a plan."""

from collections.abc import Iterator


def bucket(m: int) -> int:
    """The largest token count that is planned like `m`.

    Steps follow the tiles: an MMA takes tokens in eights, and beyond a few hundred tokens a step
    of a sixteenth or less hardly moves the best choice.
    """
    step = 8 if m <= 32 else max(16, 1 << (m - 1).bit_length() - 4)
    return m + -m % step


def buckets(max_tokens: int) -> Iterator[int]:
    """Every bucket that 1 to `max_tokens` tokens fall in."""
    m = 0
    while m < max_tokens:
        m = bucket(m + 1)
        yield m
