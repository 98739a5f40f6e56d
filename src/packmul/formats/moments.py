"""The second moments of a layer's inputs, which say what each error in its weight costs.

With `H = x.T @ x`, an error `e` in a row of the weight adds `e @ H @ e` to the squared error of the
layer's outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_TOKENS = 2048
# A few tokens, such as a text's first, have inputs that are a thousand times the usual size. None
# counts for more than this many times the median's squared norm.
_LOUDEST = 2.0
# Other text differs from the sample, so each column's sum of squares is raised: by a share of
# itself, and by a share of the median that grows where tokens are few for the columns. On layers of
# SmolLM2-135M, these shares gave a tenth less error on other text than the usual 1% of the mean.
_OWN_SHARE, _MEDIAN_SHARE, _SCARCITY_SHARE = 0.05, 0.15, 0.6


class Tokens(NamedTuple):
    """Some inputs of a layer."""

    x: Tensor  # [M, K], from the model whose earlier layers are quantized
    dense_x: Tensor | None = None  # the same tokens in the dense model
    weights: Tensor | None = None  # [M]: what multiplies each token's outputs


@dataclass(frozen=True)
class Moments:
    """Describes the inputs of a layer. Its float32 matrices have rows and columns in `order`."""

    order: Tensor  # the columns, from the smallest sum of squares to the largest
    hessian: Tensor  # H, damped
    factor: Tensor  # lower triangular, with H = factor @ factor.T
    drifts: tuple[Tensor, ...]  # x.T @ (dense_x - x) for two halves of the tokens, or nothing

    @staticmethod
    def of(tokens: Sequence[Tokens]) -> "Moments | None":
        """Returns None if the inputs, which must be finite, are all zeros or there are none."""
        tokens = [part for part in tokens if len(part.x)]
        if not tokens:
            return None
        tokens = _balanced(tokens)
        squares = torch.stack([x.square_().sum(0) for _, x, _ in _chunks(tokens)]).sum(0)
        if not squares.any():
            return None
        order, k = squares.argsort(stable=True), len(squares)
        hessian = squares.new_zeros(k, k)
        is_paired = any(part.dense_x is not None for part in tokens)
        drifts = tuple(torch.zeros_like(hessian) for _ in range(2 * is_paired))
        for half, x, drift in _chunks(tokens, order):
            hessian.addmm_(x.T, x)
            if drift is not None:
                drifts[half].addmm_(x.T, drift)
        count = sum(part.weights.count_nonzero() for part in tokens if part.weights is not None)
        share = _MEDIAN_SHARE + _SCARCITY_SHARE * k / count
        hessian.diagonal().mul_(1 + _OWN_SHARE).add_(share * _median(squares))
        return Moments(order, hessian, torch.linalg.cholesky(hessian), drifts)

    @property
    def importance(self) -> Tensor:
        """Returns, up to 1, what is left of a unit error in each column once it is fed back."""
        pivots = self.factor.diagonal()
        return (pivots / pivots.max())[self.order.argsort()]

    def corrected(self, rows: Tensor) -> Tensor:
        """Returns new rows, which get as near as they can to the dense model's outputs from `x`.

        That is a regression, and much of what it finds is chance. So each of its directions is
        kept only as far as the two halves of the tokens agree on it.
        """
        if not self.drifts:
            return rows.clone()
        columns, solve = rows.T[self.order], torch.linalg.solve_triangular
        size = columns.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
        columns /= size  # so that no square leaves float32
        first, second = (solve(self.factor, drift @ columns, upper=False) for drift in self.drifts)
        agreed = 4 * (first * second).sum(1, keepdim=True)
        both = first.add_(second)
        both *= (agreed / both.square().sum(1, keepdim=True)).nan_to_num_(0).clamp_(0, 1)
        change: Tensor = solve(self.factor.T, both, upper=True)
        return rows + change[self.order.argsort()].T * size


def _balanced(tokens: Sequence[Tokens]) -> list[Tokens]:
    """Gives every token a weight that brings its norm to 1 at most."""
    norms = torch.cat([_norms(part.x) for part in tokens])
    given = torch.cat([_weights_of(part) for part in tokens])
    limit = _median(norms * (given > 0)) * _LOUDEST**0.5
    weights = (given / given.max() / norms.clamp_(min=limit)).nan_to_num_(0, 0, 0)
    each = weights.split([len(part.x) for part in tokens])
    return [part._replace(weights=own) for part, own in zip(tokens, each, strict=True)]


def _norms(x: Tensor) -> Tensor:
    chunks = x.split(_CHUNK_TOKENS)
    return torch.cat([torch.linalg.vector_norm(chunk.float(), dim=1) for chunk in chunks])


def _weights_of(part: Tokens) -> Tensor:
    if part.weights is None:
        return part.x.new_ones(len(part.x), dtype=torch.float32)
    return part.weights.float().abs()


def _median(values: Tensor) -> Tensor:
    """Returns that of the positive values, or NaN."""
    return values.where(values > 0, torch.nan).nanmedian()


def _chunks(
    tokens: Sequence[Tokens], order: Tensor | None = None
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Yields the half that some tokens belong to, their weighted x and, given an order, its drift.

    A half takes runs of tokens, as neighbours would agree on chance too.
    """
    for part in tokens:
        weights, middle = _weights_of(part)[:, None], len(part.x) // 2
        for half, (first, last) in enumerate([(0, middle), (middle, len(part.x))]):
            for start in range(first, last, _CHUNK_TOKENS):
                rows = slice(start, min(start + _CHUNK_TOKENS, last))
                x, drift = (part.x[rows] * weights[rows]).float(), None
                if order is not None and part.dense_x is not None:
                    drift = _columns((part.dense_x[rows] * weights[rows]).float().sub_(x), order)
                yield half, x if order is None else _columns(x, order), drift


def _columns(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(1, order.expand_as(x))
