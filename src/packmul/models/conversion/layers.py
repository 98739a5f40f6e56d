"""Tells which linear layers a `Linear` can stand in for, from their code and their owners'."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, cast

import torch
from torch.nn import Module, Parameter

from packmul.models.families import family_of

_MULTIPLYING_NAMES = {
    "weight", "bias", "T", "mT", "t", "transpose", "torch", "nn", "functional", "F", "linear",
    "matmul", "super", "forward",
}  # fmt: skip
_HARMLESS_METHODS = ("__init__", "reset_parameters", "__annotate_func__")
_DESCRIPTIONS = {
    "dtype", "device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "is_meta",
    "requires_grad", "dequantize",
}  # fmt: skip
# Mamba's fused functions serve only in training, and end in `F.linear`.
_TAKERS = ("linear", "isinstance", "hasattr", "getattr", "type", "len", "mamba")
# Their modules check what a weight is before they use it.
_CAREFUL_PACKAGES = ("torch", "peft", "packmul")

_Path = tuple[str, ...]


def only_multiplies(layer: Module) -> bool:
    return is_conv1d(layer) or is_grouped(layer) or _is_plain_class(cast(type, type(layer)))


def only_looks_up(module: Module) -> bool:
    """Tells whether it is an embedding that reads its weight only by torch's own lookup."""
    if not isinstance(module, torch.nn.Embedding) or "weight" not in module._parameters:
        return False
    return module.max_norm is None and ("self",) not in _reads_of(cast(type, type(module)))


def is_conv1d(module: Module) -> bool:
    """Tells whether it is GPT-2's linear layer, whose weight is `[K, N]`."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_grouped(module: Module) -> bool:
    """Tells whether it is JetMoE's layer, which has a matrix for each expert and no bias."""
    return family_of(type(module), "ParallelExperts").experts == "grouped"


def read_layers(model: Module) -> Iterator[Module]:
    """Yields the layers whose weight another module computes with, as Mamba does with `dt_proj`."""
    for owner in model.modules():
        if reads := _reads_of(cast(type, type(owner))):
            for name, layer in owner.named_modules(remove_duplicate=False):
                path = ("self", *name.split("."))
                is_layer = only_multiplies(layer) or isinstance(layer, torch.nn.Embedding)
                if is_layer and any(path[-len(r) :] == r for r in reads):
                    yield layer


@cache
def _is_plain_class(kind: type) -> bool:
    """A subclass qualifies if it has nothing of its own but ways to start and to multiply."""
    if kind is torch.nn.Linear or not issubclass(kind, torch.nn.Linear):
        return kind is torch.nn.Linear
    added = [base for base in kind.__mro__ if base not in torch.nn.Linear.__mro__]
    # MultiheadAttention marks the layer whose weight it reads with an empty subclass.
    if any(_package(base) in _CAREFUL_PACKAGES for base in added):
        return False
    for name, value in (member for base in added for member in vars(base).items()):
        if name == "forward":
            fits = inspect.isfunction(value) and {*value.__code__.co_names} <= _MULTIPLYING_NAMES
        else:
            fits = name in _HARMLESS_METHODS or (name.startswith("__") and not callable(value))
        if not fits:
            return False
    return _gives_the_product(kind, has_bias=True) and _gives_the_product(kind, has_bias=False)


def _gives_the_product(kind: type[Module], has_bias: bool) -> bool:
    """Whole numbers make every order of summing exact."""
    numbers = torch.arange(-13, 14, dtype=torch.float64, device="cpu") ** 3
    weight, bias, x = numbers[:12].view(3, 4), numbers[12:15], numbers[15:].view(1, 3, 4)
    layer = Module()
    layer.__class__ = kind
    layer.register_parameter("weight", Parameter(weight, False))
    layer.register_parameter("bias", Parameter(bias, False) if has_bias else None)
    try:
        takes_one = len(inspect.signature(layer.forward).parameters) == 1
        return takes_one and torch.equal(layer.forward(x), x @ weight.T + bias * has_bias)
    except (AttributeError, RuntimeError, TypeError):
        return False


@cache
def _reads_of(kind: type) -> frozenset[_Path]:
    """Finds the layers whose weight a class reads, by paths from `self` or by their ends."""
    functions = (f for f in _run_by_forward(kind) if "weight" in f.__code__.co_names)
    return frozenset(path for function in functions for path in _reads_in(function))


def _run_by_forward(kind: type[Module]) -> Iterator[Callable[..., Any]]:
    names = ["forward"]
    for name in names:
        for base in kind.__mro__:
            method: Any = None if _package(base) in _CAREFUL_PACKAGES else vars(base).get(name)
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                names += [each for each in method.__code__.co_names if each not in names]
                yield method


def _reads_in(function: Callable[..., Any]) -> Iterator[_Path]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # without its source, the weight itself refuses such a use
        return
    for user in ast.walk(tree):
        for child in ast.iter_child_nodes(user):
            node = child.value if isinstance(child, ast.keyword) else child
            is_weight = isinstance(node, ast.Attribute) and node.attr == "weight"
            if is_weight and _needs_values(user) and (path := _path_of(node)[:-1]):
                yield path


def _needs_values(user: ast.AST) -> bool:
    """Tells whether this use of a weight is one that a packed weight lacks."""
    if isinstance(user, ast.Attribute):
        return user.attr not in _DESCRIPTIONS
    if isinstance(user, ast.Call):
        return not ast.unparse(user.func).rpartition(".")[2].startswith(_TAKERS)
    if isinstance(user, ast.Subscript):
        indices = user.slice.elts if isinstance(user.slice, ast.Tuple) else [user.slice]
        return not all(isinstance(index, ast.Slice) for index in indices)
    return not isinstance(user, ast.keyword | ast.Compare)


def _path_of(node: ast.AST) -> _Path:
    if isinstance(node, ast.Attribute):
        return (*_path_of(node.value), node.attr)
    return ("self",) if isinstance(node, ast.Name) and node.id == "self" else ()


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
