"""Turns the argument `calibration` into batches of a model's inputs."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from inspect import signature
from itertools import groupby, islice
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from packmul._torch import tree_leaves, tree_map_only
from packmul.models.calibration.copying import to_working
from packmul.models.texts import check_ids, context_of, cut_windows, read_text, sample_text
from packmul.progress import working

Data: TypeAlias = "str | os.PathLike[str] | Iterable[Any] | Calibration"
SELF = "self"

_MOST_BATCHES = 1024  # each takes two threads
_STREAMED_TEXTS = 1 << 14  # that it goes on to read of a stream, which may be a whole corpus
_FEWEST_TOKENS = 64
_BATCH_TOKENS = 2048
_TEXT_WINDOW, _SAMPLED_WINDOW = 512, 256
# How many tokens it takes of a text, and how many it samples. All are in memory at once, twice.
_TOKENS_ON_A_CPU, _TOKENS_ON_A_GPU = (16384, 8192), (32768, 32768)
_SAMPLED_AT_ONCE = 64  # rows, which bounds the cache of keys and values
_LONG_TEXT, _EXCERPTS = 1 << 22, 256  # of more characters than this, only excerpts are tokenized
_FORMS = "'self', a text, a list of texts, a Path, or batches of the model's inputs"

Item = TypeVar("Item")


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*tree_map_only(Tensor, lambda values: to_working(values, device), (*self,)))

    def real_tokens(self, model: Module) -> Tensor | None:
        """Returns a flat mask of the tokens that are not padding, unless that is all of them."""
        named = dict(zip(signature(model.forward).parameters, self.args, strict=False))
        mask = (named | self.kwargs).get("attention_mask")
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.all():
            return None
        return mask.flatten() != 0


@dataclass(frozen=True)
class Calibration:
    """Holds a text, or batches, or neither if the model is to sample its own."""

    name: str = "calibration"  # for messages
    text: str | None = None
    windows: Sequence[Tensor] = ()  # the text's, once it is `tokenized`
    given: Sequence[Batch] = ()
    is_static: bool = False  # whether to measure a static scale for each layer's activations

    @staticmethod
    def parse(data: object, activations: object, scale: Any) -> "tuple[Calibration | None, Any]":
        """Also returns the `activation_scale` of a layer that has not been measured."""
        is_static = isinstance(scale, str) and scale == "static"
        if is_static and data is None:
            raise ValueError("activation_scale is 'static', which needs calibration to measure it")
        if is_static and activations not in ("fp8", "fp8_folded", "int8", "nvfp4"):
            raise ValueError(
                "activation_scale is 'static', which needs activations='fp8', 'int8' or 'nvfp4'"
            )
        calibration = None if data is None else replace(_parse(data), is_static=is_static)
        return calibration, "token" if is_static else scale

    def tokenized(self, load_tokenizer: Callable[[], Any], config: Any) -> Self:
        """Cuts a text into windows, so that a bad one is refused before any weight is read."""
        if (text := self.text) is None:
            return self
        if len(text) > _LONG_TEXT:
            starts = range(0, len(text), -(-len(text) // _EXCERPTS))
            text = "\n\n".join(text[start : start + _LONG_TEXT // _EXCERPTS] for start in starts)
        length = min(_TEXT_WINDOW, context_of(config))
        windows = cut_windows(self.name, text, load_tokenizer(), length, _FEWEST_TOKENS)
        check_ids(self.name, windows, config)
        return replace(self, windows=windows)

    def check(self, model: Any) -> None:
        """Raises unless the model, which may be a skeleton, can take this kind of data."""
        if self.given:
            return
        kind = type(model).__name__
        if getattr(model, "main_input_name", None) != "input_ids":
            raise ValueError(
                f"a {kind} is no language model of transformers, so it takes no text; "
                "calibration must be batches of its inputs"
            )
        if self.text is None and (not model.can_generate() or model.config.is_encoder_decoder):
            raise ValueError(
                f"{self.name} is 'self', but a {kind} does not write text on its own; give texts"
            )

    def batches(self, model: Any, sampler: Callable[[], Any], device: torch.device) -> list[Batch]:
        """`sampler` makes a model that can run on `device`."""
        if self.given:
            return [_with_rows(batch, model).to(device) for batch in self.given]
        of_text, sampled = _TOKENS_ON_A_CPU if device.type == "cpu" else _TOKENS_ON_A_GPU
        if self.text is None:
            with working("Sampling text"):
                windows = _sample(sampler(), sampled)
        else:
            windows = _spread(self.windows, of_text // len(self.windows[0]))
        batches = []
        for length, alike in groupby(windows, len):
            for ids in torch.stack([*alike]).split(_BATCH_TOKENS // length):
                targets = {"labels": ids} if model.config.is_encoder_decoder else {}
                batches.append(Batch((), {"input_ids": ids, **targets}).to(device))
        return batches


def _parse(data: object) -> Calibration:
    if isinstance(data, Calibration):
        return data
    if isinstance(data, os.PathLike):
        return Calibration(f"the calibration text in '{data}'", read_text("calibration", data))
    if isinstance(data, str) and data == SELF:
        return Calibration()
    if isinstance(data, str) and os.path.exists(data):
        raise ValueError(
            f"calibration is {data!r}, which is a text; to read that file, give a Path"
        )
    if isinstance(data, str) and len(data) < _FEWEST_TOKENS and len(data.split()) < 2:
        raise ValueError(f"calibration is {data!r}; it must be {_FORMS}")
    if isinstance(data, str | Tensor | Mapping):
        data = [data]
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise TypeError(f"calibration is a {type(data).__name__}; it must be {_FORMS}")
    items = [*islice(rest := iter(data), _MOST_BATCHES + 1)]
    if not items:
        raise ValueError(f"calibration is empty; it must be {_FORMS}")
    if isinstance(items[0], str):
        texts = [*items, *(rest if isinstance(data, Sized) else islice(rest, _STREAMED_TEXTS))]
        if other := next((type(text) for text in texts if not isinstance(text, str)), None):
            raise TypeError(f"calibration holds texts and a {other.__name__}; all must be texts")
        if all(map(os.path.isfile, texts)):
            raise ValueError(
                f"calibration holds names of files, such as {texts[0]!r}; give their texts"
            )
        return Calibration("the calibration text", "\n\n".join(texts))
    given = [_batch(index, item) for index, item in enumerate(items)]
    if len(given) > _MOST_BATCHES:
        raise ValueError(f"calibration has over {_MOST_BATCHES} batches; give fewer, larger ones")
    return Calibration(given=given)


def _batch(index: int, item: object) -> Batch:
    if isinstance(item, Mapping):
        batch = Batch((), dict(item))
    else:
        batch = Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})
    if not any(isinstance(leaf, Tensor) and leaf.numel() for leaf in tree_leaves(batch)):
        raise TypeError(
            f"calibration[{index}] is a {type(item).__name__} without values in a tensor; a batch "
            "must be a tensor, a tuple of the model's arguments, or a dict of its keywords"
        )
    return batch


def _with_rows(batch: Batch, model: Any) -> Batch:
    """A language model takes `[rows, tokens]`, but tokenizers and data sets also give one row."""
    ids = batch.args[0] if batch.args else batch.kwargs.get("input_ids")
    if getattr(model, "main_input_name", None) != "input_ids" or getattr(ids, "ndim", 0) != 1:
        return batch
    return Batch(*tree_map_only(Tensor, lambda values: values[None], (*batch,)))


def _sample(model: Any, tokens: int) -> list[Tensor]:
    """Half the windows lose their first token, as a model treats a text's start like no other."""
    length = min(_SAMPLED_WINDOW, context_of(model.config))
    count = min(tokens // _SAMPLED_WINDOW, _SAMPLED_AT_ONCE)
    seeds = range(0, tokens // _SAMPLED_WINDOW, count)
    rows = torch.cat([sample_text(model, count, length, seed) for seed in seeds])
    return [row[1:] if index % 2 else row[:-1] for index, row in enumerate(rows)]


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]
