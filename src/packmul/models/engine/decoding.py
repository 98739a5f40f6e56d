"""Gives each call of `generate` a cache and a CUDA graph, and keeps them for the next call."""

import copy
import functools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from packmul.models.engine.eligibility import is_plain
from packmul.models.engine.graphs import capture
from packmul.models.engine.snapshot import Snapshot
from packmul.models.engine.stepping import Stepper
from packmul.models.generating import DECODER
from packmul.nn.parallel import is_sharded

# A cache has room for this many new tokens of all rows together, or of each if that is more. The
# second gives way to a call's limit, or a large batch of short rows would waste gigabytes.
_BATCH_ROOM, _ROW_ROOM = 2048, 256
_MOST_IDLE = 8
_IDLE_SHARE = 1 / 16  # of a GPU's memory


class Slot:
    """Holds a cache of one size, and on a GPU the graph of its step, which reads `fed`."""

    def __init__(self, model: Any, batch: int, capacity: int, compile: bool) -> None:
        twin = copy.copy(model)  # so that nothing which the model keeps leads back to it
        vars(twin).pop(DECODER, None)
        self.stepper = stepper = Stepper(twin, batch, capacity, compile=compile)
        with torch.inference_mode(False):
            self.fed = torch.zeros(batch, dtype=torch.long, device=stepper.device)
        step = functools.partial(stepper.step, self.fed)
        self.graph = capture(step, stepper.device) if self.fed.is_cuda else None
        self.step = self.graph or step
        self.size = batch, capacity
        self.held: list[int] = []  # the tokens in the cache, if a chat is to go on from them

    def settle(self) -> None:
        """Waits for a step that ran ahead, as the next user may have another stream."""
        if self.fed.is_cuda:
            torch.cuda.current_stream(self.fed.device).synchronize()


class Decoder:
    """Keeps a model's idle slots. Threads may share it, as each call has a slot to itself.

    Args:
        compile: As for `Stepper`.
        chats: A call computes only what the last one has not cached. Its bits then depend on that
            call, and it does not notice new values in the weights.
    """

    def __init__(self, compile: bool = False, chats: bool = False) -> None:
        self.compile, self.chats = compile, chats
        self.calls, self.used_graph = 0, False  # the second is about the last call
        self._lock = threading.RLock()
        self._snapshot: Snapshot | None = None  # of a model that it can run
        self._idle: list[Slot] = []  # the most recent last
        self._is_sharded = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model starts afresh

    @staticmethod
    def of(model: Any) -> "Decoder":
        decoder: Decoder | None = vars(model).get(DECODER)
        if decoder is None:
            decoder = Decoder()
            if model.device.type == "cuda":  # elsewhere there is nothing worth keeping
                vars(model)[DECODER] = decoder
        return decoder

    def refresh(self, model: Any) -> bool:
        """Drops what a change of the model has outdated, and tells whether it can run it now."""
        with self._lock:
            if (snapshot := Snapshot(model)) != self._snapshot:
                self.release()
                if is_plain(model) and (self.chats or not _remembers_calls(model)):
                    self._snapshot, self._is_sharded = snapshot, is_sharded(model)
            return self._snapshot is not None

    def release(self) -> None:
        with self._lock:
            self._snapshot, self._idle = None, []

    @contextmanager
    def decoding(self, model: Any, max_length: float) -> Iterator["Decoding"]:
        """Follows a `refresh`."""
        decoding = Decoding(self, model, max_length, self._snapshot)
        try:
            yield decoding
        finally:
            if decoding.slot is not None:
                self.calls, self.used_graph = self.calls + 1, decoding.runs_ahead
                self.give_back(decoding.slot, decoding.snapshot)

    def take(self, size: tuple[int, int] | None) -> Slot | None:
        """Takes an idle slot of this size, or with None the one of the last call."""
        with self._lock:
            fitting = [slot for slot in self._idle if size in (None, slot.size)]
            if fitting:
                self._idle.remove(fitting[-1])
            return fitting[-1] if fitting else None

    def give_back(self, slot: Slot, snapshot: Snapshot | None) -> None:
        slot.settle()
        with self._lock:
            if snapshot is not self._snapshot:
                return
            if self.chats:
                self._idle = [slot]
            # NCCL would wait for ever for a graph that outlives its group.
            elif slot.graph is not None and not self._is_sharded:
                room = _IDLE_SHARE * torch.cuda.get_device_properties(slot.fed.device).total_memory
                idle = [*self._idle, slot] if slot.stepper.cache_bytes <= room else self._idle
                while len(idle) > _MOST_IDLE or sum(s.stepper.cache_bytes for s in idle) > room:
                    del idle[0]
                self._idle = idle


def _remembers_calls(model: Any) -> bool:
    """Dynamic RoPE keeps the frequencies of the longest call, and a slot has a copy of its own."""
    return "dynamic" in str(model.model.rotary_emb.rope_type)


class Decoding:
    """Runs the model for one call, and moves to a larger cache when one is full.

    The sizes follow from the call alone, so that its bits do not depend on earlier calls.
    """

    def __init__(
        self, decoder: Decoder, model: Any, max_length: float, snapshot: Snapshot | None
    ) -> None:
        self._decoder, self._model, self._max_length = decoder, model, max_length
        self.snapshot = snapshot
        self.slot: Slot | None = None
        self._length = 0  # in columns
        self._padding: Tensor | None = None

    @property
    def runs_ahead(self) -> bool:
        return self._slot.graph is not None

    @property
    def fed(self) -> Tensor:
        """The next step reads its tokens from here."""
        return self._slot.fed

    def start(self, ids: Tensor, padding: Tensor | None) -> Tensor:
        """Returns the logits that follow the prompt."""
        (batch, length), self._padding = ids.shape, padding
        if self._decoder.chats and (last := self._decoder.take(None)):
            held, last.held = last.held, []
            if batch == last.size[0] == 1 and padding is None:
                pairs = zip(ids[0, :-1].tolist(), held, strict=False)
                self.slot, self._length = last, [*(a == b for a, b in pairs), False].index(False)
        if self.slot is None or length >= self.slot.size[1]:
            self._move(batch, length)
        known, self._length = self._length, length
        return self._slot.stepper.prefill(ids[:, known:], known, padding)

    def step(self) -> Tensor:
        batch, capacity = self._slot.size
        if self._length == capacity:
            self._move(batch, self._length)
        self._length += 1
        return self._slot.step()

    def finish(self, ids: Tensor, cache: Any) -> None:
        """Takes the whole rows. `cache`, if any, is filled as transformers' loop would leave it."""
        length = ids.shape[1] - 1
        if self._decoder.chats and len(ids) == 1 and self._padding is None:
            self._slot.held = ids[0, :length].tolist()
        for index, pair in enumerate(self._slot.stepper.read(length) if cache is not None else ()):
            cache.update(*pair, index)

    @property
    def _slot(self) -> Slot:
        assert self.slot is not None
        return self.slot

    def _move(self, batch: int, length: int) -> None:
        """Takes what is cached along, to a slot with room for more than `length` columns."""
        room = max(_BATCH_ROOM // batch, _ROW_ROOM)
        wanted = max(min(length + room, self._max_length), length + 1, _BATCH_ROOM // batch)
        unit = 1 << max(int(wanted).bit_length() - 2, 0)  # so that there are two sizes an octave
        size, old, decoder = (batch, math.ceil(wanted / unit) * unit), self.slot, self._decoder
        new = decoder.take(size) or Slot(self._model, *size, decoder.compile)
        if old is not None:
            new.stepper.write(old.stepper.read(self._length), self._padding)
            new.fed.copy_(old.fed)
            decoder.give_back(old, self.snapshot)
        self.slot = new
