"""Greedy, streamed generation, and the figures that `packmul run` reports."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

from packmul.checkpoints import Checkpoint
from packmul.models.loading import model_class, read_config


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token, which also pays for the prompt


def prepare(checkpoint: Checkpoint, prompt: str, max_new_tokens: int) -> tuple[Any, Tensor]:
    """The tokenizer and the prompt's ids. Raises what it can before any weight is downloaded."""
    source, config = checkpoint.source, read_config(checkpoint)
    if not (kind := model_class(config)).can_generate():
        raise ValueError(f"{source} is a {kind.__name__}, which does not generate text")
    tokenizer = load_tokenizer(checkpoint, config)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    ids = encoded["input_ids"]
    if not ids.numel():
        raise ValueError(f"the tokenizer of {source} makes no tokens of the prompt {prompt!r}")
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context and ids.numel() + max_new_tokens > context:
        raise ValueError(
            f"the prompt's {ids.numel()} tokens and {max_new_tokens} new ones "
            f"exceed the model's context of {context}"
        )
    return tokenizer, ids


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    source, gguf = checkpoint.source, checkpoint.gguf
    inside: dict[str, Any] = {} if gguf is None else {"gguf_file": gguf.file}
    try:
        return AutoTokenizer.from_pretrained(
            source.place, config=config, trust_remote_code=False, **inside
        )
    except Exception as error:  # each tokenizer fails in its own way
        raise ValueError(f"cannot load the tokenizer of {source}: {error}") from error


def generate(
    model: Any,
    tokenizer: Any,
    ids: Tensor,
    max_new_tokens: int,
    write: Callable[[str], object],
    clock: Callable[[], float] = time.perf_counter,
) -> Answer:
    """Passes the answer to `write`, a word at a time."""
    ids, streamer = ids.to(model.device), _Streamer(tokenizer, write, clock)
    start = clock()
    with torch.inference_mode():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=streamer,
        )
    first, *rest = streamer.times
    rate = len(rest) / (rest[-1] - first) if rest else None
    return Answer(ids.numel(), 1 + len(rest), first - start, rate)


def weight_bytes(model: torch.nn.Module) -> tuple[int, int]:
    """The size of the model's parameters if they were all dense, and as they are."""
    parameters = list(model.parameters())
    return sum(p.numel() * p.element_size() for p in parameters), sum(p.nbytes for p in parameters)


class _Streamer(TextStreamer):
    def __init__(
        self, tokenizer: Any, write: Callable[[str], object], clock: Callable[[], float]
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.write, self.clock = write, clock
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(self.clock())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.write(text)
