"""Greedy decoding with a static cache. On a GPU, each token is one replay of a CUDA graph."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packmul._torch import inductor_options, recompile_limit
from packmul.models.engine.attention import BACKEND, KVCache, Step
from packmul.models.families import family_of

# Settings of a generation config that change the greedy token, beside `repetition_penalty`.
_OTHER_RULES = (
    *("bad_words_ids", "begin_suppress_tokens", "exponential_decay_length_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id", "min_length", "min_new_tokens"),
    *("no_repeat_ngram_size", "sequence_bias", "suppress_tokens"),
)
_LEAST_CAPACITY = 256
_MOST_VARIANTS = 64  # that Dynamo may compile: for each capacity, batch and kind of layer
# PDL, and one kernel for independent ones. For Llama-3-8B on an H100 they save 3 and 2 of a layer's
# 68 microseconds.
_GPU_STEP_OPTIONS = ("triton.enable_pdl", "combo_kernels")


def can_decode(model: Any) -> bool:
    """Tells whether a `Decoder` would give the tokens of transformers' greedy loop."""
    if not (family := family_of(type(model), "ForCausalLM")).decodes:
        return False
    config = model.config
    return (
        getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and not (family.window_in_mask and "sliding_attention" in config.layer_types)
        and "longrope" not in str(model.model.rotary_emb.rope_type)  # it outdates cached keys
        and not any(getattr(model.generation_config, rule) for rule in _OTHER_RULES)
    )


class Decoder:
    """Shares the model's weights, and leaves the model itself as it is.

    With `compile`, each kind of decoder layer goes through `torch.compile` once. That takes
    seconds where the whole model would take minutes, and the graph hides the calls between them.
    """

    def __init__(self, model: Any, batch: int = 1, *, compile: bool = False) -> None:
        self._model, self._device, self._batch = _twin(model), model.device, batch
        self._compiles = self._is_stepping = False
        self._can_compile = compile
        self._penalty = model.generation_config.repetition_penalty or 1.0
        self._seen: Tensor | None = None  # with a penalty: bool [batch, vocabulary]
        if self._penalty != 1:
            shape = batch, model.config.vocab_size
            self._seen = torch.zeros(shape, dtype=torch.bool, device=self._device)
        base = self._model.model
        for module in (*base.layers, base.rotary_emb, base.norm) if compile else ():
            module.forward = functools.partial(self._run, module)
        self._capacity = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._cached: list[list[int]] = []  # for each position, every sequence's token

    @property
    def uses_graph(self) -> bool:
        return self._graph is not None

    @property
    def cache_bytes(self) -> int:
        layers = self._model.model.layers if self._capacity else ()
        return sum(t.nbytes for layer in layers for t in layer.self_attn.packmul_cache.tensors)

    def release(self) -> None:
        """Drops the graph, which NCCL would wait for when its group is destroyed."""
        if self._graph is not None:
            torch.cuda.synchronize(self._device)
        self._graph, self._cached, self._capacity = None, [], 0

    def reserve(self, tokens: int) -> None:
        """Makes room, and captures the graph. A cache that has to grow forgets what it held."""
        if tokens <= self._capacity:
            return
        self.release()
        capacity = max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())
        for layer in self._model.model.layers:
            layer.self_attn.packmul_cache = KVCache(capacity)
        self._position = torch.zeros(1, dtype=torch.long, device=self._device)
        self._tokens = self._position.new_zeros(self._batch, 1)
        starts = torch.arange(self._batch + 1, dtype=torch.int32, device=self._device)
        self._starts = starts, starts * capacity

        self._compiles = False
        self._advance(self._tokens, 0)  # allocates the cache
        self._compiles = self._can_compile
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                self._graph = _capture(functools.partial(self._advance, self._tokens, capacity))
        self._capacity = capacity

    def generate(self, ids: Tensor, count: int) -> Iterator[list[int]]:
        """Yields `count` times the next token of each row of `ids`.

        What an earlier call has cached of their beginning is not computed again.
        """
        columns: list[list[int]] = ids.T.tolist()
        self.reserve(len(columns) + count)
        pairs = enumerate(zip(columns[:-1], self._cached, strict=False))
        known = next((i for i, (a, b) in pairs if a != b), min(len(columns) - 1, len(self._cached)))
        del self._cached[known:]
        self._position.fill_(known)
        if self._seen is not None:
            self._seen.zero_().scatter_(1, ids.to(self._device), True)
        self._advance(ids[:, known:].to(self._device), len(columns) if known else 0)
        self._cached = columns
        for remaining in reversed(range(count)):
            tokens = self._fetch(then_replay=remaining > 0)
            yield tokens
            if remaining:
                if self._graph is None:
                    is_static = self._compiles  # a length that grows would be compiled again
                    self._advance(self._tokens, self._capacity if is_static else len(columns) + 1)
                columns.append(tokens)

    def _fetch(self, then_replay: bool) -> list[int]:
        """The GPU works on the next tokens while the host waits for these."""
        if self._graph is None or not then_replay:
            return self._tokens[:, 0].tolist()
        tokens = self._tokens.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event()
        self._graph.replay()
        copied.synchronize()
        return tokens[:, 0].tolist()

    def _advance(self, ids: Tensor, visible: int) -> None:
        """Caches `ids` at the position, and leaves the tokens that follow them in `_tokens`."""
        positions = self._position + torch.arange(ids.shape[1], device=self._device)
        self._position += ids.shape[1]
        lengths = self._position.expand(self._batch).int()
        self._is_stepping = ids is self._tokens
        step = Step(positions, visible, lengths, *self._starts)
        # Inference mode spares each eager operator some work.
        with torch.no_grad() if self._can_compile else torch.inference_mode():
            logits = self._model(
                ids,
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=1,
                packmul_step=step,
            ).logits
            if self._seen is not None:
                seen, logits = self._seen.scatter_(1, ids, True)[:, None], logits.float()
                lowered = torch.where(logits < 0, logits * self._penalty, logits / self._penalty)
                logits = lowered.where(seen, logits)
            torch.argmax(logits, -1, out=self._tokens)

    def _run(self, module: Module, *args: Any, **kwargs: Any) -> Any:
        if not self._compiles:
            return type(module).forward(module, *args, **kwargs)
        with recompile_limit(_MOST_VARIANTS):
            return _compiled(self._is_stepping, self._device.type)(module, *args, **kwargs)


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


def _capture(step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
    """Returns None if the step waits for the device, as some RoPEs and dense experts do."""
    step()  # compiles
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        return None
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog calls CUDA from another thread.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph
