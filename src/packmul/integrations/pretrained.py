"""Teaches `from_pretrained` and `save_pretrained` packmul's checkpoints, and `generate` its loop.

transformers has no entry point for quantizers, and none that marks a model which was quantized
after loading. So some of its functions are wrapped as soon as it is imported. For any other model
they do just what they did, and they import nothing until they meet one of ours.
"""

import copy
import json
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.nn import Module

from packmul.checkpoints.engines import GUARD
from packmul.checkpoints.readers.native import METHOD, SETTINGS
from packmul.integrations import adapter_files
from packmul.integrations.importing import Function, starts_with, when_imported, wrap
from packmul.models import generating
from packmul.models.hf import editing
from packmul.models.hf.loading import require_transformers
from packmul.nn.base import check_gathered, has_packed_weights
from packmul.weight import Weight


def install() -> None:
    when_imported("transformers.modeling_utils", _wrap)
    when_imported("transformers.generation.utils", _wrap_generation)


@cache
def patch_transformers() -> None:
    """Makes `from_pretrained` open every quantized checkpoint that `load` reads, as `load` does.

    So do `pipeline`, PEFT and any other tool that calls it. This lasts for the process, and a
    second call does nothing. Dense checkpoints, methods that packmul does not know, and calls
    with another library's `quantization_config` stay with transformers.
    """
    require_transformers()
    from packmul.integrations import foreign

    foreign.install()


def _wrap(modeling: ModuleType) -> None:
    """Leaves alone what another release has changed, which must still serve other models."""
    model: Any = getattr(modeling, "PreTrainedModel", None)
    config: Any = getattr(modeling, "PreTrainedConfig", None)
    loader = "model", "state_dict", "checkpoint_files", "load_config"
    can_choose = starts_with(modeling, "get_hf_quantizer", "config", "quantization_config")
    if can_choose and starts_with(model, "_load_pretrained_model", *loader):
        wrap(modeling, "get_hf_quantizer", _choosing)
        wrap(model, "_load_pretrained_model", _loading)
        if starts_with(modeling, "accelerate_dispatch", "model", "hf_quantizer"):
            wrap(modeling, "accelerate_dispatch", _dispatching)
    if starts_with(model, "save_pretrained", "self"):
        wrap(model, "save_pretrained", _marking)
    if starts_with(config, "to_json_file", "self", "json_file_path"):
        wrap(config, "to_json_file", _guarding)
    if starts_with(
        model, "resize_token_embeddings", "self", "new_num_tokens", "pad_to_multiple_of"
    ):
        wrap(model, "resize_token_embeddings", editing.resizing)
    if starts_with(model, "tie_weights", "self", "missing_keys"):
        wrap(model, "tie_weights", editing.tying)
    if starts_with(model, "dequantize", "self"):
        wrap(model, "dequantize", editing.dequantizing)
    if starts_with(model, "_apply", "self"):
        wrap(model, "_apply", generating.applying)


def _wrap_generation(utils: ModuleType) -> None:
    mixin: Any = getattr(utils, "GenerationMixin", None)
    loop = "self", "input_ids", "logits_processor", "stopping_criteria", "generation_config"
    if starts_with(mixin, "generate", "self") and starts_with(mixin, "_sample", *loop):
        wrap(mixin, "generate", generating.calling)
        wrap(mixin, "_sample", generating.sampling)


def _is_ours(settings: object) -> bool:
    fields = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
    return fields.get("quant_method") == METHOD


def _choosing(
    get_hf_quantizer: Function,
    config: Any,
    quantization_config: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    stored = getattr(config, "quantization_config", None)
    guards = [key for key in GUARD if vars(config).get(key) == GUARD[key]]
    for key in guards:
        delattr(config, key)
    if getattr(quantization_config, "opened", None):  # after `patch_transformers`
        quantization_config.clear(config)
    elif _is_ours(stored) or (guards and stored is not None):
        from packmul.integrations.transformers import StoredConfig

        if quantization_config is not None:
            raise ValueError(
                "this checkpoint is already quantized, so it takes no quantization_config; "
                "to give it another format, open it with packmul.load"
            )
        del config.quantization_config
        quantization_config = StoredConfig()
    elif _is_ours(quantization_config):
        import_module("packmul.integrations.transformers")  # which registers the method
    return get_hf_quantizer(config, quantization_config, *arguments, **options)


def _loading(
    load: Function,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *more: Any,
    **options: Any,
) -> Any:
    def run(state: Any, settings: Any) -> Any:
        return load(model, state, checkpoint_files, settings, *more, **options)

    if hasattr(model, "hf_device_map") and has_packed_weights(model):  # so this is an adapter
        load_config = _without_offloading(model, load_config)
    if getattr(model, "_hf_peft_config_loaded", False) and adapter_files.packed_ends(model):
        state_dict = _read(checkpoint_files) if state_dict is None else state_dict
        state_dict = adapter_files.make_room(model, state_dict, prefix="base_model.model.")
    quantizer: Any = getattr(load_config, "hf_quantizer", None)
    if hasattr(quantizer, "load_with_packmul"):
        result = quantizer.load_with_packmul(run, state_dict, load_config)
    else:
        result = run(state_dict, load_config)
    report = result[0] if isinstance(result, tuple) else result
    _check_unused(getattr(report, "unexpected_keys", ()))
    return result


def _read(files: Collection[str]) -> dict[str, Any]:
    from transformers.modeling_utils import load_state_dict

    return {name: values for file in files for name, values in load_state_dict(file).items()}


def _without_offloading(model: Module, load_config: Any) -> Any:
    """No hook would bring an adapter's tensors back, so they go where their layers run."""
    from packmul.models.hf.placement import Placement

    for name, values in model.named_parameters():
        if ".modules_to_save." in name and values.is_meta:
            raise ValueError(
                f"the adapter replaces {name.partition('.modules_to_save.')[0]}, which is "
                "offloaded; give it a device in device_map, or use peft.PeftModel.from_pretrained"
            )
    return replace(load_config, device_map=Placement(load_config.device_map).while_running())


def _dispatching(
    accelerate_dispatch: Function, model: Any, hf_quantizer: Any, *arguments: Any, **options: Any
) -> None:
    if not hasattr(hf_quantizer, "load_with_packmul"):  # ours do it once the layers are packed
        accelerate_dispatch(model, hf_quantizer, *arguments, **options)


def _check_unused(keys: Collection[str]) -> None:
    """Raises where transformers would go on with random weights."""
    if any(f"{key[:-7]}_codes" in keys for key in keys if key.endswith("_header")):
        raise ValueError(
            "this checkpoint has packmul's weights, but its config.json does not say so; "
            "open it with packmul.load"
        )


def _marking(save_pretrained: Function, self: Any, *arguments: Any, **options: Any) -> Any:
    if not getattr(self, "_hf_peft_config_loaded", False):
        check_gathered(self, "saved")
    if not has_packed_weights(self):
        return save_pretrained(self, *arguments, **options)
    empty = (n for n, w in self.named_parameters() if isinstance(w, Weight) and w.is_meta)
    if not getattr(self, "_hf_peft_config_loaded", False) and (name := next(empty, None)):
        raise ValueError(
            f"{name} is on the meta device, so it has no data to save; if it is offloaded, "
            "call accelerate.hooks.remove_hook_from_submodules(model) first"
        )
    from packmul.models.hf.publishing import is_cut_for_publishing, repeated_keys, untie

    if is_cut_for_publishing(self):
        options["save_original_format"] = False  # the model's own names load too
    own, self.config = self.config, copy.deepcopy(self.config)
    ignored = self._keys_to_ignore_on_save
    try:
        self._keys_to_ignore_on_save = {*(ignored or ()), *repeated_keys(self)}
        self.config.quantization_config = dict(SETTINGS)
        untie(self.config, self)
        return save_pretrained(self, *arguments, **options)
    finally:
        self.config, self._keys_to_ignore_on_save = own, ignored


def _guarding(
    to_json_file: Function, self: Any, json_file_path: Any, *arguments: Any, **options: Any
) -> Any:
    """Writes the guard again, which a config's `save_pretrained` has just dropped."""
    settings = vars(self).get("quantization_config")
    if not isinstance(settings, dict) or not _is_ours(settings):
        return to_json_file(self, json_file_path, *arguments, **options)
    fields = json.loads(self.to_json_string(*arguments, **options)) | GUARD
    text = json.dumps(fields, indent=2, sort_keys=True)
    Path(json_file_path).write_text(f"{text}\n", encoding="utf-8")
    return None
