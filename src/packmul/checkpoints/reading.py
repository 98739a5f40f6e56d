"""Tells whose checkpoint a source is, and hands it to that producer's reader."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Plain
from packmul.checkpoints.devices import get_device
from packmul.checkpoints.gguf.model import GgufModel
from packmul.checkpoints.hub import Hub
from packmul.checkpoints.readers import ALIASES, READERS, common, native, transforms
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.source import Source
from packmul.checkpoints.stacks import split_stacks
from packmul.checkpoints.tensors import INDEX, WEIGHTS, Entry, Tensors, is_outside, open_safetensors
from packmul.checkpoints.unpacking import Choice, ScaleChoice, Unpacker
from packmul.formats import FLOAT_DTYPES, dtype_name

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# Files in which producers keep their settings, and the method that each implies.
SIDE_CONFIGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "gptq",
    "hf_quant_config.json": "modelopt",
}

_QUANTIZED_PARTS = (
    ".qweight", ".qzeros", ".g_idx", ".weight_packed", ".weight_scale", ".weight_scale_inv",
    ".weight_scale_2", ".weight_global_scale", ".weight_zero_point", ".weight_g_idx",
    ".weight_codes", ".weight.absmax", ".SCB", "_proj_blocks", "_proj_scales", "_proj_codes",
)  # fmt: skip


def load_weights(
    source: str | os.PathLike[str],
    device: str | int | torch.device = "cpu",
    *,
    activations: str | None = "auto",
    activation_scale: ScaleChoice = "auto",
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str | None = None,
    local_files_only: bool = False,
) -> dict[str, Tensor]:
    """Reads a checkpoint without building its model.

    A quantized matrix comes as a `Weight` under the name of the dense one, and any other tensor
    as it is stored, also those of an adapter in the folder.

    Args:
        source: A folder, a hub id, or a safetensors or GGUF file.
        device: Where to put the tensors.
        activations: `"auto"` follows the checkpoint, and None keeps `x` in 16 bits. A type, as for
            `quantize`, applies to every quantized weight, and raises if one cannot take it.
        activation_scale: With a type, as for `quantize`. `"auto"` is the checkpoint's where it
            has that type, and otherwise `"token"`.
        revision, token, cache_dir, subfolder, local_files_only: As for `from_pretrained`.
    """
    target, choice = get_device(device), Choice.parse(activations, activation_scale)
    hub = Hub(revision, token, cache_dir, subfolder, local_files_only)
    checkpoint = Checkpoint(Source.at(source, hub))
    contents = checkpoint.open()
    unpacker = Unpacker(contents, checkpoint.stored_dtype(contents), target, choice)
    weights = {
        name: item.read().to(target) if isinstance(item, Plain) else unpacker.weight(item)
        for name, item in contents.items.items()
    }
    weights |= {name: entry.read().to(target) for name, entry in checkpoint.adapter.items()}
    contents.warn(checkpoint.source, activations=not choice.forced)
    return weights


@dataclass(frozen=True)
class Checkpoint:
    """Each part is fetched when it is first needed, so a bad config costs no download."""

    source: Source

    @cached_property
    def gguf(self) -> GgufModel | None:
        source = self.source
        if source.file is not None:
            is_safetensors = source.file.lower().endswith(".safetensors")
            return None if is_safetensors else GgufModel(source, source.file)
        # Of a split file only the first part counts, and a vision projector is no model.
        names = [name for name in source.list("*.gguf") if GgufModel.starts_a_model(name)]
        if not names or source.find(WEIGHTS) or source.find(INDEX):
            return None
        if len(names) > 1:
            raise ValueError(f"{source} holds several GGUF models; pass one: {', '.join(names)}")
        return GgufModel(source, names[0])

    @cached_property
    def config(self) -> dict[str, Any]:
        """Returns the fields of `config.json`. A lone safetensors file need not have one."""
        if self.gguf is not None:
            return self.gguf.config()
        if self.source.file is not None and not self.source.find(CONFIG):
            return {}
        if not self.source.find(CONFIG) and self.source.find(ADAPTER_CONFIG, rare=True):
            raise FileNotFoundError(
                f"{self.source} has no {CONFIG}, only an adapter; load its base model, and "
                "pass that to peft.PeftModel.from_pretrained"
            )
        fields = self.source.read_json(CONFIG)
        return {key.lower(): value for key, value in fields.items()} | fields

    @cached_property
    def adapter(self) -> dict[str, Entry]:
        """Returns the tensors of a PEFT adapter in the folder, unless the user named a file."""
        source = self.source
        if (
            source.file is not None
            or not source.adapted
            or not source.find(ADAPTER_CONFIG, rare=True)
        ):
            return {}
        if not source.find(ADAPTER_WEIGHTS):
            raise ValueError(
                f"{source} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}; "
                "packmul reads only safetensors and GGUF"
            )
        if not (entries := open_safetensors(replace(source, file=ADAPTER_WEIGHTS)).entries):
            raise ValueError(f"{source.require(ADAPTER_WEIGHTS)} holds no tensor")
        return entries

    def open(self) -> Contents:
        """Checks every name and shape, and reads no weight."""
        if self.gguf is not None:
            return self.gguf.contents()
        method, settings = self._quantization()
        for stated in (settings, *self.stated_settings):
            transforms.check(stated)
        if settings.get("adapter") and not self.source.find(ADAPTER_CONFIG, rare=True):
            looked = f"packmul looks only for an {ADAPTER_CONFIG} beside it"
            settings.lacks("adapter", looked, "Copy the adapter's files into the model's folder")
        tensors, contents = open_safetensors(self.source, self._named_weights()), Contents()
        if method != native.METHOD:
            split_stacks(tensors)
        READERS[method](settings, tensors, contents)
        if settings.get("static_kv_dtype", "static_attention_dtype"):  # AutoRound's, in any format
            contents.note_cache()
            common.drop_runtime_scales(tensors, contents)
        _check_plain(tensors, settings, contents)
        contents.items |= {name: Plain(entry) for name, entry in tensors.entries.items()}
        contents.items = dict(sorted(contents.items.items()))
        return contents

    def is_foreign(self) -> bool:
        """Says whether its settings are another producer's. It raises for an unknown one."""
        return self._quantization()[0] != native.METHOD

    def stored_dtype(self, contents: Contents) -> torch.dtype:
        """Returns the config's, or else that of the first dense matrix or vector."""
        if self.gguf is not None:
            return torch.float32
        named = str(self.config.get("dtype") or self.config.get("torch_dtype")).lower()
        plain = [item.origin for item in contents.items.values() if isinstance(item, Plain)]
        stored = [entry.dtype for entry in sorted(plain, key=lambda entry: len(entry.shape) != 2)]
        candidates = [dtype for dtype in FLOAT_DTYPES if dtype_name(dtype) == named] + stored
        return next((dtype for dtype in candidates if dtype in FLOAT_DTYPES), torch.float32)

    @cached_property
    def stated_settings(self) -> list[Settings]:
        """Returns the producer's settings in `config.json`, wherever it has them."""
        config = Settings(self.config, os.path.join(self.source.place, CONFIG))
        owners = (config, config.section("text_config"))
        return [each.section(key) for each in owners for key in QUANTIZATION_KEYS if each.get(key)]

    def _named_weights(self) -> str | None:
        config = Settings(self.config, os.path.join(self.source.place, CONFIG))
        name: str | None = config.get("transformers_weights")
        is_valid = isinstance(name, str) and name.endswith((".safetensors", ".index.json"))
        if name is not None and (not is_valid or is_outside(name)):
            config.refuse("transformers_weights", "it must name safetensors in the same folder")
        return name

    def _quantization(self) -> tuple[str, Settings]:
        found = self.stated_settings
        method = _method(found[0]) if found else None
        # GPTQ's own file outranks config.json. Other producers' only stand in for it.
        for name, implied in SIDE_CONFIGS.items():
            applies = method is None or method == implied == "gptq"
            if applies and (path := self.source.find(name, rare=True)):
                side = Settings(self.source.read_json(name), str(path))
                if method is None and side.get("zero_point") is not None:
                    implied = "awq"
                return method or _method(side, implied), side
        if method is None:  # a dense model, or a state dict of ours
            return native.METHOD, Settings({"version": native.VERSION}, "")
        return method, found[0]


def _method(settings: Settings, implied: str | None = None) -> str:
    if settings.get("quant_algo"):
        implied = "modelopt"
    elif settings.get("load_in_4bit", "load_in_8bit") is not None:
        implied = "bitsandbytes"
    if alias := ALIASES.get(settings.word("quant_method")):
        return alias
    return settings.choice("quant_method", "method", among=READERS, default=implied)


def _check_plain(tensors: Tensors, settings: Settings, contents: Contents) -> None:
    """Whatever no reader took would be cast to floats, and would lose its scales."""
    for name, entry in tensors.entries.items():
        is_byte_float = entry.dtype.is_floating_point and entry.dtype.itemsize == 1
        is_codes = is_byte_float or (name.endswith(".weight") and not entry.dtype.is_floating_point)
        weight = re.match(r".*\.weight(?=[._])", name)  # such as an unknown `.weight_offset`
        is_part = name.endswith(_QUANTIZED_PARTS) or (weight and weight[0] in contents.items)
        if is_codes or is_part:
            cause = (
                f"another of its tensors is missing, or {settings.file} does not describe it"
                if settings.file
                else "the config has no quantization_config"
            )
            raise ValueError(
                f"{entry}, stored as {dtype_name(entry.dtype)}, is part of a quantized weight, "
                f"but {cause}"
            )
