"""`parallelize`: leaves each rank with its shard of a model.

It takes three steps, so that a loader can take them too, and never hold the whole model: plan from
the shapes, cut each tensor, and install the collectives.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.models import fusion
from packmul.models.conversion.quantize import Model
from packmul.models.conversion.recipe import join
from packmul.models.generating import release
from packmul.models.parallel.plans import Plan, resolve, usual_plan
from packmul.models.parallel.styles import STYLES, Share
from packmul.nn.joint import Part
from packmul.nn.parallel import QuantizedRowShard, check_whole, mark_sharded
from packmul.nn.ranks import Ranks
from packmul.ops.all_reduce import Exchange
from packmul.weight import Weight
from packmul.weight.checks import check_flag, check_model
from packmul.weight.hooks import install_hooks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def parallelize(
    model: Model,
    group: "ProcessGroup | None" = None,
    *,
    plan: Plan | None = None,
    fused_all_reduce: bool = False,
) -> Model:
    """Keeps only this rank's shard of the model's layers, in place. See docs/parallel.md.

    Every rank calls this with the same model, and then gives it the same inputs and gets the same
    outputs. It returns the model, which is unchanged if this raises.

    Args:
        model: Any module, quantized or dense.
        group: The ranks that share it. The default is all of them.
        plan: Names of modules, as in `quantize_model`'s `skip`, and for each a style or
            `(style, multiple)`. The default suits transformers' language models, and any `MoE`.
        fused_all_reduce: With few tokens, quantized row-parallel layers send their sums straight to
            the other GPUs. See docs/all_reduce.md.
    """
    check_model(model)
    check_flag("fused_all_reduce", fused_all_reduce)
    sharding = Sharding(model, group, plan)
    if fused_all_reduce:
        if not (devices := [w.device for w in model.parameters() if isinstance(w, Weight)]):
            raise ValueError("fused_all_reduce is True, but the model has no quantized layer")
        sharding.fuse_all_reduce(devices[0])
    release(model)
    was_fused = any(isinstance(module, Part) for module in model.modules())
    try:
        fusion.unfuse(model)
        _cut_all(model, sharding)
        sharding.install(model)
    finally:
        if was_fused:
            fusion.fuse(model)
    return model


def _cut_all(model: Module, sharding: "Sharding") -> None:
    """Every shard is made before any layer changes."""
    shards = [
        (module, own, Parameter(sharding.cut(join(path, own), whole.detach()), whole.requires_grad))
        for path, module in model.named_modules()
        for own, whole in module.named_parameters(recurse=False, remove_duplicate=False)
        if join(path, own) in sharding.cuts
    ]
    for module, own, shard in shards:
        module.register_parameter(own, shard)


class Sharding:
    """Plans this rank's part of a model, which may be a dense skeleton on the meta device."""

    def __init__(
        self, model: Module, group: "ProcessGroup | None" = None, plan: Plan | None = None
    ) -> None:
        check_whole(model, "sharded again")
        self.ranks = Ranks(group)
        entries = usual_plan(model, self.ranks.count) if plan is None else resolve(model, plan)
        first_names = {module: name for name, module in model.named_modules()}
        self.shares: dict[str, Share] = {}
        for path, (style, multiple) in entries.items():
            module = model.get_submodule(path)
            try:
                _check_owns_layers(module, path, first_names)
                self.shares[path] = STYLES[style](module, self.ranks, multiple)
            except ValueError as error:
                name = f"{path or 'the model'}, a {type(module).__name__},"
                raise ValueError(f"cannot shard {name} as {style!r}: {error}") from None
        self.cuts = {
            join(path, own): cut
            for path, share in self.shares.items()
            for own, cut in share.cuts.items()
        }
        self.exchange: Exchange | None = None

    def fuse_all_reduce(self, device: torch.device) -> None:
        """All ranks must call this together, before `install`."""
        if not (channels := max(share.summed_channels for share in self.shares.values())):
            raise ValueError("fused_all_reduce is True, but the plan has no row-parallel layer")
        self.exchange = Exchange(self.ranks.group, device, max_channels=channels)

    def cut(self, name: str, tensor: Tensor) -> Tensor:
        """Returns this rank's part of a parameter, or `tensor` itself if it keeps all of it.

        A `Weight` is laid out as in a `Linear` or a `MoE`, and a dense tensor as in the model.
        """
        return self.cuts[name](tensor) if name in self.cuts else tensor

    def install(self, model: Module) -> None:
        """Follows once the layers hold what `cut` gave, and are quantized, but not yet fused."""
        install_hooks()
        for path, share in self.shares.items():
            module = model.get_submodule(path)
            share.install(module)
            mark_sharded(module)
        for layer in model.modules():
            if isinstance(layer, QuantizedRowShard):
                layer.exchange = self.exchange


def _check_owns_layers(block: Module, path: str, first_names: dict[Module, str]) -> None:
    """A tensor is cut under its first name, and a layer can be installed only once."""
    for name, layer in block.named_modules(prefix=path, remove_duplicate=False):
        if isinstance(layer, torch.nn.Linear) and first_names[layer] != name:
            raise ValueError(f"{name} is the same layer as {first_names[layer]}")
