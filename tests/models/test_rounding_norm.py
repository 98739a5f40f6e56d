"""The fused step's norm rounds x for the matmuls after it, which changes no bit."""

from unittest import mock

import pytest
import torch

import packmul as pm
from packmul.formats import Activations
from packmul.formats.activations import quantize_rows
from packmul.kernels.step import norm
from packmul.models.engine import launching
from packmul.models.engine.stepping import Stepper
from packmul.models.engine.structure import find_blocks
from packmul.ops.prepared import run
from tests.models.test_fused_step import IDS, build, launches, one_architecture
from tests.reference import normal

BF16, F16 = torch.bfloat16, torch.float16


@one_architecture
@pytest.mark.parametrize(
    ("dtype", "width", "kind"),
    [
        (BF16, 4112, Activations.named("fp8", "token")),
        (F16, 1104, Activations.named("int8", "group", bound=1.7)),
        (BF16, 1104, Activations.named("fp8", "group", "rceil")),
        (F16, 80, Activations.named("int8", "static")),
    ],
)
def test_codes_and_scales(kernel_target, dtype, width, kind):
    result, gain = normal(5, width, dtype=dtype), normal(width, dtype=dtype, seed=1)
    result[1], result[2, 5], result[3, -1] = 0, torch.nan, torch.inf
    result[0, 9], gain[9], result[4, 9] = 0, torch.finfo(dtype).max, 9  # row 4's x overflows
    static = torch.tensor([0.013]) if kind.scaling == "static" else None
    given = result, gain, None, gain.clamp(-2, 2), None, None, static
    first, second = (  # the simulator forbids early reads of what the last launch was given
        [None if each is None else each.to(kernel_target.device, copy=True) for each in given]
        for _ in range(2)
    )
    hidden, x = run(norm.NormCall(1e-5), first)
    same_hidden, codes, scales = run(norm.NormCall(1e-5, activations=kind), second)

    wanted_codes, wanted_scales = quantize_rows(x.cpu(), kind, static)
    assert x[4, 9].isinf()
    for ours, wanted in ((same_hidden, hidden), (scales, wanted_scales), (codes, wanted_codes)):
        pair = ours.cpu().float(), wanted.cpu().float()
        torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)


@one_architecture
@pytest.mark.parametrize(
    ("family", "options", "quantizers"),
    [
        ("Qwen2", {"format": "int4", "activations": "fp8"}, 2),
        ("Llama", {"format": "int4", "activations": "fp8", "activation_scale": 0.05}, 1),
        ("Llama", {"format": "fp8", "activations": "fp8", "activation_scale": "group"}, 2),
    ],
)
def test_a_step_has_the_bits_of_the_modules(kernel_target, family, options, quantizers):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 128}
    if options["format"] == "fp8":
        options = options | {"group_size": (128, 128)}
    model = pm.quantize_model(build(family, BF16, **sizes).to(kernel_target.device), **options)
    tokens = IDS[:, 0].contiguous().to(kernel_target.device)
    with mock.patch.object(launching, "ThreadPoolExecutor") as pool:
        stepper = Stepper(model, 2, 16)
    logits = stepper.step(tokens)
    if kernel_target.simulated:
        counts, gpu = launches(kernel_target.gpu), kernel_target.gpu
        assert (counts["quantize"], counts.total()) == (
            quantizers,
            8 + quantizers,
        )  # with the final norm
        rehearsed = pool().__enter__().map.call_args.args[1]
        assert {each.binary for each in gpu.launches} == {each.binary() for each in rehearsed}

    with mock.patch.object(norm, "can_round", return_value=False):
        assert Stepper(model, 2, 16).step(tokens).equal(logits)
    if kernel_target.simulated:
        assert launches(kernel_target.gpu)["quantize"] == 2 * quantizers + 2


@pytest.mark.parametrize(
    ("family", "options", "rounds"),
    [
        ("Llama", {"fuse": False}, [True, False]),
        ("Llama", {"fuse": False, "activation_scale": 0.05}, [False, False]),
        ("Llama", {"format": "mxfp4", "activations": "mxfp8"}, [False, False]),
        ("Olmo2", {}, [False, False]),
    ],
)
def test_which_blocks_get_codes(simulate, family, options, rounds):
    simulate("sm_90")
    options = {"format": "int4", "activations": "fp8"} | options
    model = pm.quantize_model(build(family, BF16, num_hidden_layers=1), **options)
    assert [block.reader is not None for block in find_blocks(model)] == rounds


def test_hooks_and_other_roundings_get_16_bits(simulate):
    simulate("sm_90")
    model = pm.quantize_model(build("Llama"), "int4", activations="fp8")
    first, second = model.model.layers
    first.self_attn.k_proj.register_forward_pre_hook(lambda *_: None)
    first.mlp.up_proj.register_forward_pre_hook(lambda *_: None)
    dense = second.self_attn.v_proj.weight.dequantize()
    second.self_attn.v_proj = pm.Linear(pm.quantize(dense, "int4", activations="int8"))
    assert [block.reader is not None for block in find_blocks(model)] == [False] * 3 + [True]
