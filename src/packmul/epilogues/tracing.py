"""Runs an epilogue on fake tensors with a symbolic M, and notes the line behind each operation."""

import inspect
import operator
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode

from packmul._torch import (
    FakeTensor,
    FakeTensorMode,
    LocalMode,
    constant_source,
    local_scalar_dense,
    python_dispatcher,
    tree_leaves,
    tree_map,
    unset_fake_temporarily,
)
from packmul.epilogues.views import TOKENS, Shape, Unfusable, resolve

MAX_OPERATIONS = 256

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
)
_READS_DATA = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__"),
    *("item", "tolist", "numpy", "is_nonzero"),
}
_SYMBOLIC = SymInt | SymFloat | SymBool
_NUMBERS = "formula", local_scalar_dense
_OTHER_TOKENS = 2**31 - 19  # the prime before TOKENS
_ONE_KERNEL = "one kernel serves every M, so only shapes and arithmetic can use acc.shape[0]"
_lock = threading.RLock()  # fake tensors share their caches


class Misfit(ValueError):
    """Torch refuses an operation, usually for its shapes."""


@dataclass
class Progress:
    """Says how far an attempt has come, and after a failure which operands may be to blame."""

    steps: int = 0
    operands: tuple[int, ...] = ()  # those that the function has used, in that order


def trace(
    function: Callable[..., Any],
    shapes: Sequence[Shape],
    dtypes: Sequence[torch.dtype],
    progress: Progress,
) -> tuple[fx.Graph, bool]:
    """Returns the function's ATen graph, and whether it gives a bare tensor.

    Each node's `meta` has a `site`, for errors, and the `operands` that were used up to there.
    Shapes that do not fit raise `Misfit`. The caller must be `isolated`.
    """
    sizes = _Sizes()
    fakes = _Fakes(shape_env=sizes, allow_non_fake_inputs=True)
    with _lock, python_dispatcher(), fakes:
        inputs = [
            torch.empty([resolve(size, sizes.m) for size in shape], dtype=dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        with _Recorder(inputs) as recorder, _Watcher(recorder.graph, sizes, inputs[1:], progress):
            result = _run(function, inputs, progress)
    sizes.check()

    single = isinstance(result, Tensor)
    results = [result] if single else result
    is_sequence = isinstance(results, tuple | list) and len(results) > 0
    if not is_sequence or not all(isinstance(each, Tensor) for each in results):
        raise TypeError(
            f"the epilogue returns a {type(result).__name__} that is not a tensor or a tuple "
            "of tensors"
        )
    _refuse_captured("its result", results, sizes)
    recorder.graph.output([recorder.argument(each) for each in results])
    return recorder.graph, single


def cannot_fuse(site: str, reason: object) -> Unfusable:
    return Unfusable(f"the epilogue cannot fuse {site}: {reason}")


def _run(function: Callable[..., Any], inputs: Sequence[Tensor], progress: Progress) -> Any:
    try:
        return function(*inputs)
    except _UsesTokens as use:
        raise cannot_fuse(str(use), _ONE_KERNEL) from None
    except (AssertionError, IndexError, ValueError) as error:
        if isinstance(error, Misfit) or not progress.operands:
            raise
        # Python objects to an operand's shape, as in `a, b = table.unbind(1)`.
        raise Misfit(f"the epilogue raises {error!r}") from error


class _Fakes(FakeTensorMode, LocalMode):
    """Makes tensors that have shapes and no data."""

    avoid_device_init = False  # or, without a GPU, torch would put in a stand-in for CUDA


class _Recorder(LocalMode):
    """Writes down the ATen operators that run. Each node holds its result as `meta["val"]`.

    Beside operators, a node may be a `literal` tensor, or a `formula` for a Python number in M.
    `make_fx` does this too, but it patches `torch.nn.Module` and sets flags for the whole process
    while it runs, which makes calls in other threads fail.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self._tensors: dict[int, tuple[Tensor, fx.Node]] = {}  # by id, which the tensor holds on to
        self._scalars: dict[object, fx.Node] = {}  # by their sympy expressions
        for i, tensor in enumerate(inputs):
            self._note(self.graph.placeholder(f"input_{i}"), tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a question, such as for the device
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # otherwise autograd has taken composites apart
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is torch.ops.aten.lift_fresh.default:  # the result of torch.tensor
            node = self.graph.create_node("get_attr", "literal")
            with unset_fake_temporarily():
                node.meta["number"] = args[0].item() if args[0].numel() == 1 else None
        else:
            node = self.graph.call_function(func, *tree_map(self.argument, (args, kwargs)))
        result = func(*args, **kwargs)
        self._note(node, result)
        return result

    def argument(self, value: Any) -> Any:
        """Returns what stands for a value in the graph."""
        if isinstance(value, Tensor):
            return self._tensors[id(value)][1]
        if not isinstance(value, _SYMBOLIC):
            return value
        if value.node.expr not in self._scalars:
            self._note(self.graph.create_node("get_attr", "formula"), value)
        return self._scalars[value.node.expr]

    def _note(self, node: fx.Node, result: Any) -> None:
        node.meta["val"] = result
        if isinstance(result, Tensor):
            node.meta["val"] = result.detach()  # which keeps its shape, if `unsqueeze_` follows
            self._tensors[id(result)] = result, node
        elif isinstance(result, tuple | list):
            parts = [
                self.graph.call_function(operator.getitem, (node, i)) for i in range(len(result))
            ]
            for part, value in zip(parts, result, strict=True):
                self._note(part, value)
            node.meta["val"] = [part.meta["val"] for part in parts]
        elif isinstance(result, _SYMBOLIC) and node.target in _NUMBERS:
            self._scalars[result.node.expr] = node


class _UsesTokens(Exception):
    """Python has used M's value. Torch would catch an `Unfusable`, and try another way."""


class _Sizes(ShapeEnv):
    """Refuses a use of M's value at once, before a loop can run for as many as `TOKENS` steps."""

    def __init__(self) -> None:
        super().__init__()
        self.site: str | None = None  # of the call into torch that is under way
        self._use: str | None = None
        self.symbol = self.create_symbol(TOKENS, constant_source("M"), DimDynamic.DYNAMIC)
        self.m: Any = self.create_symintnode(self.symbol, hint=TOKENS)

    def evaluate_expr(self, *args: Any, **kwargs: Any) -> Any:
        known = len(self.guards)
        value = super().evaluate_expr(*args, **kwargs)
        for guard in self.guards[known:]:
            if self.site is None:
                self._use = f"Python's use of the token count{_user_line()}"
            # Torch's own guards are about strides, and hold for any large M.
            elif guard.expr.subs(self.symbol, _OTHER_TOKENS) == False:  # noqa: E712  (sympy's)
                self._use = self.site
        if self._use:
            raise _UsesTokens(self._use)
        return value

    def check(self) -> None:
        """Repeats a refusal, which the function or torch may have caught."""
        if self._use:
            raise cannot_fuse(self._use, _ONE_KERNEL)


class _Watcher(TorchFunctionMode):
    """Sees each call as the user wrote it, before torch takes it apart."""

    def __init__(
        self, graph: fx.Graph, sizes: _Sizes, operands: Sequence[Tensor], progress: Progress
    ) -> None:
        self._graph, self._sizes, self._progress = graph, sizes, progress
        self._unused = {id(operand): i for i, operand in enumerate(operands)}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", str(func))
        if name == "__get__":  # a property, such as T
            name = getattr(func.__self__, "__name__", name)
        site = f"`{name.strip('_') if name.startswith('__') else name}`{_user_line()}"
        sizes, progress, values = self._sizes, self._progress, tree_leaves((args, kwargs))
        _refuse_captured(site, values, sizes)
        if name in _READS_DATA:
            raise cannot_fuse(
                site, "it reads a tensor's value in Python; to choose by value, use torch.where"
            )
        progress.operands += tuple(
            self._unused.pop(id(value)) for value in values if id(value) in self._unused
        )
        sizes.site = site
        try:
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            sizes.check()
            message = str(error).partition("\n")[0]
            message = message.replace(str(sizes.symbol), "M").replace(str(TOKENS), "M")
            raise Misfit(f"the epilogue fails in {site}: {message}") from None
        finally:
            sizes.site = None
        sizes.check()

        for node in reversed(self._graph.nodes):
            if "site" in node.meta:
                break
            node.meta.update(site=site, operands=progress.operands)
        progress.steps += isinstance(result, Tensor)
        if progress.steps > MAX_OPERATIONS:
            progress.operands = ()  # no other reading of them would be shorter
            raise cannot_fuse(site, f"an epilogue may have at most {MAX_OPERATIONS} operations")
        return result


def _refuse_captured(site: str, values: Sequence[object], sizes: _Sizes) -> None:
    for value in values:
        is_ours = isinstance(value, FakeTensor) and value.fake_mode.shape_env is sizes
        if isinstance(value, Tensor) and not is_ours:
            raise cannot_fuse(
                site, f"it uses a captured tensor of shape {list(value.shape)}; pass it in operands"
            )


def _user_line() -> str:
    """Quotes the innermost line outside torch and packmul, unless the epilogue is torch's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _run.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            info = inspect.getframeinfo(frame)
            text = f" ({info.code_context[0].strip()})" if info.code_context else ""
            return f" at {info.filename}:{info.lineno}{text}"
        frame = frame.f_back
    return ""
