"""Runs an epilogue on fake tensors with a symbolic M, and notes the line behind each operation."""

import inspect
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode

from packmul._torch import FakeTensor, constant_source, python_dispatcher, tree_leaves
from packmul.epilogues.recording import Fakes, Recorder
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
_OTHER_TOKENS = 2**31 - 19  # the prime before TOKENS
_ONE_KERNEL = "one kernel serves every M, so only shapes and arithmetic can use acc.shape[0]"
_lock = threading.RLock()  # fake tensors share their caches


class Misfit(ValueError):
    """Torch refuses an operation, usually for its shapes."""


@dataclass
class Progress:
    """How far an attempt has come. After a failure, it tells which operands may be to blame."""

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
    fakes = Fakes(shape_env=sizes, allow_non_fake_inputs=True)
    with _lock, python_dispatcher(), fakes:
        inputs = [
            torch.empty([resolve(size, sizes.m) for size in shape], dtype=dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        with Recorder(inputs) as recorder, _Watcher(recorder.graph, sizes, inputs[1:], progress):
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


class _UsesTokens(Exception):
    """The argument says where. Torch would catch an `Unfusable`, and try another way."""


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
    """The innermost line outside torch and packmul. There is none if the epilogue is torch's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _run.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            info = inspect.getframeinfo(frame)
            text = f" ({info.code_context[0].strip()})" if info.code_context else ""
            return f" at {info.filename}:{info.lineno}{text}"
        frame = frame.f_back
    return ""
