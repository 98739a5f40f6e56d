"""An MLP as one call changes no bit, even if its gate rounds x for the next matmul."""

from unittest import mock

import pytest
import torch

import packmul as pm
from packmul.formats import Activations
from packmul.kernels.epilogue.rounded_gate import RoundedGate
from packmul.models.gating import tanh_geglu
from packmul.models.sites import MatmulSite, find_sites, needs
from packmul.ops.mlp import can_join, hands_over, mlp
from packmul.weight import create
from tests.models import tiny
from tests.reference import normal

BF16, F16 = torch.bfloat16, torch.float16
GROUPS = {"activations": "fp8", "activation_scale": "group"}
BLOCKS = GROUPS | {"group_size": (128, 128)}


@pytest.fixture(params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("sim", "gpu")])
def busy(request, simulate):
    """A device, the shape of an x that keeps it busy, and a way to see the last launches."""
    if request.param == "sim":
        target = simulate("sm_90", sms=1)
        return (
            target.device,
            (123, 256),
            lambda n: [x.binary.name for x in target.gpu.launches[-n:]],
        )
    return request.getfixturevalue("cuda"), (128 * 128 - 5, 1024), None


def layers(device, inner=256, down_activations=None, dtype=BF16, k=256):
    gate, up = (
        pm.quantize(normal(inner, k, dtype=dtype, seed=i) / 16, "fp8", **BLOCKS) for i in (1, 2)
    )
    kind = down_activations or Activations.named("fp8", "group")
    with mock.patch.object(create, "get_activations", return_value=(kind, None)):
        down = pm.quantize(
            normal(24, inner, dtype=dtype, seed=3) / 16, "int4", activations=kind.name
        )
    biases = (normal(n, dtype=dtype, seed=n).to(device) for n in (2 * inner, 24))
    return pm.interleave(gate, up).to(device), next(biases), down.to(device), next(biases)


def two_calls(x, gate_up, gate_up_bias, down, down_bias, gate):
    return pm.linear(pm.linear(x, gate_up, gate_up_bias, epilogue=gate), down, down_bias)


def assert_rounds(sites, m):
    """On a real GPU, the planner's choice is known only for an H100's number of SMs."""
    hardware = pm.runtime.gpu_for(sites[0].weight.device).hardware
    if hardware.has_wgmma and hardware.sms in (1, 132):
        assert RoundedGate in {type(needs(site, m).request.types.epilogue) for site in sites}


def assert_same(y, expected):
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "gate", "inner", "kind"),
    [
        (BF16, pm.swiglu, 256, Activations.named("fp8", "group")),
        (F16, tanh_geglu, 128, Activations.named("int8", "group", bound=2.7)),
        (BF16, pm.clamped_swiglu, 128, Activations.named("fp8", "group", "rceil")),
    ],
)
def test_the_gate_rounds_as_the_quantizer_does(busy, dtype, gate, inner, kind):
    device, (m, k), last_launches = busy
    x, weights = normal(m, k, dtype=dtype), layers(device, inner, kind, dtype, k)
    x[1], x[2, 5], x[3, 7] = 0, 3e4, torch.nan
    assert hands_over(weights[0], weights[2])
    assert_rounds([MatmulSite(*weights[:2], dtype, False, gate, down=weights[2])], m)
    y = mlp(x.to(device), *weights, gate, False)
    if last_launches:
        assert last_launches(2) == ["packmul_wgmma_transposed", "packmul_wgmma"]
    assert y[3].isnan().all()
    assert y[4:].isfinite().all()
    assert_same(y, two_calls(x.to(device), *weights, gate))


@pytest.mark.parametrize("lead", [(0,), (2, 3)])
def test_few_tokens_keep_the_quantizer(kernel_target, lead):
    x, weights = (
        normal(*lead, 256, dtype=BF16).to(kernel_target.device),
        layers(kernel_target.device, 128),
    )
    assert_same(mlp(x, *weights, pm.swiglu, False), two_calls(x, *weights, pm.swiglu))


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"symmetric": False}),
        ("nvfp4", {}),
        ("int8", {"activations": "int8"}),
        ("int8", {"activations": "int8", "activation_scale": 2**-5}),
        ("int4", {"activations": "fp8"}),
        ("mxfp4", {"activations": "mxfp8"}),
        ("nvfp4", {"activations": "nvfp4"}),
        ("nvfp4", {"activations": "nvfp4", "activation_scale": 2**-9}),
    ],
)
def test_other_formats_join_too(kernel_target, format, options):
    device = kernel_target.device
    gate_up, down = (
        pm.quantize(normal(n, k, dtype=BF16, seed=n) / 16, format, **options).to(device)
        for n, k in ((272, 128), (24, 136))
    )
    assert can_join(gate_up, down)
    assert not hands_over(gate_up, down)
    weights = gate_up, None, down, normal(24, dtype=BF16).to(device)
    for seed in (1, 2):  # the second call is recalled
        x = normal(3, 128, dtype=BF16, seed=seed).to(device)
        assert_same(mlp(x, *weights, pm.swiglu, False), two_calls(x, *weights, pm.swiglu))


def test_a_recalled_call_is_for_the_same_weights_and_gate(busy):
    x, cases = normal(3, 256, dtype=BF16).to(busy[0]), []
    for kind in ("fp8", "int8"):
        weights = layers(busy[0], 128, Activations.named(kind, "group"))
        cases += [(*weights, pm.swiglu), (*weights, tanh_geglu), (*weights[:3], None, pm.swiglu)]
    for case in cases:
        assert_same(mlp(x, *case, False), two_calls(x, *case))


def test_it_is_one_operator_for_the_compiler(busy):
    device, graphs = busy[0], []
    x, weights = normal(3, 256, dtype=BF16).to(device), layers(device, 128)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(mlp, backend=backend, fullgraph=True)
    assert_same(compiled(x, *weights, pm.swiglu, False), two_calls(x, *weights, pm.swiglu))
    assert [code.count("torch.ops.packmul.") for code in graphs] == [1]


def test_gradients_and_bad_input_go_the_usual_way(busy):
    x, weights = normal(3, 256, dtype=BF16).to(busy[0]), layers(busy[0], 128)
    mlp(x, *weights, pm.swiglu, False)  # which must not be recalled for what follows
    x.requires_grad_()
    ours, usual = mlp(x, *weights, pm.swiglu, False), two_calls(x, *weights, pm.swiglu)
    assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, usual)))
    with pytest.raises(ValueError, match=r"x has shape \[3, 255\]"):
        mlp(x.detach()[:, 1:], *weights, pm.swiglu, False)
    with pytest.raises(TypeError, match="x is sparse or nested"):
        mlp(x.detach().to_sparse(), *weights, pm.swiglu, False)


def test_a_scale_for_each_token_is_not_handed_over(busy):
    down = pm.quantize(normal(24, 128, dtype=BF16), "fp8", activations="fp8").to(busy[0])
    assert not hands_over(layers(busy[0], 128)[0], down)


@torch.no_grad()
def test_a_model_hands_over_unless_a_hook_wants_the_input(busy):
    device, (m, k), last_launches = busy
    model = tiny.build("llama", hidden_size=k, intermediate_size=128, num_hidden_layers=1)
    block = pm.quantize_model(model.to(device), "fp8", **BLOCKS).model.layers[0].mlp
    x, seen = normal(m, k, dtype=BF16).to(device), []
    assert block.is_one_call()
    y = block(x)
    if last_launches:
        assert "packmul_quantize" not in last_launches(2)
    block.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    assert_same(block(x), y)
    assert seen == [(m, 128)]
    block.down_proj._forward_pre_hooks.clear()
    assert_rounds(find_sites(block, None, None, (), False), m)
