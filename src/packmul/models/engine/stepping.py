"""Runs a language model over a cache of fixed size: a prompt, and then a token at a time."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packmul._torch import inductor_options, recompile_limit
from packmul.models.engine.attention import BACKEND, KVCache, Step
from packmul.models.families import family_of

_MOST_VARIANTS = 64  # that Dynamo may compile: for each capacity, batch and kind of layer
# PDL, and one kernel for independent ones. For Llama-3-8B on an H100 they save 3 and 2 of a layer's
# 68 microseconds.
_GPU_STEP_OPTIONS = ("triton.enable_pdl", "combo_kernels")


def can_step(model: Any) -> bool:
    """Tells whether a `Stepper` would give the logits of the model's own forward pass."""
    if not (family := family_of(type(model), "ForCausalLM")).decodes:
        return False
    config, base = model.config, model.model
    copied = model, base, *base.layers, *(layer.self_attn for layer in base.layers)
    return (
        getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and not (family.window_in_mask and "sliding_attention" in config.layer_types)
        and "longrope" not in str(base.rotary_emb.rope_type)  # it outdates cached keys
        and not any("forward" in vars(module) for module in copied)  # it calls the original
    )


class Stepper:
    """Holds `capacity` columns of keys and values for each of `batch` sequences.

    It shares the model's weights, and leaves the model itself as it is. It may not notice modules,
    hooks or parameters that are added or replaced later.

    With `compile`, each kind of decoder layer goes through `torch.compile` once. That takes
    seconds where the whole model would take minutes, and a graph hides the calls between them.
    """

    @torch.inference_mode(False)  # the counters are updated in any mode
    def __init__(self, model: Any, batch: int, capacity: int, *, compile: bool = False) -> None:
        self.batch, self.capacity, self.device = batch, capacity, model.device
        self._model, self._can_compile = _twin(model), compile
        self._compiles = self._is_stepping = False
        base = self._model.model
        for module in (*base.layers, base.rotary_emb, base.norm) if compile else ():
            module.forward = functools.partial(self._run, module)
        for layer in base.layers:
            layer.self_attn.packmul_cache = KVCache(capacity)
        self._length = torch.zeros(1, dtype=torch.int32, device=self.device)  # in columns
        self._padding = self._length.new_zeros(batch)
        self._rows = torch.arange(batch + 1, dtype=torch.int32, device=self.device)
        self.prefill(self._length.new_zeros(batch, 1).long())  # allocates the cache
        self._compiles = compile

    @property
    def cache_bytes(self) -> int:
        layers = self._model.model.layers
        return sum(t.nbytes for layer in layers for t in layer.self_attn.packmul_cache.tensors)

    def read(self, length: int) -> list[tuple[Tensor, Tensor]]:
        """Returns each layer's first keys and values, as `[batch, heads, length, width]`."""
        pairs = (layer.self_attn.packmul_cache.tensors for layer in self._model.model.layers)
        return [(k[:, :length].transpose(1, 2), v[:, :length].transpose(1, 2)) for k, v in pairs]

    @torch.inference_mode()
    def write(self, pairs: list[tuple[Tensor, Tensor]], padding: Tensor | None = None) -> None:
        """Takes what `read` returns in place of what the cache holds."""
        length = pairs[0][0].shape[2]
        for own, new in zip(self.read(length), pairs, strict=True):
            own[0].copy_(new[0])
            own[1].copy_(new[1])
        self._length.fill_(length)
        self._padding.zero_() if padding is None else self._padding.copy_(padding)

    def prefill(self, ids: Tensor, start: int = 0, padding: Tensor | None = None) -> Tensor:
        """Caches `ids` from column `start` on, and returns the logits that follow each row.

        The columns before `start` stay, and those after `ids` are dropped. `padding` counts each
        row's leading columns, from column 0, that hold no token.
        """
        self._length.fill_(start)
        self._padding.zero_() if padding is None else self._padding.copy_(padding)
        is_alone = start == 0 and padding is None
        self._is_stepping = False
        return self._advance(ids, 0 if is_alone else start + ids.shape[1])

    def step(self, tokens: Tensor) -> Tensor:
        """Appends one token to each row, and returns the logits that follow.

        The count of columns is kept on the device, so a CUDA graph can replay this. The caller sees
        to it that there is room.
        """
        is_static = self._compiles or self.device.type == "cuda"
        self._is_stepping = True
        return self._advance(tokens[:, None], self.capacity if is_static else int(self._length) + 1)

    def _advance(self, ids: Tensor, visible: int) -> Tensor:
        columns = self._length + torch.arange(ids.shape[1], device=self.device)
        self._length += ids.shape[1]
        key_starts = self._rows * self.capacity
        key_starts[:-1] += self._padding
        lengths = self._length - self._padding
        step = Step(columns, self._padding, visible, lengths, self._rows, key_starts)
        # Inference mode spares each eager operator some work.
        with torch.no_grad() if self._can_compile else torch.inference_mode():
            logits: Tensor = self._model(
                ids,
                position_ids=(columns - self._padding[:, None]).clamp(min=0),
                use_cache=False,
                logits_to_keep=1,
                packmul_step=step,
            ).logits
        return logits[:, 0]

    def _run(self, module: Module, *args: Any, **kwargs: Any) -> Any:
        if not self._compiles:
            return type(module).forward(module, *args, **kwargs)
        with recompile_limit(_MOST_VARIANTS):
            return _compiled(self._is_stepping, self.device.type)(module, *args, **kwargs)


@functools.cache
def _compiled(is_stepping: bool, device: str) -> Callable[..., Any]:
    """Steps and prompts compile apart, or a prompt's length would make a step dynamic too."""

    def step(module: Module, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    def prompt(module: Module, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    if not is_stepping:
        return torch.compile(prompt)
    known = inductor_options() if device == "cuda" else ()
    options = [name for name in _GPU_STEP_OPTIONS if name in known]
    return torch.compile(step, dynamic=False, options=dict.fromkeys(options, True))


def _twin(model: Any) -> Any:
    """Copies the modules down to each attention, around the same children and parameters."""
    config = copy.copy(model.config)
    config._attn_implementation = BACKEND

    def renew(module: Any, *path: str) -> Any:
        twin = copy.copy(module)
        twin._modules = dict(module._modules)
        if "config" in vars(twin):
            twin.config = config
        for name in path:
            twin._modules[name] = renew(module._modules[name])
        return twin

    twin = renew(model)
    twin.model = renew(model.model, "rotary_emb", "norm")
    twin.model.layers = torch.nn.ModuleList(renew(x, "self_attn") for x in model.model.layers)
    return twin
