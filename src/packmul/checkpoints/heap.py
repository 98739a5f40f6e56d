"""Keeps the memory of a layer's temporaries from adding up over a whole model."""

import ctypes
import sys

# glibc alone has it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
# A call walks every free block, which is not worth it for the holes that a small layer leaves.
_FEWEST_ELEMENTS = 1 << 18


def release_temporaries(elements: int) -> None:
    """Returns free pages to the system, after a layer of this size has been packed.

    glibc places each packed weight among the freed temporaries of the last, and keeps the holes
    resident. They came to 30% of a GPTQ model of 270 MB (glibc on x86-64, layers of 5632 x 2048).
    """
    if _malloc_trim is not None and elements >= _FEWEST_ELEMENTS:
        _malloc_trim(0)
