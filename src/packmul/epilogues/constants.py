"""Gives torch.compile the graph of one of packmul's own gates, by public interfaces alone."""

from typing import Any

import torch

from packmul.epilogues.matching import Failure, Function, find_outline


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def gate_outline(function: Function, n: int) -> Any:
    """Returns whether `find_outline` fails, and the fields of its result.

    Such a gate reads nothing that could change, so the graph needs no guards.
    """
    outline = find_outline(function, n, (), ())
    return isinstance(outline, Failure), tuple(outline)
