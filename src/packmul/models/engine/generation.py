"""Prompts, streamed answers, and the figures that `packmul run` reports."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerFast, TextStreamer

from packmul.checkpoints import Checkpoint
from packmul.models.engine.decoding import Decoder
from packmul.models.generating import DECODER, generate
from packmul.models.hf.configs import model_class, read_config

Message = dict[str, str]

# These override a checkpoint's own generation config.
_ONE_ANSWER: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "max_length": None,
    "use_cache": True,
    "cache_implementation": None,
}


@dataclass(frozen=True)
class Answer:
    text: str
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token, which also pays for the prompt
    method: str  # the loop that ran


class Prompter:
    """Turns messages into ids. Raises what it can before any weight is downloaded."""

    def __init__(
        self, checkpoint: Checkpoint, max_new_tokens: int, system: str | None = None
    ) -> None:
        self.source, config = checkpoint.source, read_config(checkpoint)
        if not (kind := model_class(config)).can_generate():
            raise ValueError(f"{self.source} is a {kind.__name__}, which does not generate text")
        self.tokenizer, self.max_new_tokens = load_tokenizer(checkpoint, config), max_new_tokens
        self.context = getattr(config.get_text_config(), "max_position_embeddings", None)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        if system is not None:
            if not self.tokenizer.chat_template:
                raise ValueError(f"--system needs a chat template, and {self.source} has none")
            _check_text("--system", system)
            self.encode([{"role": "user", "content": "?"}])

    def encode(self, messages: list[Message]) -> Tensor:
        """A model without a chat template continues the last message."""
        tokenizer, last = self.tokenizer, messages[-1]["content"]
        _check_text("the prompt", last)
        if tokenizer.chat_template:
            try:
                encoded = tokenizer.apply_chat_template(
                    self._opening + messages,
                    add_generation_prompt=True,
                    return_dict=True,
                    return_tensors="pt",
                )
            except TemplateError as error:
                raise ValueError(f"the chat template of {self.source} refuses: {error}") from None
        else:
            encoded = tokenizer(last, return_tensors="pt")
        ids: Tensor = encoded["input_ids"]
        if not ids.numel():
            raise ValueError(
                f"the tokenizer of {self.source} makes no tokens of the prompt {last!r}"
            )
        if self.context and ids.numel() + self.max_new_tokens > self.context:
            raise ValueError(
                f"the prompt's {ids.numel()} tokens and {self.max_new_tokens} new ones "
                f"exceed the model's context of {self.context}"
            )
        return ids

    def fit(self, messages: list[Message]) -> tuple[list[Message], Tensor]:
        """Drops the oldest exchanges until the rest leaves room for an answer."""
        for start in range(0, len(messages) - 1, 2):
            with contextlib.suppress(ValueError):
                return messages[start:], self.encode(messages[start:])
        return messages[-1:], self.encode(messages[-1:])


def _check_text(name: str, text: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):  # undecoded bytes
        raise ValueError(f"{name} {text!r} is not valid UTF-8")


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    source, gguf = checkpoint.source, checkpoint.gguf
    inside: dict[str, Any] = {} if gguf is None else {"gguf_file": gguf.file}
    # AutoTokenizer makes its own config of a GGUF, and fails on Gemma 4's heads for each layer.
    is_gemma4 = gguf is not None and gguf.hparams.architecture == "gemma4"
    kind: Any = PreTrainedTokenizerFast if is_gemma4 else AutoTokenizer
    try:
        return kind.from_pretrained(
            source.place, config=config, trust_remote_code=False, **source.hub.keywords(), **inside
        )
    except Exception as error:  # each tokenizer fails in its own way
        raise ValueError(f"cannot load the tokenizer of {source}: {error}") from error


class Writer:
    """Answers with `generate`, and keeps the cache of one answer for the next.

    It is greedy unless given `sampling`, which has such options of transformers as `temperature`.
    """

    def __init__(
        self, model: Any, tokenizer: Any, compile: bool = False, **sampling: float
    ) -> None:
        self.model, self.tokenizer, self._sampling = model, tokenizer, sampling
        self.decoder = vars(model)[DECODER] = Decoder(compile, chats=True)
        if compile and not self.decoder.refresh(model):
            raise ValueError(f"packmul cannot compile a {type(model).__name__}; omit --compile")

    def answer(
        self,
        ids: Tensor,
        max_new_tokens: int,
        write: Callable[[str], object],
        clock: Callable[[], float] = time.perf_counter,
    ) -> Answer:
        """Passes the text to `write`, a word at a time."""
        streamer, start, calls = (
            _Streamer(self.tokenizer, write, clock),
            clock(),
            self.decoder.calls,
        )
        ids = ids.to(self.model.device)
        with torch.inference_mode(not self.decoder.compile):
            self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                do_sample=bool(self._sampling),
                streamer=streamer,
                tokenizer=self.tokenizer,
                custom_generate=generate,
                **_ONE_ANSWER | self._sampling,
            )
        first, *rest = streamer.times
        rate = len(rest) / (rest[-1] - first) if rest else None
        method = "CUDA graph" if self.decoder.used_graph else "static cache"
        method = method if self.decoder.calls > calls else "transformers' generate"
        return Answer(streamer.text, 1 + len(rest), first - start, rate, method)


def weight_bytes(model: torch.nn.Module) -> tuple[int, int]:
    """Returns the size of the model's parameters if they were all dense, and as they are."""
    parameters = list(model.parameters())
    return sum(p.numel() * p.dtype.itemsize for p in parameters), sum(p.nbytes for p in parameters)


class _Streamer(TextStreamer):
    def __init__(
        self, tokenizer: Any, write: Callable[[str], object], clock: Callable[[], float]
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.write, self.clock, self.text = write, clock, ""
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(self.clock())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self.write(text)
