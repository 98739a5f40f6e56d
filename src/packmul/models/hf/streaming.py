"""Hooks into transformers' loader, so that each layer is packed as soon as it is read.

transformers knows how every architecture's tensors are named, merged and tied. It takes the hooks
below as a quantization method, and then reads one tensor at a time.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from packmul.checkpoints.contents import Contents, Packed, PackedExperts, Plain
from packmul.checkpoints.unpacking import SIXTEEN_BITS, Unpacker
from packmul.models.calibration.data import Calibration
from packmul.models.calibration.run import Calibrator
from packmul.models.conversion.experts import Arrangement, Experts, holds_experts
from packmul.models.conversion.head import DENSE, HeadFormat, Heads, can_share, holders_of, share
from packmul.models.conversion.layers import is_conv1d, is_grouped, only_multiplies, read_layers
from packmul.models.conversion.recipe import Recipe, join
from packmul.models.conversion.spared import language_heads, task_heads
from packmul.models.families import family_of
from packmul.models.hf.coverage import check_coverage, check_missing
from packmul.models.hf.deferred import AbortError, Deferred, Single, Stacked, Unread, refuse
from packmul.models.hf.gathering import GatheredPacked, Item, Parts, gather_experts
from packmul.models.hf.packing import Packer
from packmul.models.hf.placement import Placement, stored_element_sizes
from packmul.models.hf.renaming import remove_quantizer
from packmul.models.parallel.sharding import Sharding

_METHOD = "packmul-load"


@dataclass(frozen=True)
class Job:
    source: str  # for messages
    unpacker: Unpacker
    recipe: Recipe | None  # for a dense checkpoint's layers, or a quantized one's quantized layers
    batch_invariant: bool
    group: Any = None  # of ranks, to shard the model for
    fused_all_reduce: bool = False
    head: HeadFormat = None
    calibration: Calibration | None = None


def stand_ins(kind: type[PreTrainedModel], config: PreTrainedConfig, job: Job) -> dict[str, Unread]:
    """Returns the state dict to give to transformers' loader."""
    contents = job.unpacker.contents
    packs = job.recipe is not None or contents.is_quantized
    items = contents.items = gather_experts(contents.items, kind, config)

    def defers(name: str, item: Item) -> bool:
        if job.calibration is not None and len(item.origin.shape) > 1:
            return True  # it reads each weight when the inputs have reached it
        # A layer's experts can be many GB, of which the loader would make two more copies.
        return packs and "experts" in name.split(".")

    return {name: Unread(item, defers(name, item)) for name, item in items.items()}


def build_model(
    kind: type[PreTrainedModel],
    config: PreTrainedConfig,
    job: Job,
    attn_implementation: str | None = None,
    **placing: Any,
) -> PreTrainedModel:
    """`placing` has `from_pretrained`'s `device_map` and what goes with it, or nothing."""
    unread = stand_ins(kind, config, job)
    settings = _Settings(job)
    try:
        model, report = cast(Any, kind).from_pretrained(
            None,
            config=config,
            state_dict=unread,
            dtype=job.unpacker.dtype,
            quantization_config=settings,
            output_loading_info=True,
            # By default, either could make transformers fetch code from the hub.
            use_kernels=False,
            attn_implementation=attn_implementation,
            **placing,
        )
    except AbortError as abort:
        raise abort.error from None
    except Exception as error:  # each architecture fails in its own way
        if settings.is_built or isinstance(error, ImportError):
            raise
        if attn_implementation is not None:
            choice = f"attn_implementation={attn_implementation!r}"
            raise ValueError(f"cannot build {job.source} with {choice}: {error}") from error
        raise ValueError(f"config.json of {job.source} is invalid: {error}") from error
    check_missing(model, report["missing_keys"], job.source)
    model.hf_quantizer.finish(model)
    return cast(PreTrainedModel, model if placing else model.to(job.unpacker.device))


class Carrier(QuantizationConfigMixin):
    """This is a `quantization_config` that only carries an open checkpoint to its quantizer."""

    quant_method: Any

    def __deepcopy__(self, _: object) -> Self:
        return self  # the checkpoint's list of tensors is large, and it takes notes

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantization_config(_METHOD)
class _Settings(Carrier):
    def __init__(self, job: Job) -> None:
        self.quant_method, self.job, self.is_built = _METHOD, job, False


@register_quantizer(_METHOD)
class Streamer(Packer):
    quantization_config: _Settings

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.start(model, self.quantization_config.job)

    def start(self, model: Any, job: Job) -> None:
        self.quantization_config.is_built = True  # so later errors are not blamed on config.json
        self.job, self.model = replace(job, recipe=job.recipe and job.recipe.on(model)), model
        recipe, self.unpacker = self.job.recipe, self.job.unpacker
        _keep_embeddings_tied(model, self.unpacker.contents)
        check_coverage(model, self.unpacker.contents.items, self.job.source)
        is_quantized = self.unpacker.contents.is_quantized
        self.dense_recipe = None if is_quantized else recipe
        self.spared = recipe.spared(model) if recipe else set()
        self.dense_heads = {layer for head in task_heads(model) for layer in head.modules()}
        self.dense_heads |= {*language_heads(model)} if job.head == DENSE else set()
        self.heads_to_pack = Heads(model, job.head, recipe.skip if recipe else ())
        self.tables: dict[str, Tensor] = {}  # the embeddings' weights that stay packed
        self.uncalibrated: dict[str, Tensor | Deferred] = {}
        if job.calibration is not None:
            job.calibration.check(model)
        self.taken: set[str] = set()
        self.read_layers = {*read_layers(model)}
        layers, mixtures = self.dense_recipe.select(model) if self.dense_recipe else ({}, {})
        if is_quantized:
            found = {n: Experts.of(m) for n, m in model.named_modules() if holds_experts(m)}
            mixtures = {name: experts for name, experts in found.items() if experts}
        self.select(model, layers, mixtures)
        if recipe is not None:
            modules = model.named_modules(remove_duplicate=False)
            unspared = (n for n, m in modules if id(m) not in self.spared and only_multiplies(m))
            self.expect(recipe, unspared if is_quantized else layers)
        self.sharding = None if self.job.group is None else Sharding(model, self.job.group)
        if self.sharding is not None and self.job.fused_all_reduce:
            self.sharding.fuse_all_reduce(self.unpacker.device)
        self.shards: dict[str, Tensor] = {}  # the dense ones
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.dtypes = _dtypes(model, self.unpacker.dtype)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return True  # so that `take` sees every tensor

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_packed = self.is_selected(param_name) or param_name in self._stored_sizes
        owner = model.get_submodule(param_name.rpartition(".")[0])
        if self.job.recipe and is_packed and id(owner) not in self.spared:
            return self.packed_element_size(param_name)
        return self._stored_sizes.get(param_name, param.element_size())

    @cached_property
    def _stored_sizes(self) -> dict[str, float]:
        if not (contents := self.unpacker.contents).is_quantized:
            return {}
        files = {item.origin.path for item in contents.items.values()}
        return stored_element_sizes(self.model, sum(path.stat().st_size for path in files))

    def take(self, name: str, value: Tensor | Deferred) -> Tensor:
        try:
            if self.placement is not None:
                self.unpacker = replace(self.unpacker, device=self.placement.device_of(name))
            if isinstance(value, Deferred) and (packed := value.quantized_item):
                taken = self._cut(name, self._take_packed(name, value, packed))
            else:
                taken = self._cut(name, self._take_dense(name, value))
            self._untie_if_both_stored(name)
            is_placed = self.placement is None or name in self.tables
            return taken if is_placed else cast(Placement, self.placement).put(name, taken)
        except Exception as error:
            raise AbortError(error) from None

    def _untie_if_both_stored(self, name: str) -> None:
        """The loader would compare the two ends of such a tie, but a packed one is not there."""
        self.taken.add(name)
        for ends in [*(ties := self.model.all_tied_weights_keys).items()]:
            is_packed = any(end in self.tables or end in self.weights for end in ends)
            if is_packed and self.taken.issuperset(ends):
                del ties[ends[0]]

    def _cut(self, name: str, taken: Tensor) -> Tensor:
        """The loader checks shapes, so a shard waits outside the model as a weight does."""
        if self.sharding is None or name not in self.sharding.cuts or taken.is_meta:
            return taken
        self.shards[name] = self.sharding.cut(name, taken).to(self.unpacker.device)
        return self._placeholder(name)

    def keep(self, name: str, weight: Tensor) -> None:
        if self.sharding is not None and name in self.sharding.cuts:
            weight = self.sharding.cut(name, weight.detach())
        super().keep(name, weight)

    def _take_dense(self, name: str, value: Tensor | Deferred) -> Tensor:
        item = self.unpacker.contents.items.get(name)
        _check_shape(item.origin if item else name, value.shape, self.shapes.get(name, value.shape))
        value = value.to(dtype=self.dtypes.get(name, value.dtype))
        # Another dtype means that the model insists on float32 for this layer.
        if self.dense_recipe and self.is_selected(name) and value.dtype == self.unpacker.dtype:
            if self.job.calibration is None:
                self.pack(name, value, self.unpacker.device)
            else:
                self.uncalibrated[name] = value
            return self._placeholder(name)
        return value.read() if isinstance(value, Deferred) else value

    def _take_packed(self, name: str, value: Deferred, first: Packed | PackedExperts) -> Tensor:
        path, _, own = name.rpartition(".")
        layer, shape = self.model.get_submodule(path), self.shapes[name]
        arrangement = Arrangement.of(layer) if len(shape) == 3 else None
        is_linear = only_multiplies(layer) and own == "weight" and layer not in self.read_layers
        stays_packed = (is_linear and layer not in self.dense_heads) or path in self.mixtures
        unpacker, recipe = self.unpacker, None if id(layer) in self.spared else self.job.recipe
        is_embedding = isinstance(layer, torch.nn.Embedding)
        by_column = is_embedding and isinstance(first, Packed) and first.embeds_by_column
        is_table = is_embedding and not by_column and self._suits_a_table(name)
        if is_table:
            unpacker = replace(unpacker, choice=SIXTEEN_BITS)
        elif not stays_packed:
            unpacker = replace(unpacker, device=torch.device("cpu"), choice=SIXTEEN_BITS)
        elif recipe:
            unpacker = replace(unpacker, choice=SIXTEEN_BITS)
        is_stack = isinstance(value, Stacked) or isinstance(first, GatheredPacked)
        if is_stack:
            parts = value.experts if isinstance(value, Stacked) else cast(Any, first).parts
            is_theirs = isinstance(value, Stacked)  # transformers has put it together
            if arrangement is None or (is_theirs and len(parts[0]) != arrangement.parts(own)):
                refuse(first)
            if any(isinstance(item, Plain) for each in parts for item in each):
                return self._dequantize_mixed(name, parts, arrangement)
            weight = unpacker.experts(cast(Any, parts), halves=arrangement.parts(own) == 2)
        else:
            if cast(Single, value).is_packed_experts and not (arrangement or is_grouped(layer)):
                refuse(first)
            weight = unpacker.weight(first)
        is_turned = is_conv1d(layer) or by_column
        expected = shape[::-1] if is_turned else shape
        expected = arrangement.shape(shape) if arrangement else expected
        origin = f"the stack of {first.origin}" if is_stack else first.origin
        _check_shape(origin, weight.shape, expected)
        if is_table:
            self.tables[name] = self.placement.put(name, weight) if self.placement else weight
            # A model's device is that of its first parameter, so this cannot be a meta tensor.
            return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(shape)
        if stays_packed:
            self.layers |= {name: layer} if is_linear else {}
            if recipe and is_linear:
                self.pack_matrix(name, weight)
            else:
                self.keep(name, recipe.quantize_matrix(name, weight) if recipe else weight)
            return self._placeholder(name)
        if layer in self.read_layers and not is_embedding:
            unpacker.contents.note(
                f"the model computes with the weight of each {path.rpartition('.')[2]} itself, "
                "so those are dequantized"
            )
        elif not is_linear and not is_embedding:
            unpacker.contents.note(
                f"its {type(layer).__name__} layers compute in their own way, "
                "so their weights are dequantized"
            )
        dense = weight.dequantize(self.dtypes[name])
        dense = dense.T.contiguous() if is_turned else dense
        return arrangement.restore(own, dense) if arrangement else dense

    def _suits_a_table(self, name: str) -> bool:
        """Tells whether an embedding, and all that is tied to it, can use its packed weight."""
        ties = (ends for ends in self.model.all_tied_weights_keys.items() if name in ends)
        paths = {end.rpartition(".")[0] for ends in [(name,), *ties] for end in ends}
        is_wanted = self.job.head != DENSE and self.dtypes[name] == self.unpacker.dtype
        return is_wanted and can_share(map(self.model.get_submodule, paths), self.read_layers)

    def _install_tables(self, model: Any) -> None:
        holders = {name: [*holders_of(model, model.get_parameter(name))] for name in self.tables}
        for name, modules in holders.items():
            share(modules, self.tables.pop(name), self.job.batch_invariant)

    def _dequantize_mixed(self, name: str, experts: Parts, arrangement: Arrangement) -> Tensor:
        """No format holds the experts that their producer left dense."""
        self.unpacker.contents.note(
            "some layers have both dense and quantized experts, so those layers are dequantized"
        )
        unpacker = replace(self.unpacker, device=torch.device("cpu"), choice=SIXTEEN_BITS)
        whole = torch.empty(self.shapes[name], dtype=self.dtypes[name], device="cpu")
        _check_shape(
            f"the stack of {experts[0][0].origin}", torch.Size([len(experts)]), whole.shape[:1]
        )
        for expert, parts in zip(whole, experts, strict=True):
            rows = expert.T if arrangement.is_transposed else expert
            alternate = len(parts) == 2 and not arrangement.is_concatenated
            places = (rows[0::2], rows[1::2]) if alternate else rows.chunk(len(parts))
            for place, item in zip(places, parts, strict=True):
                if isinstance(item, Plain):
                    matrix = item.read()
                else:
                    matrix = unpacker.weight(item).dequantize(whole.dtype)
                _check_shape(item.origin, matrix.shape, place.shape)
                place.copy_(matrix)
        return whole

    def _placeholder(self, name: str) -> Tensor:
        return torch.empty(self.shapes[name], dtype=self.unpacker.dtype, device="meta")

    def _dequantize_lone_projections(self) -> None:
        for name, weight in self.weights.items():
            self.unpacker.contents.note(
                "some experts have only one projection quantized, so it is dequantized"
            )
            path, _, own = name.rpartition(".")
            experts = self.mixtures[path]
            dense = experts.arrangement.restore(own, weight.dequantize())
            experts.module.register_parameter(own, Parameter(dense))

    def _calibrate(self, model: Any, calibration: Calibration) -> None:
        def place(name: str, weight: Tensor) -> Tensor:
            return weight if self.placement is None else self.placement.put(name, weight)

        stored, self.uncalibrated = self.uncalibrated, {}
        layers = {
            n.removesuffix(".weight"): layer for n, layer in self.layers.items() if n in stored
        }
        mixtures = {
            path: experts
            for path, experts in self.mixtures.items()
            if all(join(path, own) in stored for own in experts.weights)
        }
        chosen = cast(Recipe, self.dense_recipe), layers, mixtures, self.heads_to_pack
        calibrator = Calibrator(
            model, calibration, *chosen, self.job.unpacker.device, place, stored
        )
        try:
            self.weights |= calibrator.run()
        except AbortError as abort:
            raise abort.error from None

    def finish(self, model: Any) -> None:
        """Installs the weights, and leaves an ordinary model, as `quantize_model` would."""
        for name, shard in self.shards.items():
            path, _, own = name.rpartition(".")
            model.get_submodule(path).register_parameter(own, Parameter(shard))
        self._install_tables(model)
        if self.job.calibration is not None:
            self._calibrate(model, self.job.calibration)
        self.install(model, self.job.batch_invariant)
        self.pack_heads(self.heads_to_pack, self.job.batch_invariant, self.unpacker.device)
        self._dequantize_lone_projections()
        for module in model.modules():
            if family_of(type(module), "RMSNorm").norms_widen:
                module.register_forward_hook(keep_dtype)
        if self.sharding is not None:
            self.sharding.install(model)
        self.dispatch(model)
        del self.model, self.heads_to_pack
        remove_quantizer(self, model)
        for module in model.modules():
            vars(module).pop("is_quantized", None)
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)


def keep_dtype(_: object, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def _keep_embeddings_tied(model: Any, contents: Contents) -> None:
    """A packed head turns tying off, but T5's two stacks still share one stored embedding."""
    if any(map(contents.is_packed_head, contents.items)):
        for target, source in (model._tied_weights_keys or {}).items():
            if source in contents.items and target not in contents.items:
                model.all_tied_weights_keys[target] = source


def _dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Returns each tensor's dtype as a plain `from_pretrained` gives it."""
    dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    for glob, kept in model._get_dtype_plan(dtype).items():
        dtypes |= dict.fromkeys(filter(re.compile(glob.replace("*", ".*")).search, dtypes), kept)
    return dtypes


def _check_shape(tensor: object, found: torch.Size, expected: torch.Size) -> None:
    if found != expected:
        raise ValueError(
            f"{tensor} has shape {list(found)}, but config.json calls for {list(expected)}"
        )
