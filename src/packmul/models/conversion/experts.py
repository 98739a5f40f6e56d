"""transformers' modules of experts: what they hold, and turning one into a `MoE`.

Such a module has two 3-D parameters, and flags that say how they are laid out. A `MoE` always has
`[E, N, K]`, with the rows of gate and up alternating.
"""

from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.epilogues.matching import Function
from packmul.models.families import FAMILIES, family_of
from packmul.models.gating import find_epilogue, find_gate
from packmul.nn import MoE
from packmul.nn.base import QuantizedModule, change_class, keep_origin
from packmul.nn.optimizers import note_replaced
from packmul.nn.variants import BatchedMoE, NormedMoE
from packmul.ops.interleave import interleave

DOWN = "down_proj"
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_NORM = "post_expert_norm"


@dataclass(frozen=True)
class Arrangement:
    """Says how a module lays out its parameters. It keeps these flags once it is a `MoE`."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool

    @staticmethod
    def of(module: Module) -> "Arrangement | None":
        if outsider := _outsider(module):
            return outsider[0]
        flags: list[Any] = [vars(module).get(flag) for flag in _FLAGS]
        return Arrangement(*flags) if all(isinstance(flag, bool) for flag in flags) else None

    @property
    def names(self) -> tuple[str, str]:
        """Names the parameters that become `gate_up` and `down`."""
        return "gate_up_proj" if self.has_gate else "up_proj", DOWN

    def parts(self, name: str) -> int:
        """Returns 2 if all of an expert's gate comes before its up projection, and else 1."""
        return 2 if name != DOWN and self.has_gate and self.is_concatenated else 1

    def shape(self, own: torch.Size) -> torch.Size:
        """Returns the shape that a parameter will have in a `MoE`."""
        return torch.Size([own[0], own[2], own[1]]) if self.is_transposed else own

    def matrices(self, name: str, expert: Tensor) -> tuple[Tensor, ...]:
        """Cuts one expert of a parameter into `[N, K]` views: gate and up, or the whole."""
        return (expert.T if self.is_transposed else expert).chunk(self.parts(name))

    def restore(self, name: str, values: Tensor) -> Tensor:
        """Puts a `MoE`'s dense weight or bias back into the module's own layout."""
        if self.parts(name) == 2:
            values = torch.cat([values[:, 0::2], values[:, 1::2]], 1)
        return values.mT.contiguous() if self.is_transposed and values.dim() == 3 else values


# Gated experts that do not declare transformers' interface, by their family's `experts`.
_OUTSIDERS: dict[str, tuple[Arrangement, type[MoE]]] = {
    "batched": (Arrangement(True, False, True, True), BatchedMoE),
    "undeclared": (Arrangement(True, False, False, True), MoE),
}


def _outsider(module: Module) -> tuple[Arrangement, type[MoE]] | None:
    # Older LongCats keep the experts that compute nothing among the others.
    if _FLAGS[0] in vars(module) or vars(module).get("zero_expert_num"):
        return None
    return _OUTSIDERS.get(family_of(type(module), "Experts").experts)


@dataclass(frozen=True)
class Experts:
    """Describes a module that a `MoE` can stand in for."""

    module: Module
    arrangement: Arrangement
    epilogue: Function
    kind: type[MoE]

    @staticmethod
    def of(module: Module) -> "Experts | None":
        arrangement, outsider = Arrangement.of(module), _outsider(module)
        # transformers wraps `forward`. A subclass that overrides it may compute anything.
        if arrangement is None or not (outsider or hasattr(type(module).forward, "__wrapped__")):
            return None
        names = arrangement.names
        biases = [f"{name}_bias" for name in names if arrangement.has_bias]
        held = dict(module.named_parameters(remove_duplicate=False))
        kind = outsider[1] if outsider else MoE
        if getattr(module, f"has_{_NORM}", False):
            if _NORM not in module._modules or not _needs_only_its_norm(type(module)):
                return None
            kind, held = NormedMoE, {n: p for n, p in held.items() if not n.startswith(f"{_NORM}.")}
        if held.keys() != {*names, *biases}:
            return None
        if not all(type(held[name]) is Parameter and held[name].numel() for name in held):
            return None
        epilogue = find_gate(module.act_fn) if outsider else find_epilogue(module)
        return None if epilogue is None else Experts(module, arrangement, epilogue, kind)

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: getattr(self.module, name) for name in self.arrangement.names}

    def convert(self, gate_up: Tensor, down: Tensor, batch_invariant: bool) -> None:
        module, (first, _) = self.module, self.arrangement.names
        bias, down_bias = (module._parameters.get(f"{name}_bias") for name in (first, DOWN))
        if bias is not None and self.arrangement.parts(first) == 2:
            note_replaced(bias, module, "gate_up_bias")
            gate, up = bias.detach().chunk(2, 1)
            bias = Parameter(interleave(gate, up, dim=-1), bias.requires_grad)
        counts = (getattr(getattr(module, "config", None), key, None) for key in _TOP_K)
        top_k = next((count for count in counts if type(count) is int and count > 0), None)
        if self.kind is not MoE:
            top_k = 1  # they make a token of each pair of a token and an expert
        own: dict[str, Any] = asdict(self.arrangement)
        norms = {_NORM: module._modules[_NORM]} if self.kind is NormedMoE else {}
        if norms:
            own["apply_norm"] = getattr(type(module), f"_apply_{_NORM}")
        keep_origin(module, [*own, "epilogue", "batch_invariant", "top_k"])
        vars(module).update(own)
        # Changing the class, not the object, keeps hooks and every reference to the module.
        module._parameters.clear()
        module._modules.clear()  # the activation function
        module._modules.update(norms)
        change_class(module, self.kind)
        cast(MoE, module)._adopt(
            (gate_up, down), (bias, down_bias), self.epilogue, batch_invariant, top_k
        )


def _needs_only_its_norm(kind: type[Module]) -> bool:
    method = getattr(kind, f"_apply_{_NORM}", None)
    return method is not None and method.__code__.co_names == (_NORM,)


def adapt_blocks(model: Module) -> None:
    """Makes the modules around converted experts call them in the cheapest way."""
    if any(isinstance(module, BatchedMoE) for module in model.modules()):
        from packmul.models.conversion.llama4 import route_sparsely

        route_sparsely(model)


def holds_experts(module: Module) -> bool:
    """Tells whether a module has dense experts in one tensor, in whatever layout."""
    if isinstance(module, QuantizedModule):
        return False
    name = type(module).__name__  # a model's own code counts too, as this only leads to a warning
    if name in (f"{key}Experts" for key, row in FAMILIES.items() if row.experts == "flat"):
        return True
    is_named = Arrangement.of(module) is not None or "Experts" in name
    return is_named and any(p.dim() == 3 for p in module.parameters(recurse=False))


def routers_of(block: Module) -> list[Module]:
    """Routers stay dense: they are tiny, and rounding would send tokens to other experts."""
    children = dict(block.named_children())
    has_experts = "experts" in children or "input_linear" in children  # the latter is JetMoE's
    return [children[name] for name in _ROUTERS if name in children and has_experts]
