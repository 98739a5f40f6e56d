"""Takes every batch through a model twice at once: dense, and as it is being quantized.

All passes stop at the first layer that is still dense. It is quantized for the inputs that they
bring, and they go on to the next. So only one dense weight is in memory at a time.
"""

from collections import Counter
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
from packmul.models.calibration.targets import Arrival, LastMoments, LinearTarget, Target
from packmul.models.conversion.spared import language_heads
from packmul.progress import counting

_SURVEYED_TOKENS = 16384  # that it keeps for each layer, of all its calls together


class Lockstep:
    """Runs a model whose layers these `targets` stand for, in the order of its modules."""

    def __init__(self, model: Module, targets: Sequence[Target], batches: Sequence[Batch]) -> None:
        self._model, self._batches = model, batches
        self._masks = [batch.real_tokens(model) for batch in batches]
        self._ranks = {target: rank for rank, target in enumerate(targets)}
        self._linear = {id(t.stand_in): t for t in targets if isinstance(t, LinearTarget)}
        self._heads = {id(weight) for head in language_heads(model) for weight in head.parameters()}
        self._left = {*targets}  # those that are still to be quantized

    def run(self) -> None:
        """Quantizes every target that a batch reaches.

        A layer that the model calls again, as ALBERT does, has by then been fitted to its first
        call alone. It is made anew for all its calls, and then the others are, as they follow it.
        """
        if missed := self._quantize():
            for target, arrivals in self._survey(missed).items():
                target.quantize(arrivals, LastMoments())
            self._left = self._ranks.keys() - missed.keys()
            self._quantize()

    def _quantize(self) -> Counter[Target]:
        """Returns the number of tokens that reached each target only after it was quantized."""
        last, missed, left = LastMoments(), Counter[Target](), self._left
        with ExitStack() as stack:
            advance = stack.enter_context(counting("Calibrating", len(left)))
            dense, quantized = self._start(stack), self._start(stack)
            while target := self._next(dense + quantized if left else dense):
                if target in left:
                    target.quantize(self._arrivals(target, quantized, dense), last)
                    release_temporaries(cast(Tensor, target.weights[0].weight).numel())
                    left.remove(target)
                    advance()
                else:
                    calls = self._calls(target, dense).values()
                    missed[target] += sum(call.args[0].shape[:-1].numel() for call in calls)
                self._answer(target, dense, is_quantized=False)
                if left:
                    self._answer(target, quantized, is_quantized=True)
        return +missed

    def _survey(self, tokens: Counter[Target]) -> dict[Target, list[Arrival]]:
        """Returns every call that the dense model makes to these targets, with fewer tokens."""
        found: dict[Target, list[Arrival]] = {target: [] for target in tokens}
        with ExitStack() as stack:
            dense = self._start(stack)
            while target := self._next(dense):
                if target in found:
                    step, kept = -(-tokens[target] // _SURVEYED_TOKENS), found[target]
                    for index, call in self._calls(target, dense).items():
                        arrival = Arrival(call, None, self._masks[index])
                        kept.append(target.thinned(arrival, slice(len(kept) % step, None, step)))
                self._answer(target, dense, is_quantized=False)
        return found

    def _start(self, stack: ExitStack) -> list[Pass]:
        passes = []
        for index, batch in enumerate(self._batches):
            args, kwargs = tree_map_only(Tensor, torch.clone, (*batch,))  # a model may change them
            passes.append(Pass(partial(self._model, *args, **kwargs), self._pauses, self._execute))
            stack.callback(passes[-1].close)
            with _naming_batch(index):
                passes[-1].resume()
        return passes

    def _next(self, passes: Sequence[Pass]) -> Target | None:
        """A batch may skip an expert, and then waits further on while the others are served."""
        waiting = (self._target_of(own.call) for own in passes if own.call)
        return min(filter(None, waiting), key=self._ranks.__getitem__, default=None)

    def _calls(self, target: Target, passes: Sequence[Pass]) -> dict[int, Call]:
        """Returns the calls that wait at a target, by the index of their batch."""
        calls = enumerate(own.call for own in passes)
        return {index: call for index, call in calls if call and self._target_of(call) is target}

    def _arrivals(self, target: Target, quantized: list[Pass], dense: list[Pass]) -> list[Arrival]:
        calls, dense_calls = self._calls(target, quantized), self._calls(target, dense)
        return [Arrival(call, dense_calls.get(i), self._masks[i]) for i, call in calls.items()]

    def _answer(self, target: Target, passes: Sequence[Pass], is_quantized: bool) -> None:
        if calls := self._calls(target, passes):
            results = target.answer([*calls.values()], is_quantized)
            for index, result in zip(calls, results, strict=True):
                with _naming_batch(index):
                    passes[index].resume(result)

    def _pauses(self, call: Call) -> bool:
        return self._is_end(call) or self._target_of(call) is not None

    def _is_end(self, call: Call) -> bool:
        """Nothing needs a language model's logits, which are large."""
        return not self._left and _weight_id(call) in self._heads

    def _target_of(self, call: Call) -> Target | None:
        if isinstance(call.function, Target):
            return call.function
        return None if self._is_end(call) else self._linear.get(_weight_id(call))

    def _execute(self, call: Call) -> object:
        """Any other use of a layer's weight, such as a slice of it, gets the dense values."""

        def real(tensor: Tensor) -> Tensor:
            target = self._linear.get(id(tensor))
            return tensor if target is None else target.weights[0].dense(0)

        if any(id(leaf) in self._linear for leaf in tree_leaves(call[1:])):
            call = Call(call.function, *tree_map_only(Tensor, real, call[1:]))
        return call.function(*call.args, **call.kwargs)


def _weight_id(call: Call) -> int:
    """Returns 0 unless it is the call of a linear layer."""
    return id(call.args[1]) if call.function is linear and len(call.args) > 1 else 0


@contextmanager
def _naming_batch(index: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model fails in its own way
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"the model cannot run batch {index} of calibration: {problem}") from error
