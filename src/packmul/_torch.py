"""Every private name of torch that packmul uses, so that a new torch can break only this file.

Three kinds are elsewhere. Dynamo's internals are slow to import, and are in epilogues/dynamo.py.
Those of DDP and FSDP are wrapped, not called, in integrations/training/.
And code that builds or inspects a `torch.nn.Module` uses its private members in place;
tests/test_package.py lists those.

What only one feature needs is looked up when it is called, so its loss would spare the others.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, Self, TypeVar, cast

import torch
from torch import _C, Tensor, _compile
from torch._library.effects import EffectType as EffectType
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

# Each eager call asks these. Their public forms are slower, or do not exist.
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_tracing = _C._is_tracing
are_functorch_transforms_active = _C._are_functorch_transforms_active
len_torch_dispatch_stack = _C._len_torch_dispatch_stack

# A tensor subclass needs these.
make_wrapper_subclass = Tensor._make_wrapper_subclass
disabled_torch_function: Any = _C._disabled_torch_function_impl
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
EnableTorchFunction = _C._EnableTorchFunction
to_copy = torch.ops.aten._to_copy
has_compatible_shallow_copy_type = torch.ops.aten._has_compatible_shallow_copy_type

# Hooks that were registered for all modules.
global_forward_pre_hooks = _module._global_forward_pre_hooks
global_forward_hooks = _module._global_forward_hooks
has_any_global_hook: Callable[[], object] = _module._has_any_global_hook

local_scalar_dense = torch.ops.aten._local_scalar_dense.default  # the operator behind `item()`

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Does what `torch.compiler.disable` does, but imports Dynamo only at the first call."""
    return cast(_Function, _compile._disable_dynamo(function))


def is_in_dual_level() -> bool:
    """Tells whether tensors may carry tangents, for forward-mode differentiation."""
    return forward_ad._current_level >= 0


def is_tracked_by_func(tensor: Tensor) -> bool:
    """Tells whether `torch.func.grad`, or a transform built on it, has wrapped this tensor."""
    return are_functorch_transforms_active() and _C._functorch.is_gradtrackingtensor(tensor)


def is_in_memory(tensor: Tensor) -> bool:
    """Is false for a negative view, a batch of gradients, and autograd's stand-in for zeros."""
    return _C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def has_hooks(module: Module) -> bool:
    """Tells whether a hook of this module would see its call, or the call's gradient."""
    hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(hooks or module._backward_hooks or module._backward_pre_hooks)


def cuda_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Returns fast functions for the current device's index, and for a device's current stream."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream


def cuda_sleep(clocks: int) -> None:
    torch.cuda._sleep(clocks)


def import_symmetric_memory() -> ModuleType:
    import torch.distributed._symmetric_memory as module

    return module


def int4pack_for_cpu(codes: Tensor) -> Tensor:
    packed: Tensor = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return packed


def int4pack_mm_for_cpu(x: Tensor, codes: Tensor, group_size: int, scales: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, codes, group_size, scales)


def int8pack_mm(x: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x, levels, scales)


def flash_attention_forward(*arguments: Any, **options: Any) -> Tensor:
    y: Tensor = torch.ops.aten._flash_attention_forward(*arguments, **options)[0]
    return y


def inductor_options() -> list[str]:
    return torch._inductor.list_options()


def recompile_limit(limit: int) -> Any:
    """Returns a context in which Dynamo compiles a function up to `limit` times."""
    return torch._dynamo.config.patch(recompile_limit=limit)


def constant_source(name: str) -> Any:
    """Returns what a `ShapeEnv` wants to be told about the origin of a symbol."""
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def python_dispatcher() -> Any:
    """Returns a context in which operators take symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


class LocalMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode of one thread. Torch's own also set flags that compiled functions read."""

    def __enter__(self) -> Self:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _python_dispatch._pop_mode(self.__dict__.get("_mode_key"))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Sets aside this thread's modes, autocast, transforms and tracers, and no other thread's.

    An epilogue is traced in the thread that calls it, as it may read that thread's own variables.
    """
    with contextlib.ExitStack() as stack:
        # The modes of torch.export are global, so only the thread that exports may take them away.
        if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch):
            stack.enter_context(_python_dispatch._disable_current_modes())
        for _ in range(_C._len_torch_dispatch_stack()):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        for _ in range(_C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_C._EnableTorchFunction())
        stack.enter_context(torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack())
        stack.enter_context(torch._guards.tracing(None))
        set_jit_tracer = _C._set_tracing_state  # type: ignore[attr-defined]
        stack.callback(set_jit_tracer, _C._get_tracing_state())
        set_jit_tracer(None)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_C._ForceDispatchKeyGuard(*_initial_keys()))
        # Fake tensors log a traceback for shapes that do not fit, and we try such shapes.
        log, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()
        log.addFilter(is_foreign := lambda record: threading.get_ident() != thread)
        stack.callback(log.removeFilter, is_foreign)
        yield


@functools.cache
def _initial_keys() -> tuple[Any, Any]:
    """Returns the dispatch keys that a new thread includes, and those that it excludes."""
    with ThreadPoolExecutor(1) as pool:
        queries = _C._dispatch_tls_local_include_set, _C._dispatch_tls_local_exclude_set
        included, excluded = (pool.submit(query).result() for query in queries)
    return included, excluded
