"""The loop that stands in for transformers' own, in greedy and sampled decoding.

On a GPU the host stays a step ahead: it queues the choice of a token, a copy of it to the host and
the next step, and only then waits for that copy. So the GPU never waits for a streamer or a
stopping criterion, and the price is one step too many when an answer ends early.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import stopping_criteria as hf
from transformers.generation.utils import GenerateDecoderOnlyOutput

from packmul._torch import has_any_global_hook, is_any_autocast_enabled
from packmul.models.engine.choosing import Chooser
from packmul.models.engine.decoding import Decoder, Decoding
from packmul.models.families import family_of
from packmul.ops.prepared import is_traced

_CACHE_NAMES = ("cache", "past_key_values")  # in newer and older releases
# These give the same verdict for ids on any device.
_PORTABLE_CRITERIA = (
    *(hf.MaxLengthCriteria, hf.MaxTimeCriteria),
    *(hf.EosTokenCriteria, hf.StopStringCriteria),
)


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> Any:
    """Takes the arguments of transformers' loop. It returns None if they need that loop."""
    config, name = generation_config, next(filter(others.__contains__, _CACHE_NAMES), "")
    cache = others.pop(name, None)
    if not (family_of(type(model), "ForCausalLM").decodes and _is_usual(config, cache, others)):
        return None
    if (padding := _left_padding(input_ids, attention_mask, position_ids)) is None:
        return None
    if config._pad_token_tensor is None and _pads(stopping_criteria):
        return None
    if not (decoder := Decoder.of(model)).refresh(model):
        return None
    with decoder.decoding(model, stopping_criteria.max_length or math.inf) as decoding:
        ids, device = input_ids.long(), model.device
        logits = decoding.start(ids.to(device), padding.to(device) if padding.any() else None)
        chooser = Chooser(logits_processor, config, ids, logits)
        rows = _Rows(ids, stopping_criteria, config, chooser)
        _run(decoding, chooser, rows, logits, streamer)
        decoding.finish(rows.ids, cache if config.return_dict_in_generate else None)
    sequences: Any = rows.ids.to(input_ids.device)
    if not config.return_dict_in_generate:
        return sequences
    results: dict[str, Any] = {"scores": chooser.scores, "logits": chooser.logits, name: cache}
    return GenerateDecoderOnlyOutput(sequences=sequences, **results)


def _is_usual(config: Any, cache: Any, others: dict[str, Any]) -> bool:
    """Tells whether the call wants nothing of the model but logits, in the usual way."""
    wishes = (
        *(config.output_attentions, config.output_hidden_states, config.is_assistant),
        *(config.prefill_chunk_size, config.disable_compile, config.cache_implementation),
        *(has_any_global_hook(), is_any_autocast_enabled(), is_traced()),
        getattr(cache, "_is_user_defined", False),
        # A graph would go on reading the cached norms after training has outdated and freed them.
        getattr(sys.modules.get("peft.tuners.lora.dora"), "ENABLE_DORA_CACHING", False),
    )
    known = "use_cache", "logits_to_keep", "tokenizer"
    unknown = (v for key, v in others.items() if key not in known)
    is_unset = all(value is None or value is False for value in unknown)
    return type(cache) is DynamicCache and is_unset and not any(wishes)


def _left_padding(ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor | None:
    """Counts each row's padding, or returns None unless its tokens follow that, from position 0."""
    if ids.dim() != 2 or not ids.numel() or (mask is not None and mask.shape != ids.shape):
        return None
    mask = torch.ones(ids.shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu()
    padding = (mask == 0).sum(1)
    own = torch.arange(ids.shape[1], device="cpu") - padding[:, None]
    if not (mask[:, -1].all() and (mask == (own >= 0)).all()):
        return None
    if positions is None or positions.shape not in (ids.shape, ids[:1].shape):
        return None
    return padding if ((positions.cpu() == own) | (own < 0)).all() else None


def _pads(criteria: Any) -> bool:
    """Tells whether a finished row goes on with the pad token, and not with tokens of its own."""
    return any(hasattr(each, "eos_token_id") for each in criteria)


class _Rows:
    """Extends the sequences and tells which are finished, by transformers' rules.

    They stay on their device if a processor or a criterion may expect that. Otherwise they are kept
    on the host, which spares the GPU a dozen small kernels for each token.
    """

    def __init__(self, ids: Tensor, criteria: Any, config: Any, chooser: Chooser) -> None:
        is_portable = all(type(each) in _PORTABLE_CRITERIA for each in criteria)
        self.on_host = is_portable and not chooser.reads_ids
        self.ids, self._criteria = ids.cpu() if self.on_host else ids, criteria
        self.max_length = criteria.max_length or math.inf
        self.finished = self.ids.new_zeros(len(ids), dtype=torch.bool)
        pads = len(ids) > 1 and _pads(criteria)
        self.pad = config._pad_token_tensor.to(self.ids.device) if pads else None

    def append(self, tokens: Tensor, scores: object) -> Tensor:
        """Returns `[3, batch]`: the chosen tokens, the appended ones, and which rows have ended."""
        chosen = tokens = tokens.to(self.ids.device)
        if self.pad is not None:
            tokens = torch.where(self.finished, self.pad, tokens)
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.finished = self.finished.logical_or(self._criteria(self.ids, scores))
        return torch.stack([chosen, tokens, self.finished.long()])


def _run(decoding: Decoding, chooser: Chooser, rows: _Rows, logits: Tensor, streamer: Any) -> None:
    while True:
        is_ahead = decoding.runs_ahead and rows.ids.shape[1] + 1 < rows.max_length
        news = chooser(rows.ids, logits, decoding.fed)
        if not rows.on_host:
            news = rows.append(news, chooser.scores)
            if rows.pad is not None:
                decoding.fed.copy_(news[1].clamp(min=0))
        receive = _send_to_host(news)
        if is_ahead:
            logits = decoding.step()
        chosen, tokens, finished = rows.append(receive(), None) if rows.on_host else receive()
        if chosen.min() < 0:
            raise RuntimeError("a row's scores hold NaN or inf, or are all -inf; none can be drawn")
        if streamer is not None:
            streamer.put(tokens.clone())
        if finished.all():
            break
        if not is_ahead:
            logits = decoding.step()
    if streamer is not None:
        streamer.end()


def _send_to_host(values: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the copy, but not for what is queued after it."""
    if not values.is_cuda:
        return values.cpu
    copy = values.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(values.device).record_event()

    def receive() -> Tensor:
        done.synchronize()
        return copy

    return receive
