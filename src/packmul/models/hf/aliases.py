"""Finds the architecture behind a `model_type` that transformers does not know."""

from typing import Any

from packmul.models.families import FAMILIES


def known_type(fields: dict[str, Any]) -> str | None:
    """Finds the architecture behind a `model_type` that transformers does not know.

    It is that of the class which the config names, unless the model brings its own code.
    """
    import transformers

    names = [f"{key}Model" for key, row in FAMILIES.items() if fields["model_type"] in row.aliases]
    if not names and not fields.get("auto_map") and isinstance(fields.get("architectures"), list):
        names = fields["architectures"]
    for name in names:
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            model_type = getattr(kind.config_class, "model_type", None)
            return model_type if model_type in transformers.CONFIG_MAPPING else None
    return None
