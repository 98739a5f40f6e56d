"""A GGUF model's hyperparameters: the keys that lie under its architecture's name."""

import math

from packmul.checkpoints.limits import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_SIZE, MAX_WIDTH
from packmul.checkpoints.settings import Settings

_LIMITS = {
    "block_count": MAX_LAYERS,
    "decoder_block_count": MAX_LAYERS,
    "expert_count": MAX_EXPERTS,
    "attention.head_count": MAX_HEADS,
    "attention.head_count_kv": MAX_HEADS,
    "context_length": MAX_SIZE,
    "rope.scaling.original_context_length": MAX_SIZE,
    "attention.sliding_window": MAX_SIZE,
}


class Hparams(Settings):
    """Looks up keys by their names without the architecture. Its errors give the whole key."""

    def __init__(self, general: Settings, architecture: str) -> None:
        self.general, self.architecture, prefix = general, architecture, f"{architecture}."
        keys = (key for key in general.fields if key.lower().startswith(prefix))
        own = {key[len(prefix) :]: general.fields[key] for key in keys}
        super().__init__(own, general.file, prefix)

    def size(self, name: str, default: int | None = None) -> int:
        """Returns a positive size. The file may give one for each block, if they are equal."""
        if isinstance(self.get(name), list):
            size, *others = set(self.per_block(name))
            if others:
                self.refuse(name, "transformers builds this model only with blocks that are alike")
        else:
            size = self.integer(name, default=default)
        limit = _LIMITS.get(name, MAX_WIDTH)
        if not 1 <= size <= limit:
            self.refuse(name, f"it must be from 1 to {limit:,}")
        return size

    def optional_size(self, name: str) -> int:
        """Returns 0 if the key is 0 or absent."""
        return self.size(name) if self.get(name) else 0

    def per_block(self, name: str) -> list[int]:
        """Returns a size or a flag for each block, from a list or from one value for all."""
        stated, limit = self.get(name), _LIMITS.get(name, MAX_WIDTH)
        blocks = self.integer("block_count")
        if not 1 <= blocks <= MAX_LAYERS:
            self.refuse("block_count", f"it must be from 1 to {MAX_LAYERS:,}")
        values = stated if isinstance(stated, list) else [stated] * blocks
        if len(values) != blocks or not all(isinstance(v, int) and 0 <= v <= limit for v in values):
            self.refuse(name, f"each of the {blocks} blocks needs a number from 0 to {limit:,}")
        return [*map(int, values)]

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.get(name) is None else self.get(name)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            self.refuse(name, "it must be a positive number")
        return float(value)

    def require(self, name: str, *values: object) -> None:
        """Refuses a key unless it is absent, or has a value under which it changes nothing."""
        if self.get(name) not in (None, *values):
            self.refuse(name, f"packmul implements only {' and '.join(map(str, values))}")
