"""How the fused step starts its work, and a rehearsal that compiles all of its kernels at once."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from packmul import planner, runtime
from packmul.epilogues.matching import Function, Operand
from packmul.formats import Activations
from packmul.kernels.launch import Buffer, Compilable, Launch
from packmul.models.sites import Site, module_sites, needs
from packmul.ops import prepared
from packmul.ops.chained import ChainedCall
from packmul.ops.epilogue import trace
from packmul.ops.matmul import LinearCall
from packmul.ops.mlp import MlpCall
from packmul.weight import Weight


class Packed(NamedTuple):
    """This is a layer that the step multiplies by itself, with an epilogue of its choice."""

    weight: Weight
    bias: Tensor | None
    batch_invariant: bool

    @property
    def activations(self) -> Activations | None:
        return self.weight._layout.scheme.activations


class Rounded(NamedTuple):
    """This is x in 8 bits. `dtype` is the one that it had, and that its products get."""

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype


class Launcher:
    def call(self, call: prepared.Call, *inputs: Operand | None) -> Any:
        return prepared.run(call, inputs)

    def multiply(
        self, x: Tensor, layer: Packed, epilogue: Function | None, *operands: Operand
    ) -> Any:
        (w, bias, invariant), graph = layer, None
        if epilogue is not None:
            outline, _, folded = trace(epilogue, w.shape[0], x.shape[:-1], operands)
            graph, operands = outline.text, tuple(folded)
        call = ChainedCall(LinearCall(w._cell.text, graph, x.dtype, invariant, None))
        return self.call(call, x, w._packed, bias, None, None, *operands)

    def multiply_rounded(
        self, x: Rounded, layer: Packed, gate: Function | None, down: Packed | None = None
    ) -> Any:
        """Runs the matmuls that the modules would. With `down`, that is a whole MLP."""
        w, bias, invariant = layer
        inputs, text = (x.codes, w._packed, bias, x.scales), w._cell.text
        graph = None if gate is None else trace(gate, w.shape[0], None, ())[0].text
        if graph is None or down is None:
            return self.call(LinearCall(text, graph, x.dtype, invariant, None), *inputs, None)
        call = MlpCall((text, down.weight._cell.text), graph, x.dtype, invariant)
        return self.call(call, *inputs, down.weight._packed, down.bias, down.weight._x_scale)

    def module(self, module: Module, width: int, x: Tensor, *others: Tensor) -> Tensor:
        """Returns its result in x's dtype, with rows of `width` that our kernels can read."""
        result = module(x, *others)
        y: Tensor = result[0] if isinstance(result, tuple) else result
        y = y.to(x.dtype).expand(len(x), 1, width)
        if Buffer.of(y, 0).has_aligned_rows:
            return y
        return y.clone(memory_format=torch.contiguous_format)


class Rehearsal(Launcher):
    """Launches nothing and calls no module, but notes the kernels that would be needed."""

    def __init__(self, device: torch.device) -> None:
        gpu = runtime.gpu_for(device)
        assert gpu is not None
        self._hardware = gpu.hardware
        self._outputs: dict[object, list[Buffer]] = {}
        self.kernels: list[Compilable] = []

    def call(self, call: prepared.Call, *inputs: Operand | None) -> Any:
        if (key := (call, prepared.describe(inputs))) not in self._outputs:
            recipe = prepared.record(call, self._hardware, planner.favourite, key[1])
            self.kernels += [step.kernel for step in recipe.steps if isinstance(step, Launch)]
            self._outputs[key] = recipe.outputs
        outputs = [torch.empty(y.shape, dtype=y.dtype, device="meta") for y in self._outputs[key]]
        return outputs[0] if len(outputs) == 1 else outputs

    def module(self, module: Module, width: int, x: Tensor, *others: Tensor) -> Tensor:
        self.kernels += kernels_of(module_sites(module, x.dtype), len(x))
        return x.new_empty(len(x), 1, width)


def kernels_of(sites: Iterable[Site], tokens: int) -> list[Compilable]:
    return [kernel for site in sites for kernel in needs(site, tokens).kernels]


def compile_together(kernels: Iterable[Compilable]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda kernel: kernel.binary(), dict.fromkeys(kernels)))
