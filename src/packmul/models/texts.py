"""Text to calibrate or score a model on: from a file, or sampled from the model itself."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def read_text(name: str, path: str | os.PathLike[str]) -> str:
    """Reads a UTF-8 file that the argument `name` gave."""
    situation = f"{name} is '{path}', which"
    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{situation} is not UTF-8: see byte {error.start}") from None
    except OSError as error:
        raise ValueError(f"{situation} cannot be read: {error.strerror}") from None
    if "\0" in text:  # as UTF-16 and binary files do
        raise ValueError(f"{situation} is not UTF-8 text: it holds zero bytes")
    if not text.strip():
        raise ValueError(f"{situation} is empty")
    return text


def cut_windows(name: str, text: str, tokenizer: Any, length: int, least: int) -> list[Tensor]:
    """Cuts a text into windows of `length` ids, of which the last may be shorter.

    Each starts as the tokenizer starts any text, as many models need their first token. A text of
    fewer than `least` tokens is refused, under the argument's `name`.
    """
    if not words_of(tokenizer):
        raise ValueError(
            f"cannot read {name}: the tokenizer of {tokenizer.name_or_path} has no vocabulary, "
            "so its files must be missing"
        )
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < least:
        raise ValueError(f"{name} is too short: it has {len(ids)} tokens, and needs {least}")
    marked, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    start = marked[: marked.index(bare[0])] if bare else marked[:1]
    step = length - len(start)
    return [torch.tensor(start + ids[first : first + step]) for first in range(0, len(ids), step)]


def words_of(tokenizer: Any) -> dict[str, int]:
    """Returns the ids of its ordinary tokens, or none if transformers made it up without files."""
    special = {*tokenizer.all_special_tokens}
    words = {word: index for word, index in tokenizer.get_vocab().items() if word not in special}
    return words if len(words) > 1 else {}  # T5's has a space even then


def check_ids(name: str, windows: Sequence[Tensor], config: Any) -> None:
    """Raises if the model has no embedding for a token, which would crash a GPU."""
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and (largest := int(torch.cat([*windows]).max())) >= size:
        raise ValueError(
            f"the tokenizer does not suit the model: it gives {name} the id {largest}, "
            f"but the model's vocabulary has only {size}"
        )


def context_of(config: Any) -> int:
    """Returns the most tokens that a model reads at once. Recurrent ones state no limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else sys.maxsize


def sample_text(model: Any, count: int, length: int, seed: int) -> Tensor:
    """Returns `[count, length]` ids on the CPU, drawn from a language model's own distribution.

    Each row starts with a random token, so that their subjects differ, and goes on past the end of
    a text. The global random state and the model's generation settings play no part.
    """
    from transformers import GenerationConfig

    generator, config = torch.Generator().manual_seed(seed), model.config.get_text_config()
    ids = torch.randint(config.vocab_size, (count, 1), generator=generator, device="cpu")
    if isinstance(start := getattr(config, "bos_token_id", None), int):
        ids = torch.cat([torch.full_like(ids, start), ids], 1)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Leaves greedy decoding one choice. The numbers come from the CPU on any device."""
        sums = logits.softmax(1).cumsum(1, dtype=torch.float64).float()
        if not sums[:, -1].isfinite().all():
            raise ValueError("cannot sample text from the model: its logits hold NaN or Inf")
        points = torch.rand(count, 1, generator=generator, device="cpu").to(logits.device)
        chosen = torch.searchsorted(sums, points * sums[:, -1:])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with evaluating(model):
            ids = ids.to(model.device)
            options = {"max_length": length, "use_cache": True, "logits_processor": [draw]}
            rows: Tensor = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    finally:
        model.generation_config = own
    return rows.cpu()


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Turns dropout and gradients off for a while."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
