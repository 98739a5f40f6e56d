"""Makes PEFT's adapters on a quantized model those of the dense one, under the same names.

PEFT puts a `ParamWrapper` around experts for each of their parameters that it adapts. That finds
the parameter by name, and adds its update to it before each call. Here it finds it in an outline
of the dense module, and hands the update's factors to the `MoE`, whose weights stay packed.

Merging writes to a weight, and training one needs its gradient, so both make its layer dense.
"""

import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Module
from torch.nn.modules.module import register_module_module_registration_hook

from packmul.integrations import adapter_files
from packmul.integrations.importing import Function, starts_with, when_imported, wrap
from packmul.models.conversion.dense import dense_outline, make_dense, settle, was_quantized
from packmul.models.conversion.experts import Arrangement
from packmul.models.conversion.head import untie_parted
from packmul.models.fusion import is_fused_block, unfuse
from packmul.models.hf.editing import forget_quantizer
from packmul.nn import MoE
from packmul.nn.base import QuantizedModule
from packmul.nn.joint import Part
from packmul.nn.low_rank import Update
from packmul.nn.parallel import is_sharded
from packmul.nn.variants import GroupedLinear
from packmul.weight import Weight

# These wrappers train a weight itself, or rows of it. Each holds its module under such a name.
_TRAINED_IN_PLACE = {
    "LNTuningLayer": "base_layer",
    "ModulesToSaveWrapper": "original_module",
    "TrainableTokensLayer": "base_layer",
}


def install() -> None:
    register_module_module_registration_hook(_meet_wrapper)
    when_imported("peft", _wrap)


def _wrap(_: ModuleType) -> None:
    tuners = import_module("peft.tuners.tuners_utils")
    for kind in {*_subclasses(tuners.BaseTunerLayer)}:
        for name, wrapper in {"merge": _merging, "unmerge": _unmerging}.items():
            if name in vars(kind):
                wrap(kind, name, wrapper)
    for name in ("merge_adapter", "unmerge_adapter", "_unload_and_optionally_merge"):
        if starts_with(tuners.BaseTuner, name, "self"):
            wrap(tuners.BaseTuner, name, _settling)
    functions: dict[str, Function] = {
        "dequantize_module_weight": _reading,
        "get_peft_model_state_dict": _saving,
        "set_peft_model_state_dict": _loading,
    }
    modules = [module for path, module in [*sys.modules.items()] if path.split(".")[0] == "peft"]
    for module in modules:  # they have imported these by their names
        for name in functions.keys() & vars(module).keys():
            wrap(module, name, functions[name])
    for name in ("DoraEmbeddingVariant", "DoraLinearVariant"):
        dora = getattr(sys.modules.get("peft.tuners.lora.variants"), name, None)
        if starts_with(dora, "init", "module"):
            wrap(dora, "init", _starting_dora)
    glora = getattr(sys.modules.get("peft.tuners.glora"), "GloraModel", None)
    if starts_with(glora, "_create_new_module", "peft_config", "adapter_name", "target"):
        wrap(glora, "_create_new_module", _starting_glora)
    if starts_with(tuners.BaseTuner, "inject_adapter", "self", "model"):
        wrap(tuners.BaseTuner, "inject_adapter", _freeing_biases)

    if starts_with(tuners.BaseTuner, "_inject_parameters", "self", "peft_config", "model"):
        wrap(tuners.BaseTuner, "_inject_parameters", _injecting)
        kind = import_module("peft.tuners.lora.layer").ParamWrapper
        wrap(kind, "get_param", _finding)
        wrap(kind, "forward", _updating)
    when_imported("peft.utils.transformers_weight_conversion", _wrap_conversion)


def _wrap_conversion(conversion: ModuleType) -> None:
    if starts_with(conversion, "convert_peft_config_for_transformers", "peft_config", "model"):
        wrap(conversion, "convert_peft_config_for_transformers", _converting)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _meet_wrapper(wrapper: Module, name: str, wrapped: Module | None) -> None:
    """torch reports each module that PEFT puts around another."""
    if wrapped is None or not type(wrapper).__module__.startswith("peft."):
        return
    if name in ("base_layer", "original_module") and is_sharded(wrapped):
        raise NotImplementedError(
            "the layer holds only one rank's shard, so each rank would get an adapter of its own; "
            "add adapters before parallelize"
        )
    if _TRAINED_IN_PLACE.get(type(wrapper).__name__) == name:
        make_dense(wrapped)


def _starting_dora(init: Function, module: Any, *more: Any, **rest: Any) -> Any:
    """DoRA computes with an embedding's weight itself, and takes a `Conv1D`'s to be `[K, N]`."""
    if isinstance(module.get_base_layer(), Embedding) or vars(module).get("fan_in_fan_out"):
        make_dense(module)
    return init(module, *more, **rest)


def _starting_glora(
    create: Function, peft_config: Any, adapter_name: str, target: Module, **rest: Any
) -> Any:
    if isinstance(target, QuantizedModule):
        raise NotImplementedError(
            "GLoRA computes with the weights of its targets, and those are quantized; leave them "
            "dense with skip=, or call model.dequantize() first"
        )
    return create(peft_config, adapter_name, target, **rest)


def _freeing_biases(inject: Function, tuner: Any, model: Module, *more: Any, **rest: Any) -> Any:
    """Gives each layer a bias of its own, if only those of the adapted layers are to train."""
    # PEFT applies every adapter's setting again.
    if {getattr(each, "bias", "none") for each in tuner.peft_config.values()} - {"none", "all"}:
        for block in [*filter(is_fused_block, model.modules())]:
            if any(isinstance(m, Part) and m.bias is not None for m in block.modules()):
                unfuse(block)
    return inject(tuner, model, *more, **rest)


def _saving(collect: Function, model: Module, *more: Any, **rest: Any) -> Any:
    is_given = len(more) > 3 or rest.get("save_embedding_layers", "auto") != "auto"
    if not is_given and adapter_files.outgrew_checkpoint(model):
        rest["save_embedding_layers"] = True
    adapter_files.make_portable(model, state := collect(model, *more, **rest))
    return state


def _loading(
    load: Function, model: Any, peft_model_state_dict: Any, *more: Any, **rest: Any
) -> Any:
    if adapter_files.packed_ends(model):
        peft_model_state_dict = adapter_files.make_room(model, peft_model_state_dict)
    return load(model, peft_model_state_dict, *more, **rest)


def _merging(merge: Function, layer: Any, *arguments: Any, **options: Any) -> Any:
    if isinstance(base := layer.get_base_layer(), QuantizedModule):
        names = arguments[1] if len(arguments) > 1 else options.get("adapter_names")
        names = layer.active_adapters if names is None else names
        if {*names} & {*layer._all_available_adapter_names()} - {*layer.merged_adapters}:
            make_dense(layer, [base])
    return merge(layer, *arguments, **options)


def _unmerging(unmerge: Function, layer: Any, *arguments: Any, **options: Any) -> Any:
    """The layer may have been quantized again since its merge."""
    if layer.merged and isinstance(base := layer.get_base_layer(), QuantizedModule):
        make_dense(layer, [base])
    return unmerge(layer, *arguments, **options)


def _settling(method: Function, tuner: Any, *arguments: Any, **options: Any) -> Any:
    result = method(tuner, *arguments, **options)
    if was_quantized(tuner.model):
        settle(tuner.model)
        untie_parted(tuner.model)
        forget_quantizer(tuner.model)
    return result


def _reading(read: Function, module: Module) -> Any:
    """Serves DoRA, which needs the norms of the updated rows in each call."""
    weight = getattr(module, "weight", None)
    return weight.dequantize() if isinstance(weight, Weight) else read(module)


def _converting(convert: Function, peft_config: Any, model: Module, *more: Any, **rest: Any) -> Any:
    """PEFT extends modules' names, such as "down_proj", to the experts' parameters that it sees."""
    with dense_outline(model):
        return convert(peft_config, model, *more, **rest)


def _injecting(
    inject: Function, tuner: Any, peft_config: Any, model: Module, *more: Any, **rest: Any
) -> Any:
    for name in _other_parameters(model):
        for target in peft_config.target_parameters:
            if f".{name}".endswith(f".{target}"):
                raise NotImplementedError(
                    f"target_parameters holds {target!r}, which names {name}. Of quantized layers "
                    "it takes only the experts' weights; name a layer in target_modules"
                )
    with dense_outline(model):
        return inject(tuner, peft_config, model, *more, **rest)


def _other_parameters(model: Module) -> Iterator[str]:
    """Names the matrices of quantized layers that cannot take an `Update`."""
    for path, module in model.named_modules():
        path = path.replace(".base_layer", "")
        if isinstance(module, MoE):
            own = [*MoE._BIAS_OF.values(), *(f"{name}_bias" for name in _weight_names(module))]
            yield from (f"{path}.{name}" for name in own)
        elif isinstance(module, QuantizedModule) and not isinstance(module, GroupedLinear):
            yield f"{path}.weight"


def _weight_names(experts: QuantizedModule) -> dict[str, str]:
    """Maps the names that PEFT knows the weights by to their own."""
    arrangement = Arrangement.of(experts)
    names = experts._BIAS_OF if arrangement is None else arrangement.names
    return dict(zip(names, experts._BIAS_OF, strict=True))


def _finding(get_param: Function, wrapper: Any) -> Any:
    """Once the adapter is made, only the parameter's dtype and device are asked for."""
    if isinstance(base := wrapper.get_base_layer(), MoE):
        return getattr(base, _weight_names(base)[wrapper.parameter_name])
    return get_param(wrapper)


def _updating(forward: Function, wrapper: Any, x: Tensor, *more: Any, **rest: Any) -> Any:
    experts = wrapper.get_base_layer()
    if not isinstance(experts, MoE | GroupedLinear) or wrapper.disable_adapters or wrapper.merged:
        return forward(wrapper, x, *more, **rest)
    wrapper._check_forward_args(x, *more, **rest)
    rest.pop("adapter_names", None)
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    updates = (*rest.pop("updates", ()), *(_update(wrapper, experts, name) for name in names))
    return wrapper.base_layer(x, *more, **rest, updates=updates)


def _update(wrapper: Any, experts: QuantizedModule, adapter: str) -> Update:
    b, a, scale = wrapper.get_delta_factors(adapter)  # `b @ a` is laid out as the dense parameter
    name = wrapper.parameter_name
    if (arrangement := Arrangement.of(experts)) is not None:
        if arrangement.is_transposed:
            b, a = a.mT, b.mT
        b = b.unflatten(1, (arrangement.parts(name), -1)).transpose(1, 2).flatten(1, 2)
    return Update(_weight_names(experts)[name], a, b, scale)
