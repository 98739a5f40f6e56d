"""The rules by which transformers' loader takes a stored name to a model's own."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)


class Conversions:
    """A renaming changes only the name. A converter also cuts, joins or turns the tensor."""

    def __init__(self, model: Any) -> None:
        rules, self._prefix = get_model_conversion_mapping(model), model.base_model_prefix
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def rename(self, name: str, places: dict[str, Any]) -> tuple[str, str | None]:
        """Returns the new name, and the pattern of the converter that gave it, if one did."""
        return rename_source_key(name, self._renamings, self.converters, self._prefix, places)

    def operations(self, name: str) -> list[Any]:
        """Returns what the loader does to the tensor."""
        renamed, _ = rename_source_key(name, self._renamings, [])
        rules = (rule for rule in self.converters if rule.rename_source_key(renamed)[1])
        return [operation for rule in rules for operation in rule.operations]


def remove_quantizer(quantizer: Any, model: Any) -> None:
    """Does so as transformers does, but remembers which parts had a prefix in the checkpoint.

    Otherwise Gemma 3's tower would be saved without the `vision_model` that other engines expect.
    """
    used = vars(model).get("_weight_conversions") or []
    parts = {rule.scope_prefix for rule in used if isinstance(rule, PrefixChange)} - {None, ""}
    quantizer.remove_quantization_config(model)
    if parts:
        model._weight_conversions = [
            rule
            for rule in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(rule, PrefixChange) or rule.scope_prefix in parts
        ]
