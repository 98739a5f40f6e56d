"""What all our linear kernels do once they have read a layer's parameters."""

import weakref
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from packmul.epilogues.matching import Function
from packmul.integrations.vllm import gating, internals, parameters, policy, slabs
from packmul.integrations.vllm.rows import Rows
from packmul.models.sites import MatmulSite
from packmul.ops.linear import multiply
from packmul.ops.mlp import can_join, mlp
from packmul.tuning.warmup import compile_sites, warmup
from packmul.weight import Weight, pack

Verdict = tuple[bool, str | None]

_warm: set[tuple[object, ...]] = set()
# An MLP's two layers are packed in either order. The first waits here, under its `down_proj`.
_gates: weakref.WeakKeyDictionary[Module, "_Gate"] = weakref.WeakKeyDictionary()
_projections: weakref.WeakKeyDictionary[Module, "Projection"] = weakref.WeakKeyDictionary()


class _Parts:
    """A layer's parameters under the names of a weight's parts. A `Weight` is slower to make."""

    def __init__(self, layer: Module, home: parameters.Home, dtype: torch.dtype) -> None:
        assert home.cell is not None
        parts = {part: getattr(layer, name) for part, name in home.companions.items()}
        codes = getattr(layer, home.codes)  # whose class would send eager calls to the dispatcher
        self._packed = codes if torch.compiler.is_compiling() else codes.data
        self._cell, self.dtype = home.cell, dtype
        self._columns, self._x_scale = parts.get("_columns"), parts.get("_x_scale")


class _Gate(NamedTuple):
    """An MLP's `gate_up_proj`, with the activation inside."""

    layer: Module
    projection: "Projection"
    function: Function


class Projection:
    """Runs one linear layer, with its MLP's activation if it can.

    If that goes straight to `down_proj`, the two layers are one call. The second makes it, and the
    first only passes its input on.
    """

    def __init__(self, name: str, home: parameters.Home) -> None:
        self._name, self.home, self._engine = name, home, policy.Engine.current()
        self.gate: Function | None = None
        self._passes_on = False
        self._first: _Gate | None = None
        gating.watch()

    @property
    def awaits_dummies(self) -> bool:
        return self._engine.starts_with_dummies and self.home.cell is None

    def find_gate(self, layer: Module) -> bool:
        """Says whether the rows must be interleaved. LoRA adds to the sums before the gate."""
        if self.home.cell is None and not self._engine.has_lora:
            self.gate = gating.take_activation(layer)
        return self.gate is not None

    def store(self, layer: Module, weight: Weight) -> None:
        if weight._x_scale is not None and internals.is_absorbed(layer):
            weight = _unrounded(weight)
        if is_new := self.home.cell is None:
            self._prepare(weight)
            slabs.admit(layer, self._engine, self.home)
        self.home.store(layer, weight)
        if is_new:
            self._find_partner(layer)
        internals.hide_weight(layer)

    def __call__(self, layer: Module, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._passes_on:
            return x
        dtype, invariant = self._engine.dtype, self._engine.batch_invariant
        if x.dtype == torch.float8_e4m3fn:  # MLA's prefill in FP8 hands over its cache as it is
            x = x.to(dtype)
        w = _Parts(layer, self.home, dtype)
        if (first := self._first) is not None:
            gate_up = _Parts(first.layer, first.projection.home, dtype)
            return mlp(x, gate_up, None, w, bias, first.function, invariant)
        y: Tensor = multiply(x, w, bias, epilogue=self.gate, batch_invariant=invariant)
        return y

    def _find_partner(self, layer: Module) -> None:
        if self.gate is not None and (down := gating.down_projection(layer)) is not None:
            _gates[down] = _Gate(layer, self, self.gate)
        else:
            _projections[down := layer] = self
        if down in _gates and down in _projections:
            _projections.pop(down)._follow(_gates.pop(down), down)

    def _follow(self, first: _Gate, layer: Module) -> None:
        engine = self._engine
        gate_up = first.projection.home.weight(first.layer, engine.dtype)
        weight = self.home.weight(layer, engine.dtype)
        if not can_join(gate_up, weight):
            return
        first.projection._passes_on, self._first = True, first
        policy.log("%s runs gate_up_proj and down_proj as one call", self._name)
        parameters.declare("one call")
        layouts = gate_up._cell.text, weight._cell.text
        if (key := (*layouts, first.function, weight.device, engine)) not in _warm:
            site = gate_up, None, engine.dtype, engine.batch_invariant, first.function
            compile_sites([MatmulSite(*site, down=weight)], engine.max_tokens)
            _warm.add(key)

    def _prepare(self, weight: Weight) -> None:
        engine = self._engine
        fused = "" if self.gate is None else f", with {self.gate.__name__} fused"
        policy.log("%s serves %s%s", self._name, weight._describe(), fused)
        parameters.declare(fused)
        # vLLM warms up only the token counts that it captures. Others would compile mid-request.
        if (key := (weight._cell.text, self.gate, weight.device, engine)) not in _warm:
            options: dict[str, Any] = {
                "epilogue": self.gate,
                "batch_invariant": engine.batch_invariant,
            }
            warmup(weight, engine.max_tokens, dtype=engine.dtype, **options)
            _warm.add(key)


class Kernel(internals.LinearKernel):
    """Serves one layer. A subclass says which layers it takes, and reads their parameters."""

    codes_name = "weight"
    """The parameter that will hold the packed buffer."""
    spent_names: tuple[str | None, ...] = ("weight_scale",)
    """The parameters whose contents move into that buffer."""
    methods: ClassVar[tuple[str, ...] | None] = ("compressed-tensors", "fp8", "modelopt")
    """How the names of the quantization methods begin whose parameters it knows; None for all."""

    def __init__(self, config: Any, layer_param_names: object = None) -> None:
        self.config = config
        home = parameters.Home(self.codes_name, self.spent_names)
        self.projection = Projection(type(self).__name__, home)

    @classmethod
    def objection(cls, config: Any) -> str | None:
        """Says why it does not serve such a layer."""
        return None

    @abstractmethod
    def read(self, layer: Module) -> Rows:
        """Says what the layer's parameters stand for, as vLLM has loaded them."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        reason = cls._unknown_method() or policy.objection() or policy.for_storage()
        reason = reason or cls.objection(config)
        if reason is not None:
            policy.log("%s leaves layers to vLLM: %s", cls.__name__, reason)
        return reason is None, reason

    @classmethod
    def _unknown_method(cls) -> str | None:
        """A kernel is not told which method is asking, so it goes by the model's settings."""
        if cls.methods is None:
            return None
        engine = internals.get_current_vllm_config()
        method = engine.quant_config.get_name() if engine.quant_config else "none"
        if not method.startswith(cls.methods):
            return f"the quantization is {method}; it must be one of {', '.join(cls.methods)}"
        if internals.requantizes(engine):
            return "--quantization-config may quantize them anew"
        return None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: Module) -> None:
        rows, is_gated = self.read(layer), self.projection.find_gate(layer)
        rows = rows.unsigned() if self.projection.awaits_dummies else rows
        self.projection.store(layer, (rows.interleaved() if is_gated else rows).pack())

    def apply_weights(self, layer: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.projection(layer, x, bias)


def _unrounded(weight: Weight) -> Weight:
    """A static scale would round or clip the identity's ones, and so scale the whole matrix."""
    arguments = weight.unpack().items()
    return pack(**{name: value for name, value in arguments if not name.startswith("activation")})
