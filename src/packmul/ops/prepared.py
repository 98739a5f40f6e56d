"""The prepared call, by which everything runs on a GPU, and the one cache that holds such calls.

A `Call` holds the options of one kind of call, and records its steps in a `Recipe`. `find` plans
and compiles that once for each `Key`. Running it then allocates the outputs and one workspace,
fills in addresses, and launches.

An eager call also has a `Signature`: all that the checks of its arguments look at. Once it has
passed them, the next call with that signature goes from `recall` straight to `Prepared.run`.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NewType, Protocol

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from packmul import planner, runtime
from packmul._torch import (
    are_functorch_transforms_active,
    is_any_autocast_enabled,
    is_in_dual_level,
    is_in_memory,
    is_tracing,
    len_torch_dispatch_stack,
)
from packmul.epilogues.bytecode import Opaque
from packmul.epilogues.fingerprint import fingerprint, is_unchanged
from packmul.hardware import Hardware
from packmul.kernels.launch import (
    COPY_BYTES,
    WORKSPACE,
    Buffer,
    Field,
    Launch,
    Number,
    Recipe,
    TensorMap,
    TorchStep,
)
from packmul.runtime import Gpu
from packmul.weight.checks import PLAIN_TYPES

Inputs = Sequence[Any]
"""Tensors, numbers and Nones. The first two are x and the packed weight."""
Input = Buffer | Number | None
Choose = Callable[[planner.Request, str | None], planner.Candidate]
Signature = NewType("Signature", tuple[Hashable, ...])

_MAX_ENTRIES = 1 << 14
_CACHED_MAPS = 32  # torch's allocator cycles through a few addresses


class Call(Hashable, Protocol):
    @property
    def record(self) -> Callable[..., None]:
        """Takes a `Recipe`, a `Choose` and each `Input`, and adds the call to the recipe."""


class Runnable(Protocol):
    """A `Prepared`, or what wraps one."""

    @property
    def run(self) -> Callable[..., Any]:
        """Takes the `Inputs` and `out`."""


class Key(NamedTuple):
    gpu: Gpu
    device: torch.device
    kind: type  # of the call, as named tuples of different types can be equal
    call: Call
    inputs: tuple[Input, ...]
    out: Buffer | None


class Prepared:
    """A recipe whose kernels are loaded. It holds no tensor, and any thread may run it.

    `run(inputs, out)` returns the output, or a tuple of them. Interpreting the recipe would cost
    as much as the driver's launch, so it is a generated function, whose text is `source`:

        def run(inputs, out=None):
            [t0, t1, t2, t3, t4] = inputs
            t5 = f0() if out is None else out  # allocates
            a0 = t0.data_ptr()
            ...
            f1(f2(f3(a0), a1, a1 + 270336, a0, b"...", a5, b"..."))  # encodes, packs and launches
            return t5
    """

    def __init__(self, key: Key, recipe: Recipe) -> None:
        self._gpu = key.gpu
        self._scope: dict[str, Any] = {}
        lines = [f"[{', '.join(f't{i}' for i in range(len(key.inputs)))}] = inputs"]
        empty = functools.partial(torch.empty_strided, device=key.device)
        for shape, strides, dtype, base, *_ in recipe.outputs:
            new = functools.partial(empty, shape, strides, dtype=dtype)
            lines.append(f"t{base} = {self._name(new)}() if out is None else out")
        if recipe.temporaries:
            lines.append(f"t{WORKSPACE} = {self._name(workspace_allocator(recipe, key.device))}()")
        launches = [step for step in recipe.steps if isinstance(step, Launch)]
        for base in sorted({buffer.base for launch in launches for buffer in launch.buffers}):
            lines.append(f"a{base} = t{base}.data_ptr()")
        lines += map(self._statement, recipe.steps)
        outputs = ", ".join(f"t{y.base}" for y in recipe.outputs)
        lines.append(f"return ({outputs}{',' * recipe.returns_tuple})")
        self.source = "\n    ".join(["def run(inputs, out=None):", *lines])
        exec(compile(self.source, "<packmul's prepared call>", "exec"), self._scope)
        self.run: Callable[..., Any] = self._scope["run"]
        if key.out is not None:
            self.run = functools.partial(_run_into, self.run, _hazards(key, recipe))

    def _statement(self, step: Launch | TorchStep) -> str:
        if isinstance(step, TorchStep):
            views = [f"{self._name(buffer.view_of)}(t{buffer.base})" for buffer in step.buffers]
            return f"{self._name(step.function)}({', '.join(views)})"
        launch = self._name(self._gpu.launcher(step.kernel.binary(), step.shape))
        pack, values = self._name(step.arguments.packer()), map(self._value, step.arguments.fields)
        return f"{launch}({pack}({', '.join(values)}))"

    def _value(self, field: Field) -> str:
        if isinstance(field, TensorMap):
            (matrix, box), tensor_map = field, self._gpu.tensor_map
            form = (matrix.rows, matrix.shape[1]), matrix.pitch, box, matrix.dtype.itemsize
            encode = functools.lru_cache(_CACHED_MAPS)(lambda address: tensor_map(address, *form))
            return f"{self._name(encode)}({self._value(matrix)})"
        if isinstance(field, Buffer):
            return f"a{field.base} + {field.offset}" if field.offset else f"a{field.base}"
        return f"t{field.base}" if isinstance(field, Number) else repr(field)

    def _name(self, function: Callable[..., Any]) -> str:
        self._scope[name := f"f{len(self._scope)}"] = function
        return name


class _Hazard(NamedTuple):
    """An input that is read while `out` is written."""

    base: int
    overlapping: range  # its address minus that of `out`, if the two overlap
    may_be_out: bool


_cache: dict[Key | Signature, Runnable] = {}
forget = _cache.clear
"""Must follow a change to anything that the planner reads, such as the tuning table."""


def record(
    call: Call, card: Hardware, choose: Choose, inputs: Sequence[Input], out: Buffer | None = None
) -> Recipe:
    recipe = Recipe(card, len(inputs), out)
    call.record(recipe, choose, *inputs)
    return recipe


def describe(inputs: Inputs) -> tuple[Input, ...]:
    return tuple(
        [
            None if each is None else Buffer.of(each, i) if isinstance(each, Tensor) else Number(i)
            for i, each in enumerate(inputs)
        ]
    )


def find(call: Call, inputs: Inputs, out: Tensor | None = None) -> Runnable:
    """Returns the call, prepared for these checked inputs."""
    gpu = runtime.gpu_for(device := inputs[1].device)
    assert gpu is not None
    target = None if out is None else Buffer.of(out, len(inputs))
    key = Key(gpu, device, type(call), call, describe(inputs), target)
    if (prepared := _cache.get(key)) is None:
        recipe = record(call, gpu.hardware, _planned, key.inputs, target)
        _keep(key, prepared := Prepared(key, recipe))
    return prepared


def run(call: Call, inputs: Inputs, out: Tensor | None = None) -> Any:
    return find(call, inputs, out).run(inputs, out)


def recall(
    given: Inputs, out: Tensor | None, epilogue: object, batch_invariant: object, facts: object
) -> tuple[Signature | None, Runnable | None]:
    """Returns the signature of a call that is yet to be checked, and what is kept under it.

    `given` are the arguments that would become its inputs, and `facts` the rest that the checks
    look at. This runs for every layer of every token, so each attribute that it reads counts.
    """
    data = given[1]
    is_transformed = is_traced() or is_in_dual_level() or are_functorch_transforms_active()
    if is_transformed or (gpu := runtime.gpu_for(data.device)) is None:
        return None, None
    try:
        parts = [
            epilogue is not None and fingerprint(epilogue),
            gpu,
            is_grad_enabled(),
            is_any_autocast_enabled() and autocast_dtype(data.device),
            batch_invariant if type(batch_invariant) is bool else None,  # 1 would equal True
            facts,
        ]
        for t in (*given, out):
            if t is None:
                parts.append(None)
            elif t is data:  # the rest follows from the GPU and the layout
                parts.append((type(t), t.shape, t.stride()))
            elif type(t) in PLAIN_TYPES:
                if (skew := t.data_ptr() % COPY_BYTES) and t.is_neg():
                    return None, None  # `z.conj().imag`, which is never aligned
                parts.append((t.shape, t.stride(), t.dtype, t.device, t.requires_grad, skew))
            else:
                parts.append(type(t))
        signature: Any = tuple(parts)
        return signature, _cache.get(signature)
    except (Opaque, RuntimeError, TypeError):  # a sparse tensor, or an option without a hash
        return None, None


def remember(
    signature: Signature, prepared: Runnable, given: Inputs, inputs: Inputs, epilogue: object
) -> None:
    """Lets `recall` find a checked call, unless torch had to copy an argument to make an input."""
    # Another thread may have assigned to what the epilogue reads, while it was traced.
    if epilogue is not None and not is_unchanged(epilogue, signature[0]):
        return
    pairs = [(a, b) for a, b in zip(given, inputs, strict=True) if a is not b]
    if all(isinstance(a, Tensor) and a.data_ptr() == b.data_ptr() for a, b in pairs):
        _keep(signature, prepared)


def is_traced() -> bool:
    """Tells whether something needs to see the call as an operator."""
    return is_dynamo_compiling() or len_torch_dispatch_stack() > 0 or is_tracing()


def is_direct(values: Sequence[object]) -> bool:
    """Tells whether a call on these values may bypass torch's dispatcher."""
    if is_traced() or are_functorch_transforms_active():
        return False
    tensors = [each for each in values if isinstance(each, Tensor)]
    return all(type(t) in PLAIN_TYPES and is_in_memory(t) for t in tensors)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def workspace_allocator(recipe: Recipe, device: torch.device) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, recipe.workspace_bytes, dtype=torch.uint8, device=device)


def _planned(request: planner.Request, config: str | None) -> planner.Candidate:
    return planner.plan(request, config).kernel


def _keep(key: Key | Signature, prepared: Runnable) -> None:
    if len(_cache) >= _MAX_ENTRIES:
        forget()
    _cache[key] = prepared


def _hazards(key: Key, recipe: Recipe) -> list[_Hazard] | None:
    """Returns None if the kernels cannot write to `out`, wherever it lies."""
    if recipe.outputs != [key.out]:
        return None
    (y,), touched = recipe.outputs, [{each.base for each in step.buffers} for step in recipe.steps]
    return [
        _Hazard(each.base, range(1 - each.nbytes, y.nbytes), each.base in recipe.in_place)
        for each in key.inputs
        if isinstance(each, Buffer) and any({each.base, y.base} <= bases for bases in touched)
    ]


def _run_into(
    run: Callable[..., Any], hazards: list[_Hazard] | None, inputs: Inputs, out: Tensor
) -> Any:
    is_safe, address = hazards is not None, out.data_ptr()
    for base, overlapping, may_be_out in hazards or ():
        distance = inputs[base].data_ptr() - address
        if distance in overlapping and not (may_be_out and distance == 0):
            is_safe = False
    if is_safe:
        torch.autograd.graph.increment_version(out)
        return run(inputs, out)
    y = run(inputs)
    return out.copy_(y) if isinstance(y, Tensor) else (out.copy_(y[0]),)
