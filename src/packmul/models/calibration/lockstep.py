"""Takes every batch through a model twice at once: dense, and as it is being quantized.

All passes stop at the first layer that is still dense. It is quantized for the inputs that they
bring, and they go on to the next. So only one dense weight is in memory at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import linear

from packmul._torch import tree_leaves, tree_map_only
from packmul.checkpoints.heap import release_temporaries
from packmul.models.calibration.data import Batch
from packmul.models.calibration.passes import Call, Pass
from packmul.models.calibration.targets import (
    Arrival,
    LastMoments,
    LinearTarget,
    Target,
)
from packmul.progress import counting


class Lockstep:
    """Runs a model whose layers these `targets` stand for, in the order of its modules."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._ranks = {target: rank for rank, target in enumerate(targets)}
        self._linear = {id(t.stand_in): t for t in targets if isinstance(t, LinearTarget)}

    def run(self, model: Module, batches: Sequence[Batch]) -> None:
        """Ends when every target is quantized, or every pass is at the end of the model."""
        last, left = LastMoments(), {*self._ranks}
        masks = [batch.real_tokens() for batch in batches]
        with ExitStack() as stack:
            advance = stack.enter_context(counting("Calibrating", len(left)))
            dense, quantized = (self._start(stack, model, batches) for _ in range(2))
            while left and (waiting := {*filter(None, map(self._awaited, dense + quantized))}):
                # A batch may skip an expert, and then waits further on while the others are served.
                target = min(waiting, key=self._ranks.__getitem__)
                if target in left:
                    target.quantize(self._arrivals(target, quantized, dense, masks), last)
                    release_temporaries(cast(Tensor, target.weights[0].weight).numel())
                    left.remove(target)
                    advance()
                if left:
                    self._answer(target, dense, is_quantized=False)
                    self._answer(target, quantized, is_quantized=True)

    def _start(self, stack: ExitStack, model: Module, batches: Sequence[Batch]) -> list[Pass]:
        passes = []
        for index, batch in enumerate(batches):
            args, kwargs = tree_map_only(Tensor, torch.clone, (*batch,))  # a model may change them
            forward = partial(model, *args, **kwargs)
            passes.append(Pass(forward, lambda call: bool(self._target_of(call)), self._execute))
            stack.callback(passes[-1].close)
            with _naming_batch(index):
                passes[-1].resume()
        return passes

    def _calls(self, target: Target, passes: Sequence[Pass]) -> dict[int, Call]:
        """Returns the calls that wait at a target, by the index of their batch."""
        calls = enumerate(own.call for own in passes)
        return {index: call for index, call in calls if call and self._target_of(call) is target}

    def _arrivals(
        self, target: Target, quantized: list[Pass], dense: list[Pass], masks: list[Tensor | None]
    ) -> list[Arrival]:
        calls, dense_calls = self._calls(target, quantized), self._calls(target, dense)
        return [Arrival(call, dense_calls.get(i), masks[i]) for i, call in calls.items()]

    def _answer(self, target: Target, passes: Sequence[Pass], is_quantized: bool) -> None:
        if calls := self._calls(target, passes):
            results = target.answer([*calls.values()], is_quantized)
            for index, result in zip(calls, results, strict=True):
                with _naming_batch(index):
                    passes[index].resume(result)

    def _awaited(self, own: Pass) -> Target | None:
        return own.call and self._target_of(own.call)

    def _target_of(self, call: Call) -> Target | None:
        if call.function is linear and len(call.args) > 1:
            return self._linear.get(id(call.args[1]))
        return call.function if isinstance(call.function, Target) else None

    def _execute(self, call: Call) -> object:
        """Any other use of a layer's weight, such as a slice of it, gets the dense values."""

        def real(tensor: Tensor) -> Tensor:
            target = self._linear.get(id(tensor))
            return tensor if target is None else target.weights[0].dense(0)

        if any(id(leaf) in self._linear for leaf in tree_leaves(call[1:])):
            call = Call(call.function, *tree_map_only(Tensor, real, call[1:]))
        return call.function(*call.args, **call.kwargs)


@contextmanager
def _naming_batch(index: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model fails in its own way
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"the model cannot run batch {index} of calibration: {problem}") from error
