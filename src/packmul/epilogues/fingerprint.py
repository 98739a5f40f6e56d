"""Makes a key that changes whenever a function may have come to mean something else.

The key holds the function's code and the present value of everything that the code can read from
outside: defaults, closure cells, globals, and the attributes that it names on them, such as
`config.limit`. Functions among those values are followed in turn. An object that the code gets hold
of as a whole may turn up anywhere in it, so the key holds each of its attributes that any of the
code names.
"""

import builtins
import contextlib
import enum
import functools
import numbers
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch.nn import Module

from packmul._torch import global_forward_hooks, global_forward_pre_hooks
from packmul.epilogues.bytecode import GLOBAL, SELF, Opaque, reads
from packmul.epilogues.gates import is_gate

_MAX_DEPTH = 24  # beyond it, a value is taken to contain itself
_ATOMS = {NoneType, bool, int, str, bytes, range, type(...), torch.dtype, torch.device}
_STATELESS_PACKAGES = {"torch", "packmul", "math", "_operator", "_functools", "itertools"}
_STATELESS_BUILTINS = {
    getattr(builtins, name)
    for name in (
        *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "isinstance"),
        *("len", "list", "map", "max", "min", "pow", "print", "range", "reversed", "round"),
        *("slice", "sorted", "str", "sum", "tuple", "zip"),
    )
}
# These make, change, store or print an object, and give an epilogue no number.
_IDLE_METHODS = {
    f"__{name}__"
    for name in (
        *("init", "post_init", "new", "del", "init_subclass", "setattr", "delattr", "getattr"),
        *("getstate", "setstate", "reduce", "reduce_ex", "copy", "deepcopy", "replace", "dir"),
        *("repr", "str", "format", "eq", "hash", "call", "annotate_func"),
    )
}
_VALUE_MODULES = {"builtins", "enum", "functools", "numbers"}  # whose classes the key already tells
_COLLECTIONS = {list, set, frozenset, tuple, torch.Size}
_PRINTABLE = numbers.Number | slice | enum.Enum | torch.finfo | torch.memory_format
_DEFAULT_DTYPE = torch.get_default_dtype
_MISSING = object()


def fingerprint(function: Any) -> object:
    """Raises `Opaque` if there can be none."""
    return function if is_gate(function) else Walk().whole_key(function)


def is_unchanged(function: Any, key: object) -> bool:
    with contextlib.suppress(Opaque):
        return fingerprint(function) == key
    return False


class Walk:
    """Visits all that a function can reach, once."""

    __slots__ = ("_names", "_objects")

    def __init__(self) -> None:
        self._objects: list[Any] = []  # that the code gets hold of as a whole
        self._names: list[str] = []  # of the attributes that it may take from any of them

    def whole_key(self, function: Any) -> object:
        key = self.key(function, 0)
        objects, names = self._objects, self._names
        if not objects:
            return key
        attributes: dict[tuple[int, str], object] = {}
        size = 0
        while size < (size := len(objects) + len(names)):  # an attribute may bring more of both
            for i, owner in enumerate(objects):
                kind: Any = type(owner)
                for name in (*_special_methods(kind), *names):
                    if (i, name) not in attributes:
                        value = _attribute(owner, name)
                        attributes[i, name] = None if value is _MISSING else self.key(value, i)
        return key, *attributes.values()

    def key(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind is float:
            return value or repr(value) if value == value else "nan"  # 0.0 == -0.0, and nan != nan
        if kind in _ATOMS:
            return kind, value
        if depth > _MAX_DEPTH:
            raise Opaque("a value that refers to itself, or too many objects")
        if kind is FunctionType:
            if value.__closure__ is None and _is_stateless(value.__globals__.get("__name__")):
                return value
            key = self._function(value, None, depth + 1)
            return (key, self._hold(value)) if value.__dict__ else key
        if kind is MethodType and type(value.__func__) is FunctionType:
            return kind, self._function(value.__func__, value.__self__, depth + 1)
        if kind is BuiltinFunctionType or isinstance(value, type):
            if value in _STATELESS_BUILTINS or _is_stateless(value.__module__):
                return (value, value()) if value is _DEFAULT_DTYPE else value
            if kind is type and issubclass(value, Exception):
                return value
            if isinstance(owner := getattr(value, "__self__", None), dict | list | tuple | str):
                return value.__name__, self.key(owner, depth + 1)
            raise Opaque(f"a {kind.__name__}")
        return kind, self._parts(value, depth + 1)

    def _parts(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind in _COLLECTIONS:
            return tuple([self.key(item, depth) for item in value])
        if isinstance(value, Module):
            return self._callable(value, depth)
        if kind is dict:
            return tuple([self.key(item, depth) for item in value.items()])
        if kind is functools.partial:
            parts = self.key((value.func, value.args, value.keywords), depth)
            return (parts, self._hold(value)) if value.__dict__ else parts
        if isinstance(value, _PRINTABLE):
            return repr(value), hasattr(value, "__dict__") and self._hold(value)
        if callable(value):
            if type(value.__call__) is MethodType and kind.__module__ != "torch._ops":
                return self._callable(value, depth)
            if _is_stateless(getattr(value, "__objclass__", kind).__module__):
                return id(value), value  # such as Tensor.relu, or an ATen operator
        raise Opaque(f"a {kind.__name__}")

    def _callable(self, value: Any, depth: int) -> object:
        known = len(self._objects)
        if (index := self._hold(value)) < known:
            return index
        if type(value).__call__ is not Module.__call__:
            return self.key(value.__call__, depth)
        before, after = value._forward_pre_hooks, value._forward_hooks
        if not (before or after or global_forward_pre_hooks or global_forward_hooks):
            return self.key(value.forward, depth)
        hooks = global_forward_pre_hooks, before, global_forward_hooks, after
        return self.key([value.forward, *([*each.values()] for each in hooks)], depth)

    def _hold(self, value: object) -> int:
        """Notes an object, and returns its number."""
        for index, known in enumerate(self._objects):
            if known is value:
                return index
        self._objects.append(value)
        return len(self._objects) - 1

    def _function(self, function: FunctionType, owner: object, depth: int) -> object:
        code = function.__code__
        key: list[object] = [code]
        if function.__defaults__ or function.__kwdefaults__:
            key.append(self.key((function.__defaults__, function.__kwdefaults__), depth))
        cells: Any = function.__closure__
        chains, loose_names = reads(code, owner is not None)
        self._names += loose_names
        for scope, name, attributes in chains:
            try:
                if scope == GLOBAL:
                    names = function.__globals__
                    value = names[name] if name in names else getattr(builtins, name)
                else:
                    value = owner if scope == SELF else cells[scope].cell_contents
                value = attributes(value) if attributes else value
            except (AttributeError, ValueError):  # not set, so only an idle branch reads it
                key.append(None)
            else:
                key.append(self.key(value, depth))
        return tuple(key)


def _attribute(owner: object, name: str) -> object:
    if isinstance(owner, Module) and not _may_have(owner, name):
        return _MISSING
    return getattr(owner, name, _MISSING)


def _may_have(module: Module, name: str) -> bool:
    """Asking a module for an attribute that it lacks is slow."""
    if name in module.__dict__ or name in module._modules:
        return True
    return name in module._parameters or name in module._buffers or _defines(type(module), name)


def _defines(kind: type[Module], name: str) -> bool:
    if kind.__getattr__ is not Module.__getattr__:
        return True
    found = getattr(kind, name, _MISSING)
    # A tensor's `to` and `half` are also a module's, where they return the module itself.
    is_cast = found is getattr(Module, name, None) and hasattr(torch.Tensor, name)
    return found is not _MISSING and not is_cast


@functools.lru_cache(maxsize=1024)
def _special_methods(kind: type) -> tuple[str, ...]:
    """Names the methods behind an object's operators, which code calls without naming them."""
    if issubclass(kind, enum.Enum | numbers.Number | FunctionType | functools.partial):
        bases = [base for base in kind.__mro__ if base.__module__ not in _VALUE_MODULES]
    else:
        bases = [base for base in kind.__mro__ if base not in (object, Module)]
    return tuple(
        name
        for base in bases
        for name, member in vars(base).items()
        if name.startswith("__")
        and name.endswith("__")
        and name not in _IDLE_METHODS
        and callable(member)
    )


@functools.cache
def _is_stateless(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _STATELESS_PACKAGES
