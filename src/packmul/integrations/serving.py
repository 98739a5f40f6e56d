"""Runs transformers' own server on a model that packmul loads."""

import json
from collections.abc import Callable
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
    settings, temperature = build(handler, body, *more, **rest), body.get("temperature")
    asks = body.get("top_p") is not None if temperature is None else float(temperature) > 0
    if asks and "do_sample" not in json.loads(body.get("generation_config") or "{}"):
        (settings if isinstance(settings, dict) else settings.__dict__)["do_sample"] = True
    return settings


class _Loader(_THEIRS):  # type: ignore[misc]
    """The server is pinned to one model, so the names that it passes are of no account."""

    served: ClassVar[tuple[Source, Callable[[], Any]]]

    def __init__(self, **options: Any) -> None:
        self.source, self.build = self.served  # so that they are pickled
        super().__init__(**options)

    def _load_model(self, *_: Any, **__: Any) -> Any:
        return self.build()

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
