"""The names that one module has had in different releases of transformers.

A producer's settings name modules as its transformers did, while the file has the published names.
"""

import re
from collections.abc import Iterable, Mapping

from packmul.checkpoints.settings import Patterns
from packmul.checkpoints.tensors import Tensors

_TOWERS = "visual|vision_tower|vision_model|audio_tower|multi_modal_projector|vision_embed_tokens"
_RENAMED = (
    # Models with several modalities now keep everything but their head under `model`.
    (r"^language_model\.model\.", "model.language_model."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.(?=layers\.|embed_tokens)", "model.language_model."),
    (r"^model\.language_model\.", "model."),
    (r"^language_model\.(?=lm_head)", ""),
    (r"^(?=lm_head)", "language_model."),
    (rf"^(?=({_TOWERS})\.)", "model."),
    (rf"^model\.(?=({_TOWERS})\.)", ""),
    (r"(?<=vision_tower\.)vision_model\.", ""),
    (r"(?<=vision_tower\.)(?=encoder\.)", "vision_model."),
    # Mixtral's names for experts have given way to Qwen's.
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.(?=experts\.)", ".block_sparse_moe."),
    *(
        (rf"(experts\.[0-9]+\.){old}$", rf"\1{new}")
        for pair in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))
        for old, new in (pair, pair[::-1])
    ),
    # Experts that are a layer each here may be one stack there.
    (r"(?<=experts)\.[0-9]+(?=\.(gate_up|down)_proj$)", ""),
)
_RULES = [(re.compile(pattern), new) for pattern, new in _RENAMED]


def spellings(module: str) -> list[str]:
    """Returns the module's own name, and then the others."""
    names = {module: None}
    for pattern, new in _RULES:
        names |= dict.fromkeys([pattern.sub(new, name, count=1) for name in names])
    return list(names)


class Rules:
    """Finds which of a producer's names and patterns is meant for a stored module.

    One that fits a name in the file was written for the file's names, so only the others are
    tried on other spellings.

    Args:
        keys: The names and patterns.
        exact: The key of each module that one of them names. It outranks the patterns.
    """

    def __init__(
        self, keys: Iterable[str], exact: Mapping[str, str], patterns: Patterns, tensors: Tensors
    ) -> None:
        self._exact, self._patterns, self._unused = exact, patterns, set(keys)
        if self._unused:
            self._unused -= {*map(self.find, {name.rpartition(".")[0] for name in tensors.entries})}

    def find(self, name: str) -> str | None:
        """Tries only this spelling."""
        return self._exact[name] if name in self._exact else self._patterns.first_match(name)

    def key_of(self, module: str) -> str | None:
        if (key := self.find(module)) is not None or not self._unused:
            return key
        return next((key for key in map(self.find, spellings(module)) if key in self._unused), None)
