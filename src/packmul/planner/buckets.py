"""Token counts that share a plan."""

EXACT_ROWS = 32  # up to which a layer of experts may plan each token count by itself


def bucket(m: int) -> int:
    """Returns the largest token count that is planned like `m`.

    Steps follow the tiles, which grow by 8 tokens and then by 16. While a few tiles cover the call,
    a coarser step would rule out the one that fits. Beyond that, an eighth hardly moves the choice.
    """
    step = 8 if m <= 32 else 16 if m <= 512 else 1 << (m - 1).bit_length() - 4
    return m + -m % step


def row_bucket(m: int) -> int:
    """Buckets the rows of a grouped call, whose routing matters more than their number."""
    return m + -m % (1 << max(3, (m - 1).bit_length() - 3))
