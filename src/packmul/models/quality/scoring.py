"""Scores a language model's predictions, by themselves and against those of a reference."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul.models.texts import evaluating, sample_text

SAMPLE_WINDOW = 128
# These lie far from each other and from calibration's, so that no model is scored on the text that
# it was fitted to.
SIZING_SEED, SCORING_SEED = 1000, 2000
_SAMPLES_AT_ONCE = 64
_BATCH_TOKENS = 1024
_LOGIT_ROWS = 64  # whose float32 copies exist at once
_STRETCHES, _FEWEST_STRETCHES, _STRETCH_TOKENS = 32, 4, 64


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error

    @staticmethod
    def of(values: Tensor) -> "Estimate":
        """Takes a number for each token.

        Neighbours are correlated, so the error comes from the means of long stretches of them.
        """
        count = min(max(len(values) // _STRETCH_TOKENS, _FEWEST_STRETCHES), _STRETCHES, len(values))
        means = torch.stack([stretch.mean() for stretch in values.tensor_split(count)])
        return Estimate(values.mean().item(), means.std().item() / math.sqrt(count))

    def exp(self) -> "Estimate":
        value = torch.tensor(self.value, dtype=torch.float64).exp().item()
        return Estimate(value, value * self.error)


def sample_windows(model: Any, tokens: int, length: int, first_seed: int) -> list[Tensor]:
    """Returns windows of `length` ids that the model wrote itself, always the same ones."""
    parts = torch.arange(-(-tokens // length)).split(_SAMPLES_AT_ONCE)
    return [
        window
        for seed, part in enumerate(parts, first_seed)
        for window in sample_text(model, len(part), length, seed)
    ]


def batched(windows: Sequence[Tensor], tokens: int = _BATCH_TOKENS) -> list[Tensor]:
    """Stacks neighbouring windows of one length, so that none needs padding."""
    return [
        batch
        for length, alike in groupby(windows, len)
        for batch in torch.stack([*alike]).split(max(tokens // length, 1))
    ]


def score(
    model: Any, reference: Any | None, batches: Iterable[Tensor], first: int = 1
) -> tuple[int, dict[str, Estimate]]:
    """Returns how many tokens were predicted, and the figures by name.

    Each row of a batch is read by itself, and its tokens from index `first` on are predicted.
    """
    columns = []
    for ids in batches:
        ours = _logits(model, ids, first, "the model")
        theirs = ours if reference is None else _logits(reference, ids, first, "the reference")
        parts = (each.split(_LOGIT_ROWS) for each in (ours, theirs, ids[:, first:].flatten()))
        columns += [_compare(*rows) for rows in zip(*parts, strict=True)]
    loss, reference_loss, divergence, agreement = torch.cat(columns, 1)
    figures = {"perplexity": Estimate.of(loss).exp()}
    if reference is not None:
        figures |= {
            "reference_perplexity": Estimate.of(reference_loss).exp(),
            "perplexity_ratio": Estimate.of(loss - reference_loss).exp(),
            "kl_divergence": Estimate.of(divergence),
            "top_token_agreement": Estimate.of(agreement),
        }
    return len(loss), figures


def _logits(model: Any, ids: Tensor, first: int, name: str) -> Tensor:
    with evaluating(model):
        logits: Tensor = model(ids.to(model.device), use_cache=False).logits[:, first - 1 : -1]
    if not logits.amax(-1).isfinite().all():
        raise ValueError(f"the logits of {name} hold NaN or Inf in {model.dtype}")
    return logits.flatten(0, 1)


def _compare(ours: Tensor, theirs: Tensor, targets: Tensor) -> Tensor:
    """Returns both losses, the KL divergence and whether the top tokens agree, as `[4, tokens]`."""
    q, p = (logits.to(ours.device, torch.float32).log_softmax(1) for logits in (ours, theirs))
    losses = [-each.gather(1, targets.to(ours.device)[:, None])[:, 0] for each in (q, p)]
    chances = p.exp()
    divergence = (chances * (p - q)).where(chances > 0, 0).sum(1).clamp(min=0)
    return torch.stack([*losses, divergence, (q.argmax(1) == p.argmax(1)).float()]).cpu().double()
