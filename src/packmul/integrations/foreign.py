"""Wraps transformers' loading of models and configs, for other producers' checkpoints.

Their settings may lie outside config.json, and their files may have names that transformers does
not look for. So a model is loaded without a name, and `StoredConfig` supplies its tensors.
"""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.integrations.peft import maybe_load_adapters

from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.contents import Contents
from packmul.checkpoints.devices import main_device
from packmul.checkpoints.reading import CONFIG
from packmul.integrations.importing import Function, wrap
from packmul.integrations.transformers import PackmulConfig, StoredConfig
from packmul.models.hf.configs import configure_generation, known_type, read_config
from packmul.models.hf.loading import default_dtype

Options = dict[str, Any]

# With one of these, the caller asks for something that only transformers does.
_THEIRS = ("state_dict", "variant", "tp_plan", "tp_size", "device_mesh", "distributed_config")


def install() -> None:
    wrap(PreTrainedModel, "from_pretrained", _loading_models)
    wrap(PreTrainedConfig, "get_config_dict", _loading_configs)


def _loading_models(
    from_pretrained: Function,
    kind: Any,
    pretrained_model_name_or_path: Any,
    *more: Any,
    **options: Any,
) -> Any:
    name = pretrained_model_name_or_path
    if name is None or _asks_for_transformers(options):
        return from_pretrained(kind, name, *more, **options)
    hub = _hub(options)
    adapter, base, adapter_options = maybe_load_adapters(
        name, cast(Any, hub.keywords()), **(options.get("adapter_kwargs") or {})
    )
    if (found := _open(base, options)) is None:
        return from_pretrained(kind, name, *more, **options)
    checkpoint, contents = found
    own = _own_options(base, checkpoint, contents, options)
    result = from_pretrained(kind, None, *more, **own)
    model = result[0] if options.get("output_loading_info") else result
    model.name_or_path = model.config.name_or_path = str(base)
    if model.can_generate() and options.get("generation_config") is None:
        configure_generation(model, checkpoint)
        model.generation_config.update(**options)
    if adapter is not None:
        model.load_adapter(
            adapter,
            adapter_name=options.get("adapter_name", "default"),
            adapter_kwargs=hub.keywords() | adapter_options,
        )
    return result


def _asks_for_transformers(options: Options) -> bool:
    return (
        any(options.get(key) is not None for key in _THEIRS)
        or options.get("use_safetensors") is False
        or not isinstance(options.get("quantization_config"), PackmulConfig | None)
    )


def _hub(options: Options) -> Hub:
    own: Options = {key: options.get(key) for key in ("revision", "token", "cache_dir", "proxies")}
    own |= {key: bool(options.get(key)) for key in ("local_files_only", "force_download")}
    return Hub(**own, subfolder=str(options.get("subfolder") or ""))


def _gguf(name: Any, options: Options) -> Checkpoint | None:
    """Finds the file that `gguf_file` names, or the one in a folder that has no other model."""
    if file := options.get("gguf_file"):
        is_path = os.path.isfile(file)
        source = Source.at(file) if is_path else replace(Source.at(name, _hub(options)), file=file)
        return Checkpoint(source)
    if os.path.isdir(name):
        checkpoint = Checkpoint(Source.at(name, _hub(options)))
        if not checkpoint.source.find(CONFIG) and checkpoint.gguf is not None:
            return checkpoint
    return None


def _open(name: Any, options: Options) -> tuple[Checkpoint, Contents] | None:
    if checkpoint := _gguf(name, options):
        return checkpoint, checkpoint.open()
    try:
        checkpoint = Checkpoint(Source.at(name, _hub(options)))
        if not checkpoint.is_foreign():
            return None
    except (OSError, ValueError):  # transformers may know the method, or will say what is wrong
        return None
    try:
        return checkpoint, checkpoint.open()
    except FileNotFoundError:  # such as pickled weights
        return None


def _own_options(
    name: Any, checkpoint: Checkpoint, contents: Contents, options: Options
) -> Options:
    if options.get("quantization_config") is not None:
        raise ValueError(
            f"{checkpoint.source} is already quantized, so it takes no quantization_config; "
            "to give it another format, open it with packmul.load"
        )
    dtype = options.get("dtype") or options.get("torch_dtype")
    if dtype in (None, "auto"):
        # Without a map, tools move the model to a GPU afterwards, if there is one.
        device_map = options.get("device_map")
        device = main_device("auto" if device_map is None else device_map)
        dtype = default_dtype(checkpoint, contents, device)
    own: Options = {"dtype": dtype, "state_dict": {}, "gguf_file": None, "adapter_kwargs": None}
    if options.get("config") is None:
        own["config"] = name if checkpoint.gguf is None else read_config(checkpoint)
    return options | own | {"quantization_config": StoredConfig((checkpoint.source, contents))}


def _loading_configs(
    get_config_dict: Function, kind: Any, pretrained_model_name_or_path: Any, **options: Any
) -> Any:
    name = pretrained_model_name_or_path
    # A tokenizer needs the config too, even if packmul refuses the model.
    with contextlib.suppress(OSError, ValueError):
        if checkpoint := _gguf(name, options):
            plain = {k: v for k, v in options.items() if k not in ("gguf_file", "subfolder")}
            with TemporaryDirectory() as folder:
                Path(folder, CONFIG).write_text(json.dumps(checkpoint.config))
                fields, unused = get_config_dict(kind, folder, **plain)
            return fields, unused | {k: options[k] for k in {"gguf_file"} & options.keys()}
    fields, unused = get_config_dict(kind, name, **options)
    model_type = fields.get("model_type")
    if model_type and model_type not in CONFIG_MAPPING and "quantization_config" in fields:
        fields["model_type"] = known_type(fields) or model_type
    return fields, unused
