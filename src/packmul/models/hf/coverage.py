"""Checks that a checkpoint's tensors and a model's layers account for each other."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from torch.nn import Module, ModuleDict, ModuleList, Sequential

from packmul.checkpoints.contents import Plain
from packmul.checkpoints.limits import MAX_BUFFER_BYTES
from packmul.checkpoints.tensors import Entry
from packmul.models.conversion.spared import language_heads
from packmul.models.hf.gathering import Item
from packmul.models.hf.renaming import Conversions

_CONTAINERS = (ModuleList, ModuleDict, Sequential)
# Buffers that older code saved, and that a model now computes from its config or does without.
_DERIVED = {
    "inv_freq", "cos_cached", "sin_cached", "position_ids", "masked_bias", "causal_mask",
    "num_batches_tracked", "_float_tensor", "_extra_state",
}  # fmt: skip
# Multi-token prediction has a module of its own, or is a block after the model's last.
_DRAFT = re.compile(r"(model\.)?(mtp\w*|(language_model\.)?layers\.[0-9]+)(?=\.)")
_POOLING_HEADS = re.compile("For(SequenceClassification|MultipleChoice|NextSentence|PreTraining)")


def check_coverage(model: Any, items: Mapping[str, Item], source: str) -> None:
    """Takes the model while it is empty, so that a mismatch costs neither time nor memory."""
    places = model.state_dict()
    targets = dict(_targets(model, items, places))
    _check_blocks(model, places, targets.values(), source)
    _check_buffers(model, places, source)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, target in targets.items():
        if target in places or _matches(model._keys_to_ignore_on_load_unexpected, target):
            continue
        if name.endswith("lm_head.weight") and not any(language_heads(model)):
            continue  # a classifier or a reward model is made from a language model
        item = items[name]
        if not isinstance(item, Plain) or _is_missed(item, target, modules):
            raise ValueError(
                f"the config leaves no place in the model for {item.origin}, "
                f"and {type(model).__name__} would compute something else without it"
            )


def check_missing(model: Module, missing: Iterable[str], source: str) -> None:
    """Raises for missing tensors, where transformers would carry on with random values."""
    # Encoders are often saved without a pooler, which only some heads read.
    optional = None if _POOLING_HEADS.search(type(model).__name__) else "pooler"
    if needed := sorted(key for key in missing if optional not in key.split(".")):
        more = f" and {len(needed) - 1} more tensors" if len(needed) > 1 else ""
        raise ValueError(f"{source} lacks {needed[0]}{more}, which {type(model).__name__} needs")


def draft_layers(model: Any, items: Mapping[str, Item]) -> dict[str, list[Entry]]:
    """Returns the dense tensors for multi-token prediction, by the part that they form.

    transformers has no place for them, but other engines decode speculatively with them.
    """
    modules, ignored = dict(model.named_modules()), model._keys_to_ignore_on_load_unexpected
    places, parts = model.state_dict(), defaultdict(list)
    names = (name for name in items if "mtp" in name or _matches(ignored, name))
    for name, target in _targets(model, names, places):
        found, own = _DRAFT.match(name), _DRAFT.match(target)
        if found and own and own[0] not in modules:
            parts[found[0]].append(items[name])
    if not all(isinstance(item, Plain) for part in parts.values() for item in part):
        return {}
    return {name: [item.origin for item in part] for name, part in parts.items()}


def _targets(model: Any, names: Iterable[str], places: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Pairs each stored name with the one that transformers' loader will give it."""
    conversions = Conversions(model)
    for name in names:
        target, _ = conversions.rename(name, places)
        yield name, name if target not in places and name in places else target


def _check_blocks(model: Any, places: Container[str], targets: Iterable[str], source: str) -> None:
    """The loader would allocate every absent block before it reports any of them."""
    stored = set(map(_block_of, targets))
    absent = [
        name
        for name, _ in model.named_parameters()
        if (block := _block_of(name)) and block not in stored
        if name in places and name not in model.all_tied_weights_keys
        if not _matches(model._keys_to_ignore_on_load_missing, name)
    ]
    shared = {*model.all_tied_weights_keys.values()}  # any of their names may be the stored one
    check_missing(model, (name for name in absent if name not in shared), source)


def _check_buffers(model: Module, places: Container[str], source: str) -> None:
    """Masks and tables of positions are computed, so no stored shape bounds their size."""
    sizes = {name: buffer.nbytes for name, buffer in model.named_buffers() if name not in places}
    if (total := sum(sizes.values())) > MAX_BUFFER_BYTES:
        raise ValueError(
            f"the config of {source} calls for {total:,} bytes of buffers, such as "
            f"{max(sizes, key=sizes.__getitem__)}; the limit is {MAX_BUFFER_BYTES:,}"
        )


def _block_of(name: str) -> str | None:
    """Returns the name up to its first index, such as `model.layers.3.`."""
    return match[0] if (match := re.match(r".*?\.[0-9]+\.", name)) else None


def _is_missed(item: Plain, target: str, modules: dict[str, Any]) -> bool:
    """Tells whether the model needs this tensor. It can spare a whole part, such as a head."""
    prefix = f"{modules[''].base_model_prefix}."
    spellings = (target, prefix + target, target.removeprefix(prefix))
    path, rest = min((_owner(name, modules) for name in spellings), key=lambda pair: len(pair[1]))
    module, own = modules[".".join(path)], rest[-1]
    in_block = any(isinstance(modules[".".join(path[:n])], _CONTAINERS) for n in range(len(path)))
    is_leaf = not module._modules and not isinstance(module, _CONTAINERS)
    is_derived = own in _DERIVED or rest[0] in module._non_persistent_buffers_set
    if is_derived or not (in_block or is_leaf):
        return False
    if own == "bias":
        # Some producers give every layer a bias of zeros, and GPT-2 called its causal mask so.
        return len(item.origin.shape) != 4 and bool(item.read().any())
    return 0 not in item.origin.shape


def _owner(name: str, modules: dict[str, Module]) -> tuple[list[str], list[str]]:
    """Splits a name after the innermost module that exists."""
    parts = name.split(".")
    depth = next(n for n in reversed(range(len(parts))) if ".".join(parts[:n]) in modules)
    return parts[:depth], parts[depth:]


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
