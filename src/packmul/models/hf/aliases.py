"""Finds the architecture behind a `model_type` that transformers does not know."""

from typing import Any

# These come with code of their own, which is the other architecture's.
_SAME_CODE = {"kimi_k2": "deepseek_v3"}


def known_type(fields: dict[str, Any]) -> str | None:
    """It is that of the class which the config names, unless the model brings its own code."""
    import transformers

    if fields["model_type"] in _SAME_CODE:
        return _SAME_CODE[fields["model_type"]]
    names = fields.get("architectures")
    if fields.get("auto_map") or not isinstance(names, list):
        return None
    for name in names:
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            model_type = getattr(kind.config_class, "model_type", None)
            return model_type if model_type in transformers.CONFIG_MAPPING else None
    return None
