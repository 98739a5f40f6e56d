"""Runs transformers' own server on a model that packmul loads."""

import json
import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

from fastapi import HTTPException
from transformers import PROCESSOR_MAPPING, AutoProcessor, GenerationConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import BaseHandler

from packmul.checkpoints import Checkpoint, Source
from packmul.integrations.importing import Function, wrap
from packmul.models.engine.generation import load_tokenizer
from packmul.models.hf.configs import configure_generation, read_config

# In transformers 5.17 the manager loads models itself, and has `_load_processor`.
_THEIRS: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)
_SETTINGS = {"_build_generation_kwargs", "_build_generation_config"}  # the second is 5.17's
# Of the fields that transformers ignores: those that need not change an answer, and the values
# with which the others ask for nothing.
_HINTS = {
    *("include", "metadata", "parallel_tool_calls", "prediction", "service_tier", "store"),
    *("stream_options", "truncation", "user"),
}
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "tool_choice": "auto",
    "function_call": "auto",
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
}
_HIGHEST = {"temperature": 1e6, "top_k": math.inf, "top_p": 1}  # the lowest are 0
_BATCHED = {*_HIGHEST, "do_sample", "max_new_tokens", "eos_token_id", "transformers_version"}
_ALL_TOKENS = 2**31 - 1  # a batch holds top_k as int32, and takes 0 for 1
_COLDEST = 1e-5  # far below it, logits overflow, and that ends the batch's worker
_GREEDY = {"temperature": 1.0, "top_k": 1, "top_p": 0.0}  # top_k alone would keep tokens that tie


def run_server(name: str, source: Source, build: Callable[[], Any], **options: Any) -> None:
    """Serves what `build` returns under `name`, until a signal stops it.

    The model may get a process of its own, so `build` must be picklable.
    """
    _Loader.served = source, build
    setattr(model_manager, _THEIRS.__name__, _Loader)
    for method in _SETTINGS & vars(BaseHandler).keys():
        wrap(BaseHandler, method, _sampling)
    wrap(BaseHandler, "_validate_request", _refusing)
    Serve(force_model=name, **options)


def _refusing(validate: Function, handler: Any, body: dict[str, Any]) -> None:
    """transformers would answer as if these fields were absent, and tell only its own log."""
    validate(handler, body)
    for field in sorted(body.keys() & (handler._unused_fields - _HINTS)):
        if body[field] and body[field] != _NEUTRAL.get(field):
            raise HTTPException(422, f"this server does not support {field}; leave it out")


def _sampling(build: Function, handler: Any, body: dict[str, Any], *more: Any, **rest: Any) -> Any:
    """transformers would ignore a request's temperature for a model that is greedy by default."""
    built = build(handler, body, *more, **rest)
    settings: Any = built if isinstance(built, dict) else vars(built)
    asked = json.loads(body.get("generation_config") or "{}") | {n: body[n] for n in _given(body)}
    if "do_sample" not in asked and _given(asked) & _HIGHEST.keys():
        settings["do_sample"] = "temperature" not in _given(asked) or settings["temperature"] != 0
    if rest.get("use_cb"):  # 5.17 starts the batch with the first request's settings, for good
        own = _batched(body, settings)
        settings.update(own, do_sample=own != _GREEDY)
        if own != (first := vars(handler.generation_state).setdefault("batch_sampling", own)):
            raise HTTPException(
                422,
                f"this request samples with {own}, but with --continuous-batching this version of "
                f"transformers keeps the first request's {first}; upgrade it",
            )
    elif settings is built and handler.model_manager.get_engine(body.get("model")).use_cb:
        settings.update(_batched(body, settings), do_sample=True, seed=None)
    return built


def _given(fields: dict[str, Any]) -> set[str]:
    return {name for name, value in fields.items() if value is not None}


def _batched(body: dict[str, Any], settings: dict[str, Any]) -> dict[str, float]:
    """Returns how a request samples in a continuous batch, and refuses what that would ignore."""
    ignored = _given(json.loads(body.get("generation_config") or "{}")) - _BATCHED
    ignored |= {name for name in ("stop", "frequency_penalty", "logit_bias") if body.get(name)}
    own = {name: settings[name] for name in _HIGHEST if settings[name] is not None}
    for name, value in own.items():
        if not (isinstance(value, int | float) and 0 <= value <= _HIGHEST[name]):
            raise HTTPException(422, f"{name} is {value!r}; it must be from 0 to {_HIGHEST[name]}")
    own = {"temperature": 1.0, "top_p": 1.0} | own
    own["top_k"] = int(min(own.get("top_k") or _ALL_TOKENS, _ALL_TOKENS))
    if not settings["do_sample"] or own["temperature"] < _COLDEST or own["top_k"] == 1:
        own = _GREEDY
    elif body.get("seed") is not None:  # the whole batch draws from one generator
        ignored.add("seed")
    if ignored:
        names = ", ".join(sorted(ignored))
        raise HTTPException(422, f"--continuous-batching does not support {names}; leave it out")
    return own


class _Loader(_THEIRS):  # type: ignore[misc]
    """The server is pinned to one model, so the names that it passes are of no account."""

    served: ClassVar[tuple[Source, Callable[[], Any]]]

    def __init__(self, **options: Any) -> None:
        self.source, self.build = self.served  # so that they are pickled
        super().__init__(**options)

    def _load_model(self, *_: Any, **__: Any) -> Any:
        model = self.build()
        if hasattr(model, "init_continuous_batching"):
            # A request can change only those settings with which the batch starts, at any value
            # that has an effect. `_batched` gives every request its own.
            config = deepcopy(model.generation_config)
            vars(config).update(do_sample=True, temperature=0.5, top_k=2, top_p=0.5)
            start = partial(model.init_continuous_batching, generation_config=config)
            model.init_continuous_batching = start
        return model

    def load_config(self, *_: Any) -> tuple[Any, Any]:
        config = read_config(checkpoint := Checkpoint(self.source))
        model = SimpleNamespace(generation_config=GenerationConfig.from_model_config(config))
        configure_generation(model, checkpoint)
        return config, model.generation_config

    def load_processor(self, *_: Any, **__: Any) -> Any:
        config = read_config(checkpoint := Checkpoint(self.source))
        if checkpoint.gguf is not None or type(config) not in PROCESSOR_MAPPING:
            return load_tokenizer(checkpoint, config)
        hub = self.source.hub.keywords()
        return AutoProcessor.from_pretrained(self.source.place, trust_remote_code=False, **hub)

    _load_processor = load_processor
