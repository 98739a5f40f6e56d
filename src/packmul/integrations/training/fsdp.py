"""FSDP2 shards a packed weight as the bytes that it consists of.

A packed layout has no rows to cut, so FSDP is given a flat parameter in the weight's place. It
shards, prefetches and frees that like any other. What it puts back into the layer after gathering
is a `Weight` that views the gathered bytes, which the backward pass finds in the same storage.

FSDP has no public way to do that, so this file wraps private parts of it.
"""

import hashlib
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter
from torch.nn.functional import pad

from packmul.integrations.importing import Function, starts_with, when_imported, wrap
from packmul.integrations.training.ddp import broadcast
from packmul.models.conversion.dense import make_dense
from packmul.models.fusion import is_fused_block
from packmul.models.hf.editing import RESIZED
from packmul.nn.base import QuantizedModule
from packmul.nn.joint import Part
from packmul.weight import Weight
from packmul.weight.storage import publish

_PACKAGE = "torch.distributed.fsdp._fully_shard"
# torch 2.11 shards only floats. Narrower ones pass through float32 in copies, which changes NaNs.
_WORD = torch.float32
_ALIGNMENT = 256  # of each part, in bytes, as if it had been allocated alone


class _Flat:
    """Says how a weight lies in a flat tensor: a digest of its layout, and then its parts."""

    def __init__(self, w: Weight) -> None:
        self.context = w.__tensor_flatten__()[1]
        self.parts = {name: (part.shape, part.dtype) for name, part in w._inner().items()}
        self.digest = [*hashlib.sha256(w._cell.text.encode()).digest()]
        self.was_loaded = False

    def words(self, w: Weight) -> Tensor:
        digest = torch.tensor(self.digest, dtype=torch.uint8, device=w.device)
        parts = (part.reshape(-1).view(torch.uint8) for part in (digest, *w._inner().values()))
        return torch.cat([pad(p, (0, -len(p) % _ALIGNMENT)) for p in parts]).view(_WORD)

    def view(self, words: Tensor, dtype: torch.dtype | None) -> Weight:
        data, inner = words.view(torch.uint8)[_ALIGNMENT:], {}
        for name, (shape, kind) in self.parts.items():
            size = shape.numel() * kind.itemsize
            inner[name] = data[:size].view(kind).view(shape)
            data = data[size + -size % _ALIGNMENT :]
        text, k, own = self.context
        return Weight.__tensor_unflatten__(inner, (text, k, dtype or own), None, None)

    def note_load(self, *_: object) -> None:
        self.was_loaded = True

    def check(self, words: Tensor) -> None:
        """A sharded model's state holds these bytes, which mean nothing in another layout."""
        if self.was_loaded and words.view(torch.uint8)[: len(self.digest)].tolist() != self.digest:
            raise ValueError(
                "the model has loaded the sharded state of weights that were packed differently, "
                "as on another kind of device; load the model anew, and then only its adapter"
            )
        self.was_loaded = False


def install() -> None:
    when_imported(f"{_PACKAGE}._fully_shard", _wrap_entry)
    when_imported(f"{_PACKAGE}._fsdp_param", _wrap_parameter)


def _wrap_entry(entry: ModuleType) -> None:
    if starts_with(entry, "_get_modules_and_states", "module", "device", "ignored_params"):
        wrap(entry, "_get_modules_and_states", _collecting)


def _wrap_parameter(module: ModuleType) -> None:
    kind = module.FSDPParam
    if starts_with(kind, "__init__", "self", "param", "module_info", "mesh_info"):
        wrap(kind, "__init__", _sharding)
        wrap(kind, "init_dtype_attrs", _keeping_bits)
        wrap(kind, "init_unsharded_param", _gathering)


def _collecting(
    collect: Function, module: Any, device: torch.device, ignored_params: Any, *more: Any
) -> Any:
    """Precedes the sharding of a module, or of a list of them."""
    roots, ignored = [module] if isinstance(module, Module) else module, {*(ignored_params or ())}
    for root in roots:
        _check(root, ignored)
    _unpack_resized(ModuleList(roots), ignored)
    for layer in (m for root in roots for m in root.modules() if isinstance(m, QuantizedModule)):
        if not layer.under_fsdp and "extra_repr" not in vars(layer):  # which reads the weights
            vars(layer)["extra_repr"] = partial(str, layer.extra_repr())
        for w in layer._weights().values():
            if w.device != device and w not in ignored:
                w.data = w.to(device)
    return collect(module, device, ignored_params, *more)


def _check(root: Module, ignored: set[Tensor]) -> None:
    called = {m for block in root.modules() if is_fused_block(block) for m in block.modules()}
    remedy = "load or quantize the model with fuse=False"
    for name, layer in root.named_modules():
        if isinstance(layer, QuantizedModule) and any(w.is_meta for w in layer._weights().values()):
            raise ValueError(
                f"{name or 'the layer'} is on the meta device; load it before sharding"
            )
        if not isinstance(layer, Part) or layer.joint.weight in ignored:
            continue
        if layer not in called:
            raise ValueError(f"a fused layer cannot be sharded apart from its block; {remedy}")
        if layer.joint.bias is not None and layer.joint.bias.requires_grad:
            raise ValueError(
                f"{name} trains a bias that fused layers share, which a sharded state cannot give "
                f"back to each; freeze it, or {remedy}"
            )


def _unpack_resized(roots: Module, ignored: set[Tensor]) -> None:
    """An adapter's file must hold a resized head, and it cannot take that from flat shards."""
    resized = (m for m in roots.modules() if isinstance(m, QuantizedModule) and RESIZED in vars(m))
    if layers := [layer for layer in resized if layer.weight not in ignored]:
        make_dense(roots, layers)


def _sharding(
    init: Function,
    self: Any,
    param: Tensor,
    module_info: Any,
    mesh_info: Any,
    *more: Any,
    **rest: Any,
) -> None:
    if isinstance(param, Weight):
        for group in mesh_info.mesh.get_all_groups():
            _agree(param, group)
        flat = self.packmul_flat = _Flat(param)
        for layer in (module_info.module, *module_info.shared_modules):
            layer.under_fsdp = True
            layer.register_load_state_dict_post_hook(flat.note_load)
        param = Parameter(flat.words(param), requires_grad=False)
    init(self, param, module_info, mesh_info, *more, **rest)


def _agree(w: Weight, group: Any) -> None:
    """Bytes from several ranks make a weight only if all have the same one, in the same layout."""
    broadcast([w], group)
    layouts = [w._cell.text] * dist.get_world_size(group)
    dist.all_gather_object(layouts, w._cell.text, group)
    if len({*layouts}) > 1:
        raise ValueError(
            f"the ranks' devices pack {w!r} differently, so they cannot share it; use devices of "
            "one kind, or DistributedDataParallel"
        )


def _keeping_bits(init_dtype_attrs: Function, self: Any, *more: Any) -> None:
    init_dtype_attrs(self, *more)
    if hasattr(self, "packmul_flat"):
        self.param_dtype = None  # mixed precision would round the words


def _gathering(init_unsharded_param: Function, self: Any) -> None:
    """Follows each all-gather. All of them fill the storage that the first one made."""
    init_unsharded_param(self)
    if flat := getattr(self, "packmul_flat", None):
        flat.check(words := self.all_gather_outputs[0].data)
        if not isinstance(self._unsharded_param, Weight):
            w = flat.view(words, self.mp_policy.param_dtype)
            self._unsharded_param = Parameter(w, requires_grad=False)
        publish(self._unsharded_param._packed, self._unsharded_param._layout)
