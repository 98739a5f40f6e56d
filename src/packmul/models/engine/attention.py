"""Attention over a cache of fixed size, as a backend of transformers.

With a backend of another's making, transformers builds no mask and needs no cache of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from packmul._torch import flash_attention_forward

BACKEND = "packmul"
_MOST_QUERIES = 1024  # under one mask


class Step(NamedTuple):
    """Describes the tokens of one call. All rows of a batch end in the same column."""

    columns: Tensor  # of the cache, for these tokens
    padding: Tensor  # each row's leading columns that hold no token
    visible: int  # columns that may matter; 0 if nothing comes before these tokens, nor any padding
    # For FlashAttention, in int32:
    lengths: Tensor  # of each sequence, with these tokens
    query_starts: Tensor
    key_starts: Tensor


class KVCache(NamedTuple):
    """Holds one layer's keys and values, as `[batch, capacity, heads, width]`."""

    keys: Tensor
    values: Tensor

    @property
    def capacity(self) -> int:
        return self.keys.shape[1]

    def write(self, columns: Tensor, keys: Tensor, values: Tensor) -> None:
        """Takes `[batch, heads, tokens, width]`."""
        for cache, new in zip(self, (keys, values), strict=True):
            cache.index_copy_(1, columns, new.transpose(1, 2).to(cache.dtype))


def applies_softcap(config: Any) -> bool:
    """Tells whether the model's own backend would cap scores. transformers' sdpa does not."""
    return bool(config._attn_implementation != "sdpa")


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packmul_step: Step,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, width]`, and returns `[batch, tokens, heads, width]`."""
    step, tokens = packmul_step, query.shape[2]
    module.packmul_cache.write(step.columns, key, value)
    (keys, values), softcap = module.packmul_cache, softcap if module.packmul_caps else None
    visible, is_plain = step.visible or tokens, softcap is None and s_aux is None
    window = sliding_window if sliding_window is not None and sliding_window < visible else None
    if is_plain and not step.visible and window is None:
        y = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return y.transpose(1, 2), None
    if is_plain and tokens == 1 and _suits_flash(query):
        ranges = step.lengths, step.query_starts, step.key_starts
        return _flash(query[:, :, 0], keys, values, *ranges, scaling, window)[:, None], None

    key, value = keys[:, :visible].transpose(1, 2), values[:, :visible].transpose(1, 2)
    if tokens <= _MOST_QUERIES:
        mask = _mask(step.columns, visible, step.padding, window)
        return _masked(query, key, value, mask, scaling, softcap, s_aux).transpose(1, 2), None
    # A long prompt goes in parts, or its masks and scores would grow with the square of its length.
    results = []
    for first in range(0, tokens, _MOST_QUERIES):
        part = slice(first, first + _MOST_QUERIES)
        end = min(visible - tokens + part.stop, visible)
        mask = _mask(step.columns[part], end, step.padding, window)
        inputs = query[:, :, part], key[:, :, :end], value[:, :, :end]
        results.append(_masked(*inputs, mask, scaling, softcap, s_aux).transpose(1, 2))
    return torch.cat(results, 1), None


def _mask(own: Tensor, visible: int, padding: Tensor, window: int | None) -> Tensor:
    """Takes the columns of the queries, and returns `[batch, 1, queries, visible]`."""
    columns = torch.arange(visible, device=own.device)
    ages = own[:, None] - columns
    mask = ages >= 0 if window is None else (ages >= 0) & (ages < window)
    # Padding sees itself, as a softmax of nothing is NaN.
    return mask & ((columns >= padding[:, None, None, None]) | (ages == 0))


def _masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    group, tokens = query.shape[1] // key.shape[1], query.shape[2]
    is_plain = softcap is None and sinks is None
    if is_plain and tokens > query.shape[3]:  # a mask for each head would outgrow its keys
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        return scaled_dot_product_attention(query, key, value, mask, scale=scaling)
    # The heads that share a key become rows of one query, so the cache is not repeated.
    rows = query.reshape(*key.shape[:2], -1, query.shape[3])
    mask = mask.repeat(1, 1, group, 1)
    if is_plain:
        y = scaled_dot_product_attention(rows, key, value, mask, scale=scaling)
    else:
        y = _weights(rows @ key.mT, mask, scaling, softcap, sinks, tokens).to(value.dtype) @ value
    return y.reshape(*query.shape[:3], -1)


def _weights(
    products: Tensor,
    mask: Tensor,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
    tokens: int,
) -> Tensor:
    """Takes the softmax, with Gemma 2's cap on scores and gpt-oss's sinks, whose value is zero."""
    scores = products.float() * scaling
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().repeat_interleave(tokens).view(total.shape[1:]))
    return (scores - total).exp()


def _suits_flash(query: Tensor) -> bool:
    width = query.shape[-1]
    return query.is_cuda and query.itemsize == 2 and width % 8 == 0 and width <= 256


@torch.library.custom_op("packmul::attend_one", mutates_args=())
def _flash(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """The lengths are read on the device, so a graph's time follows them, not the capacity."""
    operands = query, keys.flatten(0, 1), values.flatten(0, 1), query_starts, key_starts
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    y = flash_attention_forward(
        *operands, 1, keys.shape[1], 0.0, False, False, scale=scale, seqused_k=lengths, **sides
    )
    return y.contiguous()


@_flash.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


AttentionInterface.register(BACKEND, attend)
