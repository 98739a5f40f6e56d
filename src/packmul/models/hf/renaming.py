"""The rules by which transformers' loader takes a stored name to a model's own."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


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
