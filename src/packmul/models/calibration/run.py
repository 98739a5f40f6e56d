"""Sets a model up for calibration, and returns the weights that it makes."""

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.checkpoints.merging import is_expert
from packmul.models import generating
from packmul.models.calibration.copying import copy_without, to_working
from packmul.models.calibration.data import Batch, Calibration
from packmul.models.calibration.lockstep import Lockstep
from packmul.models.calibration.targets import ExpertsTarget, GroupedTarget, LinearTarget, Target
from packmul.models.calibration.weights import Pending, Stored
from packmul.models.conversion.experts import Experts, adapt_blocks
from packmul.models.conversion.head import Heads, holders_of
from packmul.models.conversion.layers import is_grouped
from packmul.models.conversion.recipe import Recipe, convert_layer, join, matrix_of
from packmul.weight import Weight

# A model with more weights than this to quantize samples its text from an int4 copy of itself.
_MOST_DENSE_WEIGHTS = 1 << 29


@dataclass(frozen=True)
class Calibrator:
    """Makes the weights of some `layers`, `mixtures` and `heads`, and leaves the model as it is."""

    model: Module
    calibration: Calibration
    recipe: Recipe
    layers: Mapping[str, Module]  # by their names in the model, as are the experts
    mixtures: Mapping[str, Experts]
    heads: Heads
    device: torch.device  # where the work is done
    place: Callable[[str, Tensor], Tensor]  # moves a finished weight to where it will stay
    stored: Mapping[str, Tensor | Stored] = field(default_factory=dict)  # what the model lacks

    def run(self) -> dict[str, Tensor]:
        """Returns the weights by the names of their parameters. A shared one has its first name."""
        with _plain_inference(self.device):
            batches = self.calibration.batches(self.model, self._sampler, self.device)
            self._release_copies()
            weights = self._quantize(batches)
        self._release_copies()
        return weights

    def _quantize(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        twin = self._copy()
        targets = self._targets(twin)
        adapt_blocks(twin)
        Lockstep(twin, targets, batches).run()
        weights = [weight for target in targets for weight in target.weights]
        if names := [w.name for w in weights if w.weight is None and not is_expert(w.name)]:
            others = f" and {len(names) - 1} other weights" if names[1:] else ""
            warnings.warn(
                f"calibration never reached {names[0]}{others}, so those get the plain search",
                stacklevel=5,
            )
        return {w.name: w.quantize() if w.weight is None else w.weight for w in weights}

    def _release_copies(self) -> None:
        """They hold cycles, and a GPU that is full would not make Python collect those."""
        if self.device.type != "cpu":
            gc.collect()

    def _copy(self) -> Any:
        weights = {cast(Tensor, layer.weight) for layer in self.layers.values()}
        weights |= {w for experts in self.mixtures.values() for w in experts.weights.values()}
        return copy_without(self.model, weights, self.device)

    def _pending(self, recipe: Recipe, is_static: bool) -> dict[Tensor, Pending]:
        """Describes each of the model's parameters that `recipe` is for."""
        found: dict[Tensor, Pending] = {}

        def add(name: str, dense: Tensor, cut: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
            source, count = self.stored.get(name, dense), len(dense) if dense.dim() == 3 else None
            if isinstance(source, Tensor) and source.is_meta:
                raise ValueError(
                    f"cannot quantize {name}: it is on the meta device, so has no data"
                )
            work = self.device, is_static, self.place
            found.setdefault(dense, Pending(name, recipe, source, cut, count, *work))

        for path, layer in self.layers.items():
            add(join(path, "weight"), cast(Tensor, layer.weight), partial(_whole, layer))
        for path, experts in self.mixtures.items():
            for own, dense in experts.weights.items():
                add(join(path, own), dense, partial(experts.arrangement.matrices, own))
        return found

    def _targets(self, twin: Module) -> list[Target]:
        """Puts them into `twin`, and returns them in the order of its modules."""
        pending = self._pending(self.recipe, self.calibration.is_static)
        for paths in self.recipe.batches(self.layers):
            partners = [pending[cast(Tensor, self.layers[path].weight)] for path in paths]
            for weight in partners if partners[1:] else ():
                weight.partners = partners
        sharing: dict[Tensor, list[str]] = defaultdict(list)
        for path, layer in self.layers.items():
            sharing[cast(Tensor, layer.weight)].append(path)
        targets: dict[str, Target] = {}
        for dense, paths in sharing.items():
            layer, layers = self.layers[paths[0]], [*map(twin.get_submodule, paths)]
            if is_grouped(layer):
                targets[paths[0]] = GroupedTarget(pending[dense], layers)
            else:
                shape = matrix_of(layer, dense).shape
                targets[paths[0]] = LinearTarget(pending[dense], layers, shape)
        for path, experts in self.mixtures.items():
            gate_up, down = (pending[dense] for dense in experts.weights.values())
            targets[path] = ExpertsTarget(gate_up, down, _same_experts(twin, path, experts))
        for head, path in self.heads.names.items():
            if not isinstance(dense := cast(Tensor, head.weight), Weight):
                targets[path] = self._head(twin.get_submodule(path), join(path, "weight"), dense)
        return [targets[path] for path, _ in self.model.named_modules() if path in targets]

    def _head(self, layer: Module, name: str, dense: Tensor) -> Target:
        recipe, cut = Recipe(cast(Any, self.heads.format)), partial(_whole, layer)
        weight = Pending(name, recipe, dense, cut, None, self.device, False, self.place)
        target = LinearTarget(weight, [layer], dense.shape)
        # An embedding that is tied to it must stay near its own values.
        target.follows_dense = len([*holders_of(self.model, dense)]) == 1
        return target

    def _sampler(self) -> Any:
        """Returns a whole model that generates text, and takes little more than the result will."""
        twin, pending = self._copy(), self._pending(Recipe("int4"), is_static=False)
        generating.adopt(twin)
        if sum(dense.numel() for dense in pending) <= _MOST_DENSE_WEIGHTS:
            values = {dense: to_working(own.read(), self.device) for dense, own in pending.items()}
            for path in (*self.layers, *self.mixtures):
                parameters = twin.get_submodule(path)._parameters
                for name, dense in self.model.get_submodule(path).named_parameters(recurse=False):
                    if dense in values:
                        parameters[name] = Parameter(values[dense], requires_grad=False)
            return twin
        made = {dense: replace(own, place=_in_place).quantize() for dense, own in pending.items()}
        for path, layer in self.layers.items():
            weight = made[cast(Tensor, layer.weight)]
            convert_layer(twin.get_submodule(path), weight, batch_invariant=False)
        for path, experts in self.mixtures.items():
            gate_up, down = (made[dense] for dense in experts.weights.values())
            _same_experts(twin, path, experts).convert(gate_up, down, batch_invariant=False)
        adapt_blocks(twin)
        if twin.dtype == torch.float32 and self.device.type != "cpu":
            twin.bfloat16()  # as packed layers take only 16 bits there
        return twin


def _in_place(_: str, weight: Tensor) -> Tensor:
    return weight


def _whole(layer: Module, dense: Tensor) -> tuple[Tensor]:
    return (matrix_of(layer, dense),)


def _same_experts(twin: Module, path: str, experts: Experts) -> Experts:
    return replace(experts, module=twin.get_submodule(path))


@contextmanager
def _plain_inference(device: torch.device) -> Iterator[None]:
    """Sets aside what would make the result depend on the caller's state, or change that state."""
    with ExitStack() as stack:
        gpus = [device] if device.type == "cuda" else []
        stack.enter_context(torch.random.fork_rng(gpus))
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            stack.enter_context(torch.cuda.device(gpu))
            torch.cuda.manual_seed(0)
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
