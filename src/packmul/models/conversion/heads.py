"""Finds a model's heads. Rounding costs the most there, and fine-tuning trains them whole."""

from collections.abc import Iterator

from torch.nn import Module, ModuleList, Sequential


def language_heads(model: Module) -> Iterator[Module]:
    """Yields the layers that make the logits of a transformers model's vocabulary."""
    for module in model.modules():
        getter = getattr(module, "get_output_embeddings", None)
        if callable(getter) and isinstance(head := getter(), Module):
            yield head


def task_heads(model: Module) -> Iterator[Module]:
    """Yields what a classifier, a reward model or the like puts beside a transformers model.

    Heads have no common name or class, and many are the user's own. So a head is any neighbour of
    such a model that is no network itself, and does not predict tokens.
    """
    vocabulary = {*language_heads(model)}
    for owner in model.modules():
        children = [*owner.children()]
        if len(children) < 2 or _is_backbone(owner):
            continue
        others = [child for child in children if not any(map(_is_pretrained, child.modules()))]
        if len(others) < len(children):
            for child in others:
                if not any(_is_stack(inner) or inner in vocabulary for inner in child.modules()):
                    yield child


def _is_pretrained(module: Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _is_backbone(module: Module) -> bool:
    """Its other parts feed the models in it, as the projector between LLaVA's two does."""
    kind = type(module)
    if not kind.__module__.startswith("transformers."):
        return False
    return "For" not in kind.__name__ and getattr(module, "base_model", module) is module


def _is_stack(module: Module) -> bool:
    return isinstance(module, ModuleList | Sequential) and any(map(_is_block, module))


def _is_block(module: Module) -> bool:
    """A network's block has several weight matrices and a norm. A list of heads seldom has both."""
    has_norm = any("Norm" in type(inner).__name__ for inner in module.modules())
    return has_norm and sum(values.dim() > 1 for values in module.parameters()) > 1
