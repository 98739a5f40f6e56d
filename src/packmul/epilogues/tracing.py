"""Runs an epilogue under `make_fx`, with a symbolic M, and notes the line behind each operation."""

import contextvars
import inspect
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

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
_lock = threading.Lock()  # make_fx keeps some of its state in globals


class Misfit(ValueError):
    """Torch refuses an operation, usually for its shapes."""


def trace(
    function: Callable[..., Any], shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]
) -> tuple[fx.GraphModule, bool]:
    """Returns the function's ATen graph, and whether it gives a bare tensor.

    Each node has a `site` in its `meta`, for errors. Shapes that do not fit raise `Misfit`.
    """
    # A new thread has none of the caller's state: no autocast, inference mode or outer tracer.
    # Only torch.export's modes are global.
    with _lock, _disable_current_modes(), ThreadPoolExecutor(1) as pool:
        context = contextvars.copy_context()
        return pool.submit(context.run, _trace, function, shapes, dtypes).result()


def cannot_fuse(site: str, reason: object) -> Unfusable:
    return Unfusable(f"the epilogue cannot fuse {site}: {reason}")


def _trace(
    function: Callable[..., Any], shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]
) -> tuple[fx.GraphModule, bool]:
    shape_env = ShapeEnv()
    symbol = shape_env.create_symbol(TOKENS, ConstantSource("M"), DimDynamic.DYNAMIC)
    m: Any = shape_env.create_symintnode(symbol, hint=TOKENS)
    with _CpuFakes(shape_env=shape_env, allow_non_fake_inputs=True):
        inputs = [
            torch.empty([resolve(size, m) for size in shape], dtype=dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
    single = False

    def watched(*inputs: Tensor) -> Sequence[Tensor]:
        nonlocal single
        with _Watcher(shape_env, symbol) as watcher:
            result = function(*inputs)
            watcher.check_guards()
        single = isinstance(result, Tensor)
        results = [result] if single else result
        is_sequence = isinstance(results, tuple | list) and len(results) > 0
        if not is_sequence or not all(isinstance(each, Tensor) for each in results):
            raise TypeError(
                f"the epilogue returns a {type(result).__name__} that is not a tensor or a tuple "
                "of tensors"
            )
        _refuse_captured("its result", results)
        return list(results)

    return make_fx(watched, tracing_mode="symbolic")(*inputs), single


class _CpuFakes(FakeTensorMode):
    # Without a GPU, torch 2.11 would put in a stand-in for CUDA that is freed with our thread.
    avoid_device_init = False


class _Watcher(TorchFunctionMode):
    """Sees each call as the user wrote it, before torch takes it apart."""

    def __init__(self, shape_env: ShapeEnv, symbol: object) -> None:
        mode = get_proxy_mode()
        assert mode is not None
        self._graph = mode.tracer.graph
        self._shape_env, self._symbol = shape_env, symbol
        self._guards = len(shape_env.guards)
        self._operations = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", str(func))
        if name == "__get__":  # a property, such as T
            name = getattr(func.__self__, "__name__", name)
        site = f"`{name.strip('_') if name.startswith('__') else name}`{_user_line()}"
        self.check_guards()
        _refuse_captured(site, tree_leaves((args, kwargs)))
        if name in _READS_DATA:
            raise cannot_fuse(
                site, "it reads a tensor's value in Python; to choose by value, use torch.where"
            )
        try:
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            message = str(error).partition("\n")[0]
            message = message.replace(str(self._symbol), "M").replace(str(TOKENS), "M")
            raise Misfit(f"the epilogue fails in {site}: {message}") from None

        # Torch's own guards are about strides, and hold for any large M, unless it took M's value.
        for guard in self._shape_env.guards[self._guards :]:
            if guard.expr.subs(self._symbol, _OTHER_TOKENS) == False:  # noqa: E712  (sympy's)
                raise cannot_fuse(site, _ONE_KERNEL)
        self._guards = len(self._shape_env.guards)
        for node in reversed(self._graph.nodes):
            if "site" in node.meta:
                break
            node.meta["site"] = site
        self._operations += isinstance(result, Tensor)
        if self._operations > MAX_OPERATIONS:
            raise cannot_fuse(site, f"an epilogue may have at most {MAX_OPERATIONS} operations")
        return result

    def check_guards(self) -> None:
        """One graph serves every token count, so Python must not have looked at it."""
        for guard in self._shape_env.guards[self._guards :]:
            where = guard.sloc.framework_loc
            if isinstance(where, traceback.FrameSummary):
                where = f"{where.filename}:{where.lineno}"
            raise cannot_fuse(f"Python's use of the token count at {where}", _ONE_KERNEL)


def _refuse_captured(site: str, values: Sequence[object]) -> None:
    for value in values:
        if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
            raise cannot_fuse(
                site, f"it uses a captured tensor of shape {list(value.shape)}; pass it in operands"
            )


def _user_line() -> str:
    """The innermost line outside torch and packmul. There is none if the epilogue is torch's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _trace.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            info = inspect.getframeinfo(frame)
            text = f" ({info.code_context[0].strip()})" if info.code_context else ""
            return f" at {info.filename}:{info.lineno}{text}"
        frame = frame.f_back
    return ""
