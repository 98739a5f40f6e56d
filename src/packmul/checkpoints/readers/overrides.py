"""GPTQModel's `dynamic`, which gives some modules other settings in any of its formats."""

from packmul.checkpoints.settings import Patterns, Settings
from packmul.checkpoints.spellings import Rules
from packmul.checkpoints.tensors import Tensors


class Overrides:
    """The first pattern that matches a module wins. One that starts with `-:` leaves it dense."""

    def __init__(self, settings: Settings, tensors: Tensors) -> None:
        self._settings, self._place = settings, tensors.place
        self._overrides = settings.section("dynamic").sections()
        texts = {key: key[2:] if key.startswith(("+:", "-:")) else key for key in self._overrides}
        wanted = (key for key in texts if not key.startswith("-:"))
        self._rules = Rules(wanted, {}, Patterns(texts, settings.file), tensors)

    def settings_of(self, module: str) -> Settings:
        """Returns the settings of a module that is stored quantized."""
        if (key := self._rules.key_of(module)) is None:
            return self._settings
        if key.startswith("-:"):
            raise ValueError(
                f"{self._settings.file} leaves {module} unquantized ({key!r}), "
                f"but {self._place} has it quantized"
            )
        return self._overrides[key].over(self._settings)
