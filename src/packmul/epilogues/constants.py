"""Gives torch.compile the graph of one of packmul's own gates, by public interfaces alone."""

from typing import Any

import torch

from packmul.epilogues.matching import Failure, Function, Outline, find_outline


def fixed_outline(function: Function, n: int, *_: object) -> Outline | Failure:
    """Does what `find_outline` does. Such a gate reads nothing that would need a guard."""
    has_failed, fields = _constant_outline(function, n)
    return Failure(*fields) if has_failed else Outline(*fields)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_outline(function: Function, n: int) -> Any:
    outline = find_outline(function, n, (), ())
    return isinstance(outline, Failure), tuple(outline)
