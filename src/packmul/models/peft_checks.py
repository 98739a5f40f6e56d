"""Refuses the PEFT settings that would train nothing, or the wrong thing, without a word.

PEFT offers no hook of its own, but torch reports each module that PEFT puts around ours.
"""

import warnings

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from packmul.models.conversion.experts import Arrangement
from packmul.nn import MoE
from packmul.nn.parallel import is_sharded
from packmul.weight import Weight
from packmul.weight.hooks import at_first_use


def _check_wrapper(wrapper: Module, name: str, wrapped: Module | None) -> None:
    if wrapped is None or not type(wrapper).__module__.startswith("peft."):
        return
    if name in ("base_layer", "original_module") and is_sharded(wrapped):
        raise NotImplementedError(
            "the layer holds only one rank's shard, so each rank would get an adapter of its own; "
            "add adapters before parallelize"
        )
    if name == "original_module" and type(wrapper).__name__ == "ModulesToSaveWrapper":
        _check_dense(wrapped)
    elif name == "base_model":
        for config in vars(wrapped).get("peft_config", {}).values():
            _check_parameters(wrapped, getattr(config, "target_parameters", None) or [])


def _check_dense(module: Module) -> None:
    if any(isinstance(values, Weight) for values in module.parameters()):
        raise NotImplementedError(
            f"modules_to_save names a {type(module).__name__} with quantized weights, which cannot "
            "train; keep it dense with skip= (a head or an embedding with head='dense'), or name "
            "it in target_modules instead"
        )


def _check_parameters(model: Module, targets: list[str]) -> None:
    """PEFT itself makes bare names such as "down_proj" of `"all-linear"` and of modules' names."""
    experts = {f".{path}": m for path, m in model.named_modules() if isinstance(m, MoE)}
    bare_names = {name for m in experts.values() if (a := Arrangement.of(m)) for name in a.names}
    problem = "but quantized experts take no adapters; keep them dense with skip='experts'"
    for target in sorted(targets):
        owner = target.rpartition(".")[0]
        if owner and any(path.endswith(f".{owner}") for path in experts):
            raise NotImplementedError(f"target_parameters holds {target!r}, {problem}")
    if left_out := sorted(bare_names.intersection(targets)):
        warnings.warn(
            f"in a dense model these targets would cover the experts' {' and '.join(left_out)}, "
            f"{problem}, or name only the other layers in target_modules",
            stacklevel=1,
        )


at_first_use(lambda: register_module_module_registration_hook(_check_wrapper))
