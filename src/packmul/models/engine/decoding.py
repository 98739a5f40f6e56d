"""Greedy decoding with a static cache. On a GPU, each token is one replay of a CUDA graph."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from packmul.models.engine.stepping import Stepper, can_step

# Settings of a generation config that change the greedy token, beside `repetition_penalty`.
_OTHER_RULES = (
    *("bad_words_ids", "begin_suppress_tokens", "exponential_decay_length_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id", "min_length", "min_new_tokens"),
    *("no_repeat_ngram_size", "sequence_bias", "suppress_tokens"),
)
_LEAST_CAPACITY = 256


def can_decode(model: Any) -> bool:
    """Tells whether a `Decoder` would give the tokens of transformers' greedy loop."""
    return can_step(model) and not any(getattr(model.generation_config, x) for x in _OTHER_RULES)


class Decoder:
    """Shares the model's weights, and leaves the model itself as it is."""

    def __init__(self, model: Any, batch: int = 1, *, compile: bool = False) -> None:
        self._model, self._device, self._batch = model, model.device, batch
        self._compile = compile
        self._penalty = model.generation_config.repetition_penalty or 1.0
        self._seen: Tensor | None = None  # with a penalty: bool [batch, vocabulary]
        if self._penalty != 1:
            shape = batch, model.config.vocab_size
            self._seen = torch.zeros(shape, dtype=torch.bool, device=self._device)
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=self._device)
        self._stepper: Stepper | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._cached: list[list[int]] = []  # for each position, every sequence's token

    @property
    def uses_graph(self) -> bool:
        return self._graph is not None

    @property
    def cache_bytes(self) -> int:
        return self._stepper.cache_bytes if self._stepper else 0

    def release(self) -> None:
        """Drops the graph, which NCCL would wait for when its group is destroyed."""
        if self._graph is not None:
            torch.cuda.synchronize(self._device)
        self._graph, self._cached, self._stepper = None, [], None

    def reserve(self, tokens: int) -> Stepper:
        """Makes room, and captures the graph. A cache that has to grow forgets what it held."""
        if self._stepper and tokens <= self._stepper.capacity:
            return self._stepper
        self.release()
        capacity = max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())
        self._stepper = Stepper(self._model, self._batch, capacity, compile=self._compile)
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                self._graph = _capture(functools.partial(self._step, self._stepper))
        return self._stepper

    def generate(self, ids: Tensor, count: int) -> Iterator[list[int]]:
        """Yields `count` times the next token of each row of `ids`.

        What an earlier call has cached of their beginning is not computed again.
        """
        columns: list[list[int]] = ids.T.tolist()
        stepper = self.reserve(len(columns) + count)
        pairs = enumerate(zip(columns[:-1], self._cached, strict=False))
        known = next((i for i, (a, b) in pairs if a != b), min(len(columns) - 1, len(self._cached)))
        del self._cached[known:]
        if self._seen is not None:
            self._seen.zero_().scatter_(1, ids.to(self._device), True)
        new = ids[:, known:].to(self._device)
        self._choose(new, stepper.prefill(new, known))
        self._cached = columns
        for remaining in reversed(range(count)):
            tokens = self._fetch(then_replay=remaining > 0)
            yield tokens
            if remaining:
                if self._graph is None:
                    self._step(stepper)
                columns.append(tokens)

    def _fetch(self, then_replay: bool) -> list[int]:
        """The GPU works on the next tokens while the host waits for these."""
        if self._graph is None or not then_replay:
            return self._tokens[:, 0].tolist()
        tokens = self._tokens.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event()
        self._graph.replay()
        copied.synchronize()
        return tokens[:, 0].tolist()

    def _choose(self, ids: Tensor, logits: Tensor) -> None:
        """Leaves the tokens that follow `ids` in `_tokens`."""
        if self._seen is not None:
            seen, logits = self._seen.scatter_(1, ids, True), logits.float()
            lowered = torch.where(logits < 0, logits * self._penalty, logits / self._penalty)
            logits = lowered.where(seen, logits)
        torch.argmax(logits, -1, keepdim=True, out=self._tokens)

    def _step(self, stepper: Stepper) -> None:
        self._choose(self._tokens, stepper.step(self._tokens[:, 0]))


def _capture(step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
    """Returns None if the step waits for the device, as some RoPEs and dense experts do."""
    step()  # compiles
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        return None
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog calls CUDA from another thread.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph
