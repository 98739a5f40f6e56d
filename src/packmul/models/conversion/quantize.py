"""`quantize_model`: finds a model's linear layers and experts, and converts them in place."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module

from packmul.formats import ActivationScale, GroupSize, ZeroKind
from packmul.models import fusion
from packmul.models.calibration.data import Calibration, Data
from packmul.models.calibration.run import Calibrator
from packmul.models.conversion.experts import Experts, adapt_blocks
from packmul.models.conversion.head import HeadFormat, Heads, check_head
from packmul.models.conversion.patterns import Formats, parse_skip
from packmul.models.conversion.recipe import Recipe, convert_layer, join, matrix_of
from packmul.nn.parallel import check_whole
from packmul.weight import Weight
from packmul.weight.checks import check_flag, check_model

Model = TypeVar("Model", bound=Module)


def quantize_model(
    model: Model,
    format: Formats,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
    activations: str | None = None,
    activation_scale: ActivationScale | Literal["static"] = "token",
    skip: str | Iterable[str] = (),
    head: HeadFormat = None,
    calibration: "Data | None" = None,
    batch_invariant: bool = False,
    fuse: bool = True,
) -> Model:
    """Turns the model's linear layers into `Linear` and its experts into `MoE`, in place.

    Heads, adapters, routers, layers tied to an embedding, layers whose weight another module reads,
    and subclasses of `torch.nn.Linear` that do more than multiply stay dense. So do the layers that
    still train in a model that is mostly frozen. It returns the model, which is unchanged if this
    raises.

    Rounding costs accuracy, and plain int4 costs a small model much. `packmul eval` measures it,
    and docs/quality.md says how to lose less.

    Args:
        model: Any module.
        format: As for `quantize`, or a mixed recipe such as `{"down_proj": "int8", "*": "int4"}`.
            Its keys are like the names in `skip`. A layer gets the format of the first that names
            it, and stays dense if none does.
        group_size, symmetric, zero_kind, scale_dtype: As for `quantize`.
        activations, activation_scale: As for `quantize`. With `calibration`, a scale of `"static"`
            is measured for each layer.
        skip: Names of modules to leave dense, with all that they contain. A name may be the last
            parts of a full one (`"mlp.down_proj"`), and may hold shell wildcards (`"layers.0.*"`).
        head: A format, such as `"int8"`, for a language model's head, which otherwise stays dense.
            An embedding that is tied to it then looks its rows up in the same packed weight.
        calibration: Inputs to choose the codes and scales for, which gives a much closer model of
            the same size: a text or a list of texts, a `Path` to one, batches of the model's
            inputs, or `"self"` for text that the model samples. See docs/calibration.md.
        batch_invariant: Gives a token the same bits in any batch.
        fuse: In transformers' Llama-style blocks, runs q, k and v as one matmul, and gate and up
            with their activation as another.
    """
    check_model(model)
    data, activation_scale = Calibration.parse(calibration, activations, activation_scale)
    options = group_size, symmetric, zero_kind, scale_dtype, activations, activation_scale
    recipe = Recipe(format, *options, parse_skip(skip))
    check_head(head)
    check_flag("batch_invariant", batch_invariant)
    check_flag("fuse", fuse)
    check_whole(model, "quantized")
    recipe = recipe.on(model)
    layers, mixtures = recipe.select(model)
    heads = Heads(model, head, recipe.skip)
    # Every weight is made before any layer changes. Layers that shared one still do.
    made: dict[Tensor, Tensor] = {}
    if data is not None and (layers or mixtures or heads.names):
        made = _calibrate(model, data, recipe, layers, mixtures, heads)
    for names in recipe.batches(layers):
        fresh = {join(n, "weight"): layers[n] for n in names if layers[n].weight not in made}
        matrices = {n: matrix_of(layer, cast(Tensor, layer.weight)) for n, layer in fresh.items()}
        for name, weight in recipe.quantize(matrices).items():
            made[cast(Tensor, fresh[name].weight)] = weight
    for name, experts in mixtures.items():
        for own, dense in experts.weights.items():
            if dense not in made:
                parts = (experts.arrangement.matrices(own, each) for each in dense.detach())
                made[dense] = recipe.quantize_experts(join(name, own), parts)
    originals = {layer: cast(Tensor, layer.weight) for layer in heads.names}
    packed = {h: made[w] if w in made else heads.quantize(h) for h, w in originals.items()}
    for layer in heads.names:
        heads.install(layer, packed[layer], batch_invariant)
    for layer in layers.values():
        convert_layer(layer, made[cast(Tensor, layer.weight)], batch_invariant)
    for experts in mixtures.values():
        gate_up, down = (made[dense] for dense in experts.weights.values())
        experts.convert(gate_up, down, batch_invariant)
    adapt_blocks(model)
    if fuse:
        fusion.fuse(model)
    return model


def _calibrate(
    model: Module,
    calibration: Calibration,
    recipe: Recipe,
    layers: dict[str, Module],
    mixtures: dict[str, Experts],
    heads: Heads,
) -> dict[Tensor, Tensor]:
    """Returns a weight for each dense one. The work is done on the first GPU that has any."""
    calibration.check(model)
    calibration = calibration.tokenized(
        partial(_tokenizer_of, model), getattr(model, "config", None)
    )
    dense = dict(model.named_parameters(remove_duplicate=False))
    devices = [values.device for values in dense.values() if values.device.type == "cuda"]
    device = devices[0] if devices else torch.device("cpu")

    def place(name: str, weight: Tensor) -> Tensor:
        return weight.to(dense[name].device)

    made = Calibrator(model, calibration, recipe, layers, mixtures, heads, device, place).run()
    return {dense[name]: weight for name, weight in made.items()}


def _tokenizer_of(model: Any) -> Any:
    from transformers import AutoTokenizer

    source, remedy = model.config.name_or_path, "tokenize the text yourself, and give the batches"
    if not source:
        raise ValueError(f"calibration is text, but the model names no checkpoint; {remedy}")
    try:
        return AutoTokenizer.from_pretrained(source, config=model.config, trust_remote_code=False)
    except Exception as error:  # each tokenizer fails in its own way
        raise ValueError(f"cannot load the tokenizer of {source}; {remedy}: {error}") from error


def describe_activations(model: Module) -> str | None:
    """Says what the model's quantized weights round their inputs to, if any of them does."""
    weights = (w for _, w in model.named_parameters(remove_duplicate=False))  # fused ones too
    kinds = Counter(w._layout.scheme.activations for w in weights if isinstance(w, Weight))
    if not any(kinds):
        return None
    if len(kinds) == 1:
        return str(next(iter(kinds)))
    return ", ".join(
        f"{kind or '16-bit activations'} for {count} of {kinds.total()} weights"
        for kind, count in kinds.most_common()
    )
