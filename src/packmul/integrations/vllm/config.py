"""The quantization method "packmul": folders in our own format, and quantizing while loading.

Every vLLM process registers it, so it imports only the names that vLLM documents for plug-ins.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.contents import Plain
from packmul.checkpoints.readers.native import METHOD
from packmul.hardware import OLDEST_SM
from packmul.integrations.vllm import obstacle
from packmul.weight.checks import HALF_DTYPES


class PackmulConfig(QuantizationConfig):
    """vLLM makes it bare for a dense model, and by `from_config` for a folder of ours."""

    def __init__(self, is_stored: bool = False) -> None:
        super().__init__()
        self.is_stored = is_stored
        self.source: tuple[str, str | None] | None = None  # the model's name and revision
        self.packed: dict[str, str] = {}  # from vLLM's name of each weight to the checkpoint's
        self.plain: list[str] = []  # vLLM's names of the other tensors
        self.mappers: list[Any] = []

    @classmethod
    def get_name(cls) -> str:
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(HALF_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_SM

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PackmulConfig":
        return cls(is_stored=True)

    def maybe_update_config(
        self, model_name: str, hf_config: object = None, revision: str | None = None
    ) -> None:
        if (reason := obstacle()) is not None:  # vLLM has nothing to fall back on
            raise RuntimeError(reason)
        if self.is_stored:
            self.source = model_name, revision
            items = checkpoint_at(model_name, revision).open().items
            self.plain = [name for name, item in items.items() if isinstance(item, Plain)]
            self.packed = {name: name for name in items.keys() - self.plain}

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mappers.append(hf_to_vllm_mapper)
        self.packed = hf_to_vllm_mapper.apply_dict(self.packed)
        self.plain = hf_to_vllm_mapper.apply_list(self.plain)

    def renamed(self, modules: Iterable[str]) -> list[str]:
        """Returns vLLM's names for modules of the checkpoint."""
        prefixes = [f"{name}." for name in modules]
        for mapper in self.mappers:
            prefixes = mapper.apply_list(prefixes)
        return [prefix.removesuffix(".") for prefix in prefixes]

    def get_quant_method(self, layer: Module, prefix: str) -> Any:
        from packmul.integrations.vllm import internals, online, stored

        if internals.is_gpt_oss(layer):
            internals.load_gpt_oss_by_expert(METHOD)
        return (stored if self.is_stored else online).method_for(self, layer, prefix)


def register() -> None:
    register_quantization_config(METHOD)(PackmulConfig)


def checkpoint_at(model: str, revision: str | None) -> Checkpoint:
    return Checkpoint(Source.at(model, Hub(revision)))
