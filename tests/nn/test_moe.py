"""`MoE` as a module. The arithmetic of `moe` has tests of its own."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import silu

import packmul as pm
from tests.checkpoints.folders import normal
from tests.weight.samples import on_each_device

EXPERTS, HIDDEN, WIDTH = 3, 64, 32
IDS = torch.tensor([[0, 2], [1, -1], [2, 1]])


def dense(seed=0):
    shapes = {
        "gate_up": (EXPERTS, 2 * WIDTH, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
        "gate_up_bias": (EXPERTS, 2 * WIDTH),
        "down_bias": (EXPERTS, HIDDEN),
    }
    return {
        name: normal(*shape, seed=4 * seed + i, dtype=torch.bfloat16) / 8
        for i, (name, shape) in enumerate(shapes.items())
    }


def layer_of(seed=0, **options):
    return pm.MoE.from_dense(**dense(seed), format="int4", group_size=32, **options)


def inputs(device="cpu", dtype=torch.bfloat16):
    x, weights = normal(len(IDS), HIDDEN, dtype=dtype), normal(*IDS.shape).softmax(1)
    return x.to(device), IDS.to(device), weights.to(device)


def assert_computes_as(y, layer):
    x, ids, weights = inputs()
    gate_up, down = (w.dequantize(torch.float64).cpu() for w in (layer.gate_up, layer.down))
    acc = x.double() @ gate_up.mT + layer.gate_up_bias.cpu()[:, None]
    each = silu(acc[..., 0::2]) * acc[..., 1::2] @ down.mT + layer.down_bias.cpu()[:, None]
    shares = (weights * (ids == torch.arange(EXPERTS)[:, None, None])).sum(2, keepdim=True)
    torch.testing.assert_close(y.cpu().double(), (each * shares).sum(0), rtol=0.01, atol=0.01)


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def addresses(layer):
    return [getattr(p, "_packed", p).data_ptr() for p in layer.parameters()]


def test_it_may_round_products():
    layer, (x, *routing) = copy.deepcopy(layer_of(round_products=True)), inputs()
    biases = {"gate_up_bias": layer.gate_up_bias, "down_bias": layer.down_bias}
    y = pm.moe(x, layer.gate_up, layer.down, *routing, **biases, round_products=True)
    assert layer(x, *routing).equal(y)
    assert not layer_of()(x, *routing).equal(y)
    assert "round_products=True" in repr(layer)
    with pytest.raises(TypeError, match="round_products is 1"):
        layer_of(round_products=1)


@on_each_device
def test_loading_keeps_addresses_and_the_next_call_sees_it(target):
    layer, new = layer_of().to(target.device), layer_of(seed=1)
    before = addresses(layer)
    assert_computes_as(layer(*inputs(target.device)), layer)
    layer.load_state_dict(new.state_dict())
    assert addresses(layer) == before
    assert_computes_as(layer(*inputs(target.device)), new)


def test_a_captured_graph_replays_with_the_loaded_weights(cuda):
    layer, new, arguments = layer_of().to(cuda), layer_of(seed=1), inputs(cuda)
    layer(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*arguments)
    layer.load_state_dict(new.state_dict())
    graph.replay()
    assert_computes_as(y, new)


def test_the_state_is_plain_tensors_and_a_file_of_it_loads(tmp_path):
    layer = layer_of(activations="fp8", activation_scale=0.5)
    state = layer.state_dict()
    parts = ["header", "codes", "scales", "x_scale", "bias"]
    assert state.keys() == {f"{name}_{part}" for name in ("gate_up", "down") for part in parts}
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    other = layer_of(seed=1, activations="fp8", activation_scale=2)
    other.load_state_dict(state)
    assert_same_state(other, layer)
    pm.save(layer, tmp_path)
    assert_same_state(pm.MoE(**pm.load_weights(tmp_path)), layer)


def test_a_state_that_fits_only_one_weight_changes_nothing():
    layer, new = layer_of(), layer_of(seed=1)
    wrong = pm.MoE(new.gate_up, pm.quantize(dense()["down"], "int8"), new.gate_up_bias)
    with pytest.raises(RuntimeError, match=r"cannot load down: the source is \[3, 64, 32\], int8"):
        layer.load_state_dict(wrong.state_dict())
    assert_same_state(layer, layer_of())
    state = {key: value for key, value in new.state_dict().items() if "gate_up" in key}
    missing = layer.load_state_dict(state, strict=False).missing_keys
    assert sorted(missing) == ["down_bias", "down_codes", "down_header", "down_scales"]


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_on_the_meta_device_comes_to_life(assign):
    layer = layer_of(seed=1).to("meta")
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(layer_of().state_dict(), assign=assign)
    assert_computes_as(layer(*inputs()), layer_of())


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_independent(twin_of):
    layer = layer_of(epilogue=pm.geglu, batch_invariant=True, top_k=2)
    twin = twin_of(layer)
    assert (twin.epilogue, twin.batch_invariant, twin.top_k) == (pm.geglu, True, 2)
    assert twin(*inputs()).equal(layer(*inputs()))
    assert not {*addresses(twin)} & {*addresses(layer)}
    assert not twin.gate_up.requires_grad


def test_a_compiled_layer_sees_loaded_weights_and_survives_a_cast():
    layer, new = layer_of(), layer_of(seed=1)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(*inputs()).equal(layer(*inputs()))
    layer.load_state_dict(new.state_dict())
    assert_computes_as(compiled(*inputs()), new)
    layer.half()
    assert {p.dtype for p in layer.parameters()} == {torch.float16}
    assert layer.down.dequantize(torch.float32).equal(new.down.dequantize(torch.float32))
    assert_computes_as(compiled(*inputs(dtype=torch.float16)), new)


def test_its_repr_says_what_runs():
    assert repr(layer_of(activations="int8")) == (
        "MoE(experts=3, hidden=64, intermediate=32, bias=True, epilogue=swiglu, int4, groups of "
        "32, bfloat16 scales, symmetric, int8 activations with a scale for each token)"
    )


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("gate_up", pm.Weight.dequantize, TypeError, "gate_up is a Tensor; it must be a Weight"),
        ("gate_up", lambda w: w[:2], ValueError, r"\[2, 64, 64\]; .* must be \[3, 64, 64\]"),
        ("down", lambda w: w[0], ValueError, r"down has shape \[64, 32\]; it must be \[E, H, I\]"),
        ("down", lambda w: w.to("meta"), ValueError, "down is on meta"),
        ("down_bias", lambda b: b[0], ValueError, r"down_bias has shape \[64\]; .* \[3, 64\]"),
        ("epilogue", lambda _: "silu", TypeError, "epilogue is 'silu'"),
        ("top_k", lambda _: 0, ValueError, "top_k is 0"),
    ],
)
def test_bad_arguments_are_named(name, change, error, message):
    arguments = dict(layer_of().named_parameters())
    with pytest.raises(error, match=message):
        pm.MoE(**arguments | {name: change(arguments.get(name))})


def test_linear_refuses_experts():
    with pytest.raises(ValueError, match=r"weight has shape \[3, 64, 32\]; it must be \[N, K\]"):
        pm.Linear(layer_of().down)
