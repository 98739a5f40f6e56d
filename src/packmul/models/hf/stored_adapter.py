"""Puts the adapter from a model's own folder on the model, as `from_pretrained` does."""

from importlib.util import find_spec
from typing import Any

from packmul.checkpoints import Checkpoint
from packmul.checkpoints.adapters import ADAPTER_CONFIG


def check_adapter(checkpoint: Checkpoint, is_sharded: bool) -> None:
    """Raises what it can before any weight is read."""
    situation = f"{checkpoint.source} holds an adapter, in {ADAPTER_CONFIG}"
    if checkpoint.adapter and is_sharded:
        raise ValueError(f"{situation}, and shards take none; load it without a group")
    if checkpoint.adapter and find_spec("peft") is None:
        raise ImportError(f"{situation}, which needs PEFT: pip install peft")


def apply_adapter(model: Any, checkpoint: Checkpoint) -> None:
    from peft import PeftConfig

    path = checkpoint.source.require(ADAPTER_CONFIG)
    tensors = {name: entry.read() for name, entry in checkpoint.adapter.items()}
    try:
        config = PeftConfig.from_pretrained(str(path.parent))
        report = model.load_adapter(peft_config=config, adapter_state_dict=tensors)
    except Exception as error:  # each kind of adapter fails in its own way
        raise ValueError(f"cannot apply the adapter of {path}: {error}") from error
    if unused := sorted(report.unexpected_keys):
        raise ValueError(f"the adapter of {path} has {unused[0]}, for which the model has no place")
    if missing := sorted(report.missing_keys):
        raise ValueError(f"the adapter of {path} lacks {missing[0]}")
