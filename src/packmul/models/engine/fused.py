"""The fused step: one token of each sequence through all decoder layers, in few launches.

A Llama layer is five: q, k and v; attention; o; gate and up; down. Its norms have no kernel. The
matmul before a norm adds the residual, and stores the result, its product with the norm's gain, and
sums of its squares. The matmul after it finishes the mean, and scales its own sums. Where that
cannot be, as before a module or after a norm of a block's result, one small kernel does it all.
It also comes before a matmul with 8-bit activations, for which it rounds x.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_outputs import MoeModelOutputWithPast

from packmul import runtime
from packmul.epilogues.matching import Function
from packmul.kernels.step.attention import AttentionCall
from packmul.kernels.step.norm import NormCall
from packmul.models.engine.attention import KVCache, applies_softcap
from packmul.models.engine.launching import Launcher, Packed, Rehearsal, Rounded, compile_together
from packmul.models.engine.structure import (
    Attention,
    Block,
    Experts,
    GatedMlp,
    epsilon_of,
    window_of,
)
from packmul.models.families import family_of
from packmul.models.fusion import shared_input


class _Input(NamedTuple):
    """Holds what a block reads. Each tensor is `[batch, 1, ...]`."""

    hidden: Tensor
    x: Tensor  # after the block's norm
    # If x still lacks the norm's scale: the sums of squares, and the numbers that make it of them.
    unscaled: tuple[Tensor, float, float] | None = None
    routing: tuple[Tensor, ...] = ()  # for experts: their ids and weights
    rounded: Rounded | None = None  # if the block's matmuls want 8 bits; x is then its codes


def _before_norm(
    group: int,
    acc: Tensor,
    residual: Tensor,
    gain: Tensor,
    multiplier: float,
    offset: float,
    shrink: float,
) -> tuple[Tensor, Tensor, Tensor]:
    hidden = residual + acc * multiplier
    squares = hidden.square().unflatten(-1, (-1, group)).sum(-1)
    return hidden, hidden * ((gain + offset) * shrink), squares


def _after_norm(
    gate: Function | None,
    acc: Tensor,
    squares: Tensor,
    factor: float,
    epsilon: float,
    bias: Tensor | None = None,
) -> Any:
    y = acc * torch.rsqrt(squares.sum(-1, keepdim=True) * factor + epsilon)
    y = y if bias is None else y + bias
    return y if gate is None else gate(y)


class FusedStep(Module):
    """Stands in for `model.model`. `length` must count the new column before it is called."""

    def __init__(
        self,
        model: Any,
        blocks: list[Block],
        caches: list[KVCache],
        length: Tensor,
        padding: Tensor,
    ) -> None:
        super().__init__()
        base, config = model.model, model.config
        kind, gpu = family_of(type(model), "ForCausalLM").layer, runtime.gpu_for(model.device)
        assert kind is not None
        assert gpu is not None
        self._kind, self._config, self._embedding = kind, config, base.embed_tokens
        self._embedding_multiplier = getattr(base, "embedding_multiplier", 1)
        self._blocks = [*blocks, Block(base.norm, model.lm_head, None, 1.0)]
        self._caches, self._length, self._padding = caches, length, padding
        self._width, self._epsilon = config.hidden_size, epsilon_of(base.norm)
        self._rotations = _rotations(model, caches[0].capacity)
        self._shrinks = [_shrink(block, kind.gain_offset) for block in self._blocks]
        # A tile holds whole groups. Without clusters to split K, tiles are narrow to fill the GPU.
        widest = 64 if gpu.hardware.has_tma else min(64, max(16, self._width // 128))
        self._group = math.gcd(self._width, 1 << widest.bit_length() - 1)

        rehearsal, shape = Rehearsal(model.device), (len(padding), 1, self._width)
        x = self._run(rehearsal, torch.empty(shape, dtype=model.dtype, device="meta"))
        rehearsal.module(model.lm_head, config.vocab_size, x)
        compile_together(rehearsal.kernels)

    def forward(self, input_ids: Tensor, **_: Any) -> MoeModelOutputWithPast:
        hidden = self._embedding(input_ids).to(self._caches[0].keys.dtype)
        if self._embedding_multiplier != 1:
            hidden = hidden * self._embedding_multiplier
        return MoeModelOutputWithPast(last_hidden_state=self._run(Launcher(), hidden))

    def _run(self, launcher: Launcher, embedded: Tensor) -> Tensor:
        given = self._add_and_norm(launcher, embedded, None, None, self._blocks[0])
        for i, block in enumerate(self._blocks[:-1]):
            body, writer = block.body, None
            if isinstance(body, Attention):
                y, writer = self._attend(launcher, body, given, i // 2), body.writer
            elif isinstance(body, GatedMlp):
                y, writer = (
                    self._read(launcher, given, body.reader, body.gate, body.down),
                    body.writer,
                )
            elif isinstance(body, Experts):
                y = launcher.module(body.module, self._width, given.x, *given.routing)
            else:
                y = launcher.module(body, self._width, given.x)
            given = self._write(launcher, y, writer, given.hidden, i)
        return given.x

    def _read(
        self,
        launcher: Launcher,
        given: _Input,
        layer: Packed,
        gate: Function | None = None,
        down: Packed | None = None,
    ) -> Any:
        if given.rounded is not None:
            return launcher.multiply_rounded(given.rounded, layer, gate, down)
        if given.unscaled is None:
            return launcher.multiply(given.x, layer, gate)
        operands = given.unscaled if layer.bias is None else (*given.unscaled, layer.bias)
        epilogue = functools.partial(_after_norm, gate)
        return launcher.multiply(given.x, layer._replace(bias=None), epilogue, *operands)

    def _write(
        self,
        launcher: Launcher,
        y: Tensor,
        writer: Packed | Module | None,
        residual: Tensor,
        index: int,
    ) -> _Input:
        """Finishes a block, whose last matmul may remain, and returns the next one's input."""
        block, following = self._blocks[index : index + 2]
        if isinstance(writer, Packed) and block.result_norm is None and following.folds_norm:
            shrink = self._shrinks[index + 1]
            epilogue = functools.partial(_before_norm, self._group)
            operands = residual, following.norm.weight, block.multiplier, self._kind.gain_offset
            hidden, x, squares = launcher.multiply(y, writer, epilogue, *operands, shrink)
            return _Input(hidden, x, (squares, shrink**2 / self._width, shrink**2 * self._epsilon))
        if isinstance(writer, Packed):
            y = launcher.multiply(y, writer, None)
        elif writer is not None:
            y = launcher.module(writer, self._width, y)
        return self._add_and_norm(launcher, y, residual, block, following)

    def _add_and_norm(
        self,
        launcher: Launcher,
        y: Tensor,
        residual: Tensor | None,
        block: Block | None,
        following: Block,
    ) -> _Input:
        call = NormCall(self._epsilon, self._kind.gain_offset, block.multiplier if block else 1.0)
        router: tuple[Tensor | None, ...] = None, None
        if isinstance(following.body, Experts):
            module = following.body.router
            router = module.weight, getattr(module, "bias", None)
            renormalizes = getattr(module, "norm_topk_prob", True)
            call = call._replace(top_k=module.top_k, renormalizes=renormalizes)
        gain, result_gain = _gain(following.norm), _gain(block and block.result_norm)
        if gain is None and residual is None:  # OLMo 2's blocks read the residual as it is
            return _Input(y, y)
        inputs = y.contiguous(), result_gain if gain is None else gain, residual, result_gain
        if (reader := following.reader) and reader.activations:
            call = call._replace(activations=reader.activations)
            hidden, codes, scales = launcher.call(call, *inputs, *router, reader.weight._x_scale)
            return _Input(hidden, codes, rounded=Rounded(codes, scales, y.dtype))
        hidden, x, *routing = launcher.call(call, *inputs, *router)
        return _Input(hidden, hidden if gain is None else x, routing=tuple(routing))

    def _attend(self, launcher: Launcher, body: Attention, given: _Input, index: int) -> Any:
        module, cache, kind = body.module, self._caches[index], self._kind
        key_width = math.prod(cache.keys.shape[2:])
        widths = key_width * module.num_key_value_groups, key_width, key_width
        if body.readers:
            heads = [self._read(launcher, given, layer) for layer in body.readers]
            heads = heads if len(heads) == 3 else [*heads[0].split(widths, -1)]
        else:
            x, layers = shared_input(module, given.x), (module.q_proj, module.k_proj, module.v_proj)
            heads = [launcher.module(*pair, x) for pair in zip(layers, widths, strict=True)]

        gains = [_gain(module._modules.get(name)) for name in ("q_norm", "k_norm")]
        if kind.norms_all_heads:
            for i, gain in enumerate(gains):
                inputs = heads[i].contiguous(), gain, None, None, None, None
                _, heads[i] = launcher.call(NormCall(self._epsilon), *inputs)
            gains = [None, None]
        window, caps = window_of(module), kind.caps_scores and applies_softcap(self._config)
        softcap = module.attn_logit_softcapping if caps else None
        call = AttentionCall(module.scaling, window, softcap, self._epsilon, kind.gain_offset)
        state = cache.keys, cache.values, self._length, self._padding
        rotations = self._rotations[index] if getattr(module, "use_rope", True) else None
        sinks = getattr(module, "sinks", None)
        return launcher.call(call, *heads, *state, rotations, *gains, sinks)


def _gain(norm: Any) -> Tensor | None:
    return None if norm is None else norm.weight


def _shrink(block: Block, gain_offset: float) -> float:
    """Returns a power of two that keeps the product of a residual and a gain within float16."""
    if not block.folds_norm or block.norm.weight.dtype != torch.float16:
        return 1.0
    largest = (block.norm.weight.float() + gain_offset).abs().max().item()
    return math.ldexp(1.0, -math.frexp(largest)[1])


def _rotations(model: Any, capacity: int) -> list[Tensor]:
    """Returns for each layer the cosines and the sines of every position, in float32."""
    rotary, config = model.model.rotary_emb, model.config
    half = model.model.layers[0].self_attn.head_dim // 2
    positions = torch.arange(capacity, device=model.device)[None]

    @functools.cache
    def table(*layer_type: str) -> Tensor:
        cos, sin = rotary(positions.float(), positions, *layer_type)
        return torch.cat([cos[0, :, :half], sin[0, :, :half]], -1)

    if isinstance(rotary.rope_type, dict):
        return [table(layer_type) for layer_type in config.layer_types]
    return [table()] * config.num_hidden_layers
