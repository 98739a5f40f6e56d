"""The layers that passes stop at. Each quantizes its weights for their inputs, and then answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import handle_torch_function

from packmul.checkpoints.merging import is_expert
from packmul.formats.moments import Moments, Tokens
from packmul.models.calibration.copying import working_dtype
from packmul.models.calibration.passes import Call
from packmul.models.calibration.weights import Pending, Rounding
from packmul.models.conversion.experts import Experts
from packmul.nn import MoE
from packmul.nn.base import change_class


class Arrival(NamedTuple):
    """The calls that one batch makes to a layer in the two models."""

    call: Call  # of the quantized model
    dense_call: Call | None  # None if the dense model went another way
    real_tokens: Tensor | None  # a flat mask, if the batch is padded

    def rows(self, values: Tensor) -> Tensor:
        """Returns `[tokens, K]`, without padding if this layer sees the batch's own tokens."""
        rows, mask = values.reshape(-1, values.shape[-1]), self.real_tokens
        return rows[mask] if mask is not None and len(mask) == len(rows) else rows

    def tokens(self, is_paired: bool = True) -> Tokens:
        x, dense_x = self.call.args[0], self.dense_call and self.dense_call.args[0]
        is_paired = is_paired and dense_x is not None and dense_x.shape == x.shape
        return Tokens(self.rows(x), self.rows(cast(Tensor, dense_x)) if is_paired else None)


class LastMoments:
    """Layers such as q, k and v are given the very same tensors, which are then measured once."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._inputs: list[Tensor] = []  # held, so that no other tensor gets their ids
        self._key: object = None
        self._moments: Moments | None = None

    def of(self, inputs: list[Tensor], tokens: list[Tokens], rounding: Rounding) -> Moments | None:
        # The sums tell whether the model has changed a tensor in place, as `x += layer(x)` does.
        key = rounding, [(id(x), x.sum(dtype=torch.float32).item()) for x in inputs]
        if key != self._key:
            self.clear()  # first, as both may not fit
            self._inputs, self._key, self._moments = inputs, key, rounding.moments(tokens)
        return self._moments


class Target(ABC):
    """Takes the place of a layer in the copy of a model."""

    weights: Sequence[Pending]

    @abstractmethod
    def quantize(self, arrivals: Sequence[Arrival], last: LastMoments) -> None:
        """Makes all its `weights`. There are no arrivals if only the dense model came this way."""

    @abstractmethod
    def answer(self, calls: Sequence[Call], is_quantized: bool) -> Iterator[Tensor]:
        """Yields the result of each call, in one of the two models."""

    def thinned(self, arrival: Arrival, tokens: slice) -> Arrival:
        """Returns a call to keep, which needs to hold only those tokens. Experts keep all."""
        return arrival

    def __call__(self, x: Tensor, *others: Any) -> Any:
        """Reaches the pass as a call of this object."""
        return handle_torch_function(self, (x,), x, *others)


class LinearTarget(Target):
    """Its layers become `torch.nn.Linear`, and their weight a `stand_in` that takes no memory."""

    def __init__(self, weight: Pending, layers: Sequence[Module], shape: torch.Size) -> None:
        self.weights, dtype = [weight], cast(Tensor, layers[0].weight).dtype
        one = torch.zeros((), dtype=working_dtype(dtype, weight.device), device=weight.device)
        self.stand_in = Parameter(one.expand(shape), requires_grad=False)
        # An expert that is a layer of its own gets other tokens in the two models.
        self.follows_dense = not is_expert(weight.name)
        for layer in layers:
            change_class(layer, torch.nn.Linear)
            layer.register_parameter("weight", self.stand_in)

    def quantize(self, arrivals: Sequence[Arrival], last: LastMoments) -> None:
        (weight,), inputs = self.weights, [arrival.call.args[0] for arrival in arrivals]
        if misfits := [x.shape for x in inputs if x.shape[-1:] != self.stand_in.shape[1:]]:
            raise ValueError(
                f"{weight.name} takes {self.stand_in.shape[1]} columns, "
                f"but calibration gives it {list(misfits[0])}"
            )
        weight.observe(tokens := [arrival.tokens(self.follows_dense) for arrival in arrivals])
        if not self.follows_dense:
            last.clear()
        weight.quantize(lambda _: last.of(inputs, tokens, weight.rounding))

    def answer(self, calls: Sequence[Call], is_quantized: bool) -> Iterator[Tensor]:
        product = self.weights[0].product(0, is_quantized)
        return (product(call.args[0], *call.args[2:], **call.kwargs) for call in calls)

    def thinned(self, arrival: Arrival, tokens: slice) -> Arrival:
        """The token with the largest input stays too, as a static scale must hold it."""
        x = arrival.tokens().x
        if len(x):
            largest = int(x.abs().amax(1).argmax())
            x = x[sorted({*range(len(x))[tokens], largest})]
        return Arrival(arrival.call._replace(args=(x,)), None, None)


class GroupedTarget(Target):
    """Stands for one projection of JetMoE's experts, whose rows come sorted by expert."""

    def __init__(self, weight: Pending, layers: Sequence[Module]) -> None:
        self.weights = [weight]
        for layer in layers:
            vars(layer)["forward"] = self

    def quantize(self, arrivals: Sequence[Arrival], last: LastMoments) -> None:
        last.clear()
        (weight,), rows = self.weights, [self._split(arrival.call) for arrival in arrivals]
        weight.observe(map(Tokens, chain(*rows)))
        weight.quantize(lambda e: weight.rounding.moments([Tokens(r[e]) for r in rows]))

    def answer(self, calls: Sequence[Call], is_quantized: bool) -> Iterator[Tensor]:
        by_expert = enumerate(zip(*map(self._split, calls), strict=True))
        results = [[*map(self.weights[0].product(e, is_quantized), own)] for e, own in by_expert]
        return map(torch.cat, zip(*results, strict=True))

    def _split(self, call: Call) -> Sequence[Tensor]:
        x, sizes = call.args
        return cast(Sequence[Tensor], x.split(sizes))


class ExpertsTarget(Target):
    """Its module becomes a `MoE` without weights, every kind of which computes through `_mix`."""

    def __init__(self, gate_up: Pending, down: Pending, experts: Experts) -> None:
        self.weights = [gate_up, down]
        shapes = (experts.arrangement.shape(dense.shape) for dense in experts.weights.values())
        first, second = (torch.empty(shape, device="meta") for shape in shapes)
        experts.convert(first, second, batch_invariant=False)
        self._layer = cast(MoE, experts.module)
        vars(self._layer)["_mix"] = self

    def quantize(self, arrivals: Sequence[Arrival], last: LastMoments) -> None:
        """The tokens of both models follow the quantized one's routing, so that they pair up."""
        last.clear()
        gate_up, down = self.weights
        if not arrivals:
            gate_up.quantize()
            down.quantize()
            return
        gate_up.observe(tokens := [arrival.tokens() for arrival in arrivals])
        x = torch.cat([part.x for part in tokens])
        dense_x = torch.cat([part.x if part.dense_x is None else part.dense_x for part in tokens])
        ids, shares = (torch.cat([a.rows(a.call.args[i]) for a in arrivals]) for i in (1, 2))

        def inputs(expert: int) -> Tokens:
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            return Tokens(x[rows], dense_x[rows], shares[rows, slots])

        gate_up.quantize(lambda expert: gate_up.rounding.moments([inputs(expert)]))
        hidden: dict[int, Tokens] = {}
        for expert in range(gate_up.experts or 0):
            own, dense, weights = inputs(expert)
            own, dense = self._hidden(own, expert, True), self._hidden(dense, expert, False)
            hidden[expert] = Tokens(own, dense, weights)
        down.observe(hidden.values())
        down.quantize(lambda expert: down.rounding.moments([hidden.pop(expert)]))

    def answer(self, calls: Sequence[Call], is_quantized: bool) -> Iterator[Tensor]:
        """Takes all the calls together, so that each expert is read once."""
        down, bias = self.weights[1], self._layer.down_bias
        x, ids, shares = (torch.cat([c.args[i].flatten(0, -2) for c in calls]) for i in range(3))
        sums = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(down.experts or 0):
            is_chosen = ids == expert
            if len(rows := is_chosen.any(1).nonzero()[:, 0]):
                hidden = self._hidden(x[rows], expert, is_quantized)
                y = down.product(expert, is_quantized)(hidden, _row(bias, expert))
                sums[rows] += y * (shares * is_chosen)[rows].float().sum(1, keepdim=True)
        inputs = [call.args[0] for call in calls]
        results = sums.split([own.shape[:-1].numel() for own in inputs])
        return (y.view(own.shape).to(own.dtype) for y, own in zip(results, inputs, strict=True))

    def _hidden(self, x: Any, expert: int, is_quantized: bool) -> Tensor:
        bias = _row(self._layer.gate_up_bias, expert)
        sums = self.weights[0].product(expert, is_quantized)(x, bias)
        return cast(Tensor, self._layer.epilogue(sums.float())).to(sums.dtype)


def _row(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]
