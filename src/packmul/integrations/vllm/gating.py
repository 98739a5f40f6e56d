"""Moves an MLP's activation into the epilogue of its `gate_up_proj`.

vLLM has no hook for this, and each family writes its own MLP. So we trace the MLP, and change it
only if the projection's result goes to the activation and nowhere else.
"""

import functools
import inspect
import operator
import weakref
from typing import Any

from torch import fx
from torch.nn import Identity, Module
from torch.nn.modules.module import register_module_module_registration_hook

from packmul.epilogues import geglu, swiglu
from packmul.epilogues.matching import Function
from packmul.integrations.vllm import internals
from packmul.models.gating import tanh_geglu

_PROJECTION, _DOWN = "gate_up_proj", "down_proj"

# Both values lead back to their key. If they were strong, no model would ever be freed.
_owners: weakref.WeakKeyDictionary[Module, weakref.ref[Module]] = weakref.WeakKeyDictionary()
_downs: weakref.WeakKeyDictionary[Module, weakref.ref[Module]] = weakref.WeakKeyDictionary()


@functools.cache
def watch() -> None:
    """From now on, notes the MLP of each projection. A kernel is shown only its own layer."""

    def note(owner: Module, name: str, child: Any) -> None:
        if name == _PROJECTION and type(child) is internals.MergedColumnParallelLinear:
            _owners[child] = weakref.ref(owner)

    register_module_module_registration_hook(note)


def take_activation(layer: Any) -> Function | None:
    """Takes the activation out of the layer's MLP, and returns the epilogue that replaces it."""
    mlp = _owners[layer]() if layer in _owners else None
    if mlp is None or layer.gather_output or internals.alters_result(layer):
        return None
    # An update may write the bias after the weight is packed, and so undo its interleaving.
    if layer.bias is not None:
        return None
    if len(layer.output_sizes) != 2 or layer.output_sizes[0] != layer.output_sizes[1]:
        return None
    call = _sole_consumer(mlp)
    if call is None or (gate := _epilogue(mlp.get_submodule(name := str(call.target)))) is None:
        return None
    mlp.set_submodule(name, Identity())
    if (user := _only_call([*call.users])) is not None and user.target == _DOWN:
        _downs[layer] = weakref.ref(mlp.get_submodule(_DOWN))
    return gate


def down_projection(layer: Module) -> Module | None:
    """Returns the layer whose kernel gets the result of a gate that was taken, and no other x."""
    down = _downs[layer]() if layer in _downs else None
    return down if down is not None and internals.passes_input_on(down) else None


def _epilogue(activation: Any) -> Function | None:
    if type(activation) is internals.GeluAndMul:
        return {"none": geglu, "tanh": tanh_geglu}.get(activation.approximate)
    return swiglu if type(activation) is internals.SiluAndMul else None


class _Tracer(fx.Tracer):
    """Looks only into modules that wrap an activation."""

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return not any(map(_epilogue, m.children()))


class _Call(Module):
    """A tracer would follow the class's `forward`, but vLLM gives some MLPs one of their own."""

    def __init__(self, mlp: Module) -> None:
        super().__init__()
        self._modules, self._forward = mlp._modules, mlp.forward

    def forward(self, x: Any) -> Any:
        return self._forward(x)


def _sole_consumer(mlp: Module) -> fx.Node | None:
    """Returns the call that takes the projection's result, if it is an `_only_call`."""
    if len(inspect.signature(mlp.forward).parameters) != 1:  # others could choose another branch
        return None
    try:
        graph = _Tracer().trace(_Call(mlp))
    except Exception:  # its code is arbitrary, and may branch on a tensor or call a kernel
        return None
    calls = graph.find_nodes(op="call_module")
    if len(projections := [node for node in calls if node.target == _PROJECTION]) != 1:
        return None
    (result,) = projections
    users = [user for user in result.users if user.users or user.target is not operator.getitem]
    if len(users) == 1 and users[0].target is operator.getitem and users[0].args[1] == 0:
        users = list(users[0].users)  # it was a pair, of which the bias goes unused
    return _only_call(users)


def _only_call(users: list[fx.Node]) -> fx.Node | None:
    """Returns a value's one user, if that is a module which is called with nothing else."""
    if len(users) != 1 or users[0].op != "call_module" or len(users[0].all_input_nodes) != 1:
        return None
    calls = [node.target for node in users[0].graph.find_nodes(op="call_module")]
    return users[0] if calls.count(users[0].target) == 1 else None
