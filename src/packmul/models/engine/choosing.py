"""Chooses each row's next token: as transformers does, or on a GPU with two kernels of our own."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import logits_process as hf

from packmul import runtime
from packmul.formats import FLOAT_DTYPES
from packmul.kernels.choice import MAX_VOCABULARY, choose
from packmul.kernels.launch import Buffer, Number, Recipe
from packmul.models.engine.graphs import no_capture
from packmul.ops.prepared import Choose, run

# For each processor that the kernels stand in for, its setting. They apply them in this order.
_WARPERS = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}
_BANS = (
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
)
_COLDEST, _HOTTEST = 1e-30, 1e30  # their reciprocals fit float32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def numbers(self) -> tuple[float, ...]:
        """Returns the kernel's rate, top-k, top-p and largest gap."""
        temperature = min(max(self.temperature, _COLDEST), _HOTTEST)
        gap = -math.log(self.min_p) * temperature if self.min_p else math.inf
        return math.log2(math.e) / temperature, self.top_k, self.top_p, gap


class Chooser:
    """Takes the prompt and the logits that follow it, and is then called for each token.

    On a GPU, the kernels take over the usual processors from the end of the list, unless scores or
    logits are to be kept. Either way it draws the random numbers that transformers would.
    """

    def __init__(self, processors: Any, config: Any, ids: Tensor, logits: Tensor) -> None:
        keeps, self._samples = config.return_dict_in_generate, config.do_sample
        self.scores: tuple[Tensor, ...] | None = () if keeps and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keeps and config.output_logits else None
        self._processors: Any = hf.LogitsProcessorList(processors)
        self._sampling, self._penalty = Sampling(), 1.0
        self._seen: Tensor | None = None
        self._bans: list[tuple[Tensor, float]] = []
        fits = logits.dtype in FLOAT_DTYPES and logits.shape[1] <= MAX_VOCABULARY
        self._uses_kernels = fits and runtime.gpu_for(logits.device) is not None
        if self._uses_kernels and self.scores is None and self.logits is None:
            self._take_over(ids, logits)
        # A cache that is returned must hold the padding of finished rows, so those are fed.
        self.reads_ids = bool(self._processors or keeps)

    def __call__(self, ids: Tensor, logits: Tensor, fed: Tensor) -> Tensor:
        """Returns the tokens that follow `ids`, and leaves them in `fed` too.

        It may change `logits`. A row in which the kernels find nothing to sample gets -1, but a
        valid token in `fed`.
        """
        scores = logits
        if self.reads_ids or not self._uses_kernels:
            logits = logits.to(ids.device, torch.float32, copy=True)
            scores = self._processors(ids, logits)
            self.scores = None if self.scores is None else (*self.scores, scores)
            self.logits = None if self.logits is None else (*self.logits, logits)
        if self._uses_kernels:
            return self._launch(scores.to(fed.device), ids.shape[1], fed)
        if not self._samples:
            return fed.copy_(scores.argmax(-1))
        with no_capture:
            return fed.copy_(torch.multinomial(scores.softmax(-1), 1)[:, 0])

    def _take_over(self, ids: Tensor, logits: Tensor) -> None:
        rest, settings = self._processors, {}
        for kind, name in reversed(_WARPERS.items()):
            if rest and type(rest[-1]) is kind and _only_removes(rest[-1]):
                settings[name] = getattr(rest.pop(), name)
        self._sampling = Sampling(**settings)
        has_penalty = bool(rest) and type(rest[0]) is hf.RepetitionPenaltyLogitsProcessor
        if all(type(each) in _BANS for each in rest[has_penalty:]):
            self._bans = [_ban(each, logits) for each in rest[has_penalty:]]
            if has_penalty:
                self._penalty = rest[0].penalty
                self._seen = _seen(ids.to(logits.device), rest[0], logits.shape[1])
            rest.clear()

    def _launch(self, scores: Tensor, length: int, fed: Tensor) -> Tensor:
        scores, noise = scores if scores.dtype in FLOAT_DTYPES else scores.float(), None
        with torch.inference_mode(scores.is_inference()):
            for tokens in (tokens for tokens, until in self._bans if length < until):
                scores.index_fill_(1, tokens, -math.inf)
        if self._samples:
            with no_capture:
                noise = fed.new_empty(scores.shape, dtype=torch.float32).exponential_()
        numbers = self._penalty, *self._sampling.numbers()
        report: Tensor = run(_ChoiceCall(), (scores, fed, self._seen, noise, *numbers))
        return report


def _only_removes(warper: Any) -> bool:
    fill = getattr(warper, "filter_value", -math.inf)
    return fill == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1


def _ban(processor: Any, logits: Tensor) -> tuple[Tensor, float]:
    """Returns the tokens that it rules out, and the length of a row at which it stops."""
    if type(processor) is hf.SuppressTokensLogitsProcessor:
        tokens, until = processor.suppress_tokens, math.inf
    elif type(processor) is hf.MinLengthLogitsProcessor:
        tokens, until = processor.eos_token_id, processor.min_length
    else:
        tokens = processor.eos_token_id
        until = processor.prompt_length_to_skip + processor.min_new_tokens
    known = [token for token in tokens.flatten().tolist() if 0 <= token < logits.shape[1]]
    return torch.tensor(known, dtype=torch.long, device=logits.device), until


def _seen(ids: Tensor, penalty: Any, vocabulary: int) -> Tensor:
    """Marks the tokens of the prompt that the penalty counts."""
    ignored = 0 if penalty.prompt_ignore_length is None else penalty.prompt_ignore_length
    first = torch.as_tensor(ignored, device=ids.device).view(-1, 1)
    counts = torch.arange(ids.shape[1], device=ids.device) >= first
    seen = torch.zeros(len(ids), vocabulary + 1, dtype=torch.uint8, device=ids.device)
    seen.scatter_(1, ids.long().where(counts, vocabulary).clamp(max=vocabulary), 1)
    return seen[:, :vocabulary].contiguous()


class _ChoiceCall(NamedTuple):
    def record(
        self,
        recipe: Recipe,
        _: Choose,
        logits: Buffer,
        tokens: Buffer,
        seen: Buffer | None,
        noise: Buffer | None,
        penalty: Number,
        *numbers: Number,
    ) -> None:
        names = "rate", "top_k", "top_p", "most_gap"
        choose(
            recipe, logits, tokens, seen, noise, penalty, **dict(zip(names, numbers, strict=True))
        )
