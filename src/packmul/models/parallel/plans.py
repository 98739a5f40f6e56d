"""Chooses the modules to shard, and their styles: as the user says, or as suits the family."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from packmul.models.conversion.experts import holds_experts, routers_of
from packmul.models.conversion.patterns import matches
from packmul.models.families import family_of
from packmul.models.fusion import Gated
from packmul.models.parallel import styles
from packmul.nn.base import QuantizedModule
from packmul.weight.sharding import check_count

Plan = Mapping[str, str | tuple[str, int]]

# Parts of every expert keep all ranks equally busy, however few the tokens, but narrow parts make
# poor matmuls. This boundary between the two is not measured.
_NARROWEST_PART = 512


class Entry(NamedTuple):
    style: str
    multiple: int | None = None


def resolve(model: Module, plan: object) -> dict[str, Entry]:
    """Expands the user's plan to the first full name of each module."""
    if not isinstance(plan, Mapping) or not plan:
        raise TypeError(f"plan is {plan!r}; it must be a dict from modules' names to styles")
    modules = dict(model.named_modules(remove_duplicate=False))
    first_names = {module: name for name, module in model.named_modules()}
    entries: dict[str, Entry] = {}
    for pattern, value in plan.items():
        entry = _parse(pattern, value)
        names = [first_names[modules[name]] for name in modules if matches(name, pattern)]
        if not names:
            raise ValueError(f"plan holds {pattern!r}, which names no module of the model")
        for name in names:
            if entries.setdefault(name, entry) != entry:
                raise ValueError(f"plan gives {name} two styles; each module takes one")
    named = {modules[name]: name for name in entries}
    for outer, name in named.items():
        if inner := [named[m] for m in outer.modules() if m is not outer and m in named]:
            raise ValueError(f"plan names both {name!r} and {inner[0]!r}, which is a part of it")
    return entries


def usual_plan(model: Module, count: int) -> dict[str, Entry]:
    """Plans for `count` ranks, and warns of linear layers and experts that it leaves whole."""
    entries = {
        name: Entry(style)
        for name, module in model.named_modules()
        if not name.endswith(".base_layer")  # experts under an adapter, which is not sharded
        and (style := _usual_style(module, count))
    }
    if not entries:
        raise ValueError(
            f"packmul knows no way to shard the layers of {type(model).__name__}; "
            "parallelize takes a plan that names them"
        )
    getter = getattr(model, "get_output_embeddings", None)
    head = getter() if callable(getter) else None
    for name, module in model.named_modules():
        if module is head and styles.is_linear(head) and not _is_tied(model, f"{name}.weight"):
            entries[name] = Entry("gather")
    sharded = {inner for name in entries for inner in model.get_submodule(name).modules()}
    if whole := _kinds_left_whole(model, {*sharded, head}):
        warnings.warn(
            f"every rank keeps all of each {' and '.join(whole)}: packmul cannot shard them",
            stacklevel=4,
        )
    return entries


def _parse(pattern: object, value: object) -> Entry:
    if not isinstance(pattern, str):
        raise TypeError(f"plan holds the key {pattern!r}; it must be a module's name")
    style, multiple = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if not isinstance(style, str) or style not in styles.STYLES:
        raise ValueError(
            f"plan[{pattern!r}] is {value!r}; it must be one of "
            f"{', '.join(map(repr, styles.STYLES))}, or a tuple of one and a multiple"
        )
    if multiple is not None:
        check_count(f"the multiple in plan[{pattern!r}]", multiple)
    return Entry(style, multiple)


def _usual_style(module: Module, count: int) -> str | None:
    kind = module.unfused if isinstance(module, Gated) else type(module)
    if styles.is_experts(module):
        experts, size = styles.experts_shape(module)
        return "intermediate" if experts < count or size >= count * _NARROWEST_PART else "expert"
    if family_of(kind, "Attention").shards_attention and styles.is_attention(module):
        return "attention"
    if family_of(kind, "MLP").shards_mlp and styles.mlp_layers(module):
        return "mlp"
    return None


def _is_tied(model: Any, name: str) -> bool:
    """A skeleton is not tied yet, and only says what will be."""
    ties, weight = getattr(model, "all_tied_weights_keys", {}), model.get_parameter(name)
    holders = sum(p is weight for _, p in model.named_parameters(remove_duplicate=False))
    return holders > 1 or name in {*ties, *ties.values()}


def _kinds_left_whole(model: Module, settled: set[Module | None]) -> list[str]:
    settled |= {m for block in model.modules() for r in routers_of(block) for m in r.modules()}
    kinds = (
        type(block if isinstance(child, torch.nn.Linear) else child).__name__
        for block in model.modules()
        for child in block.children()
        if child not in settled
        and not isinstance(child, torch.nn.Embedding)
        and (isinstance(child, torch.nn.Linear | QuantizedModule) or holds_experts(child))
    )
    return [*dict.fromkeys(kinds)]
