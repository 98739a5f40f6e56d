"""The patterns by which `skip` and a mixed recipe name parts of a model."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import cast

from torch import Tensor
from torch.nn import Module

from packmul.formats import Codebook

Formats = str | Codebook | Mapping[str, str | Codebook]
"""One format for every layer, or a mixed recipe, which maps patterns to formats."""


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def parse_skip(skip: str | Iterable[str]) -> tuple[str, ...]:
    single = isinstance(skip, str) or not isinstance(skip, Iterable)
    patterns = (cast(str, skip),) if single else tuple(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; it must be a module's name, or a list of names")
    return patterns


def check_patterns(format: Mapping[str, object]) -> None:
    if not format:
        raise ValueError("format is empty; it must map patterns to formats, as in {'*': 'int4'}")
    for pattern in format:
        if not isinstance(pattern, str):
            raise TypeError(f"format has the key {pattern!r}; its keys must be modules' names")


def parameters_named(model: Module, patterns: Iterable[str]) -> dict[str, set[Tensor]]:
    """Returns the parameters that each pattern names, by their own name or that of a module.

    The projections of stacked experts are parameters, and have no module of their own.
    """
    held = {n: [*m.parameters()] for n, m in model.named_modules(remove_duplicate=False)}
    held |= {name: [p] for name, p in model.named_parameters(remove_duplicate=False)}
    found = {}
    for pattern in patterns:
        if not (names := [name for name in held if matches(name, pattern)]):
            raise ValueError(f"format holds {pattern!r}, which names no module of the model")
        found[pattern] = {parameter for name in names for parameter in held[name]}
    return found
