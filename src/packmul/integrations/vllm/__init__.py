"""The entry point that vLLM calls in each of its processes. See docs/vllm.md."""

import functools
import logging
import os
from importlib import metadata

SWITCH = "PACKMUL_VLLM"
TESTED_SERIES = "0.36"

logger = logging.getLogger("vllm.plugins.packmul")  # vLLM shows only the loggers below its own


def register() -> None:
    """Offers `--quantization packmul`, and with the switch on, our kernels for other formats."""
    is_on = setting() != "0"
    from packmul.integrations.vllm import config

    config.register()
    if is_on:
        _join()


def setting() -> str:
    """With "all", layers are taken even where vLLM's own kernels are faster."""
    value = os.environ.get(SWITCH) or "0"
    if value not in ("0", "1", "all"):
        raise ValueError(f"{SWITCH} is {value!r}; it must be 1, all, or 0 to leave the plug-in off")
    return value


@functools.cache
def obstacle() -> str | None:
    """Says why the plug-in cannot work with the vLLM that is installed."""
    version = metadata.version("vllm")
    try:
        from packmul.integrations.vllm import registries

        changes = registries.changes()
    except (ImportError, AttributeError) as error:
        changes = [str(error)]
    if changes:
        return (
            f"packmul was tested with vLLM {TESTED_SERIES}, and version {version} has changed "
            f"what it needs: {'; '.join(changes)}"
        )
    if not version.startswith(f"{TESTED_SERIES}."):
        logger.warning(
            "packmul was tested with vLLM %s. Version %s has the same hooks, so it carries on.",
            TESTED_SERIES,
            version,
        )
    return None


@functools.cache
def _join() -> None:
    if (reason := obstacle()) is not None:
        logger.warning("%s. It leaves all layers to vLLM.", reason)
        return
    from packmul.integrations.vllm import registries

    registries.join()
