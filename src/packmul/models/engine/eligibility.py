"""Tells whether the loop would compute what the model's own code does, which a graph skips."""

import sys
from functools import cache
from typing import Any, cast

from torch.nn import Module
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from packmul.models.engine.structure import layers_of, window_of
from packmul.models.families import family_of
from packmul.nn.base import QuantizedModule
from packmul.weight import Weight
from packmul.weight.checks import PLAIN_TYPES

# Their modules compute the same whenever their attributes are the same.
_KNOWN_MODULES = ("torch.nn.", "transformers.", "packmul.", "peft.tuners.lora.")
# transformers wraps some functions with torch's decorators, and with those of `kernels` if it can.
_KNOWN_CODE = (*_KNOWN_MODULES, "torch.utils._contextlib", "kernels.")
# transformers leaves its own hooks in place once anyone has asked for hidden states.
_KNOWN_HOOKS = (
    *("packmul.", "transformers.utils.output_capturing"),
    # Gradient checkpointing leaves this one, which changes no value.
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",
)
_KNOWN_ATTENTION = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{i}" for i in (2, 3, 4)))
_METHODS = (
    *("forward", "_compiled_call_impl", "_prefill"),
    *("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
)
# A family's file has these, and the step does their work by itself.
_FUNCTIONS = (
    *("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)


def is_plain(model: Any) -> bool:
    """Tells whether a `Stepper` gives the model's logits, and no code would mind being skipped."""
    tensors = [*model.parameters(), *model.buffers()]
    return (
        all(map(_is_plain_module, model.modules()))
        and all(_home(function).startswith(_KNOWN_CODE) for function in code_of(model))
        and all(type(t) in (*PLAIN_TYPES, Weight) for t in tensors)
        and {t.device for t in tensors} == {model.device}
        and _has_usual_parts(model)
        and _attends_as_usual(model)
    )


def code_of(model: Any) -> list[object]:
    """Returns the functions that a program might replace for all models of a kind."""
    kinds = dict.fromkeys(map(type, model.modules()))
    file = sys.modules.get(type(model).__module__)
    functions = [getattr(kind, name, None) for kind in kinds for name in _METHODS]
    functions += [getattr(file, name, None) for name in _FUNCTIONS]
    functions.append(ALL_ATTENTION_FUNCTIONS.get(model.config._attn_implementation))
    return [function for function in functions if function is not None]


def hooks_of(module: Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _home(function: object) -> str:
    """Names the module that holds its code. `functools.wraps` falsifies `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def _is_plain_module(module: Module) -> bool:
    hooks = (getattr(hook, "func", hook) for hook in hooks_of(module))
    return (
        (not module.training or isinstance(module, QuantizedModule))  # these are alike in any mode
        and _is_known(cast(type, type(module)))
        and all(vars(module).get(name) is None for name in _METHODS)
        and all(_full_name(hook).startswith(_KNOWN_HOOKS) for hook in hooks)
    )


def _full_name(hook: object) -> str:
    return f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"


@cache
def _is_known(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if issubclass(base, Module))
    return all(base.__module__.startswith(_KNOWN_MODULES) for base in bases)


def _has_usual_parts(model: Any) -> bool:
    if not family_of(type(model), "ForCausalLM").decodes:
        return False
    layers = layers_of(model)
    return (
        family_of(type(model.model.rotary_emb), "RotaryEmbedding").decodes
        and all(family_of(type(layer), "DecoderLayer").decodes for layer in layers)
        and all(family_of(type(layer.self_attn), "Attention").decodes for layer in layers)
    )


def _attends_as_usual(model: Any) -> bool:
    """transformers takes its masks and its cache from the config, and the step asks each layer."""
    config, family = model.config, family_of(type(model), "ForCausalLM")
    attentions = [layer.self_attn for layer in layers_of(model)]
    windows = [getattr(each, "sliding_window", None) for each in DynamicCache(config=config).layers]
    return (
        config._attn_implementation in _KNOWN_ATTENTION
        and not config.output_attentions
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and all(each.is_causal and each.layer_idx == i for i, each in enumerate(attentions))
        and [window_of(each) for each in attentions] == windows[: len(attentions)]
        and not (family.window_in_mask and any(windows))
        and "longrope" not in str(model.model.rotary_emb.rope_type)  # it outdates cached keys
    )
