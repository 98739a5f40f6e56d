"""Helps to wrap the functions of another library, without importing it."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from inspect import getattr_static, signature
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def when_imported(name: str, function: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        function(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, function))


def starts_with(owner: object, function: str, *parameters: str) -> bool:
    """Tells whether `owner` has this function, with these as its first parameters."""
    found = getattr(owner, function, None)
    return callable(found) and (*signature(found).parameters,)[: len(parameters)] == parameters


def wrap(owner: object, name: str, wrapper: Function) -> None:
    """Makes a function, or any kind of method, call `wrapper(original, ...)` instead."""
    stored = getattr_static(owner, name)
    original = getattr(stored, "__func__", stored)
    call = wraps(original)(lambda *arguments, **options: wrapper(original, *arguments, **options))
    setattr(owner, name, call if original is stored else type(stored)(call))


class _Finder:
    """Lets the finders behind it find the module, and extends the loader that they choose."""

    def __init__(self, name: str, function: Callable[[ModuleType], None]) -> None:
        self.name, self.function = name, function
        self.served: ModuleType | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in behind if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                # A loader may serve many modules, and another finder may ask this one again.
                if module.__name__ == name and module is not self.served:
                    self.served = module
                    self.function(module)

            loader.exec_module = exec_module
        return spec
