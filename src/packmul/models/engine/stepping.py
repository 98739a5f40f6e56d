"""Runs a language model over a cache of fixed size: a prompt, and then a token at a time."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packmul._torch import inductor_options, recompile_limit
from packmul.models.engine.attention import BACKEND, KVCache, Step, applies_softcap
from packmul.models.engine.fused import FusedStep
from packmul.models.engine.launching import compile_together, kernels_of
from packmul.models.engine.structure import find_blocks, layers_of
from packmul.models.sites import module_sites
from packmul.weight.checks import HALF_DTYPES

_MOST_VARIANTS = 64  # that Dynamo may compile: for each capacity, batch and kind of layer
# PDL, and one kernel for independent ones. For Llama-3-8B on an H100 they save 3 and 2 of a layer's
# 68 microseconds.
_GPU_STEP_OPTIONS = ("triton.enable_pdl", "combo_kernels")


class Stepper:
    """Holds `capacity` columns of keys and values for each of `batch` sequences.

    On a GPU, a token takes the fused step if the model suits it. Prompts, and other tokens, take
    the general step: the model's own layers, with an attention backend that knows the cache.

    It shares the model's weights, and leaves the model itself as it is. That must be plain, as
    eligibility.py defines it, and stay as it is, which snapshot.py checks.

    With `compile`, each kind of layer in the general step goes through `torch.compile` once. That
    takes seconds where the whole model would take minutes, and a graph hides the rest.
    """

    @torch.inference_mode(False)  # its tensors are updated in any mode
    def __init__(self, model: Any, batch: int, capacity: int, *, compile: bool = False) -> None:
        self.batch, self.capacity, self.device = batch, capacity, model.device
        self._length = torch.zeros(1, dtype=torch.int32, device=self.device)  # in columns
        self._padding = self._length.new_zeros(batch)
        self._rows = torch.arange(batch + 1, dtype=torch.int32, device=self.device)
        self._model, self._compiles, self._is_stepping = _twin(model), compile, False
        base, self._caches = self._model.model, []
        for attention in (layer.self_attn for layer in layers_of(self._model)):
            usual = model.config.num_key_value_heads * attention.head_dim
            width = getattr(attention.k_proj, "out_features", usual)  # a rank has only some heads
            shape = 2, batch, capacity, width // attention.head_dim, attention.head_dim
            self._caches.append(KVCache(*torch.zeros(shape, dtype=model.dtype, device=self.device)))
            attention.packmul_cache = self._caches[-1]
            attention.packmul_caps = applies_softcap(model.config)
        for module in (*base.layers, base.rotary_emb, base.norm) if compile else ():
            module.forward = functools.partial(self._run, module)

        self._fused = None
        if blocks := find_blocks(model):
            self._fused = _renew(model, model.config)
            with torch.no_grad():
                self._fused.model = FusedStep(
                    model, blocks, self._caches, self._length, self._padding
                )
        self._sites = module_sites(base.layers, model.dtype) if model.dtype in HALF_DTYPES else []

    @property
    def is_fused(self) -> bool:
        return self._fused is not None

    @property
    def cache_bytes(self) -> int:
        return sum(tensor.nbytes for cache in self._caches for tensor in cache)

    def read(self, length: int) -> list[tuple[Tensor, Tensor]]:
        """Returns views of each layer's keys and values, as `[batch, heads, length, width]`."""
        return [
            (k[:, :length].transpose(1, 2), v[:, :length].transpose(1, 2)) for k, v in self._caches
        ]

    @torch.no_grad()
    def write(self, pairs: Sequence[tuple[Tensor, Tensor]], padding: Tensor | None = None) -> None:
        """Takes what `read` returns in place of what the cache holds."""
        length = pairs[0][0].shape[2]
        for own, new in zip(self.read(length), pairs, strict=True):
            own[0].copy_(new[0])
            own[1].copy_(new[1])
        self._seek(length, padding)

    def prefill(self, ids: Tensor, start: int = 0, padding: Tensor | None = None) -> Tensor:
        """Caches `ids` from column `start` on, and returns the logits that follow each row.

        The columns before `start` stay, and those after `ids` are dropped. `padding` counts each
        row's leading columns, from column 0, that hold no token.
        """
        self._seek(start, padding)
        compile_together(kernels_of(self._sites, ids.numel()))
        is_alone = start == 0 and padding is None
        self._is_stepping = False
        return self._advance(ids, 0 if is_alone else start + ids.shape[1])

    def step(self, tokens: Tensor) -> Tensor:
        """Appends one token to each row, and returns the logits that follow.

        The count of columns is kept on the device, so a CUDA graph can replay this. The caller sees
        to it that there is room; a kernel that finds none traps.
        """
        if self._fused is not None:
            with torch.inference_mode():
                self._length += 1
                logits: Tensor = self._fused(tokens[:, None], logits_to_keep=1).logits
            return logits[:, 0]
        is_static = self._compiles or self.device.type == "cuda"
        self._is_stepping = True
        return self._advance(tokens[:, None], self.capacity if is_static else int(self._length) + 1)

    def _seek(self, column: int, padding: Tensor | None) -> None:
        self._length.fill_(column)
        if padding is None:
            self._padding.zero_()
        else:
            self._padding.copy_(padding)

    def _advance(self, ids: Tensor, visible: int) -> Tensor:
        columns = self._length + torch.arange(ids.shape[1], device=self.device)
        self._length += ids.shape[1]
        key_starts = self._rows * self.capacity
        key_starts[:-1] += self._padding
        lengths = self._length - self._padding
        step = Step(columns, self._padding, visible, lengths, self._rows, key_starts)
        # Inference mode spares each eager operator some work.
        with torch.no_grad() if self._compiles else torch.inference_mode():
            logits: Tensor = self._model(
                ids,
                position_ids=(columns - self._padding[:, None]).clamp(min=0),
                use_cache=False,
                logits_to_keep=1,
                packmul_step=step,
            ).logits
        return logits[:, 0]

    def _run(self, module: Module, *args: Any, **kwargs: Any) -> Any:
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

    twin = _renew(model, config)
    twin.model = _renew(model.model, config, "rotary_emb", "norm")
    layers = [_renew(layer, config, "self_attn") for layer in model.model.layers]
    twin.model.layers = torch.nn.ModuleList(layers)
    return twin


def _renew(module: Any, config: Any, *children: str) -> Any:
    twin = copy.copy(module)
    twin._modules, twin._buffers = dict(module._modules), dict(module._buffers)
    if "config" in vars(twin):
        twin.config = config
    for name in children:
        twin._modules[name] = _renew(module._modules[name], config)
    return twin
