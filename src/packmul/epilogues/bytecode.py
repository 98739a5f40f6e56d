"""Finds what a function's code can read from outside, and caches that for each code object."""

import dis
import functools
from collections.abc import Iterator
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

GLOBAL, SELF = -1, -2  # where a read starts, if not at a closure cell

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_INTROSPECTION = {"__self__", "__func__", "__globals__", "__closure__", "__getattribute__"}


class Opaque(Exception):
    """The function reads something whose changes cannot be seen. The argument describes it."""


class Read(NamedTuple):
    """Names a variable from outside, and the attributes that are taken straight from it."""

    scope: int
    name: str
    attributes: "attrgetter[Any] | None"


class Reads(NamedTuple):
    chains: tuple[Read, ...]
    loose_names: tuple[str, ...]  # the attributes of anything else, such as an argument or an item


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType, is_method: bool) -> Reads:
    scopes = {name: i for i, name in enumerate(code.co_freevars)}
    if is_method:
        if not code.co_argcount:
            raise Opaque("a method without a named self")
        scopes[code.co_varnames[0]] = SELF
    chains: list[Read] = []
    loose_names: list[str] = []
    for is_global, name, path in dict.fromkeys(_chains(code)):
        if is_global or name in scopes:
            attributes = attrgetter(".".join(path)) if path else None
            chains.append(Read(GLOBAL if is_global else scopes[name], name, attributes))
        else:
            loose_names += path
    if hidden := _INTROSPECTION.intersection(loose_names):
        raise Opaque(min(hidden))
    return Reads(tuple(chains), tuple(dict.fromkeys(loose_names)))


def _chains(code: CodeType) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
    """Yields each name that is loaded here or in nested code, with the attributes that follow it.

    An attribute comes with an empty name too if it may be that of some other value.
    """
    steps = list(dis.get_instructions(code))
    joins = {
        i + 1
        for i, step in enumerate(steps)
        if step.is_jump_target and step.opname == "EXTENDED_ARG"
    }
    joins |= {i for i, step in enumerate(steps) if step.is_jump_target}
    assigned = {name for step in steps if step.opname.startswith("STORE") for name in _names(step)}
    is_global, name, path = False, "", []
    for i, step in enumerate(steps):
        if step.opname.startswith(("IMPORT", "MATCH_CLASS")):
            raise Opaque("a module that it imports, or a class pattern")
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opname in _ATTRIBUTE_LOADS and i not in joins:  # unlike in `(a or b).gain`
            path.append(step.argval)
            continue
        yield is_global, name, tuple(path)
        if name in assigned:
            yield False, "", tuple(path)
        is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        name, path = "", [step.argval] if step.opname in _ATTRIBUTE_LOADS else []
        if is_global or "LOAD_FAST" in step.opname or "DEREF" in step.opname:
            *others, name = _names(step)
            yield from ((False, other, ()) for other in others)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for is_global, name, attributes in _chains(constant):
                yield is_global, name, attributes
                if not is_global and name not in constant.co_freevars:  # it may hide one of ours
                    yield False, "", attributes


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """One instruction may load or store two variables."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
