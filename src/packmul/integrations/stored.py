"""A quantization method with which `from_pretrained` reads a checkpoint as `load` does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from packmul.checkpoints import Checkpoint, Source
from packmul.checkpoints.contents import Contents
from packmul.checkpoints.reading import QUANTIZATION_KEYS
from packmul.checkpoints.unpacking import Choice, Unpacker
from packmul.models import fusion
from packmul.models.hf.deferred import AbortError
from packmul.models.hf.streaming import Carrier, Job, Streamer, stand_ins

_METHOD = "packmul-stored"


@register_quantization_config(_METHOD)
class StoredConfig(Carrier):
    """Has no settings, as the checkpoint says what each weight is.

    That is the `opened` one, or else the one whose files transformers has found.
    """

    def __init__(self, opened: tuple[Source, Contents] | None = None) -> None:
        self.quant_method, self.opened = _METHOD, opened

    def clear(self, config: Any) -> None:
        """Removes the settings that transformers would hand to the producer's package."""
        for key in (*QUANTIZATION_KEYS, "transformers_weights"):
            vars(config).pop(key, None)
        for name in config.sub_configs:
            if (inner := getattr(config, name, None)) is not None:
                self.clear(inner)


@register_quantizer(_METHOD)
class _Reader(Streamer):
    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        files = [Path(file) for file in checkpoint_files or ()]
        source, contents = cast(StoredConfig, self.quantization_config).opened or _open(files)
        for name in [*model.all_tied_weights_keys]:
            if contents.is_packed_head(name):
                del model.all_tied_weights_keys[name]
                for config in (model.config, model.config.get_text_config()):
                    config.tie_word_embeddings = False
        unpacker = Unpacker(contents, self.dtype, torch.device("cpu"), Choice())
        job = Job(str(source), unpacker, recipe=None, batch_invariant=False)
        self.unread: Any = stand_ins(type(model), model.config, job)
        self.start(model, job)

    def load_with_packmul(self, load: Callable[..., Any], state_dict: Any, load_config: Any) -> Any:
        """Runs transformers' loader on the stand-ins. Any later call is for an adapter."""
        if self.unread is None:
            return load(state_dict, replace(load_config, hf_quantizer=None))
        unread, self.unread = self.unread, None
        try:
            return super().load_with_packmul(load, unread, load_config)
        except AbortError as abort:
            raise abort.error from None

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.finish(model)
        fusion.fuse(model)
        self.unpacker.contents.warn(self.job.source, activations=True)
        return model


def _open(files: Sequence[Path]) -> tuple[Source, Contents]:
    if not files:
        raise ValueError("the config is that of a quantized checkpoint, which needs its own files")
    source = Source(str(files[0].parent), files[0].name if len(files) == 1 else None)
    contents = Checkpoint(source).open()
    if {item.origin.path.name for item in contents.items.values()} - {file.name for file in files}:
        raise ValueError(f"{files[0]} is a shard of a variant; packmul reads only the main shards")
    return source, contents
